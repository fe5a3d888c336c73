"""The commands that start agents and MPI ranks."""
