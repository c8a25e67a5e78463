"""Runs a log through a limiter whose ledger is private to this process."""
