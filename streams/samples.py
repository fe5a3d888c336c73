"""Samples and batches as users see them."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


class Sample(dict[str, Any]):
    """One sample's arrays by name. `member` and `index` identify it."""

    __slots__ = ("index", "member")
    member: int
    index: int


class Batch(dict[str, Any]):
    """Samples stacked on a first axis. `member` and `index` are numpy arrays that identify them."""

    __slots__ = ("index", "member")
    member: Array
    index: Array

    @classmethod
    def of(cls, fields: dict[str, Any], member: Array, index: Array) -> "Batch":
        batch = cls(fields)
        batch.member, batch.index = member, index
        return batch

    def to(self, *args: Any, **kwargs: Any) -> "Batch":
        """Call `to` on each tensor. Lightning uses it, and so keeps `member` and `index`."""
        # Libraries that rebuild a mapping, as to change its precision, leave those two unset.
        moved = copy(self)
        moved.update({name: tensor.to(*args, **kwargs) for name, tensor in self.items()})
        return moved

    def converted(self, convert: Callable[[Array], Array]) -> "Batch":
        fields = {name: convert(array) for name, array in self.items()}
        return Batch.of(fields, convert(self.member), convert(self.index))


def octets(array: Array) -> memoryview:
    """An array's bytes in C order, not copied if they already lie in that order."""
    return array.ravel().view(np.uint8).data


def concatenate(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    return Batch.of(
        {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]},
        np.concatenate([batch.member for batch in batches]),
        np.concatenate([batch.index for batch in batches]),
    )
