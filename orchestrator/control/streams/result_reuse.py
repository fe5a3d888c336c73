"""Decides whether a reader's recorded result came from the members that its streams have now."""

from typing import TYPE_CHECKING

from ranktide.orchestrator.keys.call_key import checkpoint_key, ledgers_key, lineage
from ranktide.orchestrator.resume.records import FailureRecord, Fate, Kind, Stored

from ..calls.call import Call
from ..calls.failure import CallFailure
from .state import Member, Phase, StreamState

if TYPE_CHECKING:
    from ..calls.table import CallTable

Recorded = tuple[bytes, Stored] | FailureRecord
CHANGED = "is new or has changed"


class Replay:
    def __init__(self, book: "CallTable") -> None:
        self._book = book
        self._readers: dict[Call, tuple[bytes, Recorded]] = {}
        self._failures: dict[Call, FailureRecord] = {}

    def seal(self, reader: Call) -> None:
        """Record the reader's members. Its outcome goes under a key that includes them."""
        ledgers = {stream.name: stream.ledger() for stream in reader.plan.reads}
        self._book.journal.add(Kind.LEDGERS, ledgers_key(reader.key), ledgers)
        reader.lineage = lineage(reader.key, ledgers)
        self._book.history.ledger_counts[ledgers_key(reader.key)] += 1
        self._name_checkpoints(reader)

    def begin(self, reader: Call) -> bool:
        """Tell whether there is a record to compare with."""
        history = self._book.history
        self._name_checkpoints(reader)
        if ledgers := history.ledgers(ledgers_key(reader.key)):
            key = lineage(reader.key, ledgers)
            if recorded := history.take(key):
                self._readers[reader] = (key, recorded)
                for stream in reader.plan.reads:
                    stream.expect(ledgers[stream.name])
                return True
        return False

    def look_up_writer(self, call: Call) -> None:
        recorded = self._book.history.take(call.key)
        if isinstance(recorded, tuple):
            self._book.reuse(call, *recorded)
        elif recorded and recorded.permanent:
            self._book.fail(call, CallFailure(recorded))
        elif recorded:
            self._failures[call] = recorded

    def compare(self, member: Member) -> str | None:
        """How the member differs, if it does. One that the reader did without is resolved."""
        call, stream = member.call, member.stream
        known = member.fate or (call.resolved if call.plan.reads else call.keyed)
        if (
            stream.phase is not Phase.CHECKING
            or member.compared
            or member.number is None
            or not known
        ):
            return None
        fate = stream.recorded_fate(member)
        # A kept stream tries a failed member again, and the record stands only if it fails again.
        tried_again = fate is Fate.FAILED and stream.keep is not None and member.fate is None
        if tried_again and not member.kept:
            return None
        member.compared = True
        if tried_again:
            return "had failed, and has now succeeded"
        if fate is None or (member.fate and fate not in (member.fate, Fate.UNKNOWN)):
            return CHANGED
        if not call.resolved:
            if fate is Fate.SUPPLIED:
                return CHANGED  # its own record is gone
            if all(
                (other.compared or other.stream.phase is Phase.DONE) and not other.owed_to_keeper
                for other in call.members
            ):
                self._book.refuse(call, self._flaw_for(call, fate, stream))
        if fate is not Fate.UNKNOWN:
            stream.unmatched -= call.count
        return None

    def verdict(self, reader: Call) -> bool | None:
        answers = [stream.agrees_with_record() for stream in reader.plan.reads]
        return False if False in answers else None if None in answers else True

    def accept(self, reader: Call) -> Recorded:
        reader.lineage, recorded = self._readers.pop(reader)
        return recorded

    def discard(self, reader: Call) -> None:
        self._readers.pop(reader, None)

    def _name_checkpoints(self, reader: Call) -> None:
        finishes = self._book.history.ledger_counts[ledgers_key(reader.key)]
        reader.checkpoint_key = checkpoint_key(reader.key, finishes)

    def _flaw_for(self, call: Call, fate: Fate, stream: StreamState) -> CallFailure:
        if fate is Fate.FAILED and (record := self._failures.pop(call, None)):
            flaw = CallFailure(record)
            flaw.tolerated = True
            return flaw
        return CallFailure.cancellation(
            f"The reader of {stream.name!r} finished without this member."
        )
