"""The ranks of a Checkpointer, as one thread talks to them. Every wait has an end."""

from __future__ import annotations

import os
import pickle
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ..activity import note_transfer
from ..state.arrays import Bytes

if TYPE_CHECKING:
    from mpi4py import MPI

T = TypeVar("T")
GRACE_S = 3.0
"""How long abandoned work still waits for the other ranks, so that a last save can commit."""
_LONGEST_GAP_S = 2.0
"""A longer gap between two looks counts as this much: the job may have been suspended."""
_DATA, _ALARM = 1, 2
_unfinished: list[Any] = []
"""Requests that were given up on. MPI may still write to their buffers."""


class Abandoned(Exception):
    """Ends background work after `abandon()`, or when the program ends."""


class RankGroup:
    """With no communicator it is one rank, and never touches MPI."""

    def __init__(
        self, comm: MPI.Intracomm | None, timeout_s: float, abandoned: threading.Event
    ) -> None:
        self.rank, self.size = (0, 1) if comm is None else (comm.rank, comm.size)
        self.sent_bytes = 0
        self.abandoned = abandoned
        self.timeout_s = timeout_s
        self.allows_threads = True
        """Whether several threads may be in MPI at once."""
        self._intact = True
        if comm is not None and self.size > 1:
            from mpi4py import MPI

            self.allows_threads = MPI.Query_thread() == MPI.THREAD_MULTIPLE
            self._comm, request = comm.Idup()
            self._wait([request], "its first use")

    def free(self) -> None:
        if self.size > 1 and self._intact:
            self._intact = False
            self._comm.Free()

    def any(self, flags: Sequence[bool], what: str) -> list[bool]:
        """For each flag, whether some rank has set it."""
        if self.size == 1:
            return list(flags)
        counts = np.array(flags, np.int32)
        totals = np.empty_like(counts)
        self._wait([self._comm.Iallreduce(counts, totals)], what, keep=(counts, totals))
        return [total > 0 for total in totals.tolist()]

    def barrier(self, what: str) -> None:
        self.any([False], what)

    def allgather(self, value: T, what: str) -> list[T]:
        if self.size == 1:
            return [value]
        data = np.frombuffer(pickle.dumps(value), np.uint8)
        count, counts = np.array([len(data)]), np.empty(self.size, np.int64)
        self._wait([self._comm.Iallgather(count, counts)], what, keep=(count, counts))
        everything = np.empty(counts.sum(), np.uint8)
        request = self._comm.Iallgatherv(data, (everything, counts.tolist()))
        self._wait([request], what, keep=(data, everything))
        return [pickle.loads(part.data) for part in np.split(everything, counts.cumsum()[:-1])]

    def alltoall(self, values: list[list[T]], what: str) -> list[list[T]]:
        if self.size == 1:
            return values
        data = [np.frombuffer(pickle.dumps(v) if v else b"", np.uint8) for v in values]
        out, into = np.array([len(part) for part in data]), np.empty(self.size, np.int64)
        self._wait([self._comm.Ialltoall(out, into)], what, keep=(out, into))
        parts = [np.empty(count, np.uint8) for count in into]
        self.exchange(
            [(peer, part) for peer, part in enumerate(data) if len(part)],
            [(peer, part) for peer, part in enumerate(parts) if len(part)],
            what,
        )
        return [pickle.loads(part.data) if len(part) else [] for part in parts]

    def exchange(
        self, sends: list[tuple[int, Bytes]], receives: list[tuple[int, Bytes]], what: str
    ) -> None:
        """Two ranks must list the messages between them in the same order."""
        if not sends and not receives:
            return
        requests = [self._comm.Irecv(data, peer, _DATA) for peer, data in receives]
        requests += [self._comm.Isend(data, peer, _DATA) for peer, data in sends]
        self.sent_bytes += sum(len(data) for _, data in sends)
        self._wait(requests, what, keep=(sends, receives), bulk=True)
        note_transfer()

    def _wait(
        self, requests: list[MPI.Request], what: str, keep: object = None, bulk: bool = False
    ) -> None:
        from mpi4py import MPI

        now, waited, polls, doomed = time.monotonic(), 0.0, 0, float("inf")
        try:
            while not MPI.Request.Testall(requests):
                earlier, now, polls = now, time.monotonic(), polls + 1
                waited += min(now - earlier, _LONGEST_GAP_S)
                if self.abandoned.is_set() or not threading.main_thread().is_alive():
                    doomed = min(doomed, now + GRACE_S)
                if now > doomed:
                    raise Abandoned
                if waited > self.timeout_s:
                    raise TimeoutError(
                        f"Rank {self.rank} of a Checkpointer waited {self.timeout_s:g} s for the "
                        f"other ranks, in {what}. Every rank must make the same calls in the same "
                        "order. If a rank can be that slow, raise timeout=."
                    )
                if bulk and self.allows_threads and waited > 0.02 and waited > polls * 0.004:
                    self._block(requests)
                elif waited < (0.25 if bulk else 0.002):
                    os.sched_yield()
                else:
                    time.sleep(1e-4 if bulk else min(waited / 16, 0.005))
        except BaseException:
            self._intact = False
            _unfinished.append((requests, keep))
            raise

    def _block(self, requests: list[MPI.Request]) -> None:
        """Wait inside MPI, for a second at most.

        Beside a busy Python thread each poll costs a turn at the GIL, and moves next to nothing.
        """
        from mpi4py import MPI

        alarm = self._comm.Irecv(bytearray(), self.rank, _ALARM)
        finished = threading.Event()

        def ring() -> None:
            finished.wait(1.0)
            self._comm.Send(b"", self.rank, _ALARM)

        ringer = threading.Thread(target=ring, name="ranktide-checkpoint-alarm")
        ringer.start()
        try:
            while alarm and any(requests):
                MPI.Request.Waitsome([alarm, *requests])
        finally:
            finished.set()
            alarm.Wait()
            ringer.join()
