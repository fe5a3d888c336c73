"""Lets one batch use the memory that the last one freed.

By default glibc gives a model's activations back to the kernel, which then clears new pages for the
next batch. Depending on the heap's layout, that takes from none to a quarter of the time.
"""

import ctypes
import os
from functools import cache

MOST_KEPT_BYTES = 128 << 20
_LARGEST_HEAP_BLOCK_BYTES = 32 << 20  # glibc takes no more
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_USERS_SETTINGS = {"GLIBC_TUNABLES", "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"}


@cache
def keep_freed_memory() -> None:
    """For the rest of this process, unless the user has tuned the allocator."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and _USERS_SETTINGS.isdisjoint(os.environ):
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK_BYTES)
        mallopt(_M_TRIM_THRESHOLD, MOST_KEPT_BYTES)
