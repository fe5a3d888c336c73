"""What agents and ranks need to know of Linux and of MPI libraries."""
