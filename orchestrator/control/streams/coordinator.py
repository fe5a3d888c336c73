"""Decides when a stream's reader and writers run, and run again.

Writers start once the reader listens. Until the reader's result is recorded, each of its attempts
is owed every member, whatever the journal says of them. A member that is kept comes from disk.
"""

from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ranktide.orchestrator.ensemble import Ensemble
from ranktide.streams.errors import StreamError
from ranktide.workers.protocol import stream_messages as sm

from ..calls.call import Call, Plan, Stage
from ..calls.failure import CallFailure
from ..calls.waiting import HeldCalls
from . import bindings as reader_link
from .result_reuse import CHANGED, Replay
from .state import Copy, Member, Phase, Source, StreamState
from .termination import Endings

if TYPE_CHECKING:
    from ..calls.table import CallTable
    from .keeper import Keeping


class Streaming:
    def __init__(self, book: "CallTable") -> None:
        self.states: list[StreamState] = []
        self.held: set[Call] = set()
        """Readers that must not start just now."""
        self.idle_s = 0.0
        """How long every task has waited on a stream that nothing flows through."""
        self.parking = HeldCalls()
        self._book = book
        self.endings = Endings(book, self)
        self._replay = Replay(book)
        self.seal = self._replay.seal
        self._changed: dict[StreamState, None] = {}
        self._to_advance: deque[Call] = deque()

    @property
    def keeping(self) -> list["Keeping"]:
        """Those whose keepers have not ended."""
        return [s.keep for s in list(self.states) if s.keep and not s.keep.shelf.over.is_set()]

    # From the workflow.

    def open(self, stream: StreamState) -> None:
        self.states.append(stream)
        if stream.keep:
            stream.keep.start()

    def close(self, stream: StreamState) -> None:
        stream.closed = True
        self._changed[stream] = None

    def begin_source(
        self, plan: Plan, ensemble: Ensemble[Any, Any] | None, size: int | None
    ) -> None:
        for stream in plan.writes:
            stream.add_source(plan, Source(size, ensemble, width=plan.batch or 1))
            self._changed[stream] = None
        self.endings.stop_needless_feeding(plan, ensemble)

    def end_source(self, plan: Plan, flaw: CallFailure | None) -> None:
        for stream in plan.writes:
            source = stream.sources[plan]
            numbered = stream.end_source(source)
            self._changed[stream] = None
            if flaw and not flaw.cancelled:
                error = StreamError(f"The items for the stream {stream.name!r} gave {flaw.summary}")
                self.endings.abort(stream, CallFailure(error, flaw))
            elif flaw and stream.phase is Phase.CHECKING and source.enrolled != source.size:
                self._want(stream, "its members were cancelled")
            self._to_advance += (member.call for later in numbered for member in later.members)

    def enrol(self, call: Call) -> None:
        alone = not isinstance(call.sink, Ensemble)
        if alone:
            self.begin_source(call.plan, None, call.count)
        call.members = tuple(stream.add_member(call) for stream in call.plan.writes)
        if alone:
            self.end_source(call.plan, None)
        for stream in call.plan.reads:
            stream.reader = call
        self._to_advance.append(call)

    # From keepers, loaders and endings.

    def touch(self, stream: StreamState) -> None:
        self._changed[stream] = None

    def advance(self, members: Iterable[Member]) -> None:
        self._to_advance += (member.call for member in members)

    def revisit(self, stream: StreamState) -> None:
        self._to_advance += (member.call for member in stream.owed)
        # One that waited for this reader, and that its ledger then excused, may be owed elsewhere.
        self._to_advance += (
            m.call for m in stream.members() if m.owed_to_keeper or len(m.call.members) > 1
        )
        if stream.phase is Phase.CHECKING:
            self._to_advance += (member.call for member in stream.members() if member.fate)
        self._changed[stream] = None

    def kept(self, stream: StreamState) -> None:
        if stream.reader is None and stream.phase is Phase.NO_READER:
            stream.phase = Phase.DONE

    # From the book.

    def keyed(self, call: Call) -> None:
        if not call.plan.reads:
            self._replay.look_up_writer(call)
        elif self._replay.begin(call):
            for stream in call.plan.reads:
                self.revisit(stream)
        self._to_advance.append(call)

    def succeeded(self, call: Call) -> None:
        for member in call.members:
            if keep := member.stream.keep:
                keep.end_delivery(member, succeeded=True)
            if member.bound_to == member.stream.epoch:
                member.stream.discharge(member)
                self._changed[member.stream] = None
        call.failures = call.losses = 0
        for stream in call.plan.reads:
            self._note_failures(call, stream, stream.failures)
            self.endings.end(stream, Phase.DONE)
        self._to_advance.append(call)

    def interrupted(self, call: Call) -> None:
        for member in call.members:
            if keep := member.stream.keep:
                keep.attempt_interrupted(member)
        for stream in call.plan.reads:
            if stream.hungry:
                self.endings.stop_writers(stream)
                stream.begin_again()
                self.revisit(stream)
        self._to_advance.append(call)

    def failed(self, call: Call, flaw: CallFailure, had_result: bool) -> None:
        for stream in call.plan.reads:
            self._replay.discard(call)
            self.endings.abort_reader(stream, flaw)
        for member in call.members:
            if keep := member.stream.keep:
                keep.end_delivery(member, succeeded=False)
            if member.fate is None and (member.owed_live or member.owed_to_keeper):
                self.endings.lose(member, flaw, had_result)
        self._to_advance.append(call)

    # From the dispatcher.

    def bind(self, call: Call, bindings: sm.Bindings) -> None:
        self._changed |= dict.fromkeys(reader_link.bind(call, bindings))

    def report(self, call: Call, message: sm.StreamReport, ranks: int) -> None:
        if call.plan.servant:
            return call.plan.servant.report(message)
        if isinstance(message, sm.Waited):
            return reader_link.note_wait(call, message)
        if isinstance(message, sm.Differs):
            return reader_link.note_difference(call, message, self._book.notice)
        stream = reader_link.stream_named(call, message.stream)
        match message:
            case sm.Listening() if reader_link.note_listening(stream, message, ranks):
                self.revisit(stream)
            case sm.Filled():
                stream.fills[message.rank] = message
            case sm.SavesAtStop():
                stream.saves_at_stop = True
            case sm.Inquiry():
                claimed = self._book.history.claims
                stream.inquiry = stream.roster.inquire(stream, message.tokens, claimed)
                self._changed[stream] = None

    # From the controller.

    def pause(self, stream: StreamState, paused: bool) -> None:
        stream.paused = paused
        if paused:
            self.endings.stop_writers(stream)
        self.revisit(stream)

    def answer(self, stream: StreamState, verdict: str) -> None:
        stream.answer(verdict)
        self._changed[stream] = None

    def release(self, reader: Call) -> None:
        self.held.discard(reader)
        self._to_advance.append(reader)

    def settle(self) -> bool:
        """Act on all that has changed. Tell whether anything had."""
        any_work = bool(self._to_advance or self._changed)
        while self._to_advance or self._changed:
            while self._to_advance:
                self._advance(self._to_advance.popleft())
            if self._changed:
                self._review(self._changed.popitem()[0])
        return any_work

    def forget(self) -> None:
        self.parking = HeldCalls()
        for stream in self.states:
            for member in stream.members():
                member.call.members = ()
            stream.reader = stream.keep = stream.loader = None
            stream.sources.clear()

    def _review(self, stream: StreamState) -> None:
        if stream.keep:
            stream.keep.review()
        reader = stream.reader
        if reader is None:
            return
        if stream.loader:
            stream.loader.review()
        if stream.phase is Phase.CHECKING:
            if (verdict := self._replay.verdict(reader)) is False:
                self._want(stream, "it has another number of members")
            elif verdict:
                self._reuse(reader)
        elif stream.hungry and reader.gang:
            if news := reader_link.news(stream):
                self._book.dispatcher.tell_reader(reader, news)
        elif stream.phase is Phase.WANTED:
            self._to_advance.append(reader)

    def _reuse(self, reader: Call) -> None:
        recorded = self._replay.accept(reader)
        if not isinstance(recorded, tuple):
            return self._book.fail(reader, CallFailure(recorded))
        self._book.reuse(reader, *recorded)
        for stream in reader.plan.reads:
            self._note_failures(reader, stream, stream.recorded_failures())
            self.endings.end(stream, Phase.DONE)
        self._to_advance.append(reader)

    def _note_failures(self, reader: Call, stream: StreamState, count: int) -> None:
        if count:
            remedy = (
                "It is made again in the first start in which one of them succeeds."
                if stream.keep
                else f"To try them again, use --rerun {reader.plan.name}."
            )
            self._book.notice(
                f"The result of {reader.plan.name} was made with {count:,} failed member(s) in "
                f"the stream {stream.name!r}. {remedy}"
            )

    def _advance(self, call: Call) -> None:
        for member in call.members:
            if keep := member.stream.keep:
                self._look_on_disk(keep, member)
            if difference := self._replay.compare(member):
                self._want(member.stream, f"member {member.number} {difference}")
            if member.stream.phase is Phase.CHECKING or member.stream.inquiry:
                self._changed[member.stream] = None
        if (
            call.stage is Stage.IDLE
            and call.keyed
            and self._must_run(call)
            and self._may_start(call)
        ):
            if self._book.prepare_to_run(call):
                self._queue(call)
        self.parking.note(call, call.stage is Stage.IDLE and call.keyed and not call.resolved)

    def _look_on_disk(self, keep: "Keeping", member: Member) -> None:
        stream = member.stream
        if member.copy is Copy.UNKNOWN:
            keep.judge(member)
        if member.kept and stream.hungry and member in stream.owed:
            stream.has_ready_writer = True
            self._changed[stream] = None
            if member.copy is Copy.DELIVERED:
                keep.hurry()
            elif stream.phase is Phase.FLOWING and member.number is not None:
                stream.loadable[member.label] = member

    def _must_run(self, call: Call) -> bool:
        members, reads = call.members, call.plan.reads
        if any(member.number is None for member in members):
            return False
        if any(m.owed_to_keeper and m.copy is Copy.UNKNOWN for m in members):
            return False
        if any(m.owed_to_keeper or (m.stream.hungry and m.owed_live) for m in members):
            return True
        if call.resolved or any(stream.phase is Phase.CHECKING for stream in reads):
            return False
        if members and all(member.stream.over for member in members):
            self._book.fail(call, self.endings.why_needless(members[0].stream))
            return False
        for member in members:
            if member.stream.phase is Phase.CHECKING and reads:
                self._want(member.stream, f"member {member.number} {CHANGED}")
        return True

    def _may_start(self, call: Call) -> bool:
        shortage, shape = self._book.dispatcher.shortage, call.plan.demand.shape
        waiting = [
            m.stream
            for m in call.members
            if m.owed_live and (m.stream.hungry if m.stream.keep else not m.stream.over)
        ]
        readers = [s.reader.plan.demand.shape for s in waiting if s.reader and s.hungry]
        # A reader that cannot fit by itself gets its own refusal.
        for beside in (None, *(reader for reader in readers if not shortage(reader))):
            if reason := shortage(shape, beside):
                self._book.rejected(call, reason)
                return False
        for stream in waiting:
            if not stream.has_ready_writer:
                stream.has_ready_writer = True
                self._changed[stream] = None
        reads = call.plan.reads
        for stream in reads:
            self._want(stream, "a stream that it writes needs its samples")
        if any(s.phase is Phase.ABORTED for s in reads) or call in self.held:
            return False
        if any(s.phase in (Phase.NO_READER, Phase.WANTED) or s.paused for s in waiting):
            return False
        fed = any(stream.has_ready_writer for stream in reads)
        return fed or all(stream.ended for stream in reads)

    def _queue(self, call: Call) -> None:
        demand, shortage = call.plan.demand, self._book.dispatcher.shortage
        if call.plan.reads:
            shapes = {
                shape: None for s in call.plan.reads if not s.ended for shape in s.writer_shapes
            }
            fitting = (s for s in shapes if not shortage(s) and not shortage(s, demand.shape))
            demand = demand._replace(partners=tuple(fitting))
        self._book.dispatcher.queue(call, demand)

    def _want(self, stream: StreamState, why: str) -> None:
        """Its reader has to run."""
        reader = stream.reader
        assert reader is not None
        if stream.phase is Phase.CHECKING:
            self._replay.discard(reader)
            self._book.notice(
                f"{reader.plan.name} runs again for the stream {stream.name!r}: {why}."
            )
        for read in reader.plan.reads:
            if not read.hungry and read.phase is not Phase.ABORTED:
                read.begin_again()
                self.revisit(read)
                self._to_advance.append(reader)
        for read in reader.plan.reads:
            if read.abort_if_wanted:
                self.endings.abort(read, read.abort_if_wanted)
