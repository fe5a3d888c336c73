"""The settings of a reader's buffer. Sizes are samples per reader rank."""

from dataclasses import dataclass, field
from typing import TypeAlias

from ranktide.common.options import whole_number


@dataclass(frozen=True)
class Fifo:
    """Gives each sample once, in the order of arrival."""

    capacity: int

    def __post_init__(self) -> None:
        _settle(self, capacity=1)


@dataclass(frozen=True)
class Firo:
    """Gives each sample once, at random, and holds `threshold` back until the stream ends."""

    capacity: int
    threshold: int = 0
    seed: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        _settle(self, capacity=1, threshold=0, seed=0)
        _check_threshold(self)


@dataclass(frozen=True)
class Reservoir:
    """Draws at random once it holds `threshold` samples, and keeps what it has drawn.

    A sample makes way for a new one only after `min_uses` draws, and leaves after `max_uses`.
    """

    capacity: int
    threshold: int = 0
    min_uses: int = 1
    max_uses: int | None = None
    seed: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        _settle(self, capacity=1, threshold=0, min_uses=1, seed=0)
        _check_threshold(self)
        if self.max_uses is not None:
            _settle(self, max_uses=self.min_uses)


Buffer: TypeAlias = Fifo | Firo | Reservoir


def _settle(buffer: Buffer, **least: int) -> None:
    # Storing plain ints gives equal settings one repr and one pickle, whatever type they came in.
    for name, bound in least.items():
        value = whole_number(f"{type(buffer).__name__}'s {name}", getattr(buffer, name), bound)
        object.__setattr__(buffer, name, value)


def _check_threshold(buffer: Firo | Reservoir) -> None:
    if buffer.threshold >= buffer.capacity:
        raise ValueError(
            f"{type(buffer).__name__}'s capacity ({buffer.capacity}) must hold its threshold "
            f"({buffer.threshold}) and a batch; raise the capacity or lower the threshold."
        )
