"""Running programs that are not Python on a task's ranks."""
