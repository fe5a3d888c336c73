"""Supplies a stream's reader from disk, through loader calls that each send a share of members."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ranktide.streams.protocol.labels import width_of
from ranktide.workers.protocol import stream_messages as sm

from ..calls.failure import CallFailure
from ..calls.internal_calls import InternalCall, InternalCallSpec
from .state import Phase, StreamState

if TYPE_CHECKING:
    from ..calls.table import CallTable

SHARES = 64
"""A reader's progress advances a share at a time."""
LARGEST_SHARE = 4096


class Loader(InternalCall):
    def __init__(
        self,
        book: "CallTable",
        post: InternalCallSpec,
        stream: StreamState,
        source_of: Callable[[list[int]], bytes],
    ) -> None:
        """`source_of` tells a loader call where some members lie."""
        super().__init__(book, post)
        self._stream = stream
        self._source_of = source_of
        self._share: list[int] = []
        self._epoch = 0
        self._calls = 0

    def review(self) -> None:
        stream = self._stream
        if self._epoch != stream.epoch:
            self._share = []
            self._stop()
        if self.call or stream.phase is not Phase.FLOWING:
            return
        self._epoch = stream.epoch
        size = min(LARGEST_SHARE, (stream.total or stream.enrolled) // SHARES + 1)
        self._share = self._share or _share(stream.to_load(), size)
        if self._share:
            self._calls += 1
            destinations = [
                sm.Destination(stream.reader_addresses, stream.secret, n, attempt + self._calls)
                for n, attempt in map(stream.begin_loading, self._share)
            ]
            source = self._source_of(self._share)
            self._start(stream.name, source, stream.member_period, stream.finite, destinations)
            self._book.streams.touch(stream)  # its roster has grown

    def recall(self) -> None:
        """Where its members lie is in doubt. Each is offered again once that is known."""
        self._stream.loadable.clear()
        self._share = []
        self._stop()

    def report(self, message: sm.StreamReport) -> None:
        keep = self._stream.keep
        # Lossy samples differ from the live ones, and blocks and programs' turns are hashed apart.
        demands = (plan.demand for plan in self._stream.sources)
        if (
            isinstance(message, sm.Differs)
            and not (keep and keep.shelf.losses)
            and not any(d.shape.ranks > 1 or d.most or d.shape.command for d in demands)
        ):
            self._book.notice(message.text)

    def succeeded(self) -> None:
        if self._epoch == self._stream.epoch:
            self._stream.loaded(self._share)
        self._share, self._losses = [], 0
        self.interrupted()

    def interrupted(self) -> None:
        self.call = None
        self._book.streams.touch(self._stream)

    def failed(self, flaw: CallFailure) -> None:
        self.call = None
        text = f"The stream {self._stream.name!r} cannot be supplied from disk: {flaw.summary}"
        self._book.streams.endings.abort_reader(self._stream, self._blame(text, flaw))


def _share(labels: Iterator[int], members: int) -> list[int]:
    share = []
    while members > 0 and (label := next(labels, None)) is not None:
        share.append(label)
        members -= width_of(label)
    return share
