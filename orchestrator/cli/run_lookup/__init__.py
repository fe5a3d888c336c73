"""Finds out how a run is doing, from its folder and from Slurm's queue."""
