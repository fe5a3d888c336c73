"""What `put` demands of a sample."""
