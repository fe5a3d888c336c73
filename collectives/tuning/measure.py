"""Timing collectives beside the MPI library's, and choosing between them. Every rank takes part."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..communicator import Communicator, session_of
from .selection import CHUNK_CHOICES, COLLECTIVES, Tuning, built_in, key_for

if TYPE_CHECKING:
    from mpi4py import MPI

Work = Callable[[], object]
_MOST_REPEATS = 2000
# Noise must not flip a choice, because the choice decides the order of sums.
_CLEAR_WIN = 0.9
_FEWEST_BYTES_TO_TUNE_CHUNKS = 2**22


class CallTiming(NamedTuple):
    collective: str
    nbytes: int  # As NCCL's tests count them: those of the larger of a rank's two arrays.
    input_bytes: int
    own_s: float
    through_library_s: float  # The library's collective, behind our checks and timeout.
    library_s: float

    @property
    def library_wins(self) -> bool:
        return self.through_library_s < _CLEAR_WIN * self.own_s

    @property
    def chosen_s(self) -> float:
        return self.through_library_s if self.library_wins else self.own_s


def bus_bandwidth(collective: str, nbytes: int, seconds: float, ranks: int) -> float:
    """Bytes a second, scaled as in NCCL's tests so that the figure compares with a link's."""
    factor = {"allreduce": 2 * (ranks - 1) / ranks, "broadcast": 1}
    return nbytes / seconds * factor.get(collective, (ranks - 1) / ranks)


def latencies(
    mpi: MPI.Intracomm,
    contenders: Mapping[str, Work],
    rounds: int = 5,
    round_s: float = 0.005,
    barrier: Work | None = None,
) -> dict[str, float]:
    """Seconds a call, as in the OSU benchmarks: the mean over calls and ranks, after a warm-up.

    The contenders take turns, and each figure is the median of its rounds.
    """
    align = barrier or mpi.Barrier

    def timed(work: Work, repeats: int) -> float:
        align()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        elapsed_s = time.perf_counter() - start
        align()
        return float(mpi.allreduce(elapsed_s)) / mpi.size / repeats

    repeats = {}
    for name, work in contenders.items():
        once_s = timed(work, 1)
        if once_s < 10 * round_s:
            once_s = timed(work, 3)
        repeats[name] = max(1, min(_MOST_REPEATS, int(round_s / once_s)))
    # Equal counts, so that the cost of starting weighs the same on all.
    most = max(repeats.values())
    repeats = {name: min(most, 4 * count) for name, count in repeats.items()}
    samples = [
        {name: timed(work, repeats[name]) for name, work in contenders.items()}
        for _ in range(rounds)
    ]
    return {name: statistics.median(sample[name] for sample in samples) for name in contenders}


def buffers(collective: str, nbytes: int, ranks: int) -> tuple[Any, Any]:
    """float32 input and output. Not zeros, which some processors store faster."""
    row = max(1, nbytes // 4 // ranks)
    shapes = {
        "allgather": ((row,), (ranks, row)),
        "reduce_scatter": ((ranks, row), (row,)),
        "alltoall": ((ranks, row), (ranks, row)),
    }
    if collective not in shapes:
        return (both := np.ones(nbytes // 4, np.float32)), both
    x, out = (np.ones(shape, np.float32) for shape in shapes[collective])
    return x, out


def own_call(comm: Communicator, collective: str, x: Any, out: Any) -> Work:
    method = getattr(comm, collective)
    return partial(method, x) if x is out else partial(method, x, out=out)


def library_call(mpi: MPI.Intracomm, collective: str, x: Any, out: Any) -> Work:
    from mpi4py import MPI

    return {
        "allreduce": partial(mpi.Allreduce, MPI.IN_PLACE, x),
        "broadcast": partial(mpi.Bcast, x),
        "allgather": partial(mpi.Allgather, x, out),
        "reduce_scatter": partial(mpi.Reduce_scatter_block, x, out),
        "alltoall": partial(mpi.Alltoall, x, out),
    }[collective]


class Tuner:
    """Times the collectives on the ranks of `mpi`, ignoring any table that was saved before."""

    def __init__(self, mpi: MPI.Intracomm, largest_bytes: int) -> None:
        self._mpi = mpi
        self.sizes = [8 * 8**power for power in range(12) if 8 * 8**power < largest_bytes]
        self.sizes.append(largest_bytes)
        with Communicator(mpi, _selection=Tuning(CHUNK_CHOICES[0])) as comm:
            planner = session_of(comm).planner
        self.key = key_for(planner.topology, planner.native)
        self.chunk_bytes = built_in(planner.topology).chunk_bytes
        pipelined = len(planner.topology.nodes) > 1 or not planner.native
        if pipelined and largest_bytes >= _FEWEST_BYTES_TO_TUNE_CHUNKS:
            self.chunk_bytes = self._best_chunk(largest_bytes)

    def rows(self) -> Iterator[CallTiming]:
        mpi, always = self._mpi, {name: [(0, 2**62)] for name in COLLECTIVES}
        with (
            Communicator(mpi, _selection=Tuning(self.chunk_bytes)) as own,
            Communicator(mpi, _selection=Tuning(self.chunk_bytes, always)) as through,
        ):
            for collective in COLLECTIVES:
                for size in self.sizes:
                    x, out = buffers(collective, size, mpi.size)
                    contenders = {
                        "own": own_call(own, collective, x, out),
                        "through": own_call(through, collective, x, out),
                        "library": library_call(mpi, collective, x, out),
                    }
                    times = latencies(mpi, contenders, barrier=own.barrier)
                    yield CallTiming(
                        collective, max(x.nbytes, out.nbytes), x.nbytes, *times.values()
                    )

    def selection(self, rows: Sequence[CallTiming]) -> Tuning:
        """Choose from the timings, each of which stands for sizes within a factor of three."""
        library: dict[str, list[tuple[int, int]]] = {}
        for row in rows:
            if row.library_wins:
                span = (row.input_bytes // 3, row.input_bytes * 3)
                library.setdefault(row.collective, []).append(span)
        return Tuning(self.chunk_bytes, library)

    def _best_chunk(self, nbytes: int) -> int:
        x, _ = buffers("allreduce", nbytes, self._mpi.size)
        times = {}
        for chunk in CHUNK_CHOICES:
            if chunk <= max(nbytes // 4, self.chunk_bytes) and chunk <= 4 * self.chunk_bytes:
                with Communicator(self._mpi, _selection=Tuning(chunk)) as comm:
                    work = {"": partial(comm.allreduce, x)}
                    times[chunk] = latencies(self._mpi, work, 3, barrier=comm.barrier)[""]
        best = min(times, key=times.__getitem__)
        return best if times[best] < _CLEAR_WIN * times[self.chunk_bytes] else self.chunk_bytes
