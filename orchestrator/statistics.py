"""A ready reader task: the statistics of an ensemble, with none of its samples stored."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ranktide.workers.task_context import context

from .task import task

if TYPE_CHECKING:
    from mpi4py import MPI

    from ranktide.streams.moments import Moments, Summary
    from ranktide.streams.reader import Reader

# Enough to share a step's cost among small samples, and little enough to stay in the cache.
_BATCH_BYTES = 256 << 10


@task
def statistics(samples: Reader, *, save_every: int | str | None = None) -> dict[str, Summary]:
    """Each field's count, mean, variance, minimum and maximum over the members, at each index.

    `save_every` is the `every` of its checkpoints, such as "5m".
    """
    from ranktide.streams.moments import Moments
    from ranktide.streams.reader import batcher_of

    ctx = context()
    checkpoints, moments = ctx.checkpoints, Moments(ctx.rank, ctx.size)
    checkpoints.configure(every=save_every)
    state = {"samples": samples, "moments": moments}
    step = checkpoints.restore(state) or 0

    def save_if_due() -> None:
        if checkpoints.due():
            checkpoints.save(step, state)

    samples.on_stop(save_if_due)
    for batch in batcher_of(samples).drain(_BATCH_BYTES):
        if batch is not None:
            moments.add(batch)
        step += 1
        save_if_due()
    if ctx.size > 1:
        _merge_onto_rank_0(moments, ctx.comm)
    return moments.finish() if ctx.rank == 0 else {}


def _merge_onto_rank_0(moments: Moments, world: MPI.Intracomm) -> None:
    """Up a tree, so that no rank holds more than two ranks' arrays."""
    from mpi4py.util import pkl5

    comm, span = pkl5.Intracomm(world), 1  # it sends arrays of any size, with no copy
    while span < comm.size:
        if comm.rank & span:
            comm.send(moments.checkpoint_part(), comm.rank - span)
            return
        if comm.rank + span < comm.size:
            moments.merge(comm.recv(source=comm.rank + span))
        span *= 2
