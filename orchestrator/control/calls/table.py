"""The life of each job: its dependencies, the journal, retries, and its one outcome."""

import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace
from xxhash import xxh3_128_digest

from ranktide.common.run_folder import RunFolder
from ranktide.common.stored import pickles
from ranktide.common.stored.names import stored_name
from ranktide.common.text import encodable, first_line
from ranktide.orchestrator.ensemble import Ensemble
from ranktide.orchestrator.errors import DependencyFailed, Unschedulable
from ranktide.orchestrator.futures import TaskFuture
from ranktide.orchestrator.keys.additions import digest_additions
from ranktide.orchestrator.keys.call_key import with_dependencies
from ranktide.orchestrator.keys.explain import is_known, why_again
from ranktide.orchestrator.randomness.sharing import refusal_of_results
from ranktide.orchestrator.resume.answers import Answers
from ranktide.orchestrator.resume.journal import Journal
from ranktide.orchestrator.resume.journal_reader import History
from ranktide.orchestrator.resume.records import NO_KEY, FailureRecord, Kind, Stored
from ranktide.orchestrator.status import Tally
from ranktide.workers.pickling.values import dump_for_workers, workflow_attribute

from ..streams.coordinator import Streaming
from .call import Blob, Job, Plan
from .failure import Flaw
from .failure_groups import FAILURES_ANNOUNCED, Failures
from .key_lookup import Lookup
from .waiting import Dependants

if TYPE_CHECKING:
    from ..gangs.dispatcher import Dispatcher

SMALL_RESULT_BYTES = 256  # no larger than a reference to it would be
_SCRIPT_REFERENCE = str(stored_name(workflow_attribute)).partition(":")[2].encode()


