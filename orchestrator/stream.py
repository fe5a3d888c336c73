"""A stream as the workflow sees it: two ends to pass to tasks."""

import json
import math
import threading
import time
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from ranktide.streams.buffers import Buffer, Fifo, Firo, Reservoir
from ranktide.streams.errors import StreamError
from ranktide.workers.calls.arguments import bound

from .control.calls.failure import CallFailure
from .control.streams.keeper import DatasetTarget
from .control.streams.state import StreamState
from .frontend.deadlock_check import Moment, StreamDependencies, UntimedWait
from .keys.call_key import Option
from .keys.value_digest import Placeholder

if TYPE_CHECKING:
    from ranktide.streams.datasets.dataset import Dataset

    from .control.controller import Controller

# These are a part of readers' keys, so they never change.
_BUFFER_WORDS = {
    Fifo: "Fifo(capacity={0.capacity})",
    Firo: "Firo(capacity={0.capacity}, threshold={0.threshold}, seed={0.seed})",
    Reservoir: (
        "Reservoir(capacity={0.capacity}, threshold={0.threshold}, min_uses={0.min_uses}, "
        "max_uses={0.max_uses}, seed={0.seed})"
    ),
}


class StreamEnd(Placeholder):
    def __init__(self, stream: "Stream", kind: str) -> None:
        self.stream, self.kind = stream, kind
        self._identity = f"{kind} {stream.name}".encode(errors="surrogatepass")

    def __reduce__(self) -> tuple[Any, ...]:
        return bound, (self.kind, self.stream.name)

    def __repr__(self) -> str:
        return f"<{self.kind} of the stream {self.stream.name!r}, for passing to a task>"


class Stream:
    """Made by `Run.stream`. Any number of tasks take `.writer`, and one takes `.reader`."""

    def __init__(
        self,
        controller: "Controller",
        state: StreamState,
        shelf: DatasetTarget | None = None,
        data: str = "",
    ) -> None:
        """`data` stands for the samples of a replay, which takes no writers."""
        self.name = state.name
        self.writer: Any = StreamEnd(self, "writer")
        self.reader: Any = StreamEnd(self, "reader")
        self._controller = controller
        self._state = state
        self._shelf, self._data = shelf, data
        self._closed = bool(data)
        self._has_reader = False
        self._fed_by: frozenset[Stream] = frozenset()
        self._written_with: frozenset[Stream] = frozenset()
        self._waits: dict[str, set[Moment]] = {"start": set(), "end": set()}
        self._opener = threading.current_thread()
        self._older_threads = set(threading.enumerate())
        controller.post(lambda book: book.streams.open(state))

    @property
    def directory(self) -> Path:
        """Where a kept stream's dataset lies."""
        return self._kept().directory

    def dataset(self, timeout: float | None = None) -> "Dataset":
        """Wait until every member is kept. It raises if the stream was aborted."""
        from ranktide.streams.datasets.dataset import open_dataset

        shelf, controller = self._kept(), self._controller
        what = f"the dataset of {self.name!r}"
        wait = UntimedWait(StreamDependencies(frozenset({self}), self._written_with), what)
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not shelf.over.wait(min(0.1, max(0, deadline - time.monotonic()))):
            if controller.ended.is_set() and controller.halted_by and not shelf.over.is_set():
                raise (shelf.flaw or controller.halted_by).look()
            if timeout is None:
                wait.check()
            elif time.monotonic() >= deadline:
                raise TimeoutError(f"The wait for {what} has timed out.")
        if shelf.flaw:
            raise shelf.flaw.look()
        return open_dataset(shelf.directory)

    def close(self) -> None:
        """Say that no more writers will be submitted. It does not wait."""
        if self._closed:
            return
        if not self._has_reader and not self._shelf:
            error = StreamError(
                f"The stream {self.name!r} was closed with no reader, so its writers could never "
                "finish. Submit a task that takes its .reader before closing it, or pass keep=True."
            )
            self._abort(error)
            raise error
        self._closed = True
        self._controller.post(lambda book: book.streams.close(self._state))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        elif not self._closed:
            self._abort(
                StreamError(
                    f"The stream {self.name!r} was aborted by {type(error).__name__} in its "
                    "`with` block, so its reader may not have had all of its samples."
                )
            )

    def _kept(self) -> DatasetTarget:
        if self._shelf is None:
            raise StreamError(
                f"The stream {self.name!r} is not kept, so it has no dataset. Pass keep=True to "
                "run.stream."
            )
        return self._shelf

    def _reader_option(self) -> Option:
        """What decides the reader's samples, apart from the members. It is a part of its key."""
        state = self._state
        first = f"({_buffer_words(state.buffer)}, {state.max_failures})"
        last = (self._shelf.losses if self._shelf else "") + self._data
        if not state.atomic:
            return (first + last,)
        return (first + "atomic" + last, *([first + last] if state.max_failures else []))

    def _writer_option(self) -> Option:
        finite, every_field = self._state.finite, f"finite {self.name}"
        if finite is True:
            return (every_field, None)
        # Whoever finds a land mask among the members of format 1 then checks less, and keeps them.
        # But a live stream's reader may have finished without the members that the check failed.
        stricter = (every_field,) if self._shelf or not self._state.max_failures else ()
        listed = (f"{every_field} {json.dumps(finite)}",) if finite else ()
        return (*listed, None, *stricter)

    def _abort(self, error: StreamError) -> None:
        self._closed = True
        flaw = CallFailure(error)
        flaw.excuse()  # the caller is getting an exception already
        self._controller.post(lambda book: book.streams.endings.abort(self._state, flaw))


def _buffer_words(buffer: Buffer) -> str:
    words = _BUFFER_WORDS.get(type(buffer))
    return words.format(buffer) if words else repr(buffer)  # a user's subclass names itself
