"""Breaks the standstill in which every running task waits on a stream, and others need slots."""

import time
from collections import Counter

from ..calls.call import Call
from ..calls.table import CallTable
from ..gangs.dispatcher import Dispatcher
from ..gangs.record import GangRecord
from .held_back import Deadlock, deadlock_flaw
from .keeper import Keeping
from .state import StreamState

PATIENCE_TICKS = 3
UNRELATED_PATIENCE_TICKS = 60
"""For queued calls that no stream seems to need. The workflow may be about to feed the stream."""
MOST_EVICTIONS = 3
REMINDER_TICKS = 15


class Stalls:
    def __init__(self, book: CallTable, dispatcher: Dispatcher) -> None:
        self._book, self._dispatcher = book, dispatcher
        self._ticks = 0
        self._moved_at = time.monotonic()
        self._deadlock = Deadlock()
        self._inquiry_ticks = 0
        self._unfed_ticks: dict[StreamState, int] = {}
        self._evictions: Counter[tuple[int, int]] = Counter()

    def everything_waits(self) -> bool:
        """Whether nothing would be lost by ending now. If only keepers are behind, they hurry."""
        if not self._stands_still():
            return False
        behind = [keep for keep in self._book.streams.keeping if keep.has_unsealed]
        for keep in behind:
            keep.hurry()
        # Only a real stop reaches the ranks, and its grace bounds this wait.
        saving = self._dispatcher.verdicts.excusing and any(
            (stream := _awaited(gang)) and stream.saves_at_stop and stream.reader is gang.head
            for gang in self._dispatcher.gangs.values()
        )
        return not (behind or saving)

    def _stands_still(self) -> bool:
        gangs = self._dispatcher.gangs.values()
        return all(_waits(gang, gang.head) for gang in gangs if gang.head)

    def tick(self) -> None:
        streams, dispatcher = self._book.streams, self._dispatcher
        for reader in [reader for reader in streams.held if reader.gang is None]:
            streams.release(reader)
        starved: dict[StreamState, None] = {}
        congested: dict[StreamState, None] = {}
        for gang in dispatcher.gangs.values():
            if gang.head and (stream := _awaited(gang)):
                (starved if stream.reader is gang.head else congested)[stream] = None
        for stream in starved:
            if stream.paused:
                streams.pause(stream, False)
        self._remind(starved)
        self._end_inquiries()
        still = not starved.keys() & congested.keys() and self._stands_still()
        if not still or dispatcher.queued or self._book.feeding:
            self._moved_at = time.monotonic()
        streams.idle_s = time.monotonic() - self._moved_at
        blocked = [gang.head for gang in dispatcher.gangs.values() if still and gang.head]
        if held := self._deadlock.suspect(starved, congested, blocked, dispatcher.queued.values()):
            if self._deadlock.is_certain:
                flaw = deadlock_flaw(held, next(iter(congested)))
                streams.endings.abort_reader(held, flaw)
            return
        stalled = still and bool(starved or congested) and bool(dispatcher.queued)
        self._ticks = self._ticks + 1 if stalled else 0
        if self._ticks < PATIENCE_TICKS:
            return
        if congested:
            self._pause(congested)
        elif self._ticks >= UNRELATED_PATIENCE_TICKS or any(
            map(_awaits, dispatcher.queued.values())
        ):
            self._evict(max((s.reader for s in starved if s.reader), key=lambda call: call.number))

    def _end_inquiries(self) -> None:
        """The workflow may be waiting for a writer before it submits the members in question."""
        streams = self._book.streams
        asking = [stream for stream in streams.states if stream.inquiry]
        quiet = asking and not self._dispatcher.queued and self._stands_still()
        self._inquiry_ticks = self._inquiry_ticks + 1 if quiet else 0
        if self._inquiry_ticks >= UNRELATED_PATIENCE_TICKS:
            reason = f"some members of the stream {asking[0].name!r} have not been submitted again"
            streams.answer(asking[0], reason)

    def _remind(self, starved: dict[StreamState, None]) -> None:
        """The workflow may be waiting for the reader in a way that cannot be told from thinking."""
        unfed = (stream for stream in starved if not stream.closed and not stream.owed)
        self._unfed_ticks = {stream: self._unfed_ticks.get(stream, 0) + 1 for stream in unfed}
        for stream, ticks in self._unfed_ticks.items():
            if ticks == REMINDER_TICKS:
                self._book.notice(
                    f"The reader of {stream.name!r} is waiting: the stream has no writer left, and "
                    "is still open. It ends only after close(), or the end of its `with` block."
                )

    def _pause(self, congested: dict[StreamState, None]) -> None:
        """Their readers wait for other streams, whose writers need these slots."""
        self._ticks = 0
        for stream in congested:
            self._book.notice(f"The writers of {stream.name!r} give way until it is read again.")
            self._book.streams.pause(stream, True)

    def _evict(self, reader: Call) -> None:
        self._ticks = 0
        blocked = min(self._dispatcher.queued.values(), key=lambda call: call.number)
        self._evictions[reader.number, blocked.number] += 1
        if self._evictions[reader.number, blocked.number] > MOST_EVICTIONS:
            reason = f"cannot fit beside the running reader {reader.plan.name}. Allocate more."
            return self._book.rejected(blocked, reason)
        self._book.notice(
            f"{reader.plan.name} has no samples, and holds slots that {blocked.plan.name} needs. "
            "It gives way, and will start again."
        )
        self._book.streams.held.add(reader)
        self._dispatcher.stop(reader)


def _waits(gang: GangRecord, call: Call) -> bool:
    if isinstance(servant := call.plan.servant, Keeping):
        return not servant.busy
    return gang.blocked_on is not None if servant else _awaited(gang) is not None


def _awaited(gang: GangRecord) -> StreamState | None:
    if gang.head is None or gang.blocked_on is None or gang.ending or gang.head.plan.servant:
        return None
    stream = (*gang.head.plan.reads, *gang.head.plan.writes)[gang.blocked_on]
    if stream.keep and not stream.hungry:
        return None  # it waits for the disk
    return None if stream.ended else stream  # then it waits only for its own ranks


def _awaits(call: Call) -> bool:
    """Whether a stream may be waiting for this call."""
    return bool(call.members or call.plan.reads or getattr(call.sink, "_dependants", None))
