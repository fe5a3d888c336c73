"""Gives each call the state of the workflow: globals, library settings and environment."""
