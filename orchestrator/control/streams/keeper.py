"""Which members of a kept stream are on disk, and the keeper call that puts them there.

An attempt of a member is one *delivery* to the keeper, under a number of its own, so that attempts
never mix. The keeper stores only the deliveries that it is told have succeeded. A member with a
checkpoint carries its delivery over to the next attempt, for as long as their samples agree.
"""

import itertools
import pickle
import secrets
import threading
from bisect import bisect_left
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.msgpack import encode
from xxhash import xxh3_128_digest

from ranktide.streams.datasets.settings import Keep
from ranktide.streams.protocol.labels import first_of, name_of
from ranktide.workers.protocol import stream_messages as sm

from ..calls.call import Stage
from ..calls.failure import CallFailure
from ..calls.internal_calls import InternalCall, InternalCallSpec
from .held_back import holds_back
from .state import Copy, Member, Phase, StreamState

if TYPE_CHECKING:
    from ..calls.table import CallTable

FIRST_SEAL_S = 5.0


@dataclass(eq=False)
class DatasetTarget:
    """Where and how a stream is kept. The workflow's thread waits on it."""

    directory: Path
    settings: Keep
    over: threading.Event = field(default_factory=threading.Event)
    flaw: CallFailure | None = None

    @property
    def losses(self) -> str:
        """Stands for the settings that change the values. Empty if none does."""
        return repr(self.settings.error) if self.settings.error else ""


