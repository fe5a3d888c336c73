"""Lets the processes that a task starts use the functions and classes of the workflow's script."""
