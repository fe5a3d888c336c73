"""Tells a call's own failure from that of a worker which an earlier call has spoilt.

A failure that follows another call's on the same worker is held back, and the call gets a *trial*:
an attempt on a new worker, which uses up no retry. A new process for each item would slow a map
that really fails. So once a task's trials keep failing, its workers go on through longer runs of
failures, and a sample of each run is tried for all of it.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ranktide.workers.protocol import messages as p

from ..calls.call import Call, Plan, Stage
from .record import GangRecord

STRICT_TRIALS = 3
"""So many trials of a task must end alike before its workers get any tolerance."""
STRICT_DEVICE_ERRORS = 8
"""After so many with no success between them, new workers evidently do not help the task."""
LARGEST_SAMPLE = 20
GOLDEN_RATIO = 0.618034  # its multiples fall in step with no pattern among the items


class Suspect(NamedTuple):
    call: Call
    gang: GangRecord
    report: p.Failed


@dataclass
class _Streak:
    """A worker's failures since its last success."""

    last: Call
    suspects: list[Suspect] = field(default_factory=list)


@dataclass
class Trial:
    """A new attempt of one call, which decides for others that failed in the same way."""

    origin: str
    waiting: list[Suspect]
    failed: int = 0  # how many of them have been tried before


@dataclass
class _Evidence:
    """What trials have shown about one task."""

    confirmed: int = 0  # failures on new workers, since the last trial that showed a spoilt one
    origins: set[str] = field(default_factory=set)  # of those
    spoilt: int = 0  # trials that showed a spoilt worker
    device_errors: int = 0
    successes: int = 0  # of the task, at the time of those

    def confirm(self, origin: str) -> None:
        self.confirmed += 1
        self.origins.add(origin)


class SpoiltWorkers:
    def __init__(
        self,
        trials: dict[Call, Trial],
        count: Callable[[Suspect], None],
        excuse: Callable[[Suspect], None],
        successes: Callable[[str], int],
    ) -> None:
        """Each held failure ends in `count` or `excuse`. `successes` counts those of a task."""
        self.streaks: dict[GangRecord, _Streak] = {}
        self.trials = trials
        self._count, self._excuse, self._successes = count, excuse, successes
        self._evidence: defaultdict[str, _Evidence] = defaultdict(_Evidence)

    def grant_tolerance(self, calls: list[Call], requests: list[p.CallRequest]) -> None:
        """The calls are of one task."""
        if calls[0].plan.name in self._evidence:
            tolerance = self._tolerance(calls[0].plan)
            for request in requests:
                request.tolerance = tolerance

    def withholds(self, gang: GangRecord, call: Call, report: p.Failed) -> bool:
        """Note a failure on a worker of one process. If this is false, count it."""
        evidence = self._evidence[call.plan.name]
        if report.damaging:
            successes = self._successes(call.plan.name)
            earlier = evidence.device_errors if successes == evidence.successes else 0
            evidence.device_errors, evidence.successes = earlier + 1, successes
        if trial := self.trials.pop(call, None):
            self._go_on(trial, call.plan, report.origin)
        elif report.damaging and report.ticket == 1:
            evidence.confirm(report.origin)
        streak = self.streaks.setdefault(gang, _Streak(call))
        follows_another, streak.last = streak.last is not call, call
        if not follows_another or report.failure.permanent or call.stopping or call.plan.internal:
            return False
        streak.suspects.append(Suspect(call, gang, report))
        return True

    def excuses_timeout(self, gang: GangRecord, call: Call) -> bool:
        """A member that failed may have left a lock held, for the next one to wait on."""
        streak = self.streaks.get(gang)
        if not streak or streak.last is call or streak.last.plan is not call.plan:
            return False
        self.trials[call] = Trial("", [])
        return True

    def note_success(self, gang: GangRecord, call: Call) -> None:
        if trial := self.trials.pop(call, None):
            self._blame_worker(trial, call.plan)
        streak = self.streaks.pop(gang, None)
        for suspect in streak.suspects if streak else ():
            # The worker still works, so an error that the task is known to raise is its own.
            known = suspect.report.origin in self._evidence[suspect.call.plan.name].origins
            (self._count if known else self._excuse)(suspect)

    def abandon(self, call: Call) -> None:
        """The call's attempt has ended in a way that says nothing about other calls."""
        if trial := self.trials.pop(call, None):
            for suspect in trial.waiting:
                self._excuse(suspect)

    def abandon_unwanted(self) -> None:
        """A call may be cancelled, or its stream paused, before its trial begins."""
        for call in [call for call in self.trials if call.stage is Stage.IDLE]:
            self.abandon(call)

    def doubted(self) -> list[GangRecord]:
        """The gangs from which failures are held back."""
        return [gang for gang, streak in self.streaks.items() if streak.suspects]

    def begin_trials(self, gang: GangRecord) -> None:
        """Wait no longer for the gang to show that it still works."""
        if (streak := self.streaks.get(gang)) is None:
            return
        alike: defaultdict[tuple[str, str], list[Suspect]] = defaultdict(list)
        for suspect in streak.suspects:
            alike[suspect.call.plan.name, suspect.report.origin].append(suspect)
        streak.suspects = []
        if gang.ending:
            del self.streaks[gang]
        for (_, origin), suspects in alike.items():
            self._try_one(Trial(origin, suspects))

    def _tolerance(self, plan: Plan) -> p.FailureTolerance:
        evidence, failures = self._evidence[plan.name], 0
        if evidence.confirmed >= STRICT_TRIALS:
            failures = 8 ** min(evidence.confirmed - 1, 7)
        elif evidence.spoilt > STRICT_TRIALS:
            # Its calls may fail by chance, and then the worker's next success saves a new one.
            failures = min(evidence.spoilt - STRICT_TRIALS, 8) ** 2 if plan.retries else 1
        all_fail = evidence.successes == self._successes(plan.name)
        return p.FailureTolerance(
            failures, all_fail and evidence.device_errors >= STRICT_DEVICE_ERRORS
        )

    def _try_one(self, trial: Trial) -> None:
        # The latest first: whichever call spoilt the worker, that one came after it.
        back = int(trial.failed * GOLDEN_RATIO % 1 * len(trial.waiting))
        suspect = trial.waiting.pop(-1 - back)
        self.trials[suspect.call] = trial
        self._excuse(suspect)

    def _go_on(self, trial: Trial, plan: Plan, origin: str) -> None:
        """The call on trial has failed again."""
        if origin != trial.origin:
            return self._blame_worker(trial, plan)
        evidence = self._evidence[plan.name]
        evidence.confirm(origin)
        trial.failed += 1
        # The better the task does otherwise, the less likely is a run of its own failures.
        sample = (5 if self._successes(plan.name) else 2) + evidence.spoilt
        if trial.waiting and trial.failed < min(sample, LARGEST_SAMPLE):
            return self._try_one(trial)
        for suspect in trial.waiting:
            self._count(suspect)

    def _blame_worker(self, trial: Trial, plan: Plan) -> None:
        self._evidence[plan.name] = _Evidence(spoilt=self._evidence[plan.name].spoilt + 1)
        for suspect in trial.waiting:
            self._excuse(suspect)
