"""What can go wrong in starting processes on a platform."""


class PlatformError(RuntimeError):
    """A resource manager, an MPI launcher or a setting for them cannot do what was asked."""


class MpiNotFound(PlatformError):
    """There is no MPI library, or no launcher for it."""
