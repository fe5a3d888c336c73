"""The checks that `put` makes of a sample."""
