"""The commands that start agents and MPI ranks in a Slurm job."""
