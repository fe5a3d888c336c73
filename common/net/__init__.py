"""Authenticated sockets between Ranktide's own processes."""
