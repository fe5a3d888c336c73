"""Runs collectives. Each first compares the ranks' calls, and changes nothing if they differ."""

from __future__ import annotations

import math
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..discovery import Discovery, share_memory
from ..errors import CollectiveMismatch, CollectiveTimeout, RankLeft
from ..transport.network import Network
from ..transport.node import Node
from ..transport.peer_watch import Kind, Note, PeerWatch
from ..transport.semaphore import SemaphoreBoard
from .call_check import Agreement, free_closed
from .calls import SMALL_BYTES, CollectiveCall, Route
from .pipeline import Pipeline
from .reduction import store

if TYPE_CHECKING:
    from mpi4py import MPI

_BYTE = np.dtype(np.uint8)
_MOST_TEXT_BYTES = 256
_PAGE_BYTES = 4096


class Hierarchy:
    def __init__(self, mpi: MPI.Intracomm, found: Discovery, timeout_s: float) -> None:
        self.topology = topology = found.topology
        self.watch = PeerWatch(timeout_s, mpi.Iprobe, self.current_call)
        self._mpi = mpi
        self._calls = 0  # Only for a rank with no neighbours; otherwise the board counts.
        self._node, self._agreement, self.native_board = None, None, None
        if found.memory is not None:
            self._node = Node(found.memory, found.layout, topology, self.watch, found.native)
            self.watch.audiences.append(self._node)
            if len(topology.nodes) == 1 and not isinstance(self._node.board, SemaphoreBoard):
                self.native_board = self._node.board
        if len(topology.nodes) > 1 and topology.local_rank == 0:
            self._agreement = Agreement(mpi, topology, self.watch)
            self.watch.audiences.append(self._agreement)
        self._network = Network(mpi, topology, self.watch)
        self._pipeline = Pipeline(topology, self._node, self._network, found.selection.chunk_bytes)

    def run(
        self,
        call: CollectiveCall,
        x: NDArray[Any],
        out: NDArray[Any],
        residual: NDArray[Any] | None,
    ) -> bool:
        """Take contiguous `x` to `out`, and tell whether the ranks made the same call."""
        if call.route is Route.NATIVE:
            assert self.native_board is not None
            return self.native_board.run(call.order, x, out)
        if call.route is Route.SMALL:
            return self.agree(call, x)
        if not self.agree(call):
            return False
        if self.topology.size == 1:
            if out is not x:
                out[...] = x.reshape(out.shape)
        elif x.nbytes:
            self._move(call, x.reshape(-1), out.reshape(-1), residual)
        return True

    def agree(self, call: CollectiveCall, values: NDArray[Any] | None = None) -> bool:
        """A barrier that gives every rank the same verdict, and reduces small `values` in place."""
        if self._node is not None:
            return self._agree_through_node(self._node, call, values)
        self._calls += 1
        if (agreement := self._agreement) is None:
            return True
        if values is None or (reduction := call.reduction) is None:
            return agreement.exchange(call, True, *agreement.prepare(_BYTE, (0,)))
        total, message, steps = agreement.prepare(reduction.dtype, values.shape or (1,))
        total[...] = values
        if not agreement.exchange(call, True, total, message, steps):
            return False
        if reduction.divisor != 1:
            reduction.conclude(total)
        store(values, total if values.ndim else total[0, ...])
        return True

    def explain(self, text: str) -> CollectiveMismatch:
        """Once a call has been found to differ, every rank must come here."""
        own = np.array([text.encode("ascii", "backslashreplace")], f"S{_MOST_TEXT_BYTES}")
        texts = np.empty(self.topology.size, own.dtype)
        self._network.complete(self._mpi.Iallgather(own.view(_BYTE), texts.view(_BYTE)))
        callers: dict[str, list[int]] = {}
        for rank, theirs in enumerate(texts.tolist()):
            callers.setdefault(theirs.decode(), []).append(rank)
        calls = "; ".join(
            f"{self.topology.describe(ranks)} called {call}" for call, ranks in callers.items()
        )
        return CollectiveMismatch(
            f"The ranks disagree on collective number {self.current_call()}: {calls}. Every "
            "rank must make the same calls in the same order, with equal shapes and dtypes."
        )

    def shared_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any] | None:
        """This rank's row of a new segment. None if that would not be faster, or has no room."""
        board, me = self.native_board, self.topology.local_rank
        stride = -(-math.prod(shape) * dtype.itemsize // _PAGE_BYTES) * _PAGE_BYTES
        if board is None or not stride:
            return None
        own = slice(me * stride, (me + 1) * stride)
        size = stride * self.topology.size
        memory, causes = share_memory(self._mpi, self.topology, size, own, self.watch.timeout_s)
        if memory is None or any(causes):
            return None
        row = np.frombuffer(memory, _BYTE)[own]
        board.add_region(board.calls, row)
        weakref.finalize(memory, _drop_region, weakref.ref(self), board.calls).atexit = False
        return np.ndarray(shape, dtype, row)

    def leave(self, error: BaseException | None = None) -> None:
        """Spare the others the timeout if they wait for this rank, and free what can be freed."""
        from mpi4py import MPI

        usable = not MPI.Is_finalized()
        if not usable and self._agreement is not None:
            self.watch.audiences.remove(self._agreement)
        self.watch.tell(self._farewell(error))
        self._network.abandon()
        if usable:
            # After an error, messages of the broken call may still be on their way.
            if self._agreement is not None:
                self._agreement.close(free=error is None)
            elif error is None:
                self._mpi.Free()
            free_closed()
        if self._node is not None:
            self._node.release()
        self.watch.close()
        self._node = self.native_board = None
        del self._pipeline

    def _farewell(self, error: BaseException | None) -> Note:
        call = self.current_call()
        if isinstance(error, CollectiveTimeout):
            kind = Kind.LEFT if isinstance(error, RankLeft) else Kind.TIMED_OUT
            return Note(kind, call, str(error))
        when = f"after {call} collectives"
        if error is not None:
            when = f"in collective number {call}, on {type(error).__name__}"
        text = (
            f"The Communicator was closed by {self.topology.describe([self.topology.rank])} "
            f"{when}, while other ranks went on. Every rank must make the same collective calls "
            "in the same order."
        )
        return Note(Kind.LEFT, call + (error is None), text)

    def current_call(self) -> int:
        return self._calls if self._node is None else self._node.board.calls

    def _agree_through_node(
        self, node: Node, call: CollectiveCall, values: NDArray[Any] | None
    ) -> bool:
        reduction = None if values is None else call.reduction
        dtype, length = _BYTE, 0
        if values is not None and reduction:
            values, dtype, length = values.reshape(-1), reduction.dtype, values.size
            staged = node.slots(dtype, length)
            staged[self.topology.local_rank] = values
        node.board.sign(call.digest)
        node.barrier()
        agreed = node.board.agreed()
        if len(self.topology.nodes) == 1:
            total = np.empty(length, dtype)
            if agreed and reduction:
                reduction.combine(list(staged), total)
        else:
            # The node's first rank speaks for it, and leaves the answer in its own slot.
            answer = node.slots(_BYTE, SMALL_BYTES + 1)[0]
            total = np.ndarray(length, dtype, answer)
            if self._agreement is not None:
                travelling, message, steps = self._agreement.prepare(dtype, (length,))
                if agreed and reduction:
                    reduction.combine(list(staged), travelling)
                answer[-1] = self._agreement.exchange(call, agreed, travelling, message, steps)
                total[...] = travelling
            node.barrier()
            agreed = bool(answer[-1])
        if agreed and reduction and values is not None:
            if reduction.divisor != 1:
                reduction.conclude(total := total.copy())
            store(values, total)
        return agreed

    def _move(
        self,
        call: CollectiveCall,
        x: NDArray[Any],
        out: NDArray[Any],
        residual: NDArray[Any] | None,
    ) -> None:
        pipeline, size = self._pipeline, self.topology.size
        if call.reduction is None:
            x, out = x.view(_BYTE), out.view(_BYTE)
        if call.route is Route.LIBRARY:
            self._network.complete(_start_in_library(self._mpi, call, x, out), x, out)
            if call.reduction:
                call.reduction.conclude(out)
        elif call.collective == "allreduce":
            pipeline.allreduce(call, x, residual)
            if residual is not None and not np.isfinite(x).all():
                residual[...] = 0  # Callers skip such a step, so none of it may reach the next.
        elif call.reduction is not None:
            pipeline.reduce_scatter(call.reduction, x.reshape(size, -1), out)
        elif call.collective == "broadcast":
            pipeline.broadcast(x, call.root)
        elif call.collective == "allgather":
            pipeline.allgather(x, out.reshape(size, -1))
        else:
            pipeline.alltoall(x.reshape(size, -1), out.reshape(size, -1))


def _start_in_library(
    mpi: MPI.Intracomm, call: CollectiveCall, x: NDArray[Any], out: NDArray[Any]
) -> MPI.Request:
    """Begin the MPI library's own collective, in its non-blocking form, which can time out."""
    from mpi4py.MPI import BYTE, IN_PLACE

    match call.collective:
        case "allreduce":
            return mpi.Iallreduce(IN_PLACE, out)
        case "reduce_scatter":
            return mpi.Ireduce_scatter_block(x, out)
        case "broadcast":
            return mpi.Ibcast((x, BYTE), call.root)
        case "allgather":
            return mpi.Iallgather((x, BYTE), (out, BYTE))
        case _:
            return mpi.Ialltoall((x, BYTE), (out, BYTE))


def _drop_region(owner: weakref.ref[Hierarchy], number: int) -> None:
    if (hierarchy := owner()) and hierarchy.native_board:
        hierarchy.native_board.drop_region(number)
