"""Digests the files that a task lists in `inputs`."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from xxhash import xxh3_128_digest

from ..resume.change_policy import ChangePolicy, at_requeue, stale_error
from ..resume.journal import Journal
from ..resume.journal_reader import JournalReader
from ..resume.records import NO_KEY, InputRecord, RecordKind
from ..resume.uses.large_files import LargeFiles
from .additions import KeyAddition, KeyAdditions

_VANISHED = (b"", b"")


class Inputs:
    def __init__(self, task: str, names: Sequence[str], base: Path, log: "InputLog") -> None:
        """A folder stands for all the files under it, also through links."""
        self._paths = [base / os.path.expanduser(name) for name in names]
        for name, path in zip(names, self._paths, strict=True):
            if not path.exists() and not log.has_seen(task, _label(name)):
                raise FileNotFoundError(
                    f"The task {task} lists {path} among its inputs, and there is no such file. "
                    "Relative paths start at the folder in which the run was started."
                )
        self._stamps = self._stamp()
        self.parts: dict[str, bytes] = {}
        self.additions: KeyAdditions = {}
        for name, path in zip(names, self._paths, strict=True):
            label = _label(name)
            digests = log.for_key(task, label, _digests(path, log.large_files))
            self.parts[label] = digests[0]
            if digests[1]:
                self.additions[f"a folder linked from {label}"] = KeyAddition(digests[1], False)

    def untouched(self) -> bool:
        try:
            return not self._paths or self._stamp() == self._stamps
        except OSError:
            return False

    def _stamp(self) -> list[tuple[int, ...]]:
        statuses = (file.stat() for path in self._paths for file, _ in _files(path))
        return [(s.st_ino, s.st_size, s.st_mtime_ns) for s in statuses]


class InputLog:
    """Records the contents that inputs have had, so that a change can be questioned or accepted."""

    def __init__(
        self,
        history: JournalReader,
        journal: Journal,
        policy: ChangePolicy,
        large_files: LargeFiles,
    ) -> None:
        self.large_files = large_files
        self._history, self._journal, self._policy = history, journal, policy
        self._met: set[bytes] = set()

    def has_seen(self, task: str, label: str) -> bool:
        """Whether an earlier start had this input, which may therefore have vanished."""
        key = self._key(task, label)
        found = [record.found for record in self._history.inputs.get(key, ())]
        return bool(found) and (key not in self._met or _VANISHED in found)

    def for_key(self, task: str, label: str, digests: tuple[bytes, bytes]) -> tuple[bytes, bytes]:
        """The digests to put in the key. After an accepted change, they are the earlier ones."""
        history, policy, key = self._history, self._policy, self._key(task, label)
        earlier = history.inputs.setdefault(key, [])
        record = next((old for old in reversed(earlier) if old.found == digests), None)
        # Within a start, the workflow may write an input anew between its calls.
        if earlier and not record and key not in self._met:
            if policy.accepts(key in history.confirmed):
                record = InputRecord(digests, earlier[-1].in_key)
            elif digests != _VANISHED and policy.must_ask(key in history.confirmed):
                raise stale_error(task, at_requeue(f"{label} has changed"))
        if digests == _VANISHED and not record:
            raise stale_error(task, f"{label} has vanished")
        record = record or InputRecord(digests, digests)
        if earlier[-1:] != [record]:
            earlier.append(record)
            self._journal.add_later(RecordKind.INPUT, key, record)
        if key not in self._met:
            self._journal.add_later(RecordKind.CONFIRMED, NO_KEY, [key])
        self._met.add(key)
        return record.in_key

    def _key(self, task: str, label: str) -> bytes:
        return xxh3_128_digest(os.fsencode(f"{task}\0{self._history.reruns[task]}\0{label}"))


def _label(name: str) -> str:
    return f"the input {name}"


def _digests(path: Path, large_files: LargeFiles) -> tuple[bytes, bytes]:
    """Digests of the input's own files and, apart since format 1 lacks them, of linked folders."""
    if not path.exists():
        return _VANISHED
    direct: list[bytes] = []
    linked: list[bytes] = []
    for file, is_linked in _files(path):
        entry = os.fsencode(file.relative_to(path)) + large_files.digest(file)
        (linked if is_linked else direct).append(entry)
    return xxh3_128_digest(b"".join(direct)), xxh3_128_digest(b"".join(linked)) if linked else b""


def _files(path: Path) -> list[tuple[Path, bool]]:
    """The files of an input, each with whether a linked folder leads to it."""
    if path.is_dir():
        return sorted(_walk(path, False, {path.resolve()}))
    return [(path, False)] if path.exists() else []


def _walk(folder: Path, linked: bool, entered: set[Path]) -> Iterator[tuple[Path, bool]]:
    """`entered` are the targets of the links on the way here, which ends a loop of them."""
    for entry in folder.iterdir() if os.access(folder, os.R_OK) else ():
        if entry.is_file():
            yield entry, linked
        elif entry.is_dir() and not entry.is_symlink():
            yield from _walk(entry, linked, entered)
        elif entry.is_dir():
            target = entry.resolve()
            if not any(earlier.is_relative_to(target) for earlier in entered):
                yield from _walk(entry, True, {*entered, target})
