"""`context()`: a running task's view of its ranks, device and folder."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mpi4py import MPI

    from ranktide.checkpoints import Checkpointer
    from ranktide.collectives import Communicator
    from ranktide.streams import Writer

    from .programs.execute import Completed, ProgramHost


_DirectCall = tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]


class Runtime:
    """What a Context needs from the process that it runs in.

    This base class serves a task that is called directly, outside any run. A worker has a
    `RankRuntime`.
    """

    rank = 0
    local_rank = 0
    size = 1
    device = "cpu"

    def __init__(self) -> None:
        self.writers: dict[str, Writer] = {}
        """Those that the running call has been given, by the names of their streams."""
        self.direct_calls: list[_DirectCall] = []

    def comm(self) -> "MPI.Intracomm":
        from mpi4py import MPI

        return MPI.COMM_SELF

    def stopping(self) -> bool:
        return False

    def new_directory(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="ranktide-"))

    def checkpointer(self, context: "Context") -> "Checkpointer":
        from ranktide.checkpoints import Checkpointer

        return Checkpointer(None, context.directory / "checkpoints")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        """Outside a run there is nowhere to record metrics."""

    def progress(self) -> None:
        """Outside a run nothing watches for hangs."""

    def program_host(self) -> "ProgramHost":
        from .programs.execute import ProgramHost

        return ProgramHost(self.offered_writers())

    def offered_writers(self) -> dict[str, "Writer"]:
        """The writers that a program may open. In a direct call, parameters give their names."""
        module = sys.modules.get("ranktide.streams.writer")
        if self.writers or module is None or not self.direct_calls:
            return self.writers
        from inspect import signature

        function, args, kwargs = self.direct_calls[-1]
        given = dict(zip(signature(function).parameters, args, strict=False)) | dict(kwargs)
        return {name: end for name, end in given.items() if isinstance(end, module.Writer)}


class Context:
    """One attempt of one task, as one of its ranks sees it."""

    __slots__ = (
        "_at_return",
        "_checkpoints",
        "_collectives",
        "_directory",
        "_programs",
        "_runtime",
        "_state_checks",
        "attempt",
        "seed",
    )

    def __init__(self, runtime: Runtime, attempt: int, seed: int) -> None:
        self._runtime = runtime
        self._directory: Path | None = None
        self._collectives: Communicator | None = None
        self._checkpoints: Checkpointer | None = None
        self._programs = 0
        self._at_return: list[Callable[[], object]] = []
        """Called on every rank when the function has returned, before its result is pickled."""
        self._state_checks: list[Callable[[Any], None]] = []
        """Each function may refuse a state that is given to `checkpoints.save` or `restore`."""
        self.attempt = attempt
        """Counts from 1, in each start of the workflow."""
        self.seed = seed
        """31 bits. It differs between members, and is the same on every attempt and resume."""

    @property
    def rank(self) -> int:
        return self._runtime.rank

    @property
    def local_rank(self) -> int:
        """This rank's number among the task's ranks on the same node."""
        return self._runtime.local_rank

    @property
    def size(self) -> int:
        return self._runtime.size

    @property
    def device(self) -> str:
        """`"cpu"`, or this rank's first GPU, such as `"cuda:1"`."""
        return self._runtime.device

    @property
    def comm(self) -> "MPI.Intracomm":
        """The task's ranks, as an mpi4py communicator."""
        return self._runtime.comm()

    @property
    def collectives(self) -> "Communicator":
        """Ranktide's collectives over `comm`. The first use is collective."""
        if self._collectives is None:
            from ranktide.collectives import Communicator

            self._collectives = Communicator(self.comm)
        return self._collectives

    @property
    def checkpoints(self) -> "Checkpointer":
        """This call's checkpoints, the same on every attempt and resume. It closes by itself."""
        if self._checkpoints is None:
            self._checkpoints = self._runtime.checkpointer(self)
        return self._checkpoints

    @property
    def directory(self) -> Path:
        """A folder for this attempt's files, shared by its ranks and made on first use."""
        if self._directory is None:
            self._directory = self._runtime.new_directory()
        return self._directory

    @property
    def stopping(self) -> bool:
        """Whether the allocation is about to end.

        A task that has seen it true may have cut its work short. So whatever it then returns is
        discarded, and it runs again in the next allocation.
        """
        return self._runtime.stopping()

    def log(self, step: int, /, **metrics: Any) -> None:
        """Append numbers to the run's `metrics.jsonl`.

        At a NaN or an infinity, the last checkpoint before it is kept for good.
        """
        numbers = {}
        for name, value in metrics.items():
            try:
                numbers[name] = float(value)
            except (TypeError, ValueError) as error:
                raise TypeError(
                    f"The metric {name!r} is a {type(value).__name__}. Log single numbers, "
                    "and save anything else under context().directory."
                ) from error
        if self._checkpoints is not None:
            self._checkpoints._metrics.note(numbers)
        self._runtime.log(int(step), numbers)
        self._runtime.progress()

    def progress(self) -> None:
        """Start the clock of `stall_timeout` again. It is cheap enough for an inner loop."""
        self._runtime.progress()

    def execute(
        self,
        argv: Sequence[str | float | os.PathLike[str]],
        env: Mapping[str, str] | None = None,
        setup: str | Sequence[str] | None = None,
        mpi: str | os.PathLike[str] | None = None,
        check: bool = True,
    ) -> "Completed":
        """Run a program on the task's ranks, in `directory`, and wait for it.

        `env` adds variables, and `setup` is shell lines to run first. `mpi` is the program's own
        `mpiexec`, or a Slurm `--mpi` type. With `check`, a non-zero exit raises `CommandFailed`.
        """
        from .programs.execute import execute

        self._programs += 1
        host = self._runtime.program_host()
        self._expect_samples()
        return execute(host, self.directory, self._programs, argv, env, setup, mpi, check)

    def _expect_samples(self) -> None:
        """Check, once the task has returned, that the program which it ran has used its streams."""

        def check() -> None:
            from .programs.stream_broker import fail_if_left_empty

            fail_if_left_empty(self._runtime.writers)

        if self._runtime.writers:
            self._at_return.append(check)

    def _returned(self) -> None:
        while self._at_return:
            self._at_return.pop(0)()

    def _close(self, keep_torch_group: bool = False) -> None:
        if self._checkpoints is not None:
            try:
                self._checkpoints._close_after_result()
            finally:
                self._checkpoints.abandon()
        if not keep_torch_group and _torch_group_exists():
            sys.modules["torch.distributed"].destroy_process_group()
        self._leave_collectives()

    def _abandon_checkpoints(self) -> None:
        if self._checkpoints is not None:
            self._checkpoints._abandon_after_failure()

    def _leave_collectives(self) -> None:
        if self._collectives is not None:
            self._collectives.close()
            self._collectives = None


def _torch_group_exists() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


# Not a context variable: threads that a task starts must see it too.
current: Context | None = None


def context() -> Context:
    """The context of the task that this process is running."""
    if current is None:
        raise RuntimeError(
            "context() works only inside a task. Submit the function to a Run, or decorate it "
            "with @task to call it directly."
        )
    return current


def note_own_program() -> None:
    """The task has started a program without `execute`, which gives it no stream to open."""
    # Among several ranks, another may be the one that puts.
    if current is not None and current.size == 1:
        current._expect_samples()


@contextmanager
def direct_call(*call: *_DirectCall) -> Iterator[tuple[Context, Runtime]]:
    """Wrap a direct call of a task in a one-rank context, unless a context is active already."""
    with nullcontext(current) if current else _standalone() as context:
        context._runtime.direct_calls.append(call)
        try:
            yield context, context._runtime
        finally:
            context._runtime.direct_calls.pop()


@contextmanager
def _standalone() -> Iterator[Context]:
    global current
    callers_group = _torch_group_exists()
    own = current = Context(Runtime(), attempt=1, seed=0)
    try:
        yield own
        own._returned()
    except BaseException:
        own._abandon_checkpoints()
        raise
    finally:
        current = None
        own._close(keep_torch_group=callers_group)
