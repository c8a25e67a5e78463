"""Past usage, read from an export, a CSV file or a JSON-lines file."""