class Keeping(InternalCall):
    def __init__(
        self, book: "CallTable", post: InternalCallSpec, stream: StreamState, shelf: DatasetTarget
    ) -> None:
        super().__init__(book, post)
        self.shelf = shelf
        self.owed: dict[Member, None] = {}
        """Members that no keeper has had yet, or that are still to be looked for on disk."""
        self.stored = 0
        self.active = True  # until it is complete or abandoned
        self._stream = stream
        self._deliveries = itertools.count(1)
        self._unsealed: dict[int, Member] = {}  # by number
        self._on_disk: dict[int, sm.KeptRow] = {}
        self._surveyed: list[sm.KeptRow] = []  # in order of member
        self._reset()

    def _reset(self) -> None:
        """For a new keeper."""
        self._address = b""
        self._orders = sm.KeeperCommands()
        self._lots = 0
        self._unanswered = self._ending = self._hurried = False
        self._reopened = self._told_outdated = False
        self._unsealed.clear()

    @property
    def listening(self) -> bool:
        return bool(self._address)

    @property
    def has_unsealed(self) -> bool:
        return bool(self._unsealed)

    @property
    def busy(self) -> bool:
        """Whether others are waiting for it, rather than it for them."""
        return not self.listening or self._hurried or not self.active

    def start(self) -> None:
        self._secret = secrets.token_bytes(32)
        shelf, stream = self.shelf, self._stream
        self._start(
            stream.name, shelf.directory, shelf.settings, stream.finite, self._secret, FIRST_SEAL_S
        )

    # About members.

    def judge(self, member: Member) -> None:
        """Find out whether the disk has this member, once that can be told."""
        call, number = member.call, member.number
        if number is None or not (call.keyed and self.listening and member in self.owed):
            return
        if not call.resolved and any(read.phase is Phase.CHECKING for read in call.plan.reads):
            return
        # Samples count only beside the result of the same attempt.
        found = self._on_disk.get(number)
        same = found and (found.key, found.width) == (self._key(member).hex(), call.count)
        if call.resolved and same:
            del self.owed[member]
            self._note_stored(member)
        else:
            member.copy = Copy.WANTED
            if not self._reopened:
                self._reopened = self._orders.reopen = True
            self._make_way(number, number + call.count)
        self._book.streams.touch(self._stream)  # it may be the last that the keeper waits for

    def destination(self, member: Member) -> sm.Destination | None:
        if not (self.active and self.listening and member.copy is Copy.WANTED):
            return None
        member.carried_over = bool(member.delivery)
        member.delivery = member.delivery or next(self._deliveries)
        attempt = member.call.attempt + 1
        return sm.Destination([self._address], self._secret, member.delivery, attempt)

    def attempt_interrupted(self, member: Member) -> None:
        demand = member.call.plan.demand
        # Programs' samples are compared only in part, and other numbers of ranks not at all.
        comparable = not (demand.shape.command or demand.most or holds_back(member))
        if not (member.call.checkpointed_on and comparable):
            self.end_delivery(member, succeeded=False)

    def note_difference(self, member: Member) -> None:
        if member.delivery and member.carried_over:
            self._book.notice(
                f"{name_of(member.label)} of the stream {self._stream.name!r} differs from its "
                "earlier attempt, so it starts from its beginning. Seed the solver from "
                "context().seed to make it repeatable."
            )
            self.end_delivery(member, succeeded=False)
            self._book.dispatcher.stop(member.call)

    def end_delivery(self, member: Member, succeeded: bool) -> None:
        delivery, member.delivery = member.delivery, 0
        if not delivery:
            return
        if succeeded and member in self.owed:
            assert member.number is not None
            del self.owed[member]
            member.copy = Copy.DELIVERED
            self._unsealed[member.number] = member
            # What was made while an input changed must match no later start.
            trusted = member.call.plan.definition.inputs.untouched()
            key = self._key(member) if trusted else secrets.token_bytes(16)
            call = member.call
            width = call.count if call.plan.batch else 0
            self._orders.accept.append((delivery, member.number, width, key, call.parameters))
        else:
            self._orders.drop.append(delivery)
        self._book.streams.touch(self._stream)

    def source_of(self, labels: list[int]) -> bytes:
        """Where a loader finds these members."""
        return pickle.dumps((self.shelf.directory, [self._on_disk[first_of(n)] for n in labels]))

    def hurry(self) -> None:
        """Somebody is waiting for the members that have been delivered."""
        if self._unsealed:
            self._orders.seal = self._hurried = True
            self._book.streams.touch(self._stream)

    def abandon(self, flaw: CallFailure) -> None:
        """The dataset stays incomplete. The keeper still stores the members that it has."""
        if self.active:
            self.active, self.shelf.flaw = False, flaw
            self._recall_writers()
            self._orders.end = sm.Ending.INCOMPLETE
            if not self.listening:
                self._stop()
            if self.call is None:
                self.shelf.over.set()

    def wind_up(self) -> None:
        """The run is about to end."""
        if self.active and not (self.listening and self._has_all()):
            self._book.streams.endings.abort(
                self._stream, CallFailure.cancellation("The run has ended.")
            )

    def review(self) -> None:
        """Send the orders that have gathered. The keeper answers each lot before the next goes."""
        stream, call = self._stream, self.call
        if call is None or not self.listening or self._unanswered or self._ending:
            return
        orders = self._orders
        if self.active and self._has_all():
            rows = (
                r for n, r in self._on_disk.items() if not (m := stream.member(n)) or not m.kept
            )
            dropped = [n for row in rows for n in range(row.member, row.member + row.width)]
            if dropped:
                self._book.notice(
                    f"{len(dropped):,} kept member(s) of the stream {stream.name!r} are no longer "
                    f"a part of it, and are set aside within {self.shelf.directory}"
                )
            orders.set_aside += dropped
            orders.end = sm.Ending.COMPLETE
        if orders != sm.KeeperCommands():
            self._orders, self._unanswered = sm.KeeperCommands(), True
            self._ending = orders.end is not None
            self._lots += 1
            word = sm.StreamSupply(0, 0, stream.name, self._lots, None, False, b"", [])
            word.orders = encode(orders)
            self._book.dispatcher.tell_reader(call, word)

    # About the keeper.

    def report(self, message: sm.StreamReport) -> None:
        streams = self._book.streams
        match message:
            case sm.DatasetScanned():
                self._address, self._surveyed = message.address, message.members
                self._on_disk = {row.member: row for row in message.members}
                streams.advance(self.owed)
            case sm.CommandsAck():
                self._unanswered = False
            case sm.Sealed():
                self._losses, self._hurried = 0, False
                self._on_disk |= {row.member: row for row in message.members}
                members = [self._unsealed.pop(row.member) for row in message.members]
                for member in members:
                    self._note_stored(member)
                streams.advance(members)
                if self._stream.hungry:
                    streams.advance(self._unsealed.values())
        streams.touch(self._stream)

    def succeeded(self) -> None:
        self.call, self.active = None, False
        self.shelf.over.set()
        self._book.streams.kept(self._stream)

    def interrupted(self) -> None:
        """The next keeper's survey says what this one has left."""
        self.call = None
        if not self.active:
            return self._give_up_unsealed()
        self._book.notice(
            f"The keeper of the stream {self._stream.name!r} starts again. So do the members that "
            "were not on disk yet."
        )
        self._recall_writers()
        self._reset()
        self.owed = {member: None for member in self._stream.members() if member.fate is None}
        self.stored = 0
        if self._stream.loader:
            self._stream.loader.recall()
        for member in self.owed:
            member.copy = Copy.UNKNOWN
        self.start()

    def failed(self, flaw: CallFailure) -> None:
        self.call = None
        text = (
            f"The stream {self._stream.name!r} cannot be kept in {self.shelf.directory}: "
            f"{flaw.summary}\nWhat was kept so far is safe, and the same command goes on from it."
        )
        self._book.streams.endings.abort(self._stream, self._blame(text, flaw))
        self._give_up_unsealed()

    def _give_up_unsealed(self) -> None:
        """No keeper follows, so a reader that wants them must get them from their tasks."""
        for member in self._unsealed.values():
            member.copy = Copy.WANTED
        self._book.streams.advance(self._unsealed.values())
        self._unsealed.clear()
        self.shelf.over.set()

    def _has_all(self) -> bool:
        return self._stream.all_enrolled and not self.owed

    def _recall_writers(self) -> None:
        for member in self.owed:
            if member.delivery or member.call.stage is Stage.QUEUED:
                member.delivery = 0
                self._book.dispatcher.stop(member.call)
        self._book.streams.advance(self.owed)

    def _make_way(self, start: int, stop: int) -> None:
        """Set aside what an earlier start kept of these members, and the rest of its batches."""
        rows = self._surveyed
        low, high = (bisect_left(rows, n, key=lambda row: row.member) for n in (start, stop))
        for row in rows[max(0, low - 1) : high]:
            if row.member + row.width > start and self._on_disk.get(row.member) is row:
                del self._on_disk[row.member]
                self._orders.set_aside += range(row.member, row.member + row.width)
                self._note_outdated()

    def _note_stored(self, member: Member) -> None:
        member.copy = Copy.STORED
        self.stored += member.call.count

    def _note_outdated(self) -> None:
        if not self._told_outdated:
            self._told_outdated = True
            self._book.notice(
                f"Kept members of the stream {self._stream.name!r} have changed. They run again, "
                f"and their earlier samples are set aside within {self.shelf.directory}"
            )

    def _key(self, member: Member) -> bytes:
        losses = self.shelf.losses
        return xxh3_128_digest(member.key + losses.encode()) if losses else member.key
