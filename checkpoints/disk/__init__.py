"""Checkpoints on disk: writing, reading, and choosing which saves go there."""
