"""How the ranks of a Checkpointer find and talk to each other."""
