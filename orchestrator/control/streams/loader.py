"""Supplies a stream's reader from disk, through loader jobs that each send a share of members."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ranktide.streams.protocol.labels import width_of
from ranktide.workers.protocol import stream_messages as sm

from ..calls.failure import Flaw
from ..calls.internal_calls import Post, Servant
from .state import Phase, StreamState

if TYPE_CHECKING:
    from ..calls.table import Book

SHARES = 64
"""A reader's progress advances a share at a time."""
LARGEST_SHARE = 4096


class Loader(Servant):
    def __init__(
        self, book: "Book", post: Post, stream: StreamState, source_of: Callable[[list[int]], bytes]
    ) -> None:
        """`source_of` tells a loader job where some members lie."""
        super().__init__(book, post)
        self._stream = stream
        self._source_of = source_of
        self._share: list[int] = []
        self._epoch = 0
        self._jobs = 0

    def review(self) -> None:
        stream = self._stream
        if self._epoch != stream.epoch:
            self._share = []
            self._stop()
        if self.job or stream.phase is not Phase.FLOWING:
            return
        self._epoch = stream.epoch
        size = min(LARGEST_SHARE, (stream.total or stream.enrolled) // SHARES + 1)
        self._share = self._share or _share(stream.to_load(), size)
        if self._share:
            self._jobs += 1
            destinations = [
                sm.Destination(stream.reader_addresses, stream.secret, n, attempt + self._jobs)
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
        self.job = None
        self._book.streams.touch(self._stream)

    def failed(self, flaw: Flaw) -> None:
        self.job = None
        text = f"The stream {self._stream.name!r} cannot be supplied from disk: {flaw.summary}"
        self._book.streams.endings.abort_reader(self._stream, self._blame(text, flaw))


def _share(labels: Iterator[int], members: int) -> list[int]:
    share = []
    while members > 0 and (label := next(labels, None)) is not None:
        share.append(label)
        members -= width_of(label)
    return share
