"""Putting a saved state back into the caller's objects, on any number of ranks."""