class Book:
    dispatcher: "Dispatcher"

    def __init__(
        self,
        folder: RunFolder,
        cwd: Path,
        journal: Journal,
        history: History,
        answers: Answers,
        new_blob: Callable[[bytes], Blob],
        notice: Callable[[str], None],
        post: Callable[[Callable[["Book"], object]], None],
    ) -> None:
        self.journal = journal
        self.history = history
        self.notice = notice
        self._deaths: Counter[str] = Counter()
        self.streams = Streaming(self)
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self.flaws: list[Flaw] = []
        self.failures = Failures()
        self.dependants = Dependants()
        self.unresolved: dict[int, Job] = {}
        self.feeding: dict[Ensemble[Any, Any], Plan] = {}
        self._new_blob = new_blob
        self.post = post
        self._deliveries: deque[tuple[Job, bytes | Flaw, Stored | None]] = deque()
        self._touched: set[Ensemble[Any, Any]] = set()
        self._recipes_noted: set[bytes] = set()
        self.lookup = Lookup(self, folder, cwd, answers)

    @property
    def idle(self) -> bool:
        return not (self.unresolved or self.feeding or self._deliveries or self.streams.keeping)

    # From the workflow.

    def admit(self, job: Job) -> None:
        plan, sink = job.plan, job.sink
        self.unresolved[job.number] = job
        if not isinstance(sink, Ensemble) or sink._size is None:
            self.tallies[plan.name].total += job.count
        if plan.reads or plan.writes:
            self.streams.enrol(job)
        if job.stillborn:
            return self.fail(job, job.stillborn)
        for need in job.needs:
            if need._value is None and need._flaw is None:
                job.unmet += 1
                need._dependants.append(job)
                self.dependants.add(job, need._name)
        if not job.unmet or any(need._flaw for need in job.needs):
            self._on_needs_settled(job)

    def begin_ensemble(self, ensemble: Ensemble[Any, Any], plan: Plan) -> None:
        self.feeding[ensemble] = plan
        self.tallies[plan.name].total += ensemble._size or 0
        self.streams.begin_source(plan, ensemble, ensemble._size)

    def end_ensemble(self, ensemble: Ensemble[Any, Any], flaw: Flaw | None) -> None:
        """No more of its jobs will come. `flaw` says why, if items are left."""
        if (plan := self.feeding.pop(ensemble, None)) is None:
            return
        fed = ensemble._fed
        if flaw and not flaw.cancelled and not flaw.root:
            self.flaws.append(flaw)
        if ensemble._size is not None:
            self.tallies[plan.name].cancelled += ensemble._size - fed
        ensemble._cut_short = None if fed == ensemble._size else flaw
        ensemble._all_fed = True
        self._touched.add(ensemble)
        self.streams.end_source(plan, flaw)

    def stop_feeding(self, ensemble: Ensemble[Any, Any], flaw: Flaw) -> None:
        ensemble._stop_feeding()
        self.post(lambda book: book.end_ensemble(ensemble, flaw))  # behind its last jobs

    def cancel_ensemble(self, ensemble: Ensemble[Any, Any]) -> None:
        for job in [job for job in self.unresolved.values() if job.sink is ensemble]:
            self.cancel(job)
        self.end_ensemble(ensemble, Flaw.cancellation("The ensemble was cancelled."))

    def cancel(self, job: Job) -> None:
        if not job.resolved:
            self.fail(job, Flaw.cancellation())

    # From the dispatcher, as an attempt ends.

    def succeeded(self, job: Job, value: bytes) -> None:
        plan = job.plan
        if plan.servant:
            return plan.servant.succeeded()
        if plan.reads:
            self.streams.seal(job)
        stored = None
        if not job.resolved or job.members:
            stored = self._record(job, value)
        if not job.resolved:
            self.tallies[plan.name].done += job.count
            self._resolve(job, value, stored)
        if plan.reads or plan.writes:
            self.streams.succeeded(job)

    def failed(self, job: Job, flaw: Flaw, permanent: bool = False) -> None:
        """By its own exception, or its timeout."""
        if job.plan.servant:
            return job.plan.servant.failed(flaw)
        job.failures += 1
        self._retry_or_fail(
            job, flaw, not permanent and job.failures <= job.plan.retries, permanent
        )

    def lost(self, job: Job, flaw: Flaw, announced: bool) -> None:
        if job.plan.servant:
            return job.plan.servant.lost(flaw)
        job.losses += 1
        again = job.losses <= job.plan.restarts
        if again and not announced:
            self._deaths[job.plan.name] += 1
            if self._deaths[job.plan.name] <= FAILURES_ANNOUNCED:
                self.notice(f"{first_line(str(flaw.error))}\nIt starts again.")
        self._retry_or_fail(job, flaw, again, permanent=False)

    def interrupted(self, job: Job) -> None:
        """Through no fault of its own."""
        if job.plan.servant:
            job.plan.servant.interrupted()
        elif job.plan.reads or job.plan.writes:
            self.streams.interrupted(job)
        elif not job.resolved:
            self.dispatcher.queue(job, job.plan.demand)
        elif job.checkpointed_on:
            self.dispatcher.free_checkpoints(job)

    def rejected(self, job: Job, reason: str) -> None:
        self.fail(job, Flaw(Unschedulable(f"{job.plan.name} {reason}")))

    # Outcomes.

    def reuse(self, job: Job, value: bytes, stored: Stored) -> None:
        self.tallies[job.plan.name].reused += job.count
        keep = job.sink._keeps_bytes or len(value) <= SMALL_RESULT_BYTES
        self._resolve(job, value, None if keep else stored)

    def fail(self, job: Job, flaw: Flaw) -> None:
        """For good, as far as this start of the run goes."""
        if job.plan.servant:
            return job.plan.servant.failed(flaw)
        if (had_result := job.resolved) and not flaw.cancelled:  # it ran again for a stream
            self.failures.group(job.plan.name, flaw).failed += job.count
        self.dispatcher.stop(job)
        self.refuse(job, flaw)
        if job.checkpointed_on and job.gang is None:
            self.dispatcher.free_checkpoints(job)
        if job.plan.reads or job.plan.writes:
            self.streams.failed(job, flaw, had_result)

    def refuse(self, job: Job, flaw: Flaw) -> None:
        """Resolve its future only."""
        if job.resolved:
            return
        tally = self.tallies[job.plan.name]
        if flaw.cancelled:
            tally.cancelled += job.count
        else:
            tally.failed += job.count
            self.failures.group(job.plan.name, flaw).failed += job.count
            self.flaws.append(flaw)
            if isinstance(job.sink, Ensemble):
                flaw.attention = job.sink._attention
            if tally.failed <= FAILURES_ANNOUNCED * job.count and not flaw.root:
                self.notice(f"{job.plan.name} failed: {flaw.summary}\n{flaw.place}".strip())
        self._resolve(job, flaw, None)

    def deliver(self) -> bool:
        """Make outcomes known, each only once the journal has it. Tell whether there were any."""
        self.journal.flush()
        while self.history.damage:
            self.notice(self.history.damage.pop(0))
        deliveries, any_work = self._deliveries, bool(self._deliveries)
        for _ in range(len(deliveries)):
            job, outcome, stored = deliveries.popleft()
            sink = job.sink
            if type(outcome) is bytes:
                sink._accept(job, outcome, stored)
            else:
                sink._refuse(job, outcome)  # type: ignore[arg-type]
            if isinstance(sink, TaskFuture):
                self._release_dependants(sink)
            else:
                self._touched.add(sink)
        while self._touched:
            self._touched.pop()._notify()
        return any_work

    def halt(self, flaw: Flaw) -> None:
        """End every wait with `flaw`. Nothing more is recorded."""
        for job in [*(job for job, _, _ in self._deliveries), *self.unresolved.values()]:
            job.sink._abandon(job, flaw)
        for ensemble in self._touched:
            ensemble._notify()
        self._deliveries.clear()
        self.unresolved.clear()
        self.dependants = Dependants()
        self.streams.forget()
        self.feeding.clear()

    def prepare_to_run(self, job: Job) -> bool:
        """False if that failed the job."""
        if not job.plan.definition.recorded:
            self._record_recipe(job)
        if job.needs and job.results is None:
            try:
                job.results = {need._number: self._blob_of(need) for need in job.needs}
            except Exception as error:
                self.fail(job, Flaw(error))
                return False
        return True

    def _record_recipe(self, job: Job) -> None:
        definition = job.plan.definition
        definition.recorded = True
        additions = {encodable(label): part.digest for label, part in definition.additions.items()}
        recipe = replace(definition.recipe, additions=additions)
        identity = recipe.digest + digest_additions(definition.additions)
        if identity in self._recipes_noted:
            return
        self._recipes_noted.add(identity)
        self.journal.add(Kind.RECIPE, NO_KEY, recipe)
        if (earlier := self.history.recipes.get(recipe.task)) and not job.resolved:
            if not (self.lookup.has_announced(recipe.task) and is_known(recipe, earlier)):
                self.notice(why_again(recipe, earlier, bool(job.needs or job.plan.reads)))

    def _release_dependants(self, future: TaskFuture[Any]) -> None:
        dependants, future._dependants = future._dependants, []
        for job in dependants:
            job.unmet -= 1
            self.dependants.meet(job, future._name)
            if not job.resolved and (not job.unmet or future._flaw):
                self._on_needs_settled(job)

    def _on_needs_settled(self, job: Job) -> None:
        if job.resolved:
            return
        for need in job.needs:
            if flaw := need._flaw:
                cause = (flaw.root or flaw).summary
                error = DependencyFailed(f"{job.plan.name} has no result of {need._name}: {cause}")
                return self.fail(job, Flaw(error, flaw))
        if job.reach and (refusal := refusal_of_results(job.plan.name, job.reach, job.needs)):
            return self.fail(job, Flaw(refusal))
        if job.needs:
            stand_ins = b"".join(map(_stand_in, job.needs))
            job.key = with_dependencies(job.key, stand_ins)
            if former := job.former:
                keys = tuple(with_dependencies(key, stand_ins) for key in former.keys)
                present = tuple(with_dependencies(key, stand_ins) for key in former.present)
                job.former = former._replace(keys=keys, present=present)
        if self.lookup.settle_key(job):
            self.keyed(job)

    def keyed(self, job: Job) -> None:
        """Its key is final."""
        job.keyed = True
        if job.plan.reads or job.plan.writes:
            return self.streams.keyed(job)
        recorded = self.history.take(job.key)
        if type(recorded) is tuple:
            self.reuse(job, *recorded)
        elif isinstance(recorded, FailureRecord) and recorded.permanent:
            self.fail(job, Flaw(recorded))
        elif self.prepare_to_run(job):
            self.dispatcher.queue(job, job.plan.demand)

    def _retry_or_fail(self, job: Job, flaw: Flaw, retry: bool, permanent: bool) -> None:
        if retry:
            self.tallies[job.plan.name].retried += 1
            self.failures.group(job.plan.name, flaw).retried += 1
            return self.interrupted(job)
        if not job.resolved and job.plan.definition.inputs.untouched():
            if permanent and job.plan.reads:
                self.streams.seal(job)
            if permanent or (job.members and not job.plan.reads):
                self.lookup.storing(job, holds_work=False)
                self.journal.add(Kind.FAILURE, job.lineage or job.key, flaw.record())
        self.fail(job, flaw)

    def _record(self, job: Job, value: bytes) -> Stored | None:
        if not job.plan.definition.inputs.untouched():
            self.notice(
                f"An input of {job.plan.name} changed during the run. Results from then on are "
                "not recorded, and are computed again on resume."
            )
            return None
        key = job.lineage or job.key
        self.lookup.storing(job)
        self.journal.add_result(key, value)
        if job.sink._keeps_bytes or len(value) <= SMALL_RESULT_BYTES:
            return None
        return self.journal.locate(key, value)

    def _resolve(self, job: Job, outcome: bytes | Flaw, stored: Stored | None) -> None:
        job.resolved = True
        if job.unmet:
            self.dependants.drop(job)
        del self.unresolved[job.number]
        self._deliveries.append((job, outcome, stored))

    def _blob_of(self, future: TaskFuture[Any]) -> Blob:
        if (blob := future._blob() if future._blob else None) is None:
            assert future._value is not None
            data = future._value
            if _SCRIPT_REFERENCE in data:
                # It names classes of the workflow's script, which workers get only by value.
                data = dump_for_workers(pickles.loads(data))
            blob = self._new_blob(data)
            future._blob = weakref.ref(blob)
        return blob


def _stand_in(future: TaskFuture[Any]) -> bytes:
    """A dependency counts by its key and by the digest of its result."""
    if len(future._lineage) == len(NO_KEY):
        assert future._value is not None
        future._lineage += xxh3_128_digest(future._value)
    return future._lineage
