"""Takes the events of all streams, and decides when their calls run, and run again."""

from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass, field

from ranktide.orchestrator.errors import Unschedulable
from ranktide.orchestrator.keys.call_key import Format1Keys, lineage
from ranktide.orchestrator.resume.records import FailureRecord, Fate, Ledger
from ranktide.orchestrator.scheduling.resources import Shape
from ranktide.streams.errors import StreamError
from ranktide.workers.protocol import stream_messages as sm

from ..calls.failure import CallFailure, Ending
from . import commands as c
from .consumer import Consumer, Context
from .keeper import Keeper
from .ledger import Comparison, ledger_of
from .members import Member, MemberSet, StreamCall
from .phases import Phase, Trigger
from .reader import CHANGED, Reader
from .termination import Termination, why_needless


@dataclass
class HeldGroup:
    """Calls of one task that wait for the same reason, so that a status need not visit each."""

    calls: dict[StreamCall, None] = field(default_factory=dict)
    items: int = 0


class StreamCoordinator:
    """Tell it events through the `on_` methods, and obey `take_commands` before the next dispatch.

    `settle` makes the decisions that can wait until a round of events is over.
    """

    def __init__(
        self,
        shortage: Callable[[Shape, Shape | None], str | None],
        claimed: Container[bytes],
        random_bytes: Callable[[int], bytes],
    ) -> None:
        """`shortage` is the scheduler's. For `claimed`, see `Roster.check`."""
        self.readers: dict[c.ReaderSpec, Reader] = {}
        self.keepers: dict[c.KeeperSpec, Keeper] = {}
        self.held: defaultdict[object, HeldGroup] = defaultdict(HeldGroup)
        self.giving_way: set[int] = set()
        """Readers' calls that must not start just now, since another call needs their slots."""
        self._shortage, self._claimed = shortage, claimed
        self._calls: dict[int, StreamCall] = {}
        self._held_under: dict[StreamCall, object] = {}
        self._context = context = Context(random_bytes)
        self._termination = Termination(context, self.readers)
        self.holds_back = context.holds_back

    def take_commands(self) -> list[c.Command]:
        self._termination.spread_failures()
        commands, self._context.commands = self._context.commands, []
        return commands

    def settle(self) -> None:
        context = self._context
        self._termination.spread_failures()
        while context.to_advance or context.to_review:
            if context.to_advance:
                self._advance(context.to_advance.popleft())
            else:
                self._review(context.to_review.popitem()[0])
            self._termination.spread_failures()

    def reads_of(self, call: StreamCall) -> tuple[Reader, ...]:
        return tuple(self.readers[spec] for spec in call.plan.reads)

    def readers_of(self, stream: MemberSet) -> list[Reader]:
        return [each for each in self._context.consumers[stream] if isinstance(each, Reader)]

    def keepers_of(self, stream: MemberSet) -> list[Keeper]:
        return [each for each in self._context.consumers[stream] if isinstance(each, Keeper)]

    # Events from the workflow.

    def on_consumer_added(self, spec: c.ConsumerSpec) -> None:
        """A stream opens with its first consumer."""
        context = self._context
        stream = context.streams.setdefault(spec.stream, MemberSet(spec.stream))
        if isinstance(spec, c.KeeperSpec):
            self.keepers[spec] = Keeper(spec, stream, context)
            return context.consumers[stream].insert(0, self.keepers[spec])
        if spec.replay:
            from .dataset_replay import ReplayReader  # it brings numpy

            self.readers[spec] = ReplayReader(spec, stream, context)
        else:
            self.readers[spec] = Reader(spec, stream, context)
        context.consumers[stream].append(self.readers[spec])

    def on_closed(self, spec: c.StreamSpec) -> None:
        stream = self._context.streams[spec]
        stream.closed = True
        self._context.touch(stream)

    def on_aborted(self, spec: c.StreamSpec, failure: CallFailure) -> None:
        self._termination.abort(self._context.streams[spec], failure)

    def on_run_ending(self) -> None:
        """Keepers store the members that they have, and end."""
        for keeper in self.keepers.values():
            if keeper.active and not keeper.has_all:
                failure = CallFailure.cancellation("The run has ended.")
                self._termination.abort(keeper.stream, failure)

    def on_source_begun(self, plan: c.Submission, size: int | None) -> None:
        for stream in map(self._context.streams.__getitem__, plan.writes):
            stream.begin_source(plan, size)
            self._context.touch(stream)
        self._termination.stop_needless_feeding(plan)

    def on_source_ended(self, plan: c.Submission, failure: CallFailure | None) -> None:
        """`failure` says why, if items are left."""
        context = self._context
        for stream in map(context.streams.__getitem__, plan.writes):
            source = stream.sources[plan]
            context.advance(stream.end_source(source))
            context.touch(stream)
            if failure and not failure.cancelled:
                text = f"The items for the stream {stream.name!r} gave {failure.summary}"
                self._termination.abort(stream, CallFailure(StreamError(text), failure))
            elif failure and source.submitted != source.size:
                for consumer in context.consumers[stream]:
                    if consumer.phase is Phase.CHECKING:
                        self._need_reader(consumer, "its members were cancelled")

    # Events from the table of calls.

    def on_submitted(self, call: StreamCall) -> None:
        context, plan = self._context, call.plan
        streams = [context.streams[spec] for spec in plan.writes]
        if alone := bool(streams) and plan not in streams[0].sources:
            self.on_source_begun(plan, call.count)
        self._calls[call.number] = call
        call.members = tuple(stream.add(call) for stream in streams)
        for consumer, member in context.consumers_of(call):
            consumer.add(member)
        if alone:
            self.on_source_ended(plan, None)
        for reader in self.reads_of(call):
            reader.call = call
        if failure := next((each.failure for each in self.reads_of(call) if each.failure), None):
            self._termination.fail(call, failure)  # its stream was aborted before it came
        context.to_advance.append(call)

    def on_keyed(
        self, number: int, key: bytes, former: Format1Keys | None, recorded: c.Recorded | None
    ) -> None:
        call = self._calls[number]
        if call.resolved:
            return
        call.keyed, call.key, call.former, call.recorded = True, key, former, recorded
        if recorded and call.plan.reads:
            for reader in self.reads_of(call):
                reader.comparison = Comparison(recorded.ledgers[reader.stream.name])
                reader.move(Trigger.RECORD_FOUND)
                reader.revisit()
        elif recorded and (isinstance(recorded.outcome, tuple) or recorded.outcome.permanent):
            self._reuse(call)
        self._context.to_advance.append(call)

    def on_dispatched(self, number: int, attempt: int, bindings: sm.Bindings) -> None:
        """Fill in the stream ends for that attempt."""
        context, call = self._context, self._calls[number]
        call.queued, call.running, call.attempt = False, True, attempt
        for reader in self.reads_of(call):
            bindings.readers[reader.stream.name] = reader.bind()
        for member in call.members:
            spec, consumers = member.stream.spec, context.consumers[member.stream]
            destinations = [to for each in reversed(consumers) if (to := each.destination(member))]
            bindings.writers[spec.name] = sm.WriterBinding(
                member.label,
                destinations,
                self.holds_back(member),
                spec.finite,
                bool(call.plan.batch),
            )

    def on_report(self, number: int, message: sm.StreamReport, ranks: int) -> None:
        call = self._calls[number]
        for member in call.members:
            if member.stream.name != message.stream:
                continue
            if isinstance(message, sm.Waited):
                member.stream.blocked_seconds += message.seconds
            elif isinstance(message, sm.Differs):
                for consumer in self._context.consumers[member.stream]:
                    consumer.on_member_differs(member, message.text)
        for reader in self.reads_of(call):
            if reader.stream.name == message.stream:
                reader.on_report(message, ranks, self._claimed)

    def on_reader_ending(self, number: int) -> tuple[bytes, dict[str, Ledger]]:
        """Give the key for the reader's outcome, and the ledgers that go into that key."""
        call = self._calls[number]
        ledgers = {r.stream.name: ledger_of(r.stream, r.pending) for r in self.reads_of(call)}
        call.lineage = lineage(call.key, ledgers)
        return call.lineage, ledgers

    def on_succeeded(self, number: int, inputs_unchanged: bool) -> None:
        call = self._calls[number]
        call.running, call.resolved = False, True
        for consumer, member in self._context.consumers_of(call):
            consumer.on_member_succeeded(member, inputs_unchanged)
        for reader in self.reads_of(call):
            if reader.active:
                self._note_failures(call, reader.stream, reader.stream.failures)
                self._termination.end(reader, Trigger.SUCCEEDED)
        self._context.to_advance.append(call)

    def on_interrupted(self, number: int, attempt: int, has_checkpoint: bool) -> None:
        """The call's attempt has ended with no outcome. `attempt` is the last that began."""
        call = self._calls[number]
        call.running, call.attempt = False, attempt
        for consumer, member in self._context.consumers_of(call):
            consumer.on_member_ended_early(member, has_checkpoint)
        for reader in self.reads_of(call):
            if reader.active:
                reader.stop_writers()
                reader.move(Trigger.INTERRUPTED)
                reader.revisit()
        self._context.to_advance.append(call)

    def on_failed(self, number: int, failure: CallFailure, still_running: bool) -> None:
        """The call has failed for good, or has been cancelled."""
        self._calls[number].running = still_running
        self._termination.note_failed(self._calls[number], failure)
        self._termination.spread_failures()

    # Events from internal calls.

    def on_internal_report(self, spec: c.ConsumerSpec, message: sm.StreamReport) -> None:
        self._consumer(spec).on_internal_report(message)

    def on_internal_call_ended(
        self, spec: c.ConsumerSpec, ending: Ending, failure: CallFailure | None
    ) -> None:
        consumer = self._consumer(spec)
        if failure := consumer.on_internal_call_ended(ending, failure):
            if consumer.stores:  # the others may depend on what it should have stored
                self._termination.abort(consumer.stream, failure)
            self._termination.abort_consumer(consumer, failure)

    # Events from the deadlock breaker.

    def on_giving_way(self, number: int, giving_way: bool) -> None:
        if giving_way:
            self.giving_way.add(number)
            self._context.stop(self._calls[number])
        else:
            self.giving_way.discard(number)
            self._context.to_advance.append(self._calls[number])

    def on_congestion(self, spec: c.ReaderSpec, paused: bool) -> None:
        self.readers[spec].pause(paused)

    def on_inquiry_overdue(self, spec: c.ReaderSpec) -> None:
        name = spec.stream.name
        self.readers[spec].answer(
            f"some members of the stream {name!r} have not been submitted again"
        )

    def on_disk_awaited(self) -> None:
        for keeper in self.keepers.values():
            keeper.on_disk_awaited()

    def on_deadlock(self, spec: c.ReaderSpec, failure: CallFailure) -> None:
        self._termination.abort_consumer(self.readers[spec], failure)

    # Decisions.

    def _consumer(self, spec: c.ConsumerSpec) -> Consumer:
        return self.readers[spec] if isinstance(spec, c.ReaderSpec) else self.keepers[spec]

    def _review(self, stream: MemberSet) -> None:
        for consumer in self._context.consumers[stream]:
            consumer.review()
            if consumer.phase is Phase.CHECKING and (call := consumer.call):
                answers = [reader.agrees_with_record() for reader in self.reads_of(call)]
                if False in answers:
                    self._need_reader(consumer, "it has another number of members")
                elif None not in answers:
                    self._reuse(call)

    def _reuse(self, call: StreamCall) -> None:
        assert call.recorded is not None
        (key, outcome, ledgers), call.recorded = call.recorded, None
        call.lineage = key
        if isinstance(outcome, FailureRecord):
            return self._termination.fail(call, CallFailure(outcome))
        call.resolved = True
        self._context.commands.append(c.ReuseResult(call.number, key, *outcome))
        for reader in self.reads_of(call):
            failures = ledgers[reader.stream.name].fates.count(Fate.FAILED)
            self._note_failures(call, reader.stream, failures)
            self._termination.end(reader, Trigger.REUSED)
        self._context.to_advance.append(call)

    def _note_failures(self, reader: StreamCall, stream: MemberSet, count: int) -> None:
        if count:
            remedy = (
                "It is made again in the first start in which one of them succeeds."
                if stream.spec.keep
                else f"To try them again, use --rerun {reader.plan.name}."
            )
            self._context.notice(
                f"The result of {reader.plan.name} was made with {count:,} failed member(s) in "
                f"the stream {stream.name!r}. {remedy}"
            )

    def _advance(self, call: StreamCall) -> None:
        pairs = self._context.consumers_of(call)
        for consumer, member in pairs:
            if why := consumer.examine(member):
                self._need_reader(consumer, why)
        if call.keyed and not (call.queued or call.running) and _must_run(call, pairs):
            self._try_to_start(call, pairs)
        self._note_held(call)

    def _try_to_start(self, call: StreamCall, pairs: list[tuple[Consumer, Member]]) -> None:
        context, reads = self._context, self.reads_of(call)
        if not any(each.needs(member) for each, member in pairs):  # only its result is wanted
            if pairs and all(each.over for each, _ in pairs):
                return self._termination.fail(call, why_needless(call.members[0].stream))
            for consumer, member in pairs if reads else ():
                if consumer.phase is Phase.CHECKING:
                    self._need_reader(consumer, f"member {member.number} {CHANGED}")
        awaited = [each for each, member in pairs if each.awaits(member)]
        if reason := self._misfit(call, awaited):
            failure = CallFailure(Unschedulable(f"{call.plan.name} {reason}"))
            return self._termination.fail(call, failure)
        for consumer in awaited:
            if not consumer.has_ready_writer:
                consumer.has_ready_writer = True
                context.touch(consumer.stream)
        if reads:
            self._need_reader(reads[0], "a stream that it writes needs its samples")
        if any(each.phase is Phase.ABORTED for each in reads) or call.number in self.giving_way:
            return
        if any(each.phase in (Phase.WAITING, Phase.STARTING) or each.paused for each in awaited):
            return
        if any(each.has_ready_writer for each in reads) or all(each.ended for each in reads):
            self._queue(call, reads)

    def _misfit(self, call: StreamCall, awaited: list[Consumer]) -> str | None:
        """Why the call can never run, alone or beside one of its readers."""
        shortage = self._shortage
        readers = [each.call.plan.demand.shape for each in awaited if each.call and each.active]
        # A reader that cannot fit by itself gets its own refusal.
        besides = (None, *(shape for shape in readers if not shortage(shape, None)))
        return next(filter(None, (shortage(call.plan.demand.shape, b) for b in besides)), None)

    def _queue(self, call: StreamCall, reads: tuple[Reader, ...]) -> None:
        demand, shortage = call.plan.demand, self._shortage
        if reads:
            shapes = {
                s: None for each in reads if not each.ended for s in each.stream.writer_shapes
            }
            fitting = (s for s in shapes if not shortage(s, None) and not shortage(s, demand.shape))
            demand = demand._replace(partners=tuple(fitting))
        call.queued = True
        self._context.commands.append(c.QueueCall(call.number, demand))

    def _need_reader(self, consumer: Consumer, why: str) -> None:
        """The consumer's call has to run, and so needs every member of the streams it reads."""
        call = consumer.call
        assert call is not None
        if consumer.phase is Phase.CHECKING:
            call.recorded = None
            self._context.notice(
                f"{call.plan.name} runs again for the stream {consumer.stream.name!r}: {why}."
            )
        for reader in self.reads_of(call):
            if not reader.active and reader.phase is not Phase.ABORTED:
                reader.move(Trigger.NEEDED)
                reader.revisit()
                self._context.to_advance.append(call)
        for reader in self.reads_of(call):
            if reader.abort_if_needed:
                self._termination.abort_consumer(reader, reader.abort_if_needed)

    def _note_held(self, call: StreamCall) -> None:
        if (key := self._held_under.pop(call, None)) is not None:
            group = self.held[key]
            del group.calls[call]
            group.items -= call.count
            if not group.calls:
                del self.held[key]
        if call.keyed and not (call.queued or call.running or call.resolved):
            plan, numbered = call.plan, all(member.number is not None for member in call.members)
            key = self._held_under[call] = plan.name, plan.reads, plan.writes, numbered
            self.held[key].calls[call] = None
            self.held[key].items += call.count


def _must_run(call: StreamCall, pairs: list[tuple[Consumer, Member]]) -> bool:
    if any(member.number is None or each.is_undecided(member) for each, member in pairs):
        return False
    return any(each.needs(member) for each, member in pairs) or not (call.resolved or call.checking)
