"""A stream whose members come from a dataset, several times over."""

from collections.abc import Iterator, Sequence

import numpy as np

from ranktide.streams.buffers import Buffer
from ranktide.streams.checks.finite_option import Finite
from ranktide.streams.protocol.index_set import IndexSet
from ranktide.streams.protocol.labels import first_of, width_of
from ranktide.streams.samples import Array

from .membership import FixedRoster
from .state import StreamState


class ReplayState(StreamState):
    """Member `m` of epoch `e` travels as `e * member_period + m`, so ledgers tell epochs apart.

    It has no calls, and holds nothing for each member or batch but its label.
    """

    def __init__(
        self, name: str, buffer: Buffer | None, labels: Array, epochs: int, finite: Finite
    ) -> None:
        super().__init__(name, buffer, max_failures=0, finite=finite)
        self._labels, self._epochs = np.asarray(labels, np.int64), epochs
        widths = width_of(self._labels)
        self.member_period = int((first_of(self._labels) + widths).max(initial=1))
        self.roster = FixedRoster(epochs * self.member_period)
        self.closed = self.has_ready_writer = True
        self.enrolled = self._numbered = epochs * int(widths.sum())
        self._rewind()

    @property
    def ended(self) -> bool:
        return self._loaded == self.enrolled

    @property
    def finished(self) -> int:
        return self._loaded

    @property
    def supplied(self) -> int:
        return self._loaded

    def begin_again(self) -> None:
        super().begin_again()
        self._rewind()

    def note_complete(self, start: int, stop: int) -> None:
        self._complete.add(start, stop)

    def to_load(self) -> Iterator[int]:
        return self._order

    def begin_loading(self, label: int) -> tuple[int, int]:
        return label, 0

    def loaded(self, labels: Sequence[int]) -> None:
        self._loaded += sum(map(width_of, labels))

    def _rewind(self) -> None:
        self._loaded = 0
        self._complete = IndexSet()
        self._order = self._in_order()

    def _in_order(self) -> Iterator[int]:
        """The first epoch has the dataset's order, and each later one its own."""
        seed = getattr(self.buffer, "seed", 0)
        for epoch in range(self._epochs):
            labels = self._labels
            if epoch:
                labels = np.random.default_rng([seed, epoch]).permutation(labels)
            for label in (labels + epoch * self.member_period).tolist():
                if self._complete.overlaps(label, label + 1):
                    self._loaded += width_of(label)
                else:
                    yield label
