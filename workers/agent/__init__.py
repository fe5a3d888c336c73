"""The agent: one process on each node, which starts, watches and ends that node's ranks."""
