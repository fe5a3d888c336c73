"""What the two ends of a stream agree on."""
