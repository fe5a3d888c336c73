"""Compares a call's recorded uses with what is there now, and says what a difference means."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from ranktide.common.text import encodable, plain
from ranktide.workers.protocol.use_messages import ABSENT

from ..change_policy import ChangePolicy
from ..journal import Journal
from ..journal_reader import JournalReader
from ..records import NO_KEY, RecordKind, UseRecord
from .current_digests import CurrentDigests, Environment
from .overwrites import Overwrites


class ChangeKind(IntEnum):
    """In rising order of seriousness. `CHANGED` runs a call again, and the others stop the run."""

    CHANGED = 0
    CHANGED_AT_REQUEUE = 1
    REWRITTEN_DURING_RUN = 2
    VANISHED = 3
    OTHER_VERSION = 4


class Change(NamedTuple):
    kind: ChangeKind
    use: UseRecord
    now: bytes

    @property
    def subject(self) -> str:
        return f"the {self.use.kind} {plain(encodable(self.use.name))}"

    def __str__(self) -> str:
        if self.kind is ChangeKind.OTHER_VERSION:
            then, now = self.use.digest.decode(), self.now.decode()
            return f"{self.subject} had version {then}, and now has {now}"
        if self.kind is ChangeKind.VANISHED:
            return f"{self.subject} has vanished"
        if self.kind is ChangeKind.REWRITTEN_DURING_RUN:
            return (
                f"{self.subject} was rewritten while the run went on. If a later call did that, "
                "the earlier content is lost, so give the file a new name in each round"
            )
        if self.use.kind == "variable" and ABSENT in (self.now, self.use.digest):
            return f"{self.subject} is {'now' if self.now else 'no longer'} set"
        return f"{self.subject} has {'changed' if self.use.digest else 'appeared'}"


_DAMAGED = Change(ChangeKind.CHANGED, UseRecord("journal's record", b"of an input", NO_KEY), ABSENT)


class ChangeDetector:
    """Compares uses. That may read large files, so it runs on a thread of its own."""

    def __init__(
        self,
        history: JournalReader,
        journal: Journal,
        policy: ChangePolicy,
        current_digests: CurrentDigests,
        overwrites: Overwrites,
    ) -> None:
        self.accepted: dict[str, None] = {}
        """The subjects of the changes that have been accepted, and not announced yet."""
        self._history, self._journal, self._policy = history, journal, policy
        self._current_digests, self._overwrites = current_digests, overwrites
        self._environment: Environment = {}
        self._of_uses: dict[bytes, Change | None] = {}
        self._of_groups: dict[bytes, Change | None] = {}
        self._confirmed: set[bytes] = set()
        self._unrecorded: list[bytes] = []

    def most_serious(self, ids: Iterable[bytes], environment: Environment) -> Change | None:
        if environment is not self._environment:
            self._environment, self._of_uses, self._of_groups = environment, {}, {}
        return _most_serious(map(self._of_entry, ids))

    def end_round(self) -> None:
        """Forget what was compared, since the workflow may write a file before it submits more."""
        self._of_uses = {}
        if self._unrecorded:
            self._journal.add_later(RecordKind.CONFIRMED, NO_KEY, self._unrecorded)
            self._unrecorded = []

    def _of_entry(self, entry: bytes) -> Change | None:
        """The change in a use or a group. A group holds uses, and perhaps one earlier group."""
        history, chain = self._history, []
        while entry not in self._of_groups and (group := history.group(entry)):
            chain.append((entry, group))
            entry = group.earlier
        change = self._of_groups[entry] if entry in self._of_groups else self._of_use(entry)
        for entry, group in reversed(chain):
            change = self._of_groups[entry] = _most_serious(
                [change, *map(self._of_use, group.uses)]
            )
        return change

    def _of_use(self, use_id: bytes) -> Change | None:
        if use_id not in self._of_uses:
            self._of_uses[use_id] = self._compare(use_id) if use_id != NO_KEY else None
        return self._of_uses[use_id]

    def _compare(self, use_id: bytes) -> Change | None:
        history = self._history
        if (use := history.use(use_id)) is None:
            return _DAMAGED
        if self._overwrites.was_overwritten(use_id):
            return None
        now = self._current_digests.digest(use, self._environment)
        if now != use.digest and now not in history.accepted.get(use_id, ()):
            change = Change(self._kind_of(use_id, use, now), use, now)
            if not self._policy.accepts(use_id in history.confirmed):
                return change
            history.accepted.setdefault(use_id, set()).add(now)
            self._journal.add_later(RecordKind.ACCEPTED, use_id, now)
            self.accepted[change.subject] = None
        self._overwrites.note_use(use_id, use.name)
        if use_id not in self._confirmed:
            self._confirmed.add(use_id)
            self._unrecorded.append(use_id)
        return None

    def _kind_of(self, use_id: bytes, use: UseRecord, now: bytes) -> ChangeKind:
        if use.kind == "library":
            return ChangeKind.OTHER_VERSION
        if now == ABSENT and use.kind != "variable":
            return ChangeKind.VANISHED
        # Nothing tells a program's output from an edit, and only an edit calls for a rerun.
        if use.kind == "file" and (modified := self._current_digests.modified_ns(use)):
            if self._history.was_running_at(use_id, modified):
                return ChangeKind.REWRITTEN_DURING_RUN
        doubted = self._policy.must_ask(use_id in self._history.confirmed)
        return ChangeKind.CHANGED_AT_REQUEUE if doubted else ChangeKind.CHANGED


def _most_serious(changes: Iterable[Change | None]) -> Change | None:
    return max(filter(None, changes), key=lambda change: change.kind, default=None)
