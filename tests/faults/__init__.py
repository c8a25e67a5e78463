"""A seeded fault harness on real servers: `python -m tests.faults --help`."""
