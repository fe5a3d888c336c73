"""`context().checkpoints`: a Checkpointer that knows its task's streams and its controller."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ranktide.checkpoints import CheckpointLost
from ranktide.checkpoints.checkpointer import Checkpointer
from ranktide.checkpoints.disk.writer import on_disk

from ..checkpoint_memory.client import AgentHolder
from ..protocol import messages as p
from ..task_context import context
from ..uses import recorder
from . import arguments

if TYPE_CHECKING:
    from ..rank.runtime import RankRuntime

STREAMS_KEY = "ranktide streams"


class _Host:
    def __init__(self, seat: "RankRuntime", ticket: int) -> None:
        self._seat, self._ticket = seat, ticket
        self.stopping = seat.stopping

    def notify(self, text: str) -> None:
        self._seat.channel.send(p.Notice(f"{self._seat.task_name}: {text}"))

    def holding(self, bytes_in_shared_memory: int) -> None:
        self._seat.channel.send(
            p.HoldingCheckpoint(self._ticket, self._seat.rank, bytes_in_shared_memory)
        )

    def committed(self, step: int, parity: int) -> None:
        self._seat.channel.send(p.CheckpointSaved(self._ticket, step, on_disk=False, parity=parity))

    def written(self, step: int, age_s: float = 0) -> None:
        self._seat.channel.send(p.CheckpointSaved(self._ticket, step, on_disk=True, age_s=age_s))


class _MembersOnly:
    """Stands for a reader that is not in the state: it gets every sample again, but a checkpoint
    that learnt from other members is still outdated."""

    def __init__(self, reader: Any) -> None:
        self.checkpoint_part, self.accepts_parts = reader.checkpoint_part, reader.accepts_parts

    def restore_parts(self, parts: list[Any]) -> None:
        """The ledger is left empty."""


class TaskCheckpointer(Checkpointer):
    def __init__(self, seat: "RankRuntime", call: p.CallRequest) -> None:
        self._seat, self._attempt = seat, call.attempt
        comm = seat.comm() if seat.size > 1 else None
        holders = [
            AgentHolder(node, (host, port), seat.folder.secret.read_bytes())
            for node, host, port in call.holders
        ]
        directory, own_host = seat.checkpoint_directory(), _Host(seat, call.ticket)
        super().__init__(comm, directory, host=own_host, holders=holders)
        self._restoring = False
        self._resizable = call.resizable

    def save(self, step: int, state: Any) -> None:
        if not self._restoring:
            _check(state)
            state = _with_streams(state)
        if recorder.current:
            recorder.current.saving()
        self._seat.progress()
        super().save(step, state)
        self._seat.progress()

    def wait(self) -> None:
        super().wait()
        self._seat.progress()

    def flush(self) -> None:
        super().flush()
        self._seat.progress()

    def restore(self, state: Any) -> int | None:
        _check(state)
        self._seat.progress()
        whole = _with_streams(state)
        self._restoring = True
        try:
            step = super().restore(whole)
        except CheckpointLost as error:
            # What is on disk may yet be read, and with a cause the state is half overwritten.
            if error.__cause__ or self._anything_on_disk():
                raise
            self._start_again(error)
            step = super().restore(whole)
        finally:
            self._restoring = False
        self._seat.progress()
        if whole is not state:
            del whole[STREAMS_KEY]
            state.clear()
            state.update(whole)
        return step

    def read(self) -> Any:
        if arguments.current and arguments.current.stream_ends():
            raise RuntimeError(
                "read() would not take this task's streams back to the checkpoint, and samples "
                "would be lost or repeated. Use restore(state)."
            )
        return super().read()

    def _anything_on_disk(self) -> bool:
        found = bool(on_disk(self.directory)) if self._seat.rank == 0 else None
        return bool(self._seat.comm().bcast(found) if self._seat.size > 1 else found)

    def _start_again(self, error: CheckpointLost) -> None:
        """Set the directory aside, or every later attempt would meet the same loss."""
        seat = self._seat
        self.abandon()
        if seat.rank == 0:
            names = (f"{self.directory.name}.lost{n}" for n in itertools.count(1))
            paths = map(self.directory.with_name, names)
            self.directory.rename(next(path for path in paths if not path.exists()))
        if seat.size > 1:
            seat.comm().Barrier()
        # Memory does not outlast a start of the run, so on a first attempt nothing went wrong.
        if self._attempt > 1:
            error.add_note("A retry, or a resume of the run, starts the task from its beginning.")
            raise error
        if seat.rank == 0:
            self._host.notify(f"It starts from its beginning. {error}")
        options = self._options
        super().__init__(self._comm, self.directory, host=self._host, **options)


def _check(state: Any) -> None:
    for check in context()._state_checks:
        check(state)


def _with_streams(state: Any) -> Any:
    """Add the task's stream ends that the state lacks.

    A writer that went on from a checkpoint with its index at 0 would mislabel every sample.
    """
    ends = arguments.current.stream_ends() if arguments.current else {}
    present = {id(leaf) for leaf in _leaves(state)} if ends else set()
    missing = {
        name: _MembersOnly(end) if kind == "reader" else end
        for (kind, name), end in ends.items()
        if id(end) not in present
    }
    rewound = [name for name, end in missing.items() if isinstance(end, _MembersOnly)]
    if rewound and any(kind == "writer" for kind, _ in ends):
        raise ValueError(
            f"Put this task's reader of {rewound[0]!r} in the state. Without it, a restart would "
            "read every sample again, and write its output twice."
        )
    if missing and not isinstance(state, dict):
        raise TypeError(
            f"The state lacks this task's end of the stream {next(iter(missing))!r}. "
            "Put it in the state, or make the state a dict."
        )
    return {**state, STREAMS_KEY: missing} if missing else state


def _leaves(state: Any) -> Iterator[Any]:
    if isinstance(state, dict | list | tuple):
        for item in state.values() if isinstance(state, dict) else state:
            yield from _leaves(item)
    else:
        yield state
