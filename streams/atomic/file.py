"""Where one rank holds the samples of one attempt."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import xxhash

from ranktide.common.files import sync_folder

from ..errors import StreamError
from .frames import Frame, read_frames
from .saved import Segment

MEMORY_BYTES = 1 << 20


class SampleFile:
    """A few samples stay in memory. More go to a nameless file, which no kill leaves behind.

    Only a save moves them to a file that outlasts the attempt.
    """

    def __init__(self, label: str, scratch: Path, saved: Path) -> None:
        self._label, self._folder, self._saved = label, scratch, saved
        self._unsaved = tempfile.SpooledTemporaryFile(MEMORY_BYTES, dir=str(scratch))  # noqa: SIM115
        self._file: IO[bytes] = self._unsaved
        self._nbytes = 0
        self._hash = xxhash.xxh3_64()
        self._segment: Segment | None = None
        self._failure: str | None = None

    def write(self, *parts: bytes | bytearray | memoryview) -> None:
        with self._writing():
            self._nbytes += sum(map(len, parts))
            if self._nbytes > MEMORY_BYTES and self._segment is None:
                self._unsaved.rollover()  # it would take a large sample into memory first
            for part in parts:
                self._file.write(part)
                if self._segment:
                    self._hash.update(part)

    def flush(self) -> None:
        with self._writing():
            self._file.flush()

    def save(self) -> Segment | None:
        """Return once all that is written would outlast the loss of this node."""
        with self._writing():
            if self._nbytes > (self._segment.nbytes if self._segment else 0):
                name = self._segment.name if self._segment else self._move_to_saved()
                self._file.flush()
                os.fsync(self._file.fileno())
                self._segment = Segment(name, self._nbytes, self._hash.intdigest())
        return self._segment

    def frames(self) -> Iterator[Frame]:
        self._file.seek(0)
        try:
            yield from read_frames(self._file, self._nbytes)
        except (OSError, StreamError) as error:
            raise StreamError(
                f"{self._label} cannot read its samples back from {self._folder}: {error}."
            ) from error

    def close(self) -> None:
        for file in self._file, self._unsaved:
            with suppress(OSError):  # it may still be trying to write what nobody wants
                file.close()

    def _move_to_saved(self) -> str:
        # No other attempt has this name, so one that was given up cannot write to the file.
        name, self._folder = f"{secrets.token_hex(12)}.samples", self._saved
        self._saved.mkdir(parents=True, exist_ok=True)
        self._file = (self._saved / name).open("xb+")
        with self._unsaved as unsaved:
            unsaved.seek(0)
            while data := unsaved.read(MEMORY_BYTES):
                self._file.write(data)
                self._hash.update(data)
        sync_folder(self._saved)
        return name

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Any failure is final, as a sample may be half written."""
        if self._failure:
            raise StreamError(self._failure)
        self._failure = f"{self._label} was cut off while writing a sample to disk."
        try:
            yield
        except OSError as error:
            self._failure = (
                f"{self._label} cannot hold its samples in {self._folder}: {error}. An atomic "
                "stream needs room there for all the samples of its running members. Make room, or "
                "give run.stream atomic=False."
            )
            raise StreamError(self._failure) from error
        self._failure = None
