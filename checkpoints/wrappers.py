"""Marks that say how a value is spread over the ranks."""

import operator
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Replicated(Generic[T]):
    """A value that is the same on all ranks. Each rank saves a part, and gets all of it back."""

    __slots__ = ("value",)

    def __init__(self, value: T) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"Replicated({self.value!r})"


class Shard:
    """This rank's block of a global array of `shape`. The block starts at index `offset`."""

    __slots__ = ("offset", "shape", "value")

    def __init__(self, value: Any, offset: int | Sequence[int], shape: int | Sequence[int]) -> None:
        if not hasattr(value, "shape"):
            raise TypeError(f"A Shard holds an array or a tensor, not a {type(value).__name__}.")
        self.value = value
        self.offset = _indices(offset)
        self.shape = _indices(shape)
        extent = tuple(self.value.shape)
        if not len(extent) == len(self.offset) == len(self.shape) or not all(
            0 <= start <= total - length
            for start, length, total in zip(self.offset, extent, self.shape, strict=True)
        ):
            raise ValueError(
                f"A block of shape {extent} at offset {self.offset} does not lie within a global "
                f"array of shape {self.shape}. Give one offset and one length for each axis."
            )

    def __repr__(self) -> str:
        return f"Shard({self.value!r}, offset={self.offset}, shape={self.shape})"


def _indices(given: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, given if hasattr(given, "__len__") else [given]))
