"""The checks at a save, which refuse a state that would not restore correctly."""
