"""Finds the byte ranges of saved pieces that make up the block that a rank wants."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..state.arrays import Bytes
from ..state.description import Description, Generation, Piece, Shape

READ_BYTES = 4 << 20
SKIP_BYTES = 4096
"""Gaps shorter than this cost less to read through than to skip."""

Box = tuple[tuple[int, int], ...]


class PieceRead(NamedTuple):
    """Bytes of a saved rank's piece, and the part of an array that they fill."""

    rank: int
    piece: Piece
    offset: int
    length: int
    strides: Shape
    target: NDArray[Any]

    def deliver(self, data: Bytes) -> None:
        source = np.ndarray(self.target.shape, self.target.dtype, data, strides=self.strides)
        np.copyto(self.target, source)


class SavedSource(Protocol):
    """A generation in memory or on disk. Methods are collective, and may raise `Unreadable`."""

    generation: Generation
    place: str

    def descriptions(self) -> list[Description]: ...

    def check(self, reads: list[PieceRead]) -> None:
        """Make sure that `read` would succeed, and change nothing."""

    def read(self, reads: list[PieceRead]) -> None: ...

    def set_aside(self) -> None: ...


def plan_reads(
    target: NDArray[Any], start: Shape, pieces: Iterable[tuple[int, Piece]]
) -> tuple[list[PieceRead], Box | None]:
    """The reads that fill `target`, and a part that no piece holds, if there is one.

    Where pieces overlap, the earlier one is used.
    """
    if target.size == 0 or target.itemsize == 0:
        return [], None
    reads: list[PieceRead] = []
    missing = [_box(start, target.shape)]
    for rank, piece in pieces:
        held, remaining = _box(piece.start, piece.extent), []
        for wanted in missing:
            common = tuple(
                (max(a, c), min(b, d)) for (a, b), (c, d) in zip(wanted, held, strict=True)
            )
            if any(low >= high for low, high in common):
                remaining.append(wanted)
                continue
            remaining += _without(wanted, common)
            strides = tuple(
                math.prod(piece.extent[axis + 1 :]) * target.itemsize for axis in range(len(start))
            )
            offset = sum(
                (low - origin) * stride
                for (low, _), origin, stride in zip(common, piece.start, strides, strict=True)
            )
            window: list[Any] = [
                slice(a - s, b - s) for (a, b), s in zip(common, start, strict=True)
            ]
            reads += _cut(rank, piece, offset, strides, target[tuple(window)] if window else target)
        if not (missing := remaining):
            return reads, None
    return reads, missing[0]


def is_ambiguous(start: Shape, extent: Shape, pieces: Iterable[Piece]) -> bool:
    """Whether pieces that cover this block overlap in it. Replicas of one block count once."""
    wanted = _box(start, extent)
    held = sum(
        math.prod(max(0, min(b, d) - max(a, c)) for (a, b), (c, d) in zip(wanted, box, strict=True))
        for box in {_box(piece.start, piece.extent) for piece in pieces}
    )
    return held > math.prod(extent)


def _box(start: Shape, extent: Shape) -> Box:
    return tuple((low, low + length) for low, length in zip(start, extent, strict=True))


def _without(box: Box, hole: Box) -> Iterator[Box]:
    for axis, ((low, high), (hole_low, hole_high)) in enumerate(zip(box, hole, strict=True)):
        for side in ((low, hole_low), (hole_high, high)):
            if side[0] < side[1]:
                yield (*hole[:axis], side, *box[axis + 1 :])


def _cut(
    rank: int, piece: Piece, offset: int, strides: Shape, target: NDArray[Any]
) -> Iterator[PieceRead]:
    """Halve a strided window until each part is small and has no gap worth skipping."""
    length, gap = target.itemsize, 0
    for count, stride in zip(target.shape[::-1], strides[::-1], strict=True):
        if count > 1:
            gap = max(gap, stride - length)
            length += (count - 1) * stride
    if target.size == 1 or (length <= READ_BYTES and gap < SKIP_BYTES):
        yield PieceRead(rank, piece, offset, length, strides, target)
        return
    axis = next(axis for axis, count in enumerate(target.shape) if count > 1)
    half, before = target.shape[axis] // 2, (slice(None),) * axis
    yield from _cut(rank, piece, offset, strides, target[(*before, slice(half))])
    offset += half * strides[axis]
    yield from _cut(rank, piece, offset, strides, target[(*before, slice(half, None))])
