"""Where a run gets its nodes: this machine, or a Slurm job."""
