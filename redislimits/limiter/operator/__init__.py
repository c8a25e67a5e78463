"""An operator's calls. In an outage each raises, and is safe to repeat."""
