"""The rank: the process that runs calls."""
