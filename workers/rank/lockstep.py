"""Keeps the ranks of a gang on the same call."""

import os
import time
from array import array
from collections.abc import Callable
from typing import Any


class Lockstep:
    """Constructing it initialises MPI."""

    def __init__(self) -> None:
        from mpi4py import MPI

        self._mpi = MPI
        self.world = MPI.COMM_WORLD
        # Our own messages must not meet a task's.
        self.own = self.world.Dup()
        self._status = MPI.Status()

    def agree(self, flag: bool) -> bool:
        """Wait for every rank, and tell whether any of them passed true."""
        return bool(self.largest(flag))

    def largest(self, number: int, meanwhile: Callable[[], None] | None = None) -> int:
        """Wait for every rank, and give the largest number that any of them passed."""
        numbers = array("i", [number])
        request = self.own.Iallreduce(self._mpi.IN_PLACE, numbers, self._mpi.MAX)
        tries = 0
        # MPI's own wait spins, and would take the core from a rank that still works.
        while not request.Test():
            if meanwhile:
                meanwhile()
            tries += 1
            if tries < 200:
                os.sched_yield()
            else:
                time.sleep(min(tries * 2e-7, 0.005))
        return numbers[0]

    def gather(self, value: Any) -> list[Any]:
        """Rank 0 gets every rank's value. It spins, so the ranks should have met just before."""
        return self.own.gather(value) or []

    def discard_strays(self) -> None:
        """Drop messages that a task sent and never received, or the next task would get them."""
        status = self._status
        while message := self.world.Improbe(status=status):
            message.Recv([bytearray(status.Get_count(self._mpi.BYTE)), self._mpi.BYTE])
