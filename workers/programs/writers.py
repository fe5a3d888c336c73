"""Which writers a task's programs may open."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ranktide.streams.errors import StreamError

from ..task_context import context

if TYPE_CHECKING:
    from ranktide.streams.writer import Writer

TICKET_VARIABLE = "RANKTIDE_STREAMS"

_Call = tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]
_direct_calls: list[_Call] = []


@contextmanager
def offering(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[None]:
    """Wraps a direct call of a task, whose writers have no names but those of its parameters."""
    _direct_calls.append((function, args, kwargs))
    try:
        yield
    finally:
        _direct_calls.pop()


def fail_if_left_empty(name: str, writer: "Writer") -> None:
    """A solver that has lost its ticket takes itself to be outside Ranktide, and says nothing."""
    from ranktide.streams.writer import state_of

    from ..calls import arguments

    def check() -> None:
        if not state_of(writer).index and not state_of(writer).turn:
            raise StreamError(
                f"This member of stream {name!r} ran a program, but nothing opened the stream or "
                "put a sample. If the program calls ranktide_open, start it with "
                f"context().execute, and see that {TICKET_VARIABLE} reaches it: a container or a "
                "wrapper may clear the environment. If it writes files, read them in the task and "
                "put their contents."
            )

    if arguments.current is not None:  # whoever calls a task directly sees its samples
        context()._at_return.append(check)


def note_own_program() -> None:
    """The task has started a program without `execute`, which gives it no stream to open."""
    from ..calls import arguments

    # Among several ranks, another may be the one that puts.
    if arguments.current is not None and context().size == 1:
        for name, writer in current_writers()[0].items():
            fail_if_left_empty(name, writer)


def current_writers() -> tuple[dict[str, "Writer"], bool]:
    """The writers by name, and whether those are the names of their streams."""
    from ..calls import arguments

    if arguments.current is not None:
        ends = arguments.current.stream_ends()
        return {name: end for (kind, name), end in ends.items() if kind == "writer"}, True
    module = sys.modules.get("ranktide.streams.writer")
    if module is None or not _direct_calls:
        return {}, False
    function, args, kwargs = _direct_calls[-1]
    given = dict(zip(inspect.signature(function).parameters, args, strict=False)) | dict(kwargs)
    return {name: end for name, end in given.items() if isinstance(end, module.Writer)}, False
