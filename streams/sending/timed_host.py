"""A writer's view of its host, which also adds up how long the writer is blocked."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from ..protocol.host import Host
from ..protocol.stopwatch import Stopwatch


class TimedHost:
    """With no host, as for a task that is called directly, it only keeps the time."""

    def __init__(self, host: Host | None = None) -> None:
        self.blocked = Stopwatch()
        #: How this rank was first found to differ from an earlier attempt.
        self.difference: str | None = None
        self._host = host

    @contextmanager
    def waiting(self) -> Iterator[None]:
        with self._host.waiting() if self._host else nullcontext(), self.blocked.running():
            yield

    def differs(self, text: str) -> None:
        self.difference = self.difference or text
        if self._host:
            self._host.differs(text)
