"""Ranktide's own jobs, such as those that move a stream's samples to and from disk."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from msgspec.structs import replace

from ranktide.orchestrator.resume.records import NO_KEY
from ranktide.streams.errors import StreamError
from ranktide.workers.protocol import stream_messages as sm

from .call import Job, Plan, Stage
from .failure import Flaw

if TYPE_CHECKING:
    from .table import Book

PREFIX = "ranktide-"
KEEPER, LOADER = f"{PREFIX}keeper", f"{PREFIX}loader"
RESTARTS = 5
"""In a row, with nothing gained between them."""


class Post(NamedTuple):
    """What a servant's jobs are made from. The workflow's thread prepares it."""

    plan: Plan
    numbers: Iterator[int]


class Servant(ABC):
    """Runs one job at a time, which has no future and no record in the journal."""

    def __init__(self, book: "Book", post: Post) -> None:
        self.job: Job | None = None
        self._book = book
        self._plan = replace(post.plan, servant=self)
        self._numbers = post.numbers
        self._losses = 0

    @abstractmethod
    def succeeded(self) -> None:
        """Its job has returned."""

    @abstractmethod
    def interrupted(self) -> None:
        """Its job has ended early, and may run again."""

    @abstractmethod
    def failed(self, flaw: Flaw) -> None:
        """For good."""

    def report(self, message: sm.StreamReport) -> None:  # noqa: B027 (not every job has words)
        """A word from its job."""

    def lost(self, flaw: Flaw) -> None:
        self._losses += 1
        if self._losses <= RESTARTS:
            self.interrupted()
        else:
            self.failed(flaw)

    def _start(self, *arguments: object) -> None:
        payload = pickle.dumps((arguments, {}), 5)
        no_sink = cast(Any, None)
        self.job = Job(next(self._numbers), self._plan, payload, 0, NO_KEY, no_sink, 0, ())
        self._book.dispatcher.queue(self.job, self._plan.demand)

    def _stop(self) -> None:
        if job := self.job:
            self._book.dispatcher.stop(job)
            if job.stage is Stage.IDLE:
                self.job = None

    def _blame(self, text: str, cause: Flaw) -> Flaw:
        """A flaw that the run raises on closing, unless somebody has looked at it."""
        kind = type(cause.error) if isinstance(cause.error, StreamError) else StreamError
        flaw = Flaw(kind(text), cause)
        self._book.flaws.append(flaw)
        self._book.failures.group(self._plan.name, flaw).failed += 1
        self._book.notice(text)
        cause.error.add_note(text)
        return flaw
