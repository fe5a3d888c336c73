"""A reader rank's side of a stream: its connections, its buffer and its ledger."""
