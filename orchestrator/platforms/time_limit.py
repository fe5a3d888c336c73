"""Notices that the allocation is ending, and arranges the next one."""

import json
import os
import signal
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ranktide.common.run_folder import RunFolder
from ranktide.slurm.batch import queue
from ranktide.slurm.errors import SlurmError

from ..control.gangs.record import GangRecord
from ..frontend.deadlock_check import THREAD_PREFIX
from .detect import Venue

LONGEST_LEAD_S = 120
TERMINATION_GRACE_S = 10  # Slurm sends SIGKILL 30 s after SIGTERM, by default
ASK_EVERY_S = 60
PATIENCE_S = 5


@dataclass(frozen=True)
class Stop:
    reason: str
    grace_s: float
    for_steps: bool = False  # then tasks need not hurry, and a requeue would not help


class TimeLimitMonitor:
    def __init__(
        self, folder: RunFolder, venue: Venue, max_requeues: int, stop: Callable[[Stop], None]
    ) -> None:
        self.terminated = False
        self.on_late_signal: Callable[[], None] = lambda: None
        self._folder, self._venue = folder, venue
        self._max_requeues, self._stop = max_requeues, stop
        self.end_time = venue.allocation.end_time if venue.allocation else None
        self._lead_s = min(LONGEST_LEAD_S, self._seconds_left() / 5)
        self._description: Any = None
        self._ended = threading.Event()
        self._replaced: dict[signal.Signals, Any] = {}

    def start(self) -> None:
        if threading.current_thread() is threading.main_thread():
            warnings = [self._venue.warning_signal] if self._venue.allocation else []
            for number in (signal.SIGTERM, *warnings):
                # The batch script ignores the warning until we can take it.
                if signal.getsignal(number) in (signal.SIG_DFL, signal.SIG_IGN):
                    self._replaced[number] = signal.signal(number, self._on_signal)
        if self._venue.allocation:
            threading.Thread(target=self._watch, name=f"{THREAD_PREFIX}clock", daemon=True).start()

    def close(self) -> None:
        self._ended.set()
        if threading.current_thread() is threading.main_thread():
            while self._replaced:
                signal.signal(*self._replaced.popitem())

    def steps_run_short(self, used: int, gangs: Collection[GangRecord]) -> bool:
        most = self._venue.allocation and self._venue.allocation.max_steps
        if not most or used + len(gangs) + max(2, most // 20) < most:
            return False
        # Each of these may start a step before we hear of it.
        spanning = sum(gang.head is not None and len(gang.slots) > 1 for gang in gangs)
        return used + spanning + max(2, most // 20) >= most

    def warning(self) -> Stop:
        return Stop("Slurm warned that its time is nearly up", self._grace_s())

    def termination(self) -> Stop:
        return Stop("it received SIGTERM", min(TERMINATION_GRACE_S, self._grace_s()))

    def slurm_answers(self) -> bool:
        assert self._venue.allocation is not None
        return _ask_briefly(partial(queue.job_state, self._venue.allocation.job_id))

    def carry_on(self, stop: Stop, notice: Callable[[str], None]) -> str:
        """Have the run go on in another allocation, if it can. Say what happens next."""
        allocation = self._venue.allocation
        by_hand = "The same command resumes it."
        if allocation is None or not allocation.is_batch:
            return by_hand
        try:
            if (state := queue.job_state(allocation.job_id).name) != "RUNNING":
                return f"Its job is {state}. {by_hand}"
            if stop.for_steps:
                job = queue.submit_successor(self._description or allocation, exclude=())
                return f"It goes on in job {job}."
            if allocation.restart_count >= self._max_requeues:
                return f"It has been requeued {allocation.restart_count} times, the most. {by_hand}"
            # Said first, since Slurm may end this process, or scontrol, before it has answered.
            notice(f"Job {allocation.job_id} is being requeued, and will resume.")
            try:
                queue.requeue(allocation.job_id)
            except SlurmError:
                if queue.job_state(allocation.job_id).name == "RUNNING":
                    raise
        except SlurmError as error:
            return str(error)
        return "Its job is requeued, and will resume."

    def _seconds_left(self) -> float:
        return self.end_time - time.time() if self.end_time else float("inf")

    def _grace_s(self) -> float:
        """Leaves time to requeue before Slurm ends the job."""
        return max(0.0, min(LONGEST_LEAD_S, self._seconds_left() - max(5, self._lead_s / 4)))

    def _on_signal(self, number: int, _: object) -> None:
        if os.getpid() != self._venue.pid:  # a forked child of the workflow
            signal.signal(number, signal.SIG_DFL)
            return signal.raise_signal(number)
        if number == signal.SIGTERM:
            self.terminated = True
            self._stop(self.termination())
            self.on_late_signal()
        else:
            self._stop(self.warning())

    def _watch(self) -> None:
        allocation = self._venue.allocation
        assert allocation is not None
        if allocation.is_batch:
            with suppress(SlurmError, OSError):  # then there can be no successor
                self._description = queue.describe_job(allocation)
                draft = self._folder.job_description.with_suffix(".part")
                draft.write_text(json.dumps(self._description))
                draft.rename(self._folder.job_description)
        while not self._ended.wait(max(0, min(ASK_EVERY_S, self._seconds_left() - self._lead_s))):
            _ask_briefly(partial(self._look_up_limit, allocation.job_id))
            if self._seconds_left() <= self._lead_s + 0.5:
                return self._stop(Stop("its time limit is near", self._grace_s()))

    def _look_up_limit(self, job_id: str) -> None:
        """It may have been changed."""
        self.end_time = queue.end_time(job_id)


def _ask_briefly(query: Callable[[], object]) -> bool:
    """Tell whether Slurm answered. A query's own retries could outlast the job."""
    answered = threading.Event()

    def ask() -> None:
        with suppress(SlurmError):
            query()
            answered.set()

    threading.Thread(target=ask, name=f"{THREAD_PREFIX}query", daemon=True).start()
    return answered.wait(PATIENCE_S)
