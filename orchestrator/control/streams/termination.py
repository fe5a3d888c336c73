"""How a stream loses members, ends, or is aborted, and what that does to its writers."""

from typing import TYPE_CHECKING, Any

from ranktide.orchestrator.ensemble import Ensemble
from ranktide.orchestrator.errors import DependencyFailed, Unschedulable
from ranktide.orchestrator.resume.records import Fate
from ranktide.streams.errors import StreamError
from ranktide.streams.protocol.labels import name_of

from ..calls.call import Plan, Stage
from ..calls.failure import CallFailure
from ..calls.failure_groups import FAILURES_ANNOUNCED
from .state import Member, Phase, StreamState

if TYPE_CHECKING:
    from ..calls.table import CallTable
    from .coordinator import Streaming


class Endings:
    def __init__(self, book: "CallTable", streams: "Streaming") -> None:
        self._book, self._streams = book, streams

    def abort(self, stream: StreamState, flaw: CallFailure) -> None:
        if stream.keep and stream.keep.active:
            stream.abort = flaw
            stream.keep.abandon(flaw)
            if stream.reading_is_over:
                self.end(stream, stream.phase)
        self.abort_reader(stream, flaw)

    def abort_reader(self, stream: StreamState, flaw: CallFailure) -> None:
        if stream.reading_is_over:
            return
        stream.abort = flaw
        self.end(stream, Phase.ABORTED)
        if stream.reader:
            self._book.fail(stream.reader, flaw)

    def lose(self, member: Member, flaw: CallFailure, had_result: bool) -> None:
        stream = member.stream
        member.fate = Fate.DROPPED if flaw.cancelled else Fate.FAILED
        stream.discharge(member)
        if stream.keep:
            stream.keep.owed.pop(member, None)
        stream.lost += member.call.count
        self._streams.touch(stream)
        if flaw.cancelled or stream.over:
            return
        stream.failures += member.call.count
        if had_result and stream.failures <= FAILURES_ANNOUNCED * member.call.count:
            self._book.notice(
                f"{name_of(member.label)} of the stream {stream.name!r} had succeeded, and failed "
                f"when it ran again to supply its samples: {flaw.summary}\n{flaw.place}".strip()
            )
        if stream.failures <= stream.max_failures:
            flaw.tolerated = True
            return
        kind = Unschedulable if flaw.is_a(Unschedulable) else StreamError
        batch = " (each item of a failed batch counts)" if member.call.plan.batch else ""
        error = kind(
            f"The stream {stream.name!r} was aborted, because {stream.failures} of its members "
            f"failed{batch} and max_failures is {stream.max_failures}. The last gave {flaw.summary}"
        )
        checking = stream.phase is Phase.CHECKING and not stream.keep and member.number is not None
        if checking and stream.recorded_fate(member) is Fate.UNKNOWN:
            stream.abort_if_wanted = CallFailure(error, flaw)  # the recorded reader did without it
        else:
            self.abort(stream, CallFailure(error, flaw))

    def end(self, stream: StreamState, phase: Phase) -> None:
        self.stop_writers(stream)
        stream.phase = phase
        stream.epoch += 1
        self._streams.revisit(stream)
        for plan, source in stream.sources.items():
            if not source.ended:
                self.stop_needless_feeding(plan, source.ensemble)
        for other in self._streams.states:
            if other.paused:
                self._streams.pause(other, False)

    def stop_needless_feeding(self, plan: Plan, ensemble: Ensemble[Any, Any] | None) -> None:
        if ensemble and plan.writes and all(stream.over for stream in plan.writes):
            self._book.stop_feeding(ensemble, self.why_needless(plan.writes[0]))

    def why_needless(self, stream: StreamState) -> CallFailure:
        cause = stream.abort
        if cause is None or cause.cancelled:
            return CallFailure.cancellation(
                f"The reader of {stream.name!r} ended without this member."
            )
        state = "is aborted" if stream.keep else "has no reader now"
        error = DependencyFailed(f"The stream {stream.name!r} {state}: {cause.summary}")
        return CallFailure(error, cause)

    def stop_writers(self, stream: StreamState) -> None:
        for member in stream.owed:
            call = member.call
            if call.stage is Stage.QUEUED or member.bound_to == stream.epoch:
                self._book.dispatcher.stop(call)
