"""One entry of a running call's record."""

from typing import NamedTuple

from ..protocol.use_messages import Use
from .callers import NOWHERE, Origin
from .files import Stamp, stamp_of


class Read(NamedTuple):
    use: Use
    path: str = ""
    stamp: Stamp | None = None  # as the call first saw it
    origin: Origin = NOWHERE

    def was_written(self) -> bool:
        """A program that is rebuilt while it runs is still the one that gave the result."""
        if self.use.kind != "file" or not self.path:
            return False
        now = stamp_of(self.path)
        return now.written_since(self.stamp) if now and self.stamp else now != self.stamp
