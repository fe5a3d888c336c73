"""A writer's side of a stream."""
