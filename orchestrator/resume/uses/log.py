"""Writes to the journal what calls have used, whenever something of theirs is stored."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.msgpack import encode
from xxhash import xxh3_128_digest

from ranktide.common.run_folder import RunFolder
from ranktide.workers.protocol.use_messages import Use, Used

from ..journal import Journal
from ..journal_reader import JournalReader
from ..records import NO_KEY, CallRecord, RecordKind, UseGroup, UseRecord
from .current_digests import Environment, library_version, variable_digest
from .large_files import LargeFiles
from .overwrites import Overwrites


@dataclass(slots=True)
class CallUses:
    plain_key: bytes
    """The key from the call's code and arguments. The call gets another once a use has changed."""
    recorded: CallRecord | None = None
    attempt: int = 0
    unrecorded: dict[bytes, None] = field(default_factory=dict)  # ids, of that attempt
    outputs: frozenset[bytes] = frozenset()  # of earlier attempts too, such as a restart file


class UseLog:
    def __init__(
        self,
        folder: RunFolder,
        cwd: Path,
        history: JournalReader,
        journal: Journal,
        large_files: LargeFiles,
        overwrites: Overwrites,
    ) -> None:
        self._overwrites = overwrites
        self._folder, self._cwd = folder, os.fsencode(cwd)
        self._history, self._journal, self._large_files = history, journal, large_files
        self._shared_folders = tuple(os.fsencode(os.path.join(f, "")) for f in (cwd, folder.root))
        self._names: dict[bytes, bytes] = {}  # of this start's uses, by id
        self._visible_folders: set[bytes] = set()

    def add(self, call: CallUses, attempt: int, ids: Iterable[bytes], report: Used) -> None:
        """Note an attempt's report. Its outputs count at once, and its uses once it stores work."""
        if attempt != call.attempt:
            call.attempt, call.unrecorded = attempt, {}
        call.unrecorded |= dict.fromkeys(ids)
        self._overwrites.note_outputs(report.outputs, report.written)
        if outputs := call.outputs.union(report.outputs):
            call.outputs = outputs
            call.unrecorded = dict.fromkeys(self._apart_from(outputs, call.unrecorded))
            if old := call.recorded:
                uses = self._apart_from(outputs, old.uses)
                self._record(call, CallRecord(old.key, uses, old.holds_work))

    def store(self, call: CallUses, attempt: int, key: bytes, holds_work: bool) -> None:
        """Call it before a result, a failure or a checkpoint is stored under `key`."""
        old = call.recorded or CallRecord(key, [], False)
        fresh = call.unrecorded if attempt == call.attempt else ()
        uses = list(dict.fromkeys([*old.uses, *fresh]))
        if uses or call.recorded or key != call.plain_key:
            self._record(call, CallRecord(key, uses, holds_work or old.holds_work))
        call.unrecorded = {}

    def store_versions(self, key: bytes, libraries: Iterable[str]) -> None:
        uses = (UseRecord("library", name.encode(), library_version(name)) for name in libraries)
        self._journal.add(RecordKind.CALL, key, CallRecord(key, list(map(self._enter, uses)), True))

    def id_of(self, use: Use, environment: Environment) -> bytes:
        if use.kind == "variable":  # a worker's own value may come from its launcher
            digest = variable_digest(use.name, environment)
            return self._enter(UseRecord(use.kind, use.name, digest))
        record = UseRecord(use.kind, use.name, use.digest, use.stamp, use.found_as, use.staged)
        if use.name.startswith(self._shared_folders):
            record.from_run_folder = os.path.relpath(use.name, os.fsencode(self._folder.root))
        elif os.path.isabs(use.name) and use.digest and not self._can_see(use.name):
            record.staged = True  # on a node's own disk
        if use.stamp and use.stamp.large:
            path = os.fsdecode(os.path.join(self._cwd, use.name))
            self._large_files.digest_later(path, use.stamp)
        self._overwrites.note_use(use_id := self._enter(record), use.name)
        return use_id

    def group(self, earlier: bytes, uses: list[bytes]) -> bytes:
        """One id for `uses` and the group `earlier`, which may be NO_KEY."""
        group = UseGroup(earlier, uses)
        group_id = xxh3_128_digest(encode(group))
        self._journal.add(RecordKind.USE_GROUP, group_id, group)
        return group_id

    def _enter(self, use: UseRecord) -> bytes:
        # An id of each start's own keeps an accepted change from excusing later calls.
        use_id = xxh3_128_digest(encode(use), self._folder.start)
        if use_id not in self._names:
            self._names[use_id] = use.name
            self._journal.add(RecordKind.USE, use_id, use)
        return use_id

    def _record(self, call: CallUses, record: CallRecord) -> None:
        if record != call.recorded:
            call.recorded = record
            self._journal.add(RecordKind.CALL, call.plain_key, record)

    def _apart_from(self, outputs: frozenset[bytes], ids: Iterable[bytes]) -> list[bytes]:
        return [use_id for use_id in ids if self._name_of(use_id) not in outputs]

    def _name_of(self, use_id: bytes) -> bytes:
        if use_id in self._names:
            return self._names[use_id]
        use = self._history.use(use_id)
        return use.name if use else NO_KEY

    def _can_see(self, path: bytes) -> bool:
        folder = os.path.dirname(path)
        if folder not in self._visible_folders and os.path.exists(path):
            self._visible_folders.add(folder)
        return folder in self._visible_folders
