"""Runs futures' callbacks, so that none can hold up the controller."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from ranktide.common.package import THREAD_PREFIX

STANDSTILL_S = 3.0


@dataclass(eq=False)
class _Callback:
    function: Callable[[Any], object]
    future: Future[Any]


class Callbacks:
    def __init__(self) -> None:
        self._queue: queue.Queue[_Callback | None] = queue.Queue()
        self._unfinished: set[_Callback] = set()
        self._obstacles: Callable[[], object] | None = None  # to the running callback's wait
        self._last_ended_at = 0.0
        self._thread = threading.Thread(
            target=self._serve, name=f"{THREAD_PREFIX}callbacks", daemon=True
        )
        self._thread.start()

    def add(self, function: Callable[[Any], object], future: Future[Any]) -> Callable[[Any], None]:
        """Give what to call once the future is done."""
        callback = _Callback(function, future)
        self._unfinished.add(callback)
        return lambda _: self._queue.put(callback)

    def could_act(self, obstacles: Callable[[], object], idle_s: float) -> bool:
        """Whether a callback could yet run, and so close a stream, while the caller waits for that.

        `obstacles` gives what the wait still lacks. `idle_s` is how long no task has made progress.
        """
        if threading.current_thread() is self._thread:
            self._obstacles = obstacles
            return False
        if (running := self._obstacles) and running():
            return False
        unfinished = self._unfinished.copy()
        if min(idle_s, time.monotonic() - self._last_ended_at) < STANDSTILL_S:
            return bool(unfinished)
        return any(callback.future.done() for callback in unfinished)

    def wait(self) -> None:
        if threading.current_thread() is not self._thread:
            self._queue.join()

    def close(self) -> None:
        self._queue.put(None)

    def _serve(self) -> None:
        while callback := self._queue.get():
            try:
                callback.function(callback.future)
            except BaseException:
                logging.getLogger("concurrent.futures").exception(
                    "A callback of %r failed", callback.future
                )
            self._obstacles, self._last_ended_at = None, time.monotonic()
            self._unfinished.discard(callback)
            del callback
            self._queue.task_done()
        self._queue.task_done()
