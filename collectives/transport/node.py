"""The level within a node: its shared buffers and its barrier."""

import mmap
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..acceleration import native
from .peer_watch import NOTE_BYTES, Kind, Note, PeerWatch
from .semaphore import SEMAPHORE_BYTES, SemaphoreBoard, rounds
from .topology import Topology

_HEADER_BYTES = 128  # A `struct header` of native/board.h.
# A chunk's result lives for at most this many steps of a pipeline.
_RESULT_SLOTS = 5


def largest_chunk(topology: Topology, chunk_bytes: int) -> int:
    """A compressed chunk holds more values, so that its messages keep the best size."""
    if len(topology.nodes) == 1:
        return chunk_bytes
    widest = max(map(len, topology.nodes))
    return chunk_bytes * max(1, min(4, 2**25 // widest // chunk_bytes))


class Layout:
    """Where things lie in a node's segment. Slots come first, each rank's two side by side."""

    def __init__(self, topology: Topology, chunk_bytes: int) -> None:
        ranks, domains = len(topology.local_ranks), len(topology.domains)
        # A reduce-scatter puts at least a cache line for every rank in one slot.
        self.slot_bytes = max(largest_chunk(topology, chunk_bytes), -(-topology.size // 64) * 4096)
        sizes = [
            2 * ranks * self.slot_bytes,
            2 * domains * self.slot_bytes * (domains > 1),
            _RESULT_SLOTS * self.slot_bytes,
            2 * ranks * _HEADER_BYTES,
            ranks * NOTE_BYTES,
            ranks * rounds(ranks) * SEMAPHORE_BYTES,
        ]
        spans = [slice(*span) for span in pairwise(accumulate(sizes, initial=0))]
        self.slots, self.partials, self.results, self.headers, self.notes, self.semaphores = spans
        self.bytes = sum(sizes)
        start, last = 2 * topology.local_rank * self.slot_bytes, topology.local_rank == ranks - 1
        self.own = slice(start, self.bytes if last else start + 2 * self.slot_bytes)


class Node:
    """One rank's view of the segment that it shares with its neighbours.

    Slots and partial sums come in pairs. Those asked for before a barrier are written before it,
    and may be read until the next one.
    """

    def __init__(
        self,
        memory: mmap.mmap,
        layout: Layout,
        topology: Topology,
        watch: PeerWatch,
        use_native: bool,
    ) -> None:
        self._topology = topology
        self._watch = watch
        me, count = topology.local_rank, len(topology.local_ranks)
        data = np.frombuffer(memory, np.uint8)
        self._slots = data[layout.slots].reshape(count, 2, layout.slot_bytes)
        self._partials = data[layout.partials].reshape(-1, 2, layout.slot_bytes)
        self._results = data[layout.results].reshape(_RESULT_SLOTS, layout.slot_bytes)
        self._headers = data[layout.headers].view(np.uint64).reshape(count, 2, -1)
        self._notes = data[layout.notes].reshape(count, NOTE_BYTES)
        self._note_kinds = self._notes.view(np.int64)[:, 0]
        self.board: native.Board | SemaphoreBoard
        if use_native:
            self.board = native.Board(self._headers, self._slots, me, count, self._nap)
        else:
            self.board = SemaphoreBoard(memory, layout.semaphores.start, self._headers, me)

    def slots(self, dtype: np.dtype[Any], length: int) -> NDArray[Any]:
        """A row for each rank of the node."""
        return self._slots[:, ~self.board.barriers & 1, : length * dtype.itemsize].view(dtype)

    def partials(self, dtype: np.dtype[Any], length: int) -> NDArray[Any]:
        """A row for each NUMA domain."""
        return self._partials[:, ~self.board.barriers & 1, : length * dtype.itemsize].view(dtype)

    def result(self, chunk: int, dtype: np.dtype[Any], length: int) -> NDArray[Any]:
        return self._results[chunk % _RESULT_SLOTS, : length * dtype.itemsize].view(dtype)

    def barrier(self, moving_messages: bool = False, bulk: bool = False) -> None:
        """What any rank wrote before it, all can read after it."""
        self.board.arrive()
        ready = self._ready_or_move if moving_messages else self.board.ready
        self._watch.until(ready, self._late, bulk)

    def tell(self, note: Note) -> None:
        self._notes[self._topology.local_rank] = np.frombuffer(note.pack(), np.uint8)

    def listen(self, call: int) -> None:
        # numpy inspects an enum through Python code, and would swallow a Ctrl-C raised in there.
        for position in np.flatnonzero(self._note_kinds >= int(Kind.LEFT)):
            Note.unpack(self._notes[position].tobytes()).raise_if_absent_from(call)

    def release(self) -> None:
        del self.board  # It refers back to this object, in a cycle that Python cannot see.

    def _ready_or_move(self) -> bool:
        if self.board.ready():
            return True
        self._watch.progress()
        return False

    def _nap(self, waited_s: float) -> None:
        self._watch.nap(waited_s, self._late)

    def _late(self) -> str:
        culprits, others = [], []
        for position in np.flatnonzero(self._headers[:, :, 0].max(axis=1) < self.board.barriers):
            note = Note.unpack(self._notes[position].tobytes())
            if note.kind == Kind.HELD_UP and note.call == self.board.calls:
                others.append(note.text)
            else:
                culprits.append(self._topology.local_ranks[position])
        if culprits or others:
            return self._topology.describe(culprits) or others[0]
        # Semaphores pass on arrivals, so a rank that stops inside a barrier holds up the rest.
        return "" if self.board.ready() else "a rank that has stopped on this node"
