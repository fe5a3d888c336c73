"""Reads rows of a dataset from its shards, never through the virtual file, which hides gaps."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..samples import Array
from ..schema import Field
from . import tables
from .catalogue import SHARDS, Catalogue, Kept
from .files import link_name, reading

PIECE_BYTES = 4 << 20
_WINDOW_BYTES = 256 << 10
_BATCH_BYTES = 128 << 20


@dataclass(frozen=True)
class RowLayout:
    """Runs of rows that are consecutive both in the dataset and in one shard."""

    folder: Path
    shards: list[str]
    shard: Array
    start: Array
    #: Each run's first row in the dataset, and then the number of rows.
    edges: Array

    @classmethod
    def of(cls, folder: Path, catalogue: Catalogue) -> "RowLayout":
        filled = catalogue.table["length"] > 0
        shard, start, length = (catalogue.table[n][filled] for n in ("shard", "start", "length"))
        begins = np.ones(len(shard), bool)
        begins[1:] = (np.diff(shard) != 0) | (np.diff(start) != length[:-1])
        edges = np.append((np.cumsum(length) - length)[begins], length.sum())
        return cls(folder, catalogue.shards, shard[begins], start[begins], edges)

    def __len__(self) -> int:
        return int(self.edges[-1])

    def split(self, starts: Iterable[int]) -> list["RowLayout"]:
        return [self._between(*pair) for pair in pairwise([*starts, len(self)])]

    def _between(self, low: int, high: int) -> "RowLayout":
        """The layout of a range of rows, with only the runs and shards that it needs."""
        first = int(np.searchsorted(self.edges, low, "right")) - 1
        last = int(np.searchsorted(self.edges, high, "left"))
        edges = self.edges[first : last + 1].clip(low, high)
        start = self.start[first:last] + (edges - self.edges[first : last + 1])[:-1]
        used, shard = np.unique(self.shard[first:last], return_inverse=True)
        return RowLayout(self.folder, [self.shards[n] for n in used], shard, start, edges - low)

    def read(self, field: Field, rows: Array | None = None) -> Array:
        from .writing.columns import Column  # it brings h5py, which naming `Dataset` must not

        rows = np.arange(len(self)) if rows is None else rows
        out = np.empty((len(rows), *field.shape), field.dtype)
        runs = np.searchsorted(self.edges, rows, "right") - 1
        shards, within = self.shard[runs], self.start[runs] + rows - self.edges[runs]
        order = np.lexsort((within, shards))
        firsts = np.flatnonzero(np.diff(shards[order], prepend=-1)).tolist()
        for low, high in pairwise([*firsts, len(rows)]):
            places = order[low:high]
            path = self.folder / SHARDS / self.shards[shards[places[0]]]
            with reading(path) as file:
                Column(path, file, field).take(within[places], out, places)
        return out


class FieldArray:
    """One field of every sample. Indexing reads the samples that it names, as a numpy array."""

    def __init__(self, layout: RowLayout, field: Field) -> None:
        self._layout, self._field = layout, field
        self.shape, self.dtype = (len(layout), *field.shape), field.dtype
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<field {self._field.name!r}: {self.dtype} of shape {self.shape}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._layout.read(self._field), dtype)

    def __getitem__(self, key: Any) -> Any:
        first, *rest = key if isinstance(key, tuple) and key else (key,)
        if isinstance(first, slice):
            rows = np.arange(*first.indices(len(self)))
            return self._layout.read(self._field, rows)[(slice(None), *rest)]
        if first is Ellipsis or first is None or (isinstance(first, tuple) and not first):
            return np.asarray(self)[key]
        rows = np.asarray(first)
        if rows.dtype == bool and rows.shape == (len(self),):
            rows = np.flatnonzero(rows)
        if rows.size and rows.dtype.kind not in "iu":
            raise IndexError(f"Choose samples by integers, a slice or a mask of {len(self):,}.")
        if rows.size and not -len(self) <= int(rows.min()) <= int(rows.max()) < len(self):
            raise IndexError(f"The dataset has only {len(self):,} samples.")
        found = self._layout.read(self._field, rows.astype(np.int64).ravel() % max(1, len(self)))
        if not rest:
            return found.reshape((*rows.shape, *self._field.shape))[()]
        return found[(np.arange(rows.size).reshape(rows.shape), *rest)]


def read_member(folder: Path, kept: Kept) -> Iterator[dict[str, Array]]:
    """A member's samples in order, a few megabytes at a time. A batch's come as they were put."""
    if not kept.length:
        return
    path, stop = folder / SHARDS / kept.shard, kept.start + kept.length
    if kept.width > 1 or kept.length >= (length := _WINDOW_BYTES // _sample_bytes(path)):
        yield from _read_rows(path, kept.start, kept.length, kept.width)
        return
    # Opening a shard costs far more than a small member, so its neighbours are read with it.
    for first in range(kept.start - kept.start % length, stop, length):
        rows = slice(max(0, kept.start - first), stop - first)
        yield {name: array[rows].copy() for name, array in _window(path, first).items()}


@lru_cache(maxsize=1024)
def _sample_bytes(path: Path) -> int:
    with reading(path) as file:
        return sum(field.nbytes for field in tables.read_fields(file)[0].values())


@lru_cache(maxsize=256)  # a shard never changes, and no other takes its name
def _window(path: Path, first: int) -> dict[str, Array]:
    [piece] = _read_rows(path, first, _WINDOW_BYTES // _sample_bytes(path))
    return piece


def _read_rows(path: Path, start: int, length: int, width: int = 1) -> Iterator[dict[str, Array]]:
    """Read `width` runs of `length` rows: all their first rows, then their second, and so on."""
    from .writing.columns import Column

    with reading(path) as file:
        fields, _ = tables.read_fields(file)
        columns = {name: Column(path, file, field) for name, field in fields.items()}
        # A window may reach past the shard's end.
        length = min(length, len(file["fields"][link_name(next(iter(fields)))]) - start)
        # A batch's pieces are large, as each may take a pass over all its chunks.
        step = max(1, (_BATCH_BYTES if width > 1 else PIECE_BYTES) // _sample_bytes(path))
        for low in range(0, width * length, step):
            index, member = np.divmod(np.arange(low, min(low + step, width * length)), width)
            rows = start + member * length + index
            order, piece = np.argsort(rows, kind="stable"), {}
            for name, field in fields.items():
                piece[name] = np.empty((len(rows), *field.shape), field.dtype)
                columns[name].take(rows[order], piece[name], order)
            yield piece
