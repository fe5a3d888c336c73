"""What the ends of a stream need from the runtime that hosts them."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class StreamProgress:
    """The controller's latest word on a stream's members.

    `total` is None while unknown. `ended` says that the stream is closed, and that every member
    has had all its samples acknowledged or has failed for good.
    """

    finished: int
    total: int | None
    ended: bool


class Host(Protocol):
    """Called only from the threads on which the task itself uses the stream."""

    def waiting(self) -> AbstractContextManager[None]:
        """Wraps each block on the stream, which counts toward no timeout."""

    def stopping(self) -> bool:
        """Whether the allocation is about to end."""

    def saves_at_stop(self) -> None:
        """The reader will save when the allocation ends, even if starved, and needs the time."""

    def notify(self, text: str) -> None:
        """Show the user a notice."""

    def differs(self, text: str) -> None:
        """Report that a writer's samples differ from an earlier attempt's."""

    def roster(self, members: Iterable[int]) -> bytes:
        """A token that vouches for the code and arguments of at least these members."""

    def check_rosters(self, tokens: Sequence[bytes]) -> str | None:
        """Why a checkpoint with these tokens is outdated, if it is. Every reader rank asks."""

    def announce(self, complete: Sequence[tuple[int, int]]) -> None:
        """Give the (start, stop) ranges of the members that the restored ledger holds whole.

        Each reader rank does so once: when it restores, or else when it first reads, peeks or
        leaves other ranks reading.
        """
