"""Finds the state that the workflow has given its modules, libraries and environment."""
