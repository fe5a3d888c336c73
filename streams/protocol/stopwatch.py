"""Adding up the time that one end of a stream waits for the other."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Runs while any thread is inside `running()`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._since = self._earlier = 0.0

    @property
    def seconds(self) -> float:
        """The total so far, with a wait that is still going on."""
        with self._lock:
            return self._earlier + (time.monotonic() - self._since if self._inside else 0.0)

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._lock:
            if not self._inside:
                self._since = time.monotonic()
            self._inside += 1
        try:
            yield
        finally:
            with self._lock:
                self._inside -= 1
                if not self._inside:
                    self._earlier += time.monotonic() - self._since
