"""The life of each call: its dependencies, the journal, retries, and its one outcome."""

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
from ranktide.orchestrator.randomness.shared_generators import refusal_of_results
from ranktide.orchestrator.resume.answers import Answers
from ranktide.orchestrator.resume.journal import Journal
from ranktide.orchestrator.resume.journal_reader import JournalReader
from ranktide.orchestrator.resume.records import NO_KEY, FailureRecord, Kind, Stored
from ranktide.orchestrator.status import Tally
from ranktide.workers.pickling.values import dump_for_workers, workflow_attribute

from ..streams.coordinator import Streaming
from .call import Blob, Call, Plan
from .failure import CallFailure
from .failure_groups import FAILURES_ANNOUNCED, FailureGroups
from .key_lookup import KeyLookup
from .waiting import Dependants

if TYPE_CHECKING:
    from ..gangs.dispatcher import Dispatcher

SMALL_RESULT_BYTES = 256  # no larger than a reference to it would be
_SCRIPT_REFERENCE = str(stored_name(workflow_attribute)).partition(":")[2].encode()


class CallTable:
    dispatcher: "Dispatcher"

    def __init__(
        self,
        folder: RunFolder,
        cwd: Path,
        journal: Journal,
        history: JournalReader,
        answers: Answers,
        new_blob: Callable[[bytes], Blob],
        notice: Callable[[str], None],
        post: Callable[[Callable[["CallTable"], object]], None],
    ) -> None:
        self.journal = journal
        self.history = history
        self.notice = notice
        self._deaths: Counter[str] = Counter()
        self.streams = Streaming(self)
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self.flaws: list[CallFailure] = []
        self.failures = FailureGroups()
        self.dependants = Dependants()
        self.unresolved: dict[int, Call] = {}
        self.feeding: dict[Ensemble[Any, Any], Plan] = {}
        self._new_blob = new_blob
        self.post = post
        self._deliveries: deque[tuple[Call, bytes | CallFailure, Stored | None]] = deque()
        self._touched: set[Ensemble[Any, Any]] = set()
        self._recipes_noted: set[bytes] = set()
        self.lookup = KeyLookup(self, folder, cwd, answers)

    @property
    def idle(self) -> bool:
        return not (self.unresolved or self.feeding or self._deliveries or self.streams.keeping)

    # From the workflow.

    def admit(self, call: Call) -> None:
        plan, sink = call.plan, call.sink
        self.unresolved[call.number] = call
        if not isinstance(sink, Ensemble) or sink._size is None:
            self.tallies[plan.name].total += call.count
        if plan.reads or plan.writes:
            self.streams.enrol(call)
        if call.stillborn:
            return self.fail(call, call.stillborn)
        for need in call.needs:
            if need._value is None and need._flaw is None:
                call.unmet += 1
                need._dependants.append(call)
                self.dependants.add(call, need._name)
        if not call.unmet or any(need._flaw for need in call.needs):
            self._on_needs_settled(call)

    def begin_ensemble(self, ensemble: Ensemble[Any, Any], plan: Plan) -> None:
        self.feeding[ensemble] = plan
        self.tallies[plan.name].total += ensemble._size or 0
        self.streams.begin_source(plan, ensemble, ensemble._size)

    def end_ensemble(self, ensemble: Ensemble[Any, Any], flaw: CallFailure | None) -> None:
        """No more of its calls will come. `flaw` says why, if items are left."""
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

    def stop_feeding(self, ensemble: Ensemble[Any, Any], flaw: CallFailure) -> None:
        ensemble._stop_feeding()
        self.post(lambda book: book.end_ensemble(ensemble, flaw))  # behind its last calls

    def cancel_ensemble(self, ensemble: Ensemble[Any, Any]) -> None:
        for call in [call for call in self.unresolved.values() if call.sink is ensemble]:
            self.cancel(call)
        self.end_ensemble(ensemble, CallFailure.cancellation("The ensemble was cancelled."))

    def cancel(self, call: Call) -> None:
        if not call.resolved:
            self.fail(call, CallFailure.cancellation())

    # From the dispatcher, as an attempt ends.

    def succeeded(self, call: Call, value: bytes) -> None:
        plan = call.plan
        if plan.servant:
            return plan.servant.succeeded()
        if plan.reads:
            self.streams.seal(call)
        stored = None
        if not call.resolved or call.members:
            stored = self._record(call, value)
        if not call.resolved:
            self.tallies[plan.name].done += call.count
            self._resolve(call, value, stored)
        if plan.reads or plan.writes:
            self.streams.succeeded(call)

    def failed(self, call: Call, flaw: CallFailure, permanent: bool = False) -> None:
        """By its own exception, or its timeout."""
        if call.plan.servant:
            return call.plan.servant.failed(flaw)
        call.failures += 1
        self._retry_or_fail(
            call, flaw, not permanent and call.failures <= call.plan.retries, permanent
        )

    def lost(self, call: Call, flaw: CallFailure, announced: bool) -> None:
        if call.plan.servant:
            return call.plan.servant.lost(flaw)
        call.losses += 1
        again = call.losses <= call.plan.restarts
        if again and not announced:
            self._deaths[call.plan.name] += 1
            if self._deaths[call.plan.name] <= FAILURES_ANNOUNCED:
                self.notice(f"{first_line(str(flaw.error))}\nIt starts again.")
        self._retry_or_fail(call, flaw, again, permanent=False)

    def interrupted(self, call: Call) -> None:
        """Through no fault of its own."""
        if call.plan.servant:
            call.plan.servant.interrupted()
        elif call.plan.reads or call.plan.writes:
            self.streams.interrupted(call)
        elif not call.resolved:
            self.dispatcher.queue(call, call.plan.demand)
        elif call.checkpointed_on:
            self.dispatcher.free_checkpoints(call)

    def rejected(self, call: Call, reason: str) -> None:
        self.fail(call, CallFailure(Unschedulable(f"{call.plan.name} {reason}")))

    # Outcomes.

    def reuse(self, call: Call, value: bytes, stored: Stored) -> None:
        self.tallies[call.plan.name].reused += call.count
        keep = call.sink._keeps_bytes or len(value) <= SMALL_RESULT_BYTES
        self._resolve(call, value, None if keep else stored)

    def fail(self, call: Call, flaw: CallFailure) -> None:
        """For good, as far as this start of the run goes."""
        if call.plan.servant:
            return call.plan.servant.failed(flaw)
        if (had_result := call.resolved) and not flaw.cancelled:  # it ran again for a stream
            self.failures.group(call.plan.name, flaw).failed += call.count
        self.dispatcher.stop(call)
        self.refuse(call, flaw)
        if call.checkpointed_on and call.gang is None:
            self.dispatcher.free_checkpoints(call)
        if call.plan.reads or call.plan.writes:
            self.streams.failed(call, flaw, had_result)

    def refuse(self, call: Call, flaw: CallFailure) -> None:
        """Resolve its future only."""
        if call.resolved:
            return
        tally = self.tallies[call.plan.name]
        if flaw.cancelled:
            tally.cancelled += call.count
        else:
            tally.failed += call.count
            self.failures.group(call.plan.name, flaw).failed += call.count
            self.flaws.append(flaw)
            if isinstance(call.sink, Ensemble):
                flaw.attention = call.sink._attention
            if tally.failed <= FAILURES_ANNOUNCED * call.count and not flaw.root:
                self.notice(f"{call.plan.name} failed: {flaw.summary}\n{flaw.place}".strip())
        self._resolve(call, flaw, None)

    def deliver(self) -> bool:
        """Make outcomes known, each only once the journal has it. Tell whether there were any."""
        self.journal.flush()
        while self.history.damage:
            self.notice(self.history.damage.pop(0))
        deliveries, any_work = self._deliveries, bool(self._deliveries)
        for _ in range(len(deliveries)):
            call, outcome, stored = deliveries.popleft()
            sink = call.sink
            if type(outcome) is bytes:
                sink._accept(call, outcome, stored)
            else:
                sink._refuse(call, outcome)  # type: ignore[arg-type]
            if isinstance(sink, TaskFuture):
                self._release_dependants(sink)
            else:
                self._touched.add(sink)
        while self._touched:
            self._touched.pop()._notify()
        return any_work

    def halt(self, flaw: CallFailure) -> None:
        """End every wait with `flaw`. Nothing more is recorded."""
        for call in [*(call for call, _, _ in self._deliveries), *self.unresolved.values()]:
            call.sink._abandon(call, flaw)
        for ensemble in self._touched:
            ensemble._notify()
        self._deliveries.clear()
        self.unresolved.clear()
        self.dependants = Dependants()
        self.streams.forget()
        self.feeding.clear()

    def prepare_to_run(self, call: Call) -> bool:
        """False if that failed the call."""
        if not call.plan.definition.recorded:
            self._record_recipe(call)
        if call.needs and call.results is None:
            try:
                call.results = {need._number: self._blob_of(need) for need in call.needs}
            except Exception as error:
                self.fail(call, CallFailure(error))
                return False
        return True

    def _record_recipe(self, call: Call) -> None:
        definition = call.plan.definition
        definition.recorded = True
        additions = {encodable(label): part.digest for label, part in definition.additions.items()}
        recipe = replace(definition.recipe, additions=additions)
        identity = recipe.digest + digest_additions(definition.additions)
        if identity in self._recipes_noted:
            return
        self._recipes_noted.add(identity)
        self.journal.add(Kind.RECIPE, NO_KEY, recipe)
        if (earlier := self.history.recipes.get(recipe.task)) and not call.resolved:
            if not (self.lookup.has_announced(recipe.task) and is_known(recipe, earlier)):
                self.notice(why_again(recipe, earlier, bool(call.needs or call.plan.reads)))

    def _release_dependants(self, future: TaskFuture[Any]) -> None:
        dependants, future._dependants = future._dependants, []
        for call in dependants:
            call.unmet -= 1
            self.dependants.meet(call, future._name)
            if not call.resolved and (not call.unmet or future._flaw):
                self._on_needs_settled(call)

    def _on_needs_settled(self, call: Call) -> None:
        if call.resolved:
            return
        for need in call.needs:
            if flaw := need._flaw:
                cause = (flaw.root or flaw).summary
                error = DependencyFailed(f"{call.plan.name} has no result of {need._name}: {cause}")
                return self.fail(call, CallFailure(error, flaw))
        if call.rng_use:
            results = ((need, need._name, need._value) for need in call.needs)
            if refusal := refusal_of_results(call.plan.name, call.rng_use, results):
                return self.fail(call, CallFailure(refusal))
        if call.needs:
            stand_ins = b"".join(map(_stand_in, call.needs))
            call.key = with_dependencies(call.key, stand_ins)
            if former := call.former:
                keys = tuple(with_dependencies(key, stand_ins) for key in former.keys)
                current = tuple(with_dependencies(key, stand_ins) for key in former.current)
                call.former = former._replace(keys=keys, current=current)
        if self.lookup.settle_key(call):
            self.keyed(call)

    def keyed(self, call: Call) -> None:
        """Its key is final."""
        call.keyed = True
        if call.plan.reads or call.plan.writes:
            return self.streams.keyed(call)
        recorded = self.history.take(call.key)
        if type(recorded) is tuple:
            self.reuse(call, *recorded)
        elif isinstance(recorded, FailureRecord) and recorded.permanent:
            self.fail(call, CallFailure(recorded))
        elif self.prepare_to_run(call):
            self.dispatcher.queue(call, call.plan.demand)

    def _retry_or_fail(self, call: Call, flaw: CallFailure, retry: bool, permanent: bool) -> None:
        if retry:
            self.tallies[call.plan.name].retried += 1
            self.failures.group(call.plan.name, flaw).retried += 1
            return self.interrupted(call)
        if not call.resolved and call.plan.definition.inputs.untouched():
            if permanent and call.plan.reads:
                self.streams.seal(call)
            if permanent or (call.members and not call.plan.reads):
                self.lookup.storing(call, holds_work=False)
                self.journal.add(Kind.FAILURE, call.lineage or call.key, flaw.record())
        self.fail(call, flaw)

    def _record(self, call: Call, value: bytes) -> Stored | None:
        if not call.plan.definition.inputs.untouched():
            self.notice(
                f"An input of {call.plan.name} changed during the run. Results from then on are "
                "not recorded, and are computed again on resume."
            )
            return None
        key = call.lineage or call.key
        self.lookup.storing(call)
        self.journal.add_result(key, value)
        if call.sink._keeps_bytes or len(value) <= SMALL_RESULT_BYTES:
            return None
        return self.journal.locate(key, value)

    def _resolve(self, call: Call, outcome: bytes | CallFailure, stored: Stored | None) -> None:
        call.resolved = True
        if call.unmet:
            self.dependants.drop(call)
        del self.unresolved[call.number]
        self._deliveries.append((call, outcome, stored))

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
