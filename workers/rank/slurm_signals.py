"""Whether Slurm's signals may have cut a call's child processes short.

The signals reach the children too, and some solvers then save and exit with 0. Slurm signals one
process after another, so a child may have ended before the rank's own signal has been sent.
"""

import os
import resource
import time
from contextlib import suppress
from functools import cache

from ranktide.common.procfs import process_stat, read_proc

SETTLE_SHARE, LONGEST_SETTLE_S = 0.01, 1
"""A program in its own step is signalled by another daemon, so we wait this share of its time."""
LONGEST_SWEEP_S = 5


class SlurmSignals:
    def __init__(self) -> None:
        self._received = False
        self._reaped = 0
        self._unsettled_since = 0.0

    def note(self, *_: object) -> None:
        self._received = True

    def begin_call(self) -> None:
        self._received, self._reaped = False, _children_reaped()
        self._unsettled_since = time.monotonic()

    def reached_children(self) -> bool:
        if _children_reaped() == self._reaped:
            return False
        if not self._received:
            ran_s = time.monotonic() - self._unsettled_since
            time.sleep(min(LONGEST_SETTLE_S, SETTLE_SHARE * ran_s))
            self._unsettled_since = time.monotonic()
        deadline = time.monotonic() + LONGEST_SWEEP_S
        while not self._received and _may_be_signalling() and time.monotonic() < deadline:
            time.sleep(0.001)
        return self._received


def _children_reaped() -> int:
    """A number that grows with each child that has been waited for."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt


def _may_be_signalling() -> bool:
    """Whether the step's daemon is running. It does not sleep between its signals."""
    if daemon := _step_daemon():
        with suppress(OSError):  # it has ended
            stats = map(process_stat, map(int, os.listdir(f"/proc/{daemon}/task")))
            return any(stat and stat.state == "R" for stat in stats)
    return False


@cache
def _step_daemon() -> int | None:
    pid = os.getppid()
    with suppress(OSError):
        while stat := process_stat(pid):  # a site may hide root's processes
            if read_proc(pid, "comm") == b"slurmstepd\n":
                return pid
            pid = stat.parent
    return None
