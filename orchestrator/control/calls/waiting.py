"""Counts the calls that are not queued yet, so that a status need not visit each of them."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from .call import Call


class Dependants:
    """Calls that lack the results of others."""

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self.needs: defaultdict[str, Counter[str]] = defaultdict(Counter)
        """For each task, the tasks that it waits for."""
        self._unmet: dict[Call, dict[str, int]] = {}

    def add(self, call: Call, need: str) -> None:
        if (unmet := self._unmet.get(call)) is None:
            unmet = self._unmet[call] = {}
            self.calls[call.plan.name] += call.count
        unmet[need] = unmet.get(need, 0) + 1
        self.needs[call.plan.name][need] += 1

    def meet(self, call: Call, need: str) -> None:
        if unmet := self._unmet.get(call):
            unmet[need] -= 1
            self.needs[call.plan.name][need] -= 1
            if not call.unmet:
                self.drop(call)

    def drop(self, call: Call) -> None:
        if unmet := self._unmet.pop(call, None):
            self.calls[call.plan.name] -= call.count
            for need, count in unmet.items():
                self.needs[call.plan.name][need] -= count


@dataclass
class HeldGroup:
    calls: dict[Call, None] = field(default_factory=dict)
    count: int = 0


class HeldCalls:
    """Calls that their streams hold back, in lots that share a task and a reason."""

    def __init__(self) -> None:
        self.lots: defaultdict[object, HeldGroup] = defaultdict(HeldGroup)
        self._keys: dict[Call, object] = {}

    def note(self, call: Call, parked: bool) -> None:
        if (key := self._keys.pop(call, None)) is not None:
            lot = self.lots[key]
            del lot.calls[call]
            lot.count -= call.count
            if not lot.calls:
                del self.lots[key]
        if parked:
            plan, numbered = call.plan, all(member.number is not None for member in call.members)
            key = self._keys[call] = plan.name, plan.reads, plan.writes, numbered
            lot = self.lots[key]
            lot.calls[call] = None
            lot.count += call.count
