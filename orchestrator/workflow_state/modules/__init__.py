"""Finds the globals of the user's modules that the workflow has changed."""
