"""The ranks of one member, as its writers see them."""

import threading
from array import array
from collections.abc import Callable
from typing import TYPE_CHECKING

from ranktide.common.mpi_ranks import RankGroup

if TYPE_CHECKING:
    from mpi4py import MPI


class WriterRanks(RankGroup):
    """Besides the collectives, each rank can tell the next a count without waiting for it."""

    def __init__(
        self,
        comm: "MPI.Comm | None" = None,
        ticket: int = 0,
        cut_short: Callable[[], bool] = lambda: False,
        address: str = "127.0.0.1",
    ) -> None:
        """`comm` is the runtime's private communicator, which outlasts the call with `ticket`."""
        super().__init__(comm, duplicate=False)
        #: Whether the task has returned only because it was told to stop, and so will run again.
        self.cut_short = cut_short
        #: An IP address of this node that the member's programs can reach.
        self.address = address
        self._ticket = ticket

    def tell_next(self, subject: int, count: int) -> None:
        if self.comm is not None and _may_use_mpi():
            self.comm.Send(array("q", [self._ticket, subject, count]), (self.rank + 1) % self.size)

    def hear_previous(self) -> dict[int, int]:
        """The previous rank's latest count on each subject that has come since the last call."""
        heard, note = {}, array("q", [0, 0, 0])
        while self.comm is not None and _may_use_mpi() and (message := self.comm.Improbe()):
            message.Recv(note)
            if note[0] == self._ticket:  # an earlier call's last notes may have come late
                heard[note[1]] = note[2]
        return heard


def _may_use_mpi() -> bool:
    """Not every MPI library allows calls from other threads than the main one."""
    return threading.current_thread() is threading.main_thread()
