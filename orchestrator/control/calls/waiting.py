"""Counts the jobs that are not queued yet, so that a status need not visit each of them."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from .call import Job


class Dependants:
    """Jobs that lack the results of others."""

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self.needs: defaultdict[str, Counter[str]] = defaultdict(Counter)
        """For each task, the tasks that it waits for."""
        self._unmet: dict[Job, dict[str, int]] = {}

    def add(self, job: Job, need: str) -> None:
        if (unmet := self._unmet.get(job)) is None:
            unmet = self._unmet[job] = {}
            self.calls[job.plan.name] += job.count
        unmet[need] = unmet.get(need, 0) + 1
        self.needs[job.plan.name][need] += 1

    def meet(self, job: Job, need: str) -> None:
        if unmet := self._unmet.get(job):
            unmet[need] -= 1
            self.needs[job.plan.name][need] -= 1
            if not job.unmet:
                self.drop(job)

    def drop(self, job: Job) -> None:
        if unmet := self._unmet.pop(job, None):
            self.calls[job.plan.name] -= job.count
            for need, count in unmet.items():
                self.needs[job.plan.name][need] -= count


@dataclass
class Lot:
    jobs: dict[Job, None] = field(default_factory=dict)
    calls: int = 0


class Parking:
    """Jobs that their streams hold back, in lots that share a task and a reason."""

    def __init__(self) -> None:
        self.lots: defaultdict[object, Lot] = defaultdict(Lot)
        self._keys: dict[Job, object] = {}

    def note(self, job: Job, parked: bool) -> None:
        if (key := self._keys.pop(job, None)) is not None:
            lot = self.lots[key]
            del lot.jobs[job]
            lot.calls -= job.count
            if not lot.jobs:
                del self.lots[key]
        if parked:
            plan, numbered = job.plan, all(member.number is not None for member in job.members)
            key = self._keys[job] = plan.name, plan.reads, plan.writes, numbered
            lot = self.lots[key]
            lot.jobs[job] = None
            lot.calls += job.count
