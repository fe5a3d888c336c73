"""Detects hung calls and slow ranks."""
