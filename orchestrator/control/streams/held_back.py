"""What the controller does about members that hold their samples back."""

from collections.abc import Collection, Iterable

from ranktide.streams.errors import StreamError

from ..calls.call import Call
from ..calls.failure import CallFailure
from .state import Member, StreamState

PATIENCE_TICKS = 20


def holds_back(member: Member) -> bool:
    """Also beside an atomic stream with the same reader, which may need the two in step."""
    stream = member.stream
    return stream.atomic or (
        stream.reader is not None
        and any(m.stream.atomic and m.stream.reader is stream.reader for m in member.call.members)
    )


def streams_held_back(running: Iterable[Call]) -> set[StreamState]:
    members = (member for call in running for member in call.members)
    return {m.stream for m in members if m.bound_to == m.stream.epoch and holds_back(m)}


class Deadlock:
    """A reader waits for held-back samples, whose member cannot end until that reader reads on."""

    def __init__(self) -> None:
        self._ticks = self._received = 0

    def suspect(
        self,
        starved: Collection[StreamState],
        congested: Collection[StreamState],
        blocked: Collection[Call],
        queued: Iterable[Call],
    ) -> StreamState | None:
        """Call it each tick. `blocked` has all running calls if they all wait, or else none."""
        awaited = (stream for stream in starved if stream in streams_held_back(blocked))
        suspect = next(awaited, None) if congested and all(s.closed for s in starved) else None
        plans = {call.plan for call in blocked}
        if suspect and any(call.plan not in plans for call in queued):
            suspect = None  # another task may free them, once it has slots
        received = sum(fill.received for stream in congested for fill in stream.fills.values())
        self._ticks = self._ticks + 1 if suspect and received == self._received else 0
        self._received = received
        return suspect

    @property
    def is_certain(self) -> bool:
        return self._ticks >= PATIENCE_TICKS


def deadlock_flaw(held: StreamState, full: StreamState) -> CallFailure:
    return CallFailure(
        StreamError(
            f"The reader of {held.name!r} would wait for ever: its members hold their samples back "
            f"until they succeed, and cannot end while the buffer of {full.name!r} is full. Give "
            f"{held.name!r} atomic=False, or {full.name!r} a buffer that holds all its samples."
        )
    )
