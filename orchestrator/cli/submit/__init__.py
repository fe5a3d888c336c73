"""`ranktide submit`."""
