"""What a Checkpointer needs from the program around it."""

import os
import signal
import sys
import threading
import time
from types import FrameType
from typing import Protocol

from .memory.housekeeping import free_orphans

END_MARGIN_S = 60.0


class CheckpointHost(Protocol):
    """Receives a Checkpointer's reports. A subclass needs only `stopping` and `notify`.

    All methods but `stopping` may be called from background threads.
    """

    def stopping(self) -> bool:
        """Whether the allocation is ending. All ranks stop if any says so."""

    def notify(self, text: str) -> None:
        """Tell the user. What concerns all ranks is told by rank 0 alone."""

    def holding(self, bytes_in_shared_memory: int) -> None:
        """Report how many bytes of shared memory this rank now uses."""
        return

    def committed(self, step: int, parity: int) -> None:
        """On rank 0: this step is in memory, and survives the loss of `parity` nodes."""
        return

    def written(self, step: int, age_s: float = 0) -> None:
        """On rank 0: this step is the newest on disk. A restore may find it `age_s` old."""
        return


class StandaloneHost(CheckpointHost):
    """The host of a program that no Run supervises.

    It is stopping after SIGUSR1 and, in a Slurm job, after SIGTERM or close to the time limit.
    A signal that the program handles itself is left to it.
    """

    def __init__(self) -> None:
        self._warned = False
        self._signals: list[signal.Signals] = []
        self._stop_at = float("inf")

    def start(self) -> None:
        if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdigit():
            self._stop_at = int(end) - min(END_MARGIN_S, (int(end) - time.time()) / 10)
        if threading.current_thread() is threading.main_thread():
            in_job = "SLURM_JOB_ID" in os.environ
            for number in [signal.SIGUSR1, signal.SIGTERM] if in_job else [signal.SIGUSR1]:
                if signal.getsignal(number) is signal.SIG_DFL:
                    signal.signal(number, self._warn)
                    self._signals.append(number)
            # A forked helper, such as a pool's worker, must still die when it is terminated.
            os.register_at_fork(after_in_child=self._release_signals)

    def end(self) -> None:
        # After a warning the handlers stay, or its repeat would cut the program's own end short.
        if threading.current_thread() is threading.main_thread() and not self._warned:
            self._release_signals()

    def _release_signals(self) -> None:
        for number in self._signals:
            if signal.getsignal(number) == self._warn:
                signal.signal(number, signal.SIG_DFL)

    def sweep(self, own_directory: str) -> None:
        """Free what ended jobs left on this node.

        A local program may be started again at any time, so its memory stays while its directory
        does.
        """
        free_orphans(
            spare=lambda directory, job: (
                directory == own_directory or (job is None and os.path.exists(directory))
            ),
        )

    def stopping(self) -> bool:
        return self._warned or time.time() >= self._stop_at

    def notify(self, text: str) -> None:
        print(f"ranktide: {text}", file=sys.stderr, flush=True)

    def _warn(self, number: int, frame: FrameType | None) -> None:
        self._warned = True
