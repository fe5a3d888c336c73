"""The results of `Run.map`."""

import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from ranktide.common.stored import pickles

from .control.calls.failure import CallFailure, SeenFlag
from .frontend.deadlock_check import StreamDependencies, UntimedWait
from .resume.records import Stored

if TYPE_CHECKING:
    from .control.calls.call import Call
    from .control.controller import Controller

Item = TypeVar("Item")
R = TypeVar("R")

RESULTS_IN_MEMORY_BYTES = 64 << 20
"""Later results are read back from the journal when they are wanted."""
WAKE_EVERY_S = 1
"""If a signal reaches another thread, its handler runs only once the main thread wakes."""


class Ensemble(Generic[Item, R]):
    """Iterating gives the results in the order of the items, and raises at a failed one."""

    def __init__(
        self,
        controller: "Controller",
        name: str,
        items: Sequence[Item],
        size: int | None,
        ties: StreamDependencies,
    ) -> None:
        self._controller = controller
        self._name = name
        self._items = items
        self._size = size
        self._ties = ties
        self._changed = threading.Condition()
        self._attention = SeenFlag()
        self._cancelled = False
        self._outcomes: list[bytes | Stored | CallFailure | None] = []  # the feeder lengthens it
        self._fed = 0  # items, which outnumber the outcomes if calls are batches
        # From here on, only the controller's thread writes.
        self._finish_order = array("Q")
        self._settled_payload_bytes = 0
        self._result_bytes = 0
        self._keeps_bytes = True
        self._all_fed = False
        self._halt: CallFailure | None = None
        self._cut_short: CallFailure | None = None  # why some items were never read

    def done(self) -> bool:
        ended = self._all_fed and len(self._finish_order) == len(self._outcomes)
        return ended or self._halt is not None

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for every item, and tell whether they are done. Failed items raise nothing here."""
        if not self._wait_for(self.done, timeout):
            return False
        self._raise_if_cut_short(cancelling_too=False)
        return True

    def cancel(self) -> None:
        """Read no more items, and stop those that are waiting or running."""
        self._stop_feeding()
        self._controller.post(lambda book: book.cancel_ensemble(self))

    def __iter__(self) -> Iterator[R]:
        outcomes, index = self._outcomes, 0

        def known() -> bool:
            return outcomes[index] is not None if index < len(outcomes) else self._all_fed

        while known() or self._wait_for(known):
            if index == len(outcomes):
                return self._raise_if_cut_short(cancelling_too=True)
            outcome = outcomes[index]
            if isinstance(outcome, CallFailure):
                raise outcome.look()
            yield from self._results_of(index, _decode(outcome))
            index += 1

    def as_completed(self) -> Iterator[tuple[Item, R | BaseException]]:
        """Give `(item, result or error)` as each item ends."""
        order, position = self._finish_order, 0

        def known() -> bool:
            return position < len(order) or self.done()

        while known() or self._wait_for(known):
            if position == len(order):
                return self._raise_if_cut_short(cancelling_too=False)
            yield from self._pairs_of(order[position])
            position += 1

    def successes(self) -> list[tuple[Item, R]]:
        """Wait, and give `(item, result)` in the order of the items."""
        self.wait()
        items, pairs = iter(self._items), list[tuple[Item, R]]()
        for call, outcome in enumerate(self._outcomes):
            failed = isinstance(outcome, CallFailure)
            results = self._results_of(call, None if failed else _decode(outcome))
            ours = [(next(items), result) for result in results]
            if not failed:
                pairs += ours
        return pairs

    def failures(self) -> list[tuple[Item, BaseException]]:
        """Wait, and give `(item, error)`. A cancelled item's error is a `CancelledError`."""
        self.wait()
        failed = (
            call for call, outcome in enumerate(self._outcomes) if isinstance(outcome, CallFailure)
        )
        return [pair for call in failed for pair in self._pairs_of(call)]

    def __len__(self) -> int:
        if self._size is None and not self._all_fed:
            raise TypeError("The ensemble's length is not known until all its items are read.")
        return self._fed if self._size is None else self._size

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        size = "?" if self._size is None else self._size
        return f"<ensemble of {self._name}: {self._count_ended()} of {size} ended>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Ensemble cannot go to a task; pass its results, as list(ensemble)")

    def _results_of(self, call: int, value: Any) -> Iterable[Any]:
        return (value,)

    def _items_of(self, call: int) -> Iterable[Item]:
        return (self._items[call],)

    def _count_ended(self) -> int:
        return len(self._finish_order)

    def _pairs_of(self, call: int) -> Iterable[tuple[Item, Any]]:
        outcome, items = self._outcomes[call], self._items_of(call)
        if isinstance(outcome, CallFailure):
            error = outcome.look()
            return [(item, error) for item in items]
        return zip(items, self._results_of(call, _decode(outcome)), strict=True)

    def _wait_for(self, condition: Callable[[], bool], timeout: float | None = None) -> bool:
        limit_s = WAKE_EVERY_S if timeout is None else timeout
        wait = UntimedWait(self._ties, self._name) if timeout is None and self._ties else None
        while True:
            if wait and not condition():
                wait.check()
            with self._changed:
                met = self._changed.wait_for(lambda: self._halt or condition(), limit_s)
            if met or timeout is not None:
                break
        if self._halt:
            raise self._halt.error
        return bool(met)

    def _raise_if_cut_short(self, cancelling_too: bool) -> None:
        if (flaw := self._halt or self._cut_short) and (
            cancelling_too or self._halt or not (flaw.cancelled or flaw.root)
        ):
            raise flaw.look()

    def _abandon(self, call: "Call | None", flaw: CallFailure) -> None:
        """The run has ended. Every wait raises, so that a part cannot pass for the whole."""
        with self._changed:
            if not self.done():
                self._halt = flaw
            self._stop_feeding()

    def _stop_feeding(self) -> None:
        self._cancelled = True
        self._notify()

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _accept(self, call: "Call", value: bytes, stored: Stored | None) -> None:
        if stored is None:
            self._result_bytes += len(value)
            self._keeps_bytes = self._result_bytes < RESULTS_IN_MEMORY_BYTES
        self._outcomes[call.index] = stored or value
        self._finish_order.append(call.index)
        self._settled_payload_bytes += len(call.payload)

    def _refuse(self, call: "Call", flaw: CallFailure) -> None:
        self._outcomes[call.index] = flaw
        self._finish_order.append(call.index)
        self._settled_payload_bytes += len(call.payload)


def _decode(outcome: Any) -> Any:
    return pickles.loads(outcome.load() if isinstance(outcome, Stored) else outcome)
