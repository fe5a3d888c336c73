"""What one rank of a writer sends of each sample."""

import struct
from collections.abc import Mapping

from ..blocks import Box, check_bounds, check_cover
from ..errors import StreamError
from ..schema import MAX_AXES, MAX_FIELDS, Field, Schema

MAX_TABLE_BYTES = MAX_FIELDS * (1 + 16 * MAX_AXES)


class BlockLayout:
    """A schema of global shapes, and boxes for those of its fields that come in blocks."""

    def __init__(self, schema: Schema, boxes: Mapping[str, Box] | None = None) -> None:
        self.schema = schema
        self.boxes: dict[str, Box] = {}
        for name, box in (boxes or {}).items():
            check_bounds(name, box, schema.fields[name].shape)
            self.boxes[name] = box
        #: This rank's part of each field, in the order in which it sends them.
        self.pieces = [
            Field(name, field.dtype, self.boxes[name].extent) if name in self.boxes else field
            for name, field in sorted(schema.fields.items())
        ]
        self.payload_bytes = sum(piece.nbytes for piece in self.pieces)

    @property
    def split_fields(self) -> str:
        return ", ".join(map(repr, self.boxes))

    def encode_table(self) -> bytes:
        table = bytearray()
        for name in self.schema.fields if self.boxes else ():
            box = self.boxes.get(name)
            numbers = (*box.offset, *box.extent) if box else ()
            table += struct.pack(f"<?{len(numbers)}Q", box is not None, *numbers)
        return bytes(table)

    @classmethod
    def decode(cls, encoded_schema: bytes, table: bytes) -> "BlockLayout":
        schema, boxes, at = Schema.decode(encoded_schema), {}, 0
        try:
            for name, field in schema.fields.items() if table else ():
                axes = len(field.shape)
                if table[at]:
                    numbers = struct.unpack_from(f"<{2 * axes}Q", table, at + 1)
                    boxes[name] = Box(numbers[:axes], numbers[axes:])
                    at += 16 * axes
                at += 1
        except (struct.error, IndexError):
            raise StreamError("The table of blocks is too short for its fields.") from None
        if at != len(table):
            raise StreamError("The table of blocks is too long for its fields.")
        return cls(schema, boxes)


def check_together(layouts: Mapping[int, BlockLayout]) -> None:
    """Raise unless the ranks with these layouts make a whole sample between them."""
    first = layouts[0]
    for rank, layout in layouts.items():
        for name in {**first.boxes, **layout.schema.fields} if rank else ():
            ours, theirs = (_describe(each, name) for each in (first, layout))
            if ours != theirs or name not in layout.boxes:
                raise StreamError(
                    f"Field {name!r} is {ours} on rank 0, but {theirs} on rank {rank}. Every rank "
                    "must put a block of it, if only an empty one, of one dtype and global shape."
                )
    for name in first.boxes:
        boxes = {rank: layouts[rank].boxes[name] for rank in sorted(layouts)}
        check_cover(name, boxes, first.schema.fields[name].shape)


def uneven_text(fields: str, ahead: int, behind: int, count: int) -> str:
    """The error when one rank has more samples than the `count` that another ended with."""
    return (
        f"Rank {ahead} put more blocks of {fields} than rank {behind}, which ended "
        f"after {count} samples. Every rank must put its block of every sample, if only an empty "
        "one."
    )


def _describe(layout: BlockLayout, name: str) -> str:
    if name not in layout.schema.fields:
        return "missing"
    return f"{'a block of' if name in layout.boxes else 'a whole'} {layout.schema.fields[name]}"
