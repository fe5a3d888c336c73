"""The file object through which checkpoints and datasets write HDF5."""

import io
import os
from typing import Any

_WRITE_BACK_BYTES = 8 << 20


class Hdf5Sink(io.RawIOBase):
    """A file whose writes never fail, since HDF5 may crash on closing after one that did.

    From the first failure on, writes go to memory, and `check` raises it.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._position = self._size = self._written_back = 0
        self._failure: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def write(self, data: Any) -> int:
        view, start = memoryview(data), self._position
        self._position += len(view)
        self._size = max(self._size, self._position)
        if not self._failure:
            try:
                write_at(self._descriptor, view, start)
                self._write_back()
            except OSError as error:
                self._failure = error.with_traceback(None)
        if self._failure:
            self._unwritten.append((start, bytes(view)))
        return len(view)

    def readinto(self, buffer: Any) -> int:
        view, start = memoryview(buffer), self._position
        data = bytearray(os.pread(self._descriptor, len(view), start).ljust(len(view), b"\0"))
        for at, patch in self._unwritten:
            low, high = max(at, start), min(at + len(patch), start + len(view))
            if low < high:
                data[low - start : high - start] = patch[low - at : high - at]
        view[:] = data
        self._position += len(view)
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        try:
            os.ftruncate(self._descriptor, self._size)
        except OSError as error:
            self._failure = self._failure or error
        return self._size

    def _write_back(self) -> None:
        # This advice starts the disk on dirty pages, which leaves little for fsync to wait for.
        # It also frees the pages that are clean by now, and those are the cheapest to write to.
        if self._size - self._written_back >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._descriptor, 0, self._size, os.POSIX_FADV_DONTNEED)
            self._written_back = self._size


def write_at(descriptor: int, view: memoryview, offset: int) -> None:
    done = 0
    while done < len(view):
        done += os.pwrite(descriptor, view[done:], offset + done)
