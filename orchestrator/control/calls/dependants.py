"""The calls that wait for the results of others, counted so that a status need not visit each."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from .call import Call, Result


class Dependants:
    def __init__(self) -> None:
        self.of: defaultdict[object, list[tuple[Call, Result]]] = defaultdict(list)
        """By the result that they wait for, which is the owner of its call."""
        self.calls: Counter[str] = Counter()
        self.needs: defaultdict[str, Counter[str]] = defaultdict(Counter)
        """For each task, the tasks that it waits for."""
        self._unmet: dict[Call, Counter[Result]] = {}

    def add(self, call: Call, need: Result) -> None:
        if call not in self._unmet:
            self._unmet[call] = Counter()
            self.calls[call.plan.name] += call.count
        self._unmet[call][need] += 1
        self.needs[call.plan.name][need.name] += 1
        self.of[need].append((call, need))
        call.unmet += 1

    def release(self, owner: object) -> Iterator[Call]:
        """Give the calls that can be judged, now that this owner's result has an outcome."""
        for call, need in self.of.pop(owner):
            call.unmet -= 1
            if call in self._unmet:
                self._unmet[call][need] -= 1
                self.needs[call.plan.name][need.name] -= 1
                if not call.unmet:
                    self.drop(call)
            if not call.resolved and (not call.unmet or need.failure):
                yield call

    def drop(self, call: Call) -> None:
        if unmet := self._unmet.pop(call, None):
            self.calls[call.plan.name] -= call.count
            for need, count in unmet.items():
                self.needs[call.plan.name][need.name] -= count
