"""Checkpoints in the nodes' shared memory, and the erasure code that protects them."""
