"""The results of `Run.map` for a task with `batch=`. Its calls are batches, and it shows items."""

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

    def _results_of(self, call: int, value: Any) -> Iterator[Any]:
        return repeat(None, len(self._span(call))) if value is None else iter(rows_of(value))

    def _items_of(self, call: int) -> list[Item]:
        span = self._span(call)
        return stretch(self._items, span.start, span.stop)

    def _count_ended(self) -> int:
        return sum(len(self._span(call)) for call in self._finish_order[:])

    def _span(self, call: int) -> range:
        return range(call * self._width, min((call + 1) * self._width, self._fed))
