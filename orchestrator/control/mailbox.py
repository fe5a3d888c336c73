"""Hands work from any thread, or a signal handler, to the controller's thread."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Generic, TypeVar

Work = TypeVar("Work")


class Mailbox(Generic[Work]):
    """Posting takes no lock, and a burst of posts costs one system call."""

    def __init__(self) -> None:
        self.fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        # Not in `close`, when another thread may be just about to write to it.
        weakref.finalize(self, os.close, self.fd).atexit = False
        self._work: deque[Work] = deque()
        self._urgent: deque[Callable[[], object]] = deque()
        self._signalled = False
        self._closed = False

    @property
    def has_work(self) -> bool:
        return bool(self._work)

    def post(self, work: Work) -> bool:
        """False if the controller has ended, and so has not taken it."""
        self._work.append(work)
        if self._closed:
            try:
                self._work.remove(work)
            except ValueError:
                return True  # `close` gave it to the controller
            return False
        self._wake()
        return True

    def post_urgent(self, request: Callable[[], object]) -> None:
        self._urgent.append(request)
        self._wake()

    def take_urgent(self) -> Iterator[Callable[[], object]]:
        """Call it first, on each waking."""
        with suppress(BlockingIOError):
            os.eventfd_read(self.fd)
            self._signalled = False
        while self._urgent:
            yield self._urgent.popleft()

    def take(self) -> Iterator[Work]:
        for _ in range(len(self._work)):
            yield self._work.popleft()

    def close(self) -> Iterator[Work]:
        self._closed = True
        with suppress(IndexError):
            while True:
                yield self._work.popleft()

    def _wake(self) -> None:
        if not self._signalled:
            self._signalled = True
            os.eventfd_write(self.fd, 1)
