"""Digests of whole large files, each computed once and then found by the file's stamp."""

import queue
import threading
from contextlib import suppress
from pathlib import Path

from ranktide.common.package import THREAD_PREFIX
from ranktide.orchestrator.keys.user_modules import file_digest
from ranktide.workers.uses.files import Stamp, stamp_of

from ..journal import Journal
from ..journal_reader import JournalReader
from ..records import NO_KEY, FileDigest, RecordKind

BACKGROUND_BYTES = 64 << 30
"""The most that a start reads. A file left unread counts as changed once its times differ."""


class LargeFiles:
    """The digests that are known, and a thread that computes more. Any thread may use it."""

    def __init__(self, history: JournalReader, journal: Journal) -> None:
        self.digests = history.file_digests
        self._journal = journal
        self._wanted: set[Stamp] = set()
        self._bytes_left = BACKGROUND_BYTES
        self._queue: queue.SimpleQueue[tuple[str, Stamp] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._serve, name=f"{THREAD_PREFIX}digests", daemon=True
        )

    def digest(self, path: str | Path) -> bytes:
        """The digest of a file's whole content, whatever its size."""
        stamp = stamp_of(path)
        if stamp and (known := self.digests.get(stamp)):
            return known
        if not (stamp and stamp.large):
            return file_digest(path)
        stamp.await_settling()
        digest = file_digest(path)
        if stamp_of(path) == stamp:
            self.digests[stamp] = digest
            self._journal.add_later(RecordKind.FILE_DIGEST, NO_KEY, FileDigest(stamp, digest))
        return digest

    def digest_later(self, path: str, stamp: Stamp) -> None:
        """Digest it in the background, so that a later start can tell a copy from a change."""
        if stamp in self.digests or stamp in self._wanted or stamp.size > self._bytes_left:
            return
        if not self._wanted:
            self._thread.start()
        self._wanted.add(stamp)
        self._bytes_left -= stamp.size
        self._queue.put((path, stamp))

    def close(self, patience_s: float) -> None:
        if self._wanted:
            self._queue.put(None)
            self._thread.join(patience_s)
            self._wanted.clear()

    def _serve(self) -> None:
        for path, stamp in iter(self._queue.get, None):
            if stamp in self._wanted and stamp_of(path) == stamp:
                with suppress(OSError):
                    self.digest(path)
