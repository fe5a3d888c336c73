"""Files that have no name and live in memory, and the renumbering of descriptors."""

import ctypes
import fcntl
import os

_MFD_CLOEXEC = 1
# The Pythons of conda and uv are built for an old glibc, and so lack os.memfd_create.
_libc = ctypes.CDLL(None, use_errno=True)


def memory_file(label: str) -> int:
    """Create such a file, and return its descriptor. `label` shows in /proc."""
    fd: int = _libc.memfd_create(f"ranktide-{label}".encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return fd


def renumber(fd: int, least: int) -> int:
    """Move a descriptor to the lowest free number from `least` on."""
    try:
        return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, least)
    finally:
        os.close(fd)
