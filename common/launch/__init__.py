"""Starting MPI programs on any platform. It needs only the standard library."""
