"""Ranktide's own calls, such as those that move a stream's samples to and from disk."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from msgspec.structs import replace

from ranktide.orchestrator.resume.records import NO_KEY
from ranktide.streams.errors import StreamError
from ranktide.workers.protocol import stream_messages as sm

from .call import Call, Plan, Stage
from .failure import CallFailure

if TYPE_CHECKING:
    from .table import CallTable

PREFIX = "ranktide-"
KEEPER, LOADER = f"{PREFIX}keeper", f"{PREFIX}loader"
RESTARTS = 5
"""In a row, with nothing gained between them."""


class InternalCallSpec(NamedTuple):
    """What a servant's calls are made from. The workflow's thread prepares it."""

    plan: Plan
    numbers: Iterator[int]


class InternalCall(ABC):
    """Runs one call at a time, which has no future and no record in the journal."""

    def __init__(self, book: "CallTable", post: InternalCallSpec) -> None:
        self.call: Call | None = None
        self._book = book
        self._plan = replace(post.plan, servant=self)
        self._numbers = post.numbers
        self._losses = 0

    @abstractmethod
    def succeeded(self) -> None:
        """Its call has returned."""

    @abstractmethod
    def interrupted(self) -> None:
        """Its call has ended early, and may run again."""

    @abstractmethod
    def failed(self, flaw: CallFailure) -> None:
        """For good."""

    def report(self, message: sm.StreamReport) -> None:  # noqa: B027 (not every call has words)
        """A word from its call."""

    def lost(self, flaw: CallFailure) -> None:
        self._losses += 1
        if self._losses <= RESTARTS:
            self.interrupted()
        else:
            self.failed(flaw)

    def _start(self, *arguments: object) -> None:
        payload = pickle.dumps((arguments, {}), 5)
        no_sink = cast(Any, None)
        self.call = Call(next(self._numbers), self._plan, payload, 0, NO_KEY, no_sink, 0, ())
        self._book.dispatcher.queue(self.call, self._plan.demand)

    def _stop(self) -> None:
        if call := self.call:
            self._book.dispatcher.stop(call)
            if call.stage is Stage.IDLE:
                self.call = None

    def _blame(self, text: str, cause: CallFailure) -> CallFailure:
        """A flaw that the run raises on closing, unless somebody has looked at it."""
        kind = type(cause.error) if isinstance(cause.error, StreamError) else StreamError
        flaw = CallFailure(kind(text), cause)
        self._book.flaws.append(flaw)
        self._book.failures.group(self._plan.name, flaw).failed += 1
        self._book.notice(text)
        cause.error.add_note(text)
        return flaw
