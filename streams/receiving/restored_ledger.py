"""The samples that a reader's earlier attempts finished with, merged from all their ranks."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from ..protocol.checkpoint_parts import Parts
from ..protocol.index_set import (
    IndexSet,
    joined,
    labels_of,
    singles,
    spelled_out,
    table,
    united,
)
from ..protocol.labels import width_of
from ..samples import Array


@dataclass(slots=True)
class RestoredMember:
    """One member's samples that are finished with, and the digest of its first `hashed`."""

    finished: IndexSet = field(default_factory=IndexSet)
    hashed: int = 0
    digest: int = 0


class RestoredLedger:
    """The same on every rank, and never changed."""

    def __init__(
        self, whole: Array | None = None, partial: dict[int, RestoredMember] | None = None
    ) -> None:
        #: Runs of members whose every sample is finished with, labelled with their length.
        self.whole = table([]) if whole is None else whole
        self.partial = partial or {}
        self._starts = self.whole[:, 0].tolist()
        sizes = self.whole[:, 1] - self.whole[:, 0]
        self.whole_members = int(sizes @ width_of(self.whole[:, 0]))
        self.whole_samples = int(sizes @ self.whole[:, 2])
        self.samples = self.whole_samples + sum(len(p.finished) for p in self.partial.values())

    def length(self, member: int) -> int | None:
        """How many samples a member has, if all are finished with."""
        row = bisect_right(self._starts, member) - 1
        return int(self.whole[row, 2]) if row >= 0 and member < self.whole[row, 1] else None

    def whole_ranges(self) -> list[tuple[int, int]]:
        return [(start, stop) for start, stop, _ in joined(self.whole * [1, 1, 0]).tolist()]

    @classmethod
    def merge(cls, parts: Parts) -> "RestoredLedger":
        """Combine what `Ledger.part` gave on each rank."""
        if not parts:
            return cls()
        pasts: defaultdict[int, RestoredMember] = defaultdict(RestoredMember)
        for part in parts:
            for member, _, hashed, digest in part["members"].tolist():
                if hashed >= (past := pasts[member]).hashed:
                    past.hashed, past.digest = hashed, digest % 2**64
            for start, stop, member in part["taken"].tolist():
                pasts[member].finished.add(start, stop)

        listed = np.array(sorted(pasts), np.int64)
        sealed = np.array([labels_of(listed, part["sealed"]) for part in parts])
        lengths = sealed.copy()
        for known, part in zip(lengths, parts, strict=True):
            members, said = part["members"][:, :2].T
            np.maximum.at(known, np.searchsorted(listed, members), said)
        # A seal says that every sample is on some rank. A rank that had not seen the member's end
        # made its part too early to list what it came to owe, so the seal then proves nothing.
        for member, length in zip(listed.tolist(), sealed.max(axis=0).tolist(), strict=True):
            if length > 0 and lengths[:, np.searchsorted(listed, member)].min() >= 0:
                pasts[member].finished.add(0, length)
        owing = set()
        for part in parts:
            for start, stop, member in part["owed"].tolist():
                pasts[member].finished.remove(start, stop)
                owing.add(member)

        whole, partial = [], {}
        for member, length in zip(listed.tolist(), lengths.max(axis=0).tolist(), strict=True):
            finished = pasts[member].finished
            if member not in owing and 0 <= length <= finished.first_missing() == finished.stop:
                whole.append((member, member + 1, finished.stop))
            elif finished:
                partial[member] = pasts[member]
        return cls(united(table(whole), _sealed_everywhere(parts, but=listed)), partial)


def _sealed_everywhere(parts: Parts, but: Array) -> Array:
    members = np.setdiff1d(spelled_out(parts[0]["sealed"]), but, assume_unique=True)
    for part in parts[1:]:
        members = members[labels_of(members, part["sealed"]) >= 0]
    return singles(members, labels_of(members, parts[0]["sealed"]))
