"""The MPI library's own collectives, in their non-blocking forms, which can time out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from .calls import CollectiveCall

if TYPE_CHECKING:
    from mpi4py import MPI


def start(
    mpi: MPI.Intracomm, call: CollectiveCall, x: NDArray[Any], out: NDArray[Any]
) -> MPI.Request:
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
