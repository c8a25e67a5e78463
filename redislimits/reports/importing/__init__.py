"""Books a log's past usage to the ledger, each row once."""
