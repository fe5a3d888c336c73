"""The controller's side of `Run.dask`: it keeps a worker on each borrowed slot."""

import threading
import time

from ..control.calls.call import Stage
from ..control.calls.failure import CallFailure
from ..control.calls.internal_calls import RESTARTS, InternalCall, InternalCallSpec
from ..control.calls.table import CallTable
from .worker import Terms

PATIENCE_S = 3
"""How long the run's own tasks stand still before Dask gives way."""
STEADY_S = 120
"""A worker that lasted this long starts its slot's count of deaths again."""


class Slot(InternalCall):
    def __init__(self, book: CallTable, post: InternalCallSpec, loan: "DaskWorkers") -> None:
        super().__init__(book, post)
        self.wanted = True
        self.given_up = False
        self._loan = loan
        self._started_at = 0.0

    @property
    def running(self) -> bool:
        return self.call is not None and self.call.stage is Stage.DISPATCHED

    def settle(self) -> None:
        """Start or stop its worker, as is wanted."""
        if not self.wanted or self._loan.ending:
            self._stop()
        elif self.call is None and not self.given_up:
            self._started_at = time.monotonic()
            self._start(self._loan.terms)
        self._loan.note_change()

    def succeeded(self) -> None:
        self.lost(CallFailure(RuntimeError("A Dask worker was closed, or lost its scheduler.")))

    def interrupted(self) -> None:
        self.call = None
        self.settle()

    def failed(self, flaw: CallFailure) -> None:
        self.lost(flaw)

    def lost(self, flaw: CallFailure) -> None:
        steady = time.monotonic() - self._started_at > STEADY_S
        self._losses = 1 if steady else self._losses + 1
        self.given_up = self._losses > RESTARTS
        self._loan.last_flaw = flaw
        self.interrupted()


class DaskWorkers:
    """Other threads only read its attributes, and post its methods."""

    def __init__(self, posts: list[InternalCallSpec], terms: Terms) -> None:
        self.terms = terms
        self.ending = False
        self.returned = threading.Event()
        self.last_flaw: CallFailure | None = None
        self._posts = posts
        self._slots: list[Slot] = []
        self._moving_at = time.monotonic()

    @property
    def exhausted(self) -> bool:
        return bool(self._slots) and all(slot.given_up for slot in self._slots)

    @property
    def holds_slots(self) -> bool:
        return any(slot.running for slot in self._slots)

    def begin(self, book: CallTable) -> None:
        self._slots = [Slot(book, post, self) for post in self._posts]
        self._settle()

    def end(self, book: CallTable) -> None:
        self.ending = True
        self._settle()

    def note_change(self) -> None:
        if self.ending and not any(slot.call for slot in self._slots):
            self.returned.set()

    def tick(self, book: CallTable) -> None:
        """Give way to tasks that could otherwise never start, as the workflow may wait for one."""
        dispatcher, now = book.dispatcher, time.monotonic()
        blocked = next((call for call in dispatcher.queued.values() if not call.plan.servant), None)
        if blocked is None or any(
            gang.ending or (gang.head and not gang.head.plan.servant and gang.blocked_on is None)
            for gang in dispatcher.gangs.values()
        ):
            self._moving_at = now
        if blocked is None:
            for slot in self._slots:
                slot.wanted = True
        elif now - self._moving_at > PATIENCE_S and self.holds_slots:
            self._moving_at, shape = now, blocked.plan.demand.shape
            book.notice(f"Dask gives way to {blocked.plan.name}, and gets the slots back later.")
            running = [slot for slot in self._slots if slot.running]
            kept = set(running[: max(0, len(running) - shape.ranks * shape.cpus)])
            for slot in self._slots:
                slot.wanted = slot in kept
        self._settle()

    def _settle(self) -> None:
        for slot in self._slots:
            slot.settle()
