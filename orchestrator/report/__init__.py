"""A run's timeline and metrics: their formats, and the page that `ranktide report` makes."""
