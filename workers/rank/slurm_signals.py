"""Whether Slurm's signals may have cut a call's child processes short.

The signals reach the children too, and some solvers then save and exit with 0. Slurm signals one
process after another, so a child may have ended before the rank's own signal has been sent.
"""

import os
import resource
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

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
    if threads := _threads_of_daemon():
        with suppress(OSError):  # it has ended
            return any(_is_runnable(threads / thread) for thread in os.listdir(threads))
    return False


def _is_runnable(thread: Path) -> bool:
    with suppress(OSError):  # it has ended
        return (thread / "stat").read_bytes().rpartition(b") ")[2].startswith(b"R")
    return False


@cache
def _threads_of_daemon() -> Path | None:
    with suppress(psutil.Error):  # a site may hide root's processes
        for parent in psutil.Process().parents():
            if parent.name() == "slurmstepd":
                return Path(f"/proc/{parent.pid}/task")
    return None
