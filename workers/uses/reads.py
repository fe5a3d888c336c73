"""The entries of a running call's record, and how child processes send theirs to the rank."""

import io
import os
import pickle
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ..ipc.memfd import memory_file
from ..protocol.use_messages import Use
from .callers import NOWHERE, ReadOrigin
from .files import Stamp, stamp_of


class RecordedRead(NamedTuple):
    use: Use
    path: str = ""
    stamp: Stamp | None = None  # as the call first saw it
    origin: ReadOrigin = NOWHERE

    def was_written(self) -> bool:
        """Whether the file has changed since. A rebuilt program is still the one that ran."""
        if self.use.kind != "file" or not self.path:
            return False
        now = stamp_of(self.path)
        return now.written_since(self.stamp) if now and self.stamp else now != self.stamp


class ChildChannel:
    """A file in memory, to which children append."""

    def __init__(self, address: str = "") -> None:
        """A rank makes a new file. A child gives the `address` of its rank's."""
        self._fd = os.open(address, os.O_WRONLY | os.O_APPEND) if address else memory_file("uses")
        self.address = address or f"/proc/{os.getpid()}/fd/{self._fd}"

    def add(self, finding: Any) -> None:
        os.write(self._fd, pickle.dumps(finding))

    def take(self, last: bool) -> Iterator[Any]:
        """The findings since the previous time. The `last` time in a call empties the file."""
        with open(self._fd, "r+b", 0, closefd=False) as file:
            data = io.BytesIO(file.readall())
            if last:
                file.truncate(file.seek(0))
        with suppress(EOFError, pickle.UnpicklingError):  # a child was killed as it wrote
            while True:
                yield pickle.load(data)
