"""One stream's members, and what its reader has had of them."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any

from ranktide.orchestrator.resume.records import NO_KEY, Fate, Ledger
from ranktide.orchestrator.scheduling.resources import Shape
from ranktide.streams.buffers import Buffer, Fifo
from ranktide.streams.checks.finite_option import Finite
from ranktide.streams.protocol.labels import first_of, label_for
from ranktide.workers.protocol.stream_messages import Filled

from ..calls.call import Call, Plan
from .membership import Roster

if TYPE_CHECKING:
    from ranktide.orchestrator.ensemble import Ensemble

    from ..calls.failure import CallFailure
    from .keeper import Keeping
    from .loader import Loader

DEFAULT_BUFFER = Fifo(1024)
DEFAULT_BUFFER_BYTES = 256 << 20
_ENTRY = 1 + len(NO_KEY)


class Phase(Enum):
    NO_READER = "waiting for a reader"
    CHECKING = "comparing its members with the recorded ones"
    WANTED = "starting its reader"
    FLOWING = "flowing"
    DONE = "done"
    ABORTED = "aborted"


class Copy(Enum):
    """How far a kept stream's member is on its way to disk."""

    UNKNOWN = 0
    WANTED = 1
    DELIVERED = 2
    STORED = 3


@dataclass(eq=False)
class Source:
    """One `submit` or `map` of writers. Members are numbered in the order of submission."""

    size: int | None
    ensemble: "Ensemble[Any, Any] | None"
    base: int | None = None  # unknown while an earlier source's size is
    width: int = 1  # the items in each of its calls but the last
    enrolled: int = 0  # items
    ended: bool = False
    members: list["Member"] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Member:
    """One call's place in a stream. A batch's stands for `call.count` members, from `number` on."""

    stream: "StreamState"
    source: Source
    call: Call
    fate: Fate | None = None  # FAILED or DROPPED, once it can never be supplied
    compared: bool = False
    bound_to: int = 0  # the reader's epoch that its running attempt sends to
    copy: Copy = Copy.UNKNOWN
    delivery: int = 0  # the number under which its running attempt sends to the keeper
    carried_over: bool = False  # whether that delivery began in an earlier attempt

    @property
    def kept(self) -> bool:
        """Then a reader gets it from disk, and its task need not run."""
        return self.copy in (Copy.DELIVERED, Copy.STORED)

    @property
    def owed_live(self) -> bool:
        return self in self.stream.owed and not self.kept

    @property
    def owed_to_keeper(self) -> bool:
        keep = self.stream.keep
        return keep is not None and keep.active and self in keep.owed

    @property
    def number(self) -> int | None:
        base = self.source.base
        return None if base is None else base + self.call.first

    @property
    def label(self) -> int:
        """What its samples travel under."""
        return label_for(self.number or 0, self.call.count)

    @property
    def key(self) -> bytes:
        """Empty for a member that reads another stream and has not ended."""
        return self.call.lineage if self.call.plan.reads else self.call.key


