"""Checkpoint memory on nodes where the program has no rank, read through a server there."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

import numpy as np

from ..ranks.group import CheckpointGroup
from ..state.arrays import Bytes

Range = tuple[str, int, Bytes]
"""A file, a position in it, and the buffer to fill from there."""


class RemoteMemory(Protocol):
    """One node's memory. Each call has a deadline, and raises OSError if the node fails it.

    Nothing that it gives is trusted until its hash has been checked.
    """

    def files(self, folder: str) -> dict[str, int]:
        """The names and sizes of the files in a folder of memory."""

    def read(self, folder: str, ranges: Sequence[Range]) -> None:
        """Fill the ranges' arrays. A range that the node lacks is left as it was."""

    def remove(self, folder: str, files: Sequence[str]) -> None: ...


class RemoteNodes:
    """The files of one folder on the remote nodes. Constructing it is collective.

    The nodes are divided among the ranks, and each rank lists and cleans its own share.
    """

    def __init__(
        self, group: CheckpointGroup, holders: Sequence[RemoteMemory], folder: str
    ) -> None:
        self._holders, self._folder = holders, folder
        self._listings: dict[int, dict[str, int]] = {}
        self._holder_of: dict[str, int] = {}
        self.failures: list[str] = []
        if not holders:
            return
        failures = []
        for number in range(group.rank, len(holders), group.size):
            try:
                self._listings[number] = holders[number].files(folder)
            except OSError as error:
                failures.append(str(error))
        for listings, failed in group.allgather((self._listings, failures), "restore()"):
            self.failures += failed
            for number, files in listings.items():
                self._holder_of |= dict.fromkeys(files, number)

    def __contains__(self, file: str) -> bool:
        return file in self._holder_of

    def manifests(self) -> list[bytes]:
        """Read the manifests on this rank's share of the nodes."""
        found: list[Range] = []
        for number, files in self._listings.items():
            ranges = [
                (name, 0, np.zeros(size, np.uint8))
                for name, size in files.items()
                if name.endswith(".manifest")
            ]
            self._read(number, ranges)
            found += ranges
        return [data.tobytes() for _, _, data in found]

    def read(self, ranges: Sequence[Range]) -> None:
        by_holder: dict[int, list[Range]] = {}
        for wanted in ranges:
            by_holder.setdefault(self._holder_of[wanted[0]], []).append(wanted)
        for number, theirs in by_holder.items():
            self._read(number, theirs)

    def remove(self, unwanted: Callable[[str], bool]) -> None:
        """Delete files on this rank's share of the nodes. Every rank must call it."""
        for number, files in self._listings.items():
            if names := list(filter(unwanted, files)):
                with suppress(OSError):
                    self._holders[number].remove(self._folder, names)

    def _read(self, number: int, ranges: Sequence[Range]) -> None:
        with suppress(OSError):  # what did not arrive fails its hash
            self._holders[number].read(self._folder, ranges)
