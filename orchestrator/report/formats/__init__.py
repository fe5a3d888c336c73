"""The files that a run writes for the report."""
