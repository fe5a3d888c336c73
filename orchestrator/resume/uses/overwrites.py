"""Follows files that a run's own calls write again and again, like a campaign's `model.pt`.

A call that read an earlier content of one must not run again, since it would read the last.
"""

import os
import threading
from collections.abc import Iterable
from pathlib import Path

from xxhash import xxh3_128_digest

from ..journal import Journal
from ..journal_reader import JournalReader
from ..records import RecordKind


class Overwrites:
    """The outputs of calls, and the uses that read them. Any thread may use it."""

    def __init__(self, cwd: Path, history: JournalReader, journal: Journal) -> None:
        self._cwd, self._journal = os.path.join(os.fsencode(cwd), b""), journal
        self._outputs = history.outputs
        self._overwritten = history.overwritten
        self._unreached: dict[bytes, set[bytes]] = {}  # overwritten uses not yet met, by file
        self._readers: dict[bytes, set[bytes]] = {}  # uses of each output's present content
        self._lock = threading.Lock()
        self.rewind()

    def rewind(self) -> None:
        """Begin again, as before the workflow has submitted any call."""
        with self._lock:
            self._readers.clear()
            for use_id, file in self._overwritten.items():
                self._unreached.setdefault(file, set()).add(use_id)

    def note_outputs(self, changed: Iterable[bytes], written: Iterable[bytes]) -> None:
        """Only `written` files are known as outputs. A user may have edited the `changed`."""
        with self._lock:
            for file in map(self._id_of, written):
                if file not in self._outputs:
                    self._outputs.add(file)
                    self._journal.add_later(RecordKind.OUTPUT, file, None)
            for file in map(self._id_of, changed):
                # These uses come later in the workflow, and so would read the new content.
                for use_id in self._unreached.pop(file, ()):
                    self._mark(use_id, None)
                for use_id in self._readers.pop(file, ()):
                    self._mark(use_id, file)

    def note_use(self, use_id: bytes, name: bytes) -> None:
        """A call of this start has read the file, or has been found to have read it as it is."""
        if self._outputs and (file := self._id_of(name)) in self._outputs:
            with self._lock:
                self._readers.setdefault(file, set()).add(use_id)
                if use_id in self._overwritten:
                    self._mark(use_id, None)

    def was_overwritten(self, use_id: bytes) -> bool:
        """Whether one call wrote what this use found, and a later one wrote over it."""
        with self._lock:
            if file := self._overwritten.get(use_id):
                self._unreached.get(file, set()).discard(use_id)
        return bool(file)

    def _mark(self, use_id: bytes, file: bytes | None) -> None:
        if file:
            self._overwritten[use_id] = file
        else:
            self._overwritten.pop(use_id, None)
        self._journal.add_later(RecordKind.OVERWRITTEN, use_id, file)

    def _id_of(self, name: bytes) -> bytes:
        return xxh3_128_digest(os.path.normpath(name).removeprefix(self._cwd))
