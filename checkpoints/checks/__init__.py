"""What is checked at a save, so that a restore is right or the save is refused."""
