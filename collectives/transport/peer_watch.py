"""Waiting for other ranks: it ends at the timeout, or as soon as one of them has left."""

import os
import struct
import time
import zlib
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple, Protocol

from ..errors import CollectiveTimeout, RankLeft
from ..waiting import LONGEST_GAP_S, nap_length, timed_out

_NOTE = struct.Struct("=qq1004s")
NOTE_BYTES = _NOTE.size + 4
_SPINS = 16
_YIELD_S = 1e-3
# Other chunks are in flight during such a wait, so a nap costs little, and frees the core.
_YIELD_IN_BULK_S = 30e-6
_PATIENT_NAP_S = 150e-6
_LOOK_AROUND_S = 0.01


class Kind(IntEnum):
    NOTHING = 0
    HELD_UP = 1  # The text names whom the writer is waiting for.
    LEFT = 2  # The text is the error that others should raise.
    TIMED_OUT = 3


class Note(NamedTuple):
    """What a rank tells the others about itself.

    Neighbours read it from shared memory with no lock or fence, so it ends in a checksum. On Arm
    they could otherwise see a new kind beside an old call, and take a clean end for an early one.
    """

    kind: int
    call: int  # The collective that it is held up in, or the first that it will not finish.
    text: str

    def pack(self) -> bytes:
        body = _NOTE.pack(self.kind, self.call, self.text.encode(errors="replace"))
        return body + _checksum(body)

    @classmethod
    def unpack(cls, data: bytes) -> "Note":
        body, checksum = data[: _NOTE.size], data[_NOTE.size :]
        if checksum != _checksum(body):
            return cls(Kind.NOTHING, 0, "")
        kind, call, text = _NOTE.unpack(body)
        return cls(kind, call, text.rstrip(b"\0").decode(errors="replace"))

    def raise_if_absent_from(self, call: int) -> None:
        if self.kind >= Kind.LEFT and self.call <= call:
            raise (RankLeft if self.kind == Kind.LEFT else CollectiveTimeout)(self.text)


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4)


class Peers(Protocol):
    """Ranks that this one exchanges notes with: its neighbours, or its partners on other nodes."""

    def tell(self, note: Note) -> None: ...
    def listen(self, call: int) -> None: ...


class PeerWatch:
    """A rank that waits long says for whom, so a timeout names the cause and not a go-between."""

    def __init__(self, timeout_s: float, progress: Callable[[], object]) -> None:
        self.timeout_s = timeout_s
        self.progress = progress
        self.audiences: list[Peers] = []
        self.current_call: Callable[[], int] = int
        self.patient = False
        """Whether the caller is computing meanwhile, so that waits must leave it the core."""
        self.cancelled = False
        self.waited_s = 0.0
        """In all the waits that were long enough for a nap."""
        self._elapsed_s = self._counted_s = 0.0  # of the current wait
        self._told: Note | None = None

    def until(self, ready: Callable[[], bool], late: Callable[[], str], bulk: bool = False) -> None:
        for _ in range(1 if bulk else _SPINS):
            if ready():
                return
        start = time.monotonic()
        while not ready():
            waited_s = time.monotonic() - start
            if waited_s < (_YIELD_IN_BULK_S if bulk else _YIELD_S) and not self.patient:
                os.sched_yield()
            else:
                self.nap(waited_s, late)

    def nap(self, elapsed_s: float, late: Callable[[], str]) -> None:
        if elapsed_s < self._elapsed_s:  # another wait has begun
            self._elapsed_s = self._counted_s = 0.0
        more_s, self._elapsed_s = min(elapsed_s - self._elapsed_s, LONGEST_GAP_S), elapsed_s
        self.waited_s += more_s
        waited_s = self._counted_s = self._counted_s + more_s
        # A late rank may be waiting for a message of the caller's that only MPI calls can move.
        self.progress()
        if waited_s > min(_LOOK_AROUND_S, self.timeout_s):
            self._look_around(waited_s, late)
        time.sleep(max(nap_length(waited_s), _PATIENT_NAP_S if self.patient else 0))

    def tell(self, note: Note) -> None:
        if note != self._told:
            self._told = note
            for audience in self.audiences:
                audience.tell(note)

    def _look_around(self, waited_s: float, late: Callable[[], str]) -> None:
        if self.cancelled:
            raise RuntimeError("The Communicator was closed before this collective finished.")
        call = self.current_call()
        for audience in self.audiences:
            audience.listen(call)
        # With nobody to name, the wait is just ending.
        if waited_s > self.timeout_s / 4 and (culprits := late()):
            if waited_s > self.timeout_s:
                raise timed_out(self.timeout_s, culprits)
            self.tell(Note(Kind.HELD_UP, call, culprits))
