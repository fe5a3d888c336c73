"""Where a writer's samples go, once it has checked them."""

from collections.abc import Mapping, Sequence

from ..protocol.block_layout import BlockLayout
from ..protocol.checkpoint_parts import Part, Parts
from ..protocol.routes import Route, Turn
from ..samples import Array, Sample


class Sink:
    """Takes samples that fit the latest layout, and keeps no reference to their arrays.

    This base class drops them, which serves a member that no reader needs.
    """

    def begin(self, layout: BlockLayout) -> None:
        """Called before the first sample of each turn, and whenever blocks move."""

    def append(self, sample: Mapping[str, Array]) -> None:
        """Take one sample."""

    def extend(self, samples: Mapping[str, Array], count: int) -> None:
        """Take `count` samples, which are stacked on a first axis."""

    def position(self) -> Part:
        """What a checkpoint needs, besides the next sample's "index", to go on from here."""
        return {}

    def why_not_resumable(self, parts: Parts) -> str | None:
        """Why the samples that were put before this checkpoint cannot be skipped, if so."""
        return None

    def resume(self, parts: Parts) -> None:
        """Go on from a checkpoint that is resumable."""

    def lend_routes(self) -> tuple[Sequence[Route], int] | None:
        """Where a program may write instead, and its digests' seed. None asks for a relay."""
        return [], 0

    def resume_after(self, ended: Turn, index: int) -> None:
        """Go on from `index`, after a program that wrote to the routes."""


class Collector(Sink):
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

    def why_not_resumable(self, parts: Parts) -> str | None:
        return f"Writer.collect() does not have the {parts[0]['index']} samples put before it"

    def lend_routes(self) -> None:
        return None
