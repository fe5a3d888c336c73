"""Lets MPICH start reliably under `srun --mpi=pmi2`.

Over UCX, MPICH 5 publishes its address with the 4 KiB of heap that follow it, shortening only runs
of zeros. Slurm cuts lines at 1 KiB, so MPI_Init aborts or hangs if the address lands in a gap
before some 500 bytes with no zeros, such as one of Python's docstrings.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

_FILLER_BYTES = 120  # less than any address
_SMALLEST_CHUNK = 128  # that a filler takes, with its header


class _HeapUse(ctypes.Structure):
    """glibc's `struct mallinfo`."""

    _fields_ = (("before", ctypes.c_uint * 8), ("free", ctypes.c_uint), ("top", ctypes.c_uint))


@contextmanager
def gaps_filled() -> Iterator[None]:
    """What is allocated inside the block gets fresh memory, away from Python's objects."""
    libc = ctypes.CDLL(None)
    if not {"PMI_FD", "SLURM_STEP_ID"} <= os.environ.keys() or not hasattr(libc, "mallinfo"):
        yield
        return
    libc.mallinfo.restype = _HeapUse
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    count = libc.mallinfo().free // _SMALLEST_CHUNK
    fillers = (ctypes.c_void_p * count)()
    for position in range(count):
        fillers[position] = libc.malloc(_FILLER_BYTES)
    try:
        yield
    finally:
        for filler in fillers:
            libc.free(filler)
