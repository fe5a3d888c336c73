"""Where a writer's samples go, once it has checked them."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from ..protocol.block_layout import BlockLayout
from ..protocol.checkpoint_parts import Part, Parts
from ..protocol.routes import Route, Turn
from ..samples import Array, Sample


class Sink(Protocol):
    """Takes samples that fit the latest layout, and keeps no reference to their arrays."""

    def begin(self, layout: BlockLayout) -> None:
        """Called before the first sample of each turn, and whenever blocks move."""

    def append(self, sample: Mapping[str, Array]) -> None: ...

    def extend(self, samples: Mapping[str, Array], count: int) -> None: ...

    def position(self) -> Part:
        """Whatever it takes, besides the next sample's "index", to go on from there."""

    def obstacle(self, parts: Parts) -> str | None:
        """Why the samples before these ranks' parts, of which there are some, cannot be skipped."""

    def resume(self, parts: Parts) -> None: ...

    def step_aside(self) -> tuple[Sequence[Route], int] | None:
        """Where a program may write instead, and the seed of its digests.

        None if its samples must come to this sink.
        """

    def step_in(self, ended: Turn, index: int) -> None:
        """Go on from `index`, after a program that wrote to the routes."""


class Discard:
    """A sink that drops everything."""

    def begin(self, layout: BlockLayout) -> None:
        pass

    def append(self, sample: Mapping[str, Array]) -> None:
        pass

    def extend(self, samples: Mapping[str, Array], count: int) -> None:
        pass

    def position(self) -> Part:
        return {}

    def obstacle(self, parts: Parts) -> str | None:
        return None

    def resume(self, parts: Parts) -> None:
        pass

    def step_aside(self) -> tuple[Sequence[Route], int] | None:
        return [], 0

    def step_in(self, ended: Turn, index: int) -> None:
        pass


class Collector(Discard):
    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self._index, self._width = 0, 1

    def take_batch(self, width: int) -> None:
        self._index, self._width = 0, width

    def append(self, sample: Mapping[str, Array]) -> None:
        kept = Sample({name: array.copy() for name, array in sample.items()})
        kept.index, kept.member = divmod(self._index, self._width)
        self._index += 1
        self.samples.append(kept)

    def extend(self, samples: Mapping[str, Array], count: int) -> None:
        for row in range(count):
            self.append({name: array[row, ...] for name, array in samples.items()})

    def obstacle(self, parts: Parts) -> str | None:
        return f"Writer.collect() does not have the {parts[0]['index']} samples put before it"

    def step_aside(self) -> None:
        return None
