"""The controller's view of the nodes and their agents."""
