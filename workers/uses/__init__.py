"""Observes what a call uses besides its code and arguments: files, programs and variables."""
