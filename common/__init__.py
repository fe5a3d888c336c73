"""What the other packages share. It imports none of them, and has no public names."""
