"""The calls that wait for the results of others, counted so that a status need not visit each."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from .call import Call, Result


class Dependants:
    def __init__(self) -> None:
        self.of: defaultdict[object, list[Call]] = defaultdict(list)
        """By the result that they wait for, which is the owner of its call."""
        self.calls: Counter[str] = Counter()
        self.needs: defaultdict[str, Counter[str]] = defaultdict(Counter)
        """For each task, the tasks that it waits for."""

    def add(self, call: Call, need: Result) -> None:
        self.of[need].append(call)
        self._count(call, need, 1)

    def release(self, need: Result) -> Iterator[Call]:
        """Give the calls that can be judged, now that this result has an outcome."""
        calls = [call for call in self.of.pop(need) if not call.resolved]
        for call in calls:
            self._count(call, need, -1)
        for call in dict.fromkeys(calls):  # a call may take one result twice
            if not call.resolved and (not call.unmet or need.failure):
                yield call

    def drop(self, call: Call) -> None:
        """The call has an outcome, and so waits no longer."""
        for need in call.needs:
            if need in self.of:
                self._count(call, need, -1)

    def _count(self, call: Call, need: Result, change: int) -> None:
        was_waiting = bool(call.unmet)
        call.unmet += change
        self.needs[call.plan.name][need.name] += change
        self.calls[call.plan.name] += (bool(call.unmet) - was_waiting) * call.count
