"""Decides when the writers and the consumers of each stream run."""
