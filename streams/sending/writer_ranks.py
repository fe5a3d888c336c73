"""What the writers of a member need to know of its ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol


class Ring(Protocol):
    """Lets each rank tell the next a number, without waiting for it."""

    def tell_next(self, subject: int, number: int) -> None: ...

    def hear_previous(self) -> dict[int, int]:
        """The latest number on each subject that has come since the last call."""

    def wait_for_all(self, meanwhile: Callable[[], None]) -> None:
        """Collective. `meanwhile` is called over and over."""


@dataclass(frozen=True)
class WriterRanks:
    """The ranks of a member, as one of them sees them."""

    rank: int = 0
    size: int = 1
    #: Collective: every rank's value, in order of rank.
    gather: Callable[[Any], list[Any]] = lambda value: [value]
    #: Whether the task has returned only because it was told to stop, and so will run again.
    cut_short: Callable[[], bool] = lambda: False
    #: An IP address of this node that the member's programs can reach.
    address: str = "127.0.0.1"
    ring: Ring | None = None
