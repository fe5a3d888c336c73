"""Checkpoint memory on nodes where the program has no rank, read through whoever holds it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

import numpy as np

from ..ranks.group import CheckpointGroup
from ..state.arrays import Bytes

Range = tuple[str, int, Bytes]
"""A file, a position in it, and the buffer to fill from there."""


class Holder(Protocol):
    """One node's memory. Each call has a deadline, and raises OSError if the node fails it.

    Nothing that it gives is trusted until its hash has been checked.
    """

    def files(self, folder: str) -> dict[str, int]:
        """Names and sizes."""

    def read(self, folder: str, ranges: Sequence[Range]) -> None:
        """A range that the node lacks is left as it was."""

    def remove(self, folder: str, files: Sequence[str]) -> None: ...


class RemoteNodes:
    """What the holders have of one folder. Making one is collective, given the same holders."""

    def __init__(self, team: CheckpointGroup, holders: Sequence[Holder], folder: str) -> None:
        self._holders, self._folder = holders, folder
        self._in_charge: dict[int, dict[str, int]] = {}
        self._holder_of: dict[str, int] = {}
        self.failures: list[str] = []
        if not holders:
            return
        failures = []
        for number in range(team.rank, len(holders), team.size):
            try:
                self._in_charge[number] = holders[number].files(folder)
            except OSError as error:
                failures.append(str(error))
        for listings, failed in team.allgather((self._in_charge, failures), "restore()"):
            self.failures += failed
            for number, files in listings.items():
                self._holder_of |= dict.fromkeys(files, number)

    def __contains__(self, file: str) -> bool:
        return file in self._holder_of

    def manifests(self) -> list[bytes]:
        """From the holders that this rank is in charge of."""
        found: list[Range] = []
        for number, files in self._in_charge.items():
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
        """Every rank must call it, and deletes on the holders that it is in charge of."""
        for number, files in self._in_charge.items():
            if names := list(filter(unwanted, files)):
                with suppress(OSError):
                    self._holders[number].remove(self._folder, names)

    def _read(self, number: int, ranges: Sequence[Range]) -> None:
        with suppress(OSError):  # what did not arrive fails its hash
            self._holders[number].read(self._folder, ranges)
