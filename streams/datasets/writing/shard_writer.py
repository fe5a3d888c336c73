"""Turns the interleaved rows of many deliveries into shards of whole members."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ranktide.streams.errors import StreamError
from ranktide.streams.samples import Array, Batch, octets
from ranktide.streams.schema import Field, Schema

from .. import tables
from ..catalogue import SHARDS, Kept
from ..files import creating, unique_name, writing_to
from ..parameters import describe, unpack_floats
from ..settings import Keep
from .columns import write_column
from .pending_rows import DeliveryRows, RowStore

SHARD_BYTES = 128 << 20
SHARD_MEMBERS = 1 << 17
MEMORY_BYTES = 256 << 20
REORDER_BYTES = 128 << 20


class _AcceptedMember(NamedTuple):
    key: str
    parameters: dict[str, Any]
    rows: DeliveryRows
    #: For a batch, its number of members. Its parameters are then columns.
    width: int


class ShardWriter:
    """Writes shards from deliveries, each one attempt of a member. Several may share a folder.

    A shard is written all at once, so that each member is one stretch of it, in order of member.
    """

    def __init__(
        self,
        folder: Path,
        keep: Keep,
        shard_bytes: int = SHARD_BYTES,
        memory_bytes: int = MEMORY_BYTES,
    ) -> None:
        self._folder, self._keep = folder, keep
        self._shard_bytes, self._memory_bytes = shard_bytes, memory_bytes
        self._schema: Schema | None = None
        self._row_store = RowStore(folder, {}, memory_bytes)
        self._deliveries: dict[int, DeliveryRows] = {}
        self._accepted: dict[int, _AcceptedMember] = {}
        self._accepted_rows = 0
        #: How many members are accepted and not yet kept.
        self.waiting = 0

    @property
    def full(self) -> bool:
        """Whether it is time to seal."""
        size = self._accepted_rows * self._schema.record_bytes if self._schema else 0
        return size >= self._shard_bytes or self.waiting >= SHARD_MEMBERS

    def add(self, batch: Batch) -> None:
        """Take rows, whose `member` numbers their delivery. The arrays must not change later."""
        if not len(batch.member):
            return
        self._check_schema(Schema.of(batch, leading_axes=1))
        breaks = (np.diff(batch.member) != 0) | (np.diff(batch.index) != 1)
        starts = [0, *(np.flatnonzero(breaks) + 1).tolist()]
        stops = [*starts[1:], len(batch.member)]
        deliveries, firsts = batch.member[starts].tolist(), batch.index[starts].tolist()
        runs, due = [], dict[int, int]()
        for delivery, first, start, stop in zip(deliveries, firsts, starts, stops, strict=True):
            if (rows := self._deliveries.get(delivery)) is None:
                rows = self._deliveries[delivery] = DeliveryRows()
            if first != (expected := due.get(delivery, rows.count)):
                raise StreamError(
                    f"The keeper of {self._folder} got sample {first} of delivery {delivery} "
                    f"where sample {expected} was due."
                )
            due[delivery] = first + stop - start
            runs.append((rows, start, stop))
        self._row_store.hold(batch, runs)
        if self._row_store.over_limit:
            accepted = (member.rows for member in self._accepted.values())
            with writing_to(self._folder):
                self._row_store.spill([*self._deliveries.values(), *accepted])

    def accept(
        self, delivery: int, member: int, key: str, parameters: Any = None, width: int = 0
    ) -> None:
        """Put a delivery in the next shard. All of its rows must have been added.

        With a `width`, it is the batch of that many members from `member` on: their first samples,
        then their second ones, and so on. `parameters` is then what `describe_batch` gives.
        """
        if width:
            described = {
                name: tables.as_column(values) if type(values) is list else unpack_floats(values)
                for name, values in parameters.items()
            }
        else:
            described = describe(parameters)
        if earlier := self._accepted.get(member):
            self._accepted_rows -= earlier.rows.count
            self.waiting -= earlier.width or 1
        rows = self._deliveries.pop(delivery, None) or DeliveryRows()
        self._accepted[member] = _AcceptedMember(key, described, rows, width)
        self._accepted_rows += rows.count
        self.waiting += width or 1

    def drop(self, delivery: int) -> None:
        self._deliveries.pop(delivery, None)

    def seal(self) -> list[Kept]:
        """Write the accepted members to a shard. They are kept once this returns."""
        if not self._accepted:
            return []
        numbers = sorted(self._accepted)
        members = [self._accepted[number] for number in numbers]
        widths = np.array([member.width or 1 for member in members], np.int64)
        firsts = np.cumsum(widths) - widths
        lengths = (np.array([member.rows.count for member in members]) // widths).repeat(widths)
        starts = np.cumsum(lengths) - lengths
        fields = self._schema.fields if self._schema and self._accepted_rows else {}
        name, digests = f"{unique_name()}.h5", [0] * len(lengths)
        with writing_to(self._folder), creating(self._folder / SHARDS / name, "shard") as draft:
            file, sink = draft
            for _, field in sorted(fields.items()):
                pieces = self._pieces(members, field, digests)
                write_column(file, sink, field, self._keep, self._accepted_rows, pieces)
            tables.write_fields(file, fields, self._keep.error)
            tables.write_parameters(file, _parameters_of(members))
            table = {
                "member": (numbers - firsts).repeat(widths) + np.arange(len(lengths)),
                "batch": np.repeat(numbers, widths),
                "key": tables.as_text(member.key for member in members).repeat(widths),
                "length": lengths,
                "start": starts,
                "digest": np.array(digests, np.uint64),
            }
            tables.write_columns(file, "members", table)
        self._accepted, self._accepted_rows, self.waiting = {}, 0, 0
        places = (column.tolist() for column in (lengths[firsts], starts[firsts], widths))
        return [
            Kept(number, member.key, length, name, start, width)
            for number, member, length, start, width in zip(numbers, members, *places, strict=True)
        ]

    def close(self) -> None:
        """Forget whatever has not been sealed."""
        self._deliveries, self._accepted, self._accepted_rows, self.waiting = {}, {}, 0, 0
        self._row_store.close()

    def _pieces(
        self, members: list[_AcceptedMember], field: Field, digests: list[int]
    ) -> Iterator[Array]:
        place = 0
        for member in members:
            if member.rows.count and member.width > 1:
                at = place
                for piece in self._by_member(member, field):
                    ours = slice(at, at + len(piece))
                    digests[ours] = map(xxhash.xxh3_64_intdigest, _each_row(piece), digests[ours])
                    at += len(piece)
                    yield piece.reshape(len(piece) * piece.shape[1], *field.shape)
            elif member.rows.count:
                state = xxhash.xxh3_64(seed=digests[place])
                for piece in self._row_store.read(member.rows, field):
                    state.update(octets(piece))
                    yield piece
                digests[place] = state.intdigest()
            place += member.width or 1

    def _by_member(self, batch: _AcceptedMember, field: Field) -> Iterator[Array]:
        """A batch's samples, some whole members at a time, with axes for member and index."""
        width, length = batch.width, batch.rows.count // batch.width
        if length == 1:
            yield from (piece[:, np.newaxis] for piece in self._row_store.read(batch.rows, field))
            return
        step = max(1, REORDER_BYTES // max(1, length * field.nbytes))
        for low in range(0, width, step):
            block, at = np.empty((min(step, width - low), length, *field.shape), field.dtype), 0
            for piece in self._row_store.read(batch.rows, field):
                index, member = np.divmod(np.arange(at, at + len(piece)), width)
                ours = (low <= member) & (member < low + step)
                block[member[ours] - low, index[ours]] = piece[ours]
                at += len(piece)
            yield block

    def _check_schema(self, schema: Schema) -> None:
        if self._schema:
            self._schema.check_same(schema, "the first sample")
            return
        for name in self._keep.error:
            if name not in schema.fields:
                raise StreamError(
                    f"Keep has an error bound for {name!r}, but the stream's fields are "
                    f"{', '.join(map(repr, schema.fields))}. Correct the name."
                )
            if (dtype := schema.fields[name].dtype).name not in ("float32", "float64"):
                raise StreamError(
                    f"Keep has an error bound for {name!r}, which is {dtype}. Only float32 and "
                    "float64 fields can have one; leave it out to keep the field exactly."
                )
        self._schema = schema
        self._row_store = RowStore(self._folder, schema.fields, self._memory_bytes)


def _each_row(array: Array) -> list[bytes]:
    if not array.nbytes:
        return [b""] * len(array)
    return list(np.frombuffer(octets(array), f"V{array.nbytes // len(array)}").tolist())


def _parameters_of(members: list[_AcceptedMember]) -> tables.Columns:
    parts = []
    for batched, group in groupby(members, lambda member: bool(member.width)):
        if batched:
            parts += [(batch.width, batch.parameters) for batch in group]
        else:
            rows = [member.parameters for member in group]
            parts.append((len(rows), tables.as_columns(rows)))
    return parts[0][1] if len(parts) == 1 else tables.join_columns(parts)
