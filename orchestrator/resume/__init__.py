"""What lets a run go on where it stopped: the journal, the lease, and checks of stored results."""
