"""Shared memory that never has a name, so that the kernel frees it with its last user.

The creator holds an unnamed file in /dev/shm, and its neighbours open that through /proc.
"""

import errno
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class SegmentHandle(NamedTuple):
    """How another process finds a segment while its creator offers it."""

    pid: int
    descriptor: int
    device: int
    inode: int


@contextmanager
def offer(size: int) -> Iterator[SegmentHandle]:
    """Create a zeroed segment, which can be attached until the block ends. It has no pages yet."""
    descriptor = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600)
    try:
        os.ftruncate(descriptor, size)
        status = os.fstat(descriptor)
        yield SegmentHandle(os.getpid(), descriptor, status.st_dev, status.st_ino)
    finally:
        os.close(descriptor)


def attach(handle: SegmentHandle, own: slice) -> mmap.mmap:
    """Map a segment, and reserve this rank's part, so that it lies in this rank's NUMA domain."""
    path = f"/proc/{handle.pid}/fd/{handle.descriptor}"
    status = os.stat(path)
    # In another container the same process id belongs to somebody else.
    if (status.st_dev, status.st_ino) != (handle.device, handle.inode):
        raise OSError(errno.ESRCH, "the ranks are in different process namespaces")
    with open(path, "r+b") as file:
        # Without this a full tmpfs shows itself as SIGBUS, at some later write.
        os.posix_fallocate(file.fileno(), own.start, own.stop - own.start)
        return mmap.mmap(file.fileno(), 0)
