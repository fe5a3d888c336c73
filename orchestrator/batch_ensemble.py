"""The results of `Run.map` for a task with `batch=`. Its jobs are batches, and it shows items."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any

from ranktide.workers.calls.batches import rows_of

from .ensemble import Ensemble, Item, R
from .frontend.batching import stretch


class BatchEnsemble(Ensemble[Item, R]):
    def __init__(self, *args: Any, width: int) -> None:
        super().__init__(*args)
        self._width = width

    def _results_of(self, job: int, value: Any) -> Iterator[Any]:
        return repeat(None, len(self._span(job))) if value is None else iter(rows_of(value))

    def _items_of(self, job: int) -> list[Item]:
        span = self._span(job)
        return stretch(self._items, span.start, span.stop)

    def _count_ended(self) -> int:
        return sum(len(self._span(job)) for job in self._finish_order[:])

    def _span(self, job: int) -> range:
        return range(job * self._width, min((job + 1) * self._width, self._fed))
