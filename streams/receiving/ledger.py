"""Which samples of which members have entered a reader rank."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..protocol.checkpoint_parts import Part
from ..protocol.index_set import IndexSet, joined, singles, table, united
from ..protocol.labels import width_of
from ..samples import Array
from .restored_ledger import RestoredLedger, RestoredMember


@dataclass(slots=True)
class Entry:
    """What a rank knows of one member."""

    attempt: int
    #: Indices that this rank took in; once the member is sealed, also those that others did.
    entered: IndexSet
    #: What the reader's earlier attempts finished with.
    past: RestoredMember | None = None
    #: `digest` is the hash of the member's first `hashed` samples, for a rerun to check against.
    hashed: int = 0
    digest: int = 0
    #: How many samples it made, or -1 until it has ended.
    length: int = -1
    sealed: bool = False
    turn: int = 0
    #: How many members it stands for, if it is a batch.
    width: int = 1
    #: The digests of all its ranks at `hashed`, if it puts blocks. No checkpoint holds them.
    rank_digests: Sequence[int] = ()

    def record(self, start: int, stop: int, digest: int, ranks: Sequence[int] = ()) -> None:
        self.entered.add(start, stop)
        if stop > self.hashed:
            self.hashed, self.digest, self.rank_digests = stop, digest, ranks

    def has_any(self, start: int, stop: int) -> bool:
        if self.past and self.past.finished.overlaps(start, stop):
            return True
        return self.entered.overlaps(start, stop)


class Ledger:
    """Nothing is recorded as samples are drawn: what has entered and is not owed is finished."""

    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self.history = RestoredLedger()
        #: These three count the history's members too, whether or not they connect.
        self.started_members = 0
        self.complete_members = 0
        #: The samples that the complete members made, on whichever ranks they are.
        self.complete_samples = 0
        self._unsealed: set[int] = set()
        self._done: list[tuple[int, int]] = []
        self._sealed = table([])
        # Pairs of member and length, which join the table when a checkpoint wants it.
        self._newly_sealed = array("q")

    def restore(self, history: RestoredLedger) -> None:
        """Before any sample has entered, and any seal. Members may have connected."""
        self.history, self._sealed = history, history.whole
        self.started_members = history.whole_members + sum(map(width_of, history.partial))
        self.complete_members = history.whole_members
        self.complete_samples = history.whole_samples
        for member, entry in self.entries.items():
            length, entry.length = entry.length, -1
            self._recall(member, entry)
            if length >= 0:
                self.complete(entry, length)

    def admit(self, member: int, attempt: int, turn: int = 0) -> Entry | None:
        """Make this the member's current turn. None if that or a later one came before."""
        entry = self.entries.get(member)
        if entry is None:
            entry = self.entries[member] = Entry(attempt, IndexSet(), width=width_of(member))
            self._recall(member, entry)
        elif (attempt, turn) <= (entry.attempt, entry.turn):
            return None
        entry.attempt, entry.turn = attempt, turn
        self._unsealed.add(member)
        return entry

    def complete(self, entry: Entry, samples: int) -> None:
        if entry.length < 0:
            entry.length = samples
            self.complete_members += entry.width
            self.complete_samples += samples

    def done(self, member: int, samples: int) -> None:
        """Every one of the member's samples has entered some rank."""
        self._done.append((member, samples))
        self.entries[member].rank_digests = ()

    def seal(self) -> None:
        """Forget which samples of the members that are done came to this rank, and which to others.

        One run then replaces many. It is only safe when every rank's part of the next checkpoint
        is still to be made, since only then does each list all that it owes of those members.
        """
        while self._done:
            member, samples = self._done.pop()
            entry = self.entries[member]
            entry.entered.add(0, samples)
            self._unsealed.discard(member)
            if not entry.sealed:
                entry.sealed = True
                self._newly_sealed.extend((member, samples))

    def part(self, owed_members: Array, owed_indices: Array, *, with_history: bool) -> Part:
        """This rank's share of the ledger, given the samples that it has not finished with."""
        if self._newly_sealed:
            self._sealed = united(self._sealed, singles(*np.reshape(self._newly_sealed, (-1, 2)).T))
            self._newly_sealed = array("q")
        owed = joined(singles(owed_indices, owed_members)[np.lexsort((owed_indices, owed_members))])
        members, taken = [], []
        for member in self._unsealed.union(owed[:, 2].tolist()):
            entry = self.entries[member]
            members.append((member, entry.length, entry.hashed, _signed(entry.digest)))
            taken += [(start, stop, member) for start, stop in entry.entered.runs()]
        for member, past in self.history.partial.items() if with_history else ():
            if not (member in self.entries and self.entries[member].sealed):
                members.append((member, -1, past.hashed, _signed(past.digest)))
                taken += [(start, stop, member) for start, stop in past.finished.runs()]
        return {
            "sealed": self._sealed.copy(),
            "members": table(members, columns=4),
            "taken": table(taken),
            "owed": owed,
        }

    def _recall(self, member: int, entry: Entry) -> None:
        entry.past = self.history.partial.get(member)
        if (length := self.history.length(member)) is not None:
            entry.past, entry.length, entry.sealed = RestoredMember(), length, True
            entry.past.finished.add(0, length)
        self.started_members += entry.width if entry.past is None else 0


def _signed(digest: int) -> int:
    return digest - (digest >> 63 << 64)
