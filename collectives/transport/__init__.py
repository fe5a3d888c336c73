"""How bytes travel: through shared memory in a node, and through MPI between nodes."""
