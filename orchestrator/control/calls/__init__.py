"""The table of calls: their dependencies, retries and outcomes."""
