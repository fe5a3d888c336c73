"""What runs in the workflow's threads: it turns `submit`, `map` and `stream` into calls."""