class StreamState:
    def __init__(
        self,
        name: str,
        buffer: Buffer | None,
        max_failures: int,
        atomic: bool = False,
        finite: Finite = True,
    ) -> None:
        self.name, self.max_failures = name, max_failures
        self.buffer = buffer or DEFAULT_BUFFER
        self.most_bytes = None if buffer else DEFAULT_BUFFER_BYTES
        self.atomic, self.finite = atomic, finite
        self.keep: Keeping | None = None
        self.loader: Loader | None = None
        self.loadable: dict[int, Member] = {}
        """Those of `owed` that are on disk, by label."""
        self.member_period = 0
        self.phase = Phase.NO_READER
        self.reader: Call | None = None
        self.closed = False
        self.sources: dict[Plan, Source] = {}
        self.owed: dict[Member, None] = {}
        """Members that the reader's current attempt has yet to get."""
        self._owed_count = 0
        self.enrolled = 0
        self.starved_seconds = self.blocked_seconds = 0.0
        self.failures = 0
        self.lost = 0  # failed or dropped
        self.writer_shapes: dict[Shape, None] = {}
        self.has_ready_writer = False
        self.paused = False
        self.saves_at_stop = False
        self.abort: CallFailure | None = None
        self.abort_if_wanted: CallFailure | None = None
        self.epoch = 1
        self.secret = b""
        self.addresses: dict[int, bytes] = {}
        self.fills: dict[int, Filled] = {}  # by rank
        self.last_supply: object = None
        self.roster = Roster()
        self.inquiry: Iterator[str | None] | None = None
        self.verdicts: list[str] = []
        self.recorded = Ledger(None, b"")
        self.unmatched = 0
        self._open_sources = 0
        self._unnumbered: deque[Source] = deque()
        self._numbered = 0
        self._by_base: list[Source] = []

    def members(self) -> Iterator[Member]:
        return (member for source in self.sources.values() for member in source.members)

    def member(self, number: int) -> Member | None:
        """The one that has that number, or the batch that holds it."""
        source = self._source_of(number)
        index = number - (source.base or 0) if source else 0
        return source.members[index // source.width] if source and index < source.enrolled else None

    def may_get(self, number: int) -> bool:
        """Whether a member with that number exists, or could still come."""
        source = self._source_of(number)
        if source and (source.size is None or number < (source.base or 0) + source.size):
            return not source.ended or self.member(number) is not None
        return not self.closed

    def _source_of(self, number: int) -> Source | None:
        position = bisect_right(self._by_base, number, key=lambda source: source.base or 0)
        return self._by_base[position - 1] if position else None

    @property
    def threshold(self) -> int:
        """For each reader rank."""
        return 0 if isinstance(self.buffer, Fifo) else self.buffer.threshold

    @property
    def capacity(self) -> int:
        """For each reader rank. That of the default buffer depends on the size of a sample."""
        return min((fill.capacity for fill in self.fills.values()), default=self.buffer.capacity)

    @property
    def total(self) -> int | None:
        return self._numbered if self.closed and not self._unnumbered else None

    @property
    def all_enrolled(self) -> bool:
        return self.closed and not self._open_sources

    @property
    def ended(self) -> bool:
        return self.all_enrolled and not self.owed

    @property
    def hungry(self) -> bool:
        return self.phase in (Phase.WANTED, Phase.FLOWING)

    @property
    def reading_is_over(self) -> bool:
        return self.phase in (Phase.DONE, Phase.ABORTED)

    @property
    def over(self) -> bool:
        """Whether it has no use for members any more."""
        return self.reading_is_over and not (self.keep and self.keep.active)

    @property
    def reader_addresses(self) -> list[bytes]:
        return [address for _, address in sorted(self.addresses.items())]

    @property
    def finished(self) -> int:
        return self._numbered if self.ended else self.enrolled - self._owed_count

    @property
    def supplied(self) -> int:
        return self.enrolled - self._owed_count - self.lost

    def add_source(self, plan: Plan, source: Source) -> None:
        self.sources[plan] = source
        self.writer_shapes[plan.demand.shape] = None
        self._open_sources += 1
        self._unnumbered.append(source)
        self._number_sources()

    def add_member(self, call: Call) -> Member:
        source = self.sources[call.plan]
        member = Member(self, source, call)
        source.members.append(member)
        self.owed[member] = None
        if self.keep:
            self.keep.owed[member] = None
        source.enrolled += call.count
        self.enrolled += call.count
        self._owed_count += call.count
        return member

    def discharge(self, member: Member) -> None:
        """The reader's current attempt has it, or will never get it."""
        if member in self.owed:
            del self.owed[member]
            self._owed_count -= member.call.count

    def end_source(self, source: Source) -> list[Source]:
        """Give the later sources that have their numbers now."""
        source.ended = True
        self._open_sources -= 1
        if source.size is None:
            source.size = source.enrolled
        return self._number_sources()

    def answer(self, verdict: str) -> None:
        self.inquiry = None
        self.verdicts.append(verdict)

    def begin_again(self) -> None:
        """For a new attempt of the reader, which starts with nothing."""
        self.phase = Phase.WANTED
        self.epoch += 1
        self.addresses, self.fills = {}, {}
        self.last_supply = self.inquiry = None
        self.verdicts = []
        self.paused = self.saves_at_stop = False
        self.loadable = {}
        self.owed = {member: None for member in self.members() if member.fate is None}
        self._owed_count = sum(member.call.count for member in self.owed)

    def note_complete(self, start: int, stop: int) -> None:
        """The reader's checkpoint holds the members with these labels whole."""
        for label in range(start, stop):
            member = self.member(first_of(label))
            # One with no result must run for that.
            if member and member.label == label and member.call.resolved:
                self.discharge(member)

    def to_load(self) -> Iterator[int]:
        return iter(self.loadable)

    def begin_loading(self, label: int) -> tuple[int, int]:
        """Give the label again, and the latest attempt that the reader may have seen."""
        member = self.loadable[label]
        self.roster.add(member)
        return label, member.call.attempt

    def loaded(self, labels: Sequence[int]) -> None:
        for label in labels:
            self.discharge(self.loadable.pop(label))

    def ledger(self) -> Ledger:
        entries = bytearray()
        for source in self.sources.values():
            if source.base is None:
                break
            if source.members or source.ended:
                entries += bytes(source.base * _ENTRY - len(entries))
                entries += b"".join(self._entry(m) * m.call.count for m in source.members)
            if source.ended and source.size:
                entries += (bytes([Fate.DROPPED]) + NO_KEY) * min(1, source.size - source.enrolled)
        return Ledger(self.total, bytes(entries))

    def expect(self, ledger: Ledger) -> None:
        self.phase = Phase.CHECKING
        self.recorded = ledger
        fates = ledger.members[::_ENTRY]
        self.unmatched = len(fates) - fates.count(Fate.UNKNOWN)

    def recorded_failures(self) -> int:
        return self.recorded.members[::_ENTRY].count(Fate.FAILED)

    def recorded_fate(self, member: Member) -> Fate | None:
        """What became of this member for the recorded result; None if that had another here."""
        number, ledger = member.number, self.recorded
        assert number is not None
        stop = number + member.call.count
        if ledger.total is not None and stop > ledger.total:
            return None
        entries = ledger.members[number * _ENTRY : stop * _ENTRY]
        if not any(entries[::_ENTRY]):
            return Fate.UNKNOWN
        if entries != (entry := entries[:_ENTRY]) * member.call.count:
            return None
        return Fate(entry[0]) if entry[1:] == member.key and entry[0] != Fate.DROPPED else None

    def agrees_with_record(self) -> bool | None:
        """None while it is too early to say. Members that differ are caught one by one."""
        ledger, total = self.recorded, self.total
        if total is not None:
            if total < len(ledger.members) // _ENTRY or ledger.total not in (None, total):
                return False
        return True if not self.unmatched and (ledger.total is None or total is not None) else None

    def _entry(self, member: Member) -> bytes:
        fate = member.fate or (Fate.CUT_OFF if member in self.owed else Fate.SUPPLIED)
        if fate is Fate.CUT_OFF and not member.call.keyed:
            return bytes(_ENTRY)
        return bytes([fate]) + member.key if member.key else bytes([Fate.DROPPED]) + NO_KEY

    def _number_sources(self) -> list[Source]:
        numbered = []
        while self._unnumbered:
            source = self._unnumbered[0]
            if source.base is None:
                source.base = self._numbered
                numbered.append(source)
                self._by_base.append(source)
            if source.size is None:
                break
            self._numbered += source.size
            self._unnumbered.popleft()
        return numbered
