"""Small notes from each rank of a call to the next, which nobody waits for."""

import threading
from array import array
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .lockstep import Lockstep


class MpiRing:
    def __init__(self, lockstep: "Lockstep", ticket: int) -> None:
        self._lockstep, self._comm, self._ticket = lockstep, lockstep.own, ticket

    def tell_next(self, subject: int, number: int) -> None:
        if _may_use_mpi():
            note = array("q", [self._ticket, subject, number])
            self._comm.Send(note, (self._comm.rank + 1) % self._comm.size)

    def hear_previous(self) -> dict[int, int]:
        heard, note = {}, array("q", [0, 0, 0])
        while _may_use_mpi() and (message := self._comm.Improbe()):
            message.Recv(note)
            if note[0] == self._ticket:  # an earlier call's last notes may have come late
                heard[note[1]] = note[2]
        return heard

    def wait_for_all(self, meanwhile: Callable[[], None]) -> None:
        self._lockstep.largest(0, meanwhile)


def _may_use_mpi() -> bool:
    """Not every MPI library allows other threads to."""
    return threading.current_thread() is threading.main_thread()
