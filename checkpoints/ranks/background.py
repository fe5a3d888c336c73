"""Runs checkpoint work on a thread while the task goes on."""

from collections.abc import Callable
from threading import Thread


class BackgroundWork:
    """A function on a thread of its own. `join` ends because every wait in the function does."""

    def __init__(self, work: Callable[[], None], threaded: bool = True) -> None:
        self.error: BaseException | None = None
        self._thread = None
        if threaded:
            # Not a daemon: MPI must not be finalised under it.
            self._thread = Thread(target=self._run, args=[work], name="ranktide-checkpoint")
            self._thread.start()
        else:
            self._run(work)

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self.error = error

    @property
    def running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def join(self, timeout_s: float | None = None) -> None:
        if self._thread is not None:
            self._thread.join(timeout_s)
