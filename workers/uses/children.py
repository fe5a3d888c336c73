"""Carries findings from a task's child processes, which have no channel, to its rank."""

import io
import os
import pickle
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..ipc.memfd import memory_file


class ChildFindings:
    """A file in memory, to which children append."""

    def __init__(self, address: str = "") -> None:
        """A child gives the `address` that its rank's one has."""
        self._fd = os.open(address, os.O_WRONLY | os.O_APPEND) if address else memory_file("uses")
        self.address = address or f"/proc/{os.getpid()}/fd/{self._fd}"

    def add(self, finding: Any) -> None:
        os.write(self._fd, pickle.dumps(finding))

    def take(self, last: bool) -> Iterator[Any]:
        """Those since the previous time. After the `last` time in a call, the file is emptied."""
        with open(self._fd, "r+b", 0, closefd=False) as file:
            data = io.BytesIO(file.readall())
            if last:
                file.truncate(file.seek(0))
        with suppress(EOFError, pickle.UnpicklingError):  # a child was killed as it wrote
            while True:
                yield pickle.load(data)
