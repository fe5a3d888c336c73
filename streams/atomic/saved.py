"""The files of held-back samples that a checkpoint refers to, and reading them back."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import msgspec
import xxhash

from ..errors import StreamError
from ..protocol.block_layout import BlockLayout
from ..schema import Schema
from .frames import Frame, Outline, check_outlines, read_frames

_READ_BYTES = 256 << 10


class Segment(msgspec.Struct, frozen=True):
    """The start of the file that one rank wrote in one attempt. Later saves lengthen the file."""

    name: str
    nbytes: int
    checksum: int


#: What the ranks of one attempt had written when they saved, in order of rank.
Stretch: TypeAlias = tuple[Segment | None, ...]


class Held(msgspec.Struct):
    """One rank's entry in a checkpoint. It is stored, so its fields never change."""

    place: int
    own: Segment | None
    #: On rank 0, what the attempts before this one wrote.
    earlier: list[Stretch]


def verify(folder: Path, stretch: Stretch) -> Schema:
    """Raise unless its files are intact, and make whole samples. Give their schema."""
    outlines = [Outline.of(_frames(folder, segment)) for segment in stretch]
    check_outlines(outlines)
    return outlines[0].layouts[0].schema


def whole_samples(folder: Path, stretch: Stretch) -> Iterator[Frame]:
    """With the ranks' blocks put together, since this attempt may have other ranks."""
    if not any(stretch[1:]):
        yield from _frames(folder, stretch[0])
        return
    layout = None
    for shares in zip(*(_one_by_one(_frames(folder, each)) for each in stretch), strict=True):
        layout = layout or BlockLayout(shares[0].layout.schema)
        columns = (whole := Frame.empty(shares[0].place, layout, 1)).columns()
        for share in shares:
            for name, piece in share.columns().items():
                box = share.layout.boxes.get(name)
                if piece.size:
                    columns[name][(slice(None), *(box.slices if box else ()))] = piece
        yield whole


def _one_by_one(frames: Iterator[Frame]) -> Iterator[Frame]:
    for frame in frames:
        for row in range(len(frame.payloads)):
            yield frame._replace(payloads=frame.payloads[row : row + 1])


def _frames(folder: Path, segment: Segment | None) -> Iterator[Frame]:
    if segment is None:
        return
    source = _Source(path := folder / segment.name, segment.nbytes)
    try:
        yield from read_frames(io.BufferedReader(source, _READ_BYTES), segment.nbytes)
        if source.hash.intdigest() != segment.checksum:
            raise StreamError("its checksum is wrong")
    except FileNotFoundError:
        raise StreamError(f"{path} is gone, as it is once its samples have been sent") from None
    except (StreamError, ValueError) as error:
        raise StreamError(f"{path} is damaged: {error}") from error


class _Source(io.RawIOBase):
    """It is open only during a read, as a member may have had more ranks than files can be open."""

    def __init__(self, path: Path, nbytes: int) -> None:
        self.hash = xxhash.xxh3_64()
        self._path, self._at, self._stop = path, 0, nbytes

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: self._stop - self._at]
        with self._path.open("rb", buffering=0) as file:
            file.seek(self._at)
            size = file.readinto(view)
        self.hash.update(view[:size])
        self._at += size
        return size


def stretches_of(entries: Sequence[Held]) -> list[Stretch]:
    """All that a checkpoint refers to, given its ranks' entries."""
    last = tuple(entry.own for entry in entries)
    return [*entries[0].earlier, *([last] if any(last) else [])]
