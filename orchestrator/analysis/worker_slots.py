"""The controller's side of `Run.dask`: it keeps a worker on each borrowed slot."""

import threading
import time
from dataclasses import dataclass
from functools import partial

from ..control.calls.call import Stage
from ..control.calls.failure import AttemptEnd, CallFailure
from ..control.calls.internal_calls import InternalCall, InternalCallSpec
from ..control.state import ControlState
from ..control.streams.consumer import INTERNAL_RESTARTS
from .worker import DaskSettings

PATIENCE_S = 3
"""How long the run's own tasks stand still before Dask gives way."""
STEADY_S = 120
"""A worker that lasted this long starts its slot's count of deaths again."""


@dataclass(eq=False)
class _WorkerSlot:
    worker: InternalCall
    wanted: bool = True
    deaths: int = 0
    started_at: float = 0.0

    @property
    def running(self) -> bool:
        call = self.worker.call
        return call is not None and call.stage is Stage.DISPATCHED


class DaskWorkers:
    """Other threads post its methods, and read only its public attributes."""

    def __init__(self, specs: list[InternalCallSpec], settings: DaskSettings) -> None:
        self.returned = threading.Event()
        self.last_failure: CallFailure | None = None
        self.exhausted = self.holds_slots = False
        self._specs, self._settings = specs, settings
        self._ending = False
        self._slots: list[_WorkerSlot] = []
        self._moving_at = time.monotonic()

    def begin(self, state: ControlState) -> None:
        for place, spec in enumerate(self._specs):
            worker = InternalCall(state.queue, spec, partial(self._on_end, place))
            self._slots.append(_WorkerSlot(worker))
        self._settle(self._slots)

    def end(self, state: ControlState) -> None:
        self._ending = True
        self._settle(self._slots)

    def tick(self, state: ControlState) -> None:
        """Give way to tasks that could otherwise never start, as the workflow may wait for one."""
        queue, now = state.queue, time.monotonic()
        blocked = next((call for call in queue.queued.values() if not call.plan.internal), None)
        if blocked is None or any(
            gang.ending or (gang.head and not gang.head.plan.internal and gang.blocked_on is None)
            for gang in queue.gangs.values()
        ):
            self._moving_at = now
        running = [slot for slot in self._slots if slot.running]
        if blocked is None:
            for slot in self._slots:
                slot.wanted = True
        elif now - self._moving_at > PATIENCE_S and running:
            self._moving_at, shape, name = now, blocked.plan.demand.shape, blocked.plan.name
            state.calls.notice(f"Dask gives way to {name}, and gets the slots back later.")
            kept = set(running[: max(0, len(running) - shape.ranks * shape.cpus)])
            for slot in self._slots:
                slot.wanted = slot in kept
        self._settle(self._slots)
        self.holds_slots = any(slot.running for slot in self._slots)

    def _on_end(self, place: int, ending: AttemptEnd, failure: CallFailure | None) -> None:
        slot = self._slots[place]
        if ending is not AttemptEnd.INTERRUPTED:
            steady = time.monotonic() - slot.started_at > STEADY_S
            slot.deaths = 1 if steady else slot.deaths + 1
            closed = RuntimeError("A Dask worker was closed, or lost its scheduler.")
            self.last_failure = failure or CallFailure(closed)
            self.exhausted = all(each.deaths > INTERNAL_RESTARTS for each in self._slots)
        self._settle([slot])

    def _settle(self, slots: list[_WorkerSlot]) -> None:
        """Start or stop the workers of these slots, as is wanted."""
        for slot in slots:
            if not slot.wanted or self._ending:
                slot.worker.stop()
            elif slot.worker.call is None and slot.deaths <= INTERNAL_RESTARTS:
                slot.started_at = time.monotonic()
                slot.worker.start(self._settings)
        if self._ending and not any(slot.worker.call for slot in self._slots):
            self.returned.set()
