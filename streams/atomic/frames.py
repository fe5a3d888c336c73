"""How held-back samples lie in a file. streams/PROTOCOL.md specifies it."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from ..errors import StreamError
from ..protocol.block_layout import BlockLayout, check_together, uneven_text
from ..samples import Array

#: Place, samples, and the lengths of a schema and a table, which are 0 if the layout is unchanged.
_HEADER = struct.Struct("<QQII")


class SpoolFrame(NamedTuple):
    """One rank's share of consecutive samples."""

    #: It rises whenever the member turns to another of its streams.
    place: int
    layout: BlockLayout
    #: A row of bytes for each sample.
    payloads: Array

    @classmethod
    def empty(cls, place: int, layout: BlockLayout, samples: int) -> "SpoolFrame":
        return cls(place, layout, np.empty((samples, layout.payload_bytes), np.uint8))

    def columns(self) -> dict[str, Array]:
        """Typed views of the payloads."""
        columns, at, rows = {}, 0, len(self.payloads)
        for piece in self.layout.pieces:
            octets, at = self.payloads[:, at : at + piece.nbytes], at + piece.nbytes
            columns[piece.name] = octets.view(piece.dtype).reshape(rows, *piece.shape)
        return columns


def frame_head(place: int, samples: int, new_layout: BlockLayout | None) -> bytes:
    schema = new_layout.schema.encode() if new_layout else b""
    table = new_layout.encode_table() if new_layout else b""
    return _HEADER.pack(place, samples, len(schema), len(table)) + schema + table


def read_frames(file: IO[bytes], nbytes: int) -> Iterator[SpoolFrame]:
    def read(size: int) -> bytes:
        nonlocal nbytes
        nbytes -= size
        if nbytes < 0 or len(data := file.read(size)) < size:
            raise StreamError("it is cut short")
        return data

    layout = None
    while nbytes:
        place, samples, schema_bytes, table_bytes = _HEADER.unpack(read(_HEADER.size))
        if schema_bytes or layout is None:
            layout = BlockLayout.decode(read(schema_bytes), read(table_bytes))
        payloads = np.frombuffer(read(samples * layout.payload_bytes), np.uint8)
        yield SpoolFrame(place, layout, payloads.reshape(samples, layout.payload_bytes))


class SpoolOutline(NamedTuple):
    """How many samples a rank holds, and its layout from each index at which that changed."""

    samples: int
    layouts: dict[int, BlockLayout]

    @classmethod
    def of(cls, frames: Iterable[SpoolFrame]) -> "SpoolOutline":
        samples, layouts, layout = 0, {}, None
        for frame in frames:
            if frame.layout is not layout:
                layouts[samples] = layout = frame.layout
            samples += len(frame.payloads)
        return cls(samples, layouts)


def check_outlines(outlines: Sequence[SpoolOutline]) -> None:
    """Raise if the ranks' blocks do not fit together, before a reader has taken any of them."""
    splitting = [
        layout for outline in outlines for layout in outline.layouts.values() if layout.boxes
    ]
    if not splitting:
        return
    counts = [outline.samples for outline in outlines]
    if min(counts) < max(counts):
        ahead, behind = counts.index(max(counts)), counts.index(min(counts))
        raise StreamError(uneven_text(splitting[0].split_fields, ahead, behind, min(counts)))
    layouts: dict[int, BlockLayout] = {}
    for index in sorted({index for outline in outlines for index in outline.layouts}):
        for rank, outline in enumerate(outlines):
            if index in outline.layouts:
                layouts[rank] = outline.layouts[index]
        check_together(layouts)
