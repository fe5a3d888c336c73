"""How functions, classes, results and errors travel between the workflow and the ranks."""
