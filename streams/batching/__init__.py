"""Making a reader's batches, on one rank or on several."""
