"""The program that each rank runs: it sleeps on its socket, and runs the calls that arrive."""

import gc
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from ranktide.checkpoints.errors import Preempted
from ranktide.common.run_folder import RunFolder

from .. import task_context
from ..agent.rank_monitor import IMPORT_ALLOWANCE_S
from ..calls import arguments, batches
from ..calls.code_cache import CodeCache, Loaded
from ..calls.randomness import Seeder
from ..children.inheritance import ChildSupport, code_of
from ..ipc.tickets import TicketReader
from ..pickling import tensors
from ..pickling.results import describe_failure, dump_result
from ..protocol import messages as p
from ..protocol.use_messages import merged
from ..reuse.health import WorkerHealth
from ..reuse.process_reset import ProcessReset
from ..standby.import_log import Changes, ImportLog
from ..task_context import Context
from ..uses import hooks
from ..uses.recorder import Recorder
from .agent_link import AgentLink
from .lockstep import Lockstep
from .output_capture import OutputCapture
from .progress_monitor import ProgressMonitor
from .runtime import RankRuntime, WrongWorld


class Rank:
    def __init__(self, seat: RankRuntime) -> None:
        self._seat = seat
        self._leads = seat.rank == 0
        self._tickets = TicketReader(seat.channel.tickets_fd)
        self._library = CodeCache(lambda text: seat.channel.send(p.Notice(text)))
        self._capture = OutputCapture(
            seat.folder.unnamed_output(seat.plan.gang, seat.rank), seat.log_path
        )
        self._fitness, self._leftovers = WorkerHealth(seat.device), ProcessReset()
        ChildSupport(lambda: code_of(seat.call, self._library))
        self._seeder = Seeder(seat.rank, seat.device)
        tensors.rank_device = seat.device
        self._cwd = seat.site.cwd
        self._recorder = Recorder(self._cwd, seat.folder.root, seat.directory, seat.channel.send)
        hooks.install()
        self._pid = os.getpid()
        self._began = 0.0

    def serve(self) -> None:
        channel, pulse, library = self._seat.channel, self._seat.pulse, self._library
        if self._leads:
            self._seat.dashboard.mark_ready()
            channel.send(p.Ready(mpi=self._seat.mpi_library()))
        while True:
            match channel.receive():
                case p.Calls(calls):
                    for call in calls:
                        if watched := bool(call.stall_timeout_s or self._seat.lockstep):
                            pulse.begin(call.ticket, call.stall_timeout_s)
                        if self._claim(call):
                            self._attempt(call)
                        if watched:
                            pulse.end()
                case p.BlobData(blob, data):
                    library.blobs[blob] = data
                case p.Forget(blobs):
                    library.forget(blobs)
                    batches.forget(blobs)
                case p.Quit():
                    return

    def _claim(self, call: p.CallRequest) -> bool:
        claimed = self._leads and not self._fitness.spent and self._tickets.claim(call.ticket)
        return self._seat.agree_to_begin(claimed) if self._seat.lockstep else claimed

    def _attempt(self, call: p.CallRequest) -> None:
        seat, lockstep, fitness = self._seat, self._seat.lockstep, self._fitness
        loaded = self._library.look_up(call.definition)
        seat.task_name, seat.call, seat.saw_stopping = loaded.definition.name, call, False
        if seat.signals:
            seat.signals.begin_call()
        if lockstep and (activity := sys.modules.get("ranktide.collectives.activity")):
            activity.reset()
        if self._leads:
            seat.dashboard.allow(call.timeout_s + IMPORT_ALLOWANCE_S if call.timeout_s else None)
            seat.dashboard.show_ticket(call.ticket)
        context = task_context.current = Context(seat, call.attempt, call.seed)
        self._recorder.begin(call.ticket)
        self._began = time.perf_counter()
        report: p.Done | p.Failed | None = None
        try:
            try:
                value = self._run(call, loaded, context)
            except Preempted as error:
                # All ranks raise it together, though not all may have heard of the stop yet.
                if not (lockstep.agree(seat.stopping()) if lockstep else seat.stopping()):
                    raise
                value = None
                if error.__cause__:  # the disk failed, and closing would try it again
                    context._abandon_checkpoints()
            finally:
                if os.getpid() != self._pid:
                    os._exit(0)  # a child that the task forked has come out of it
                self._leftovers.undo()
            data = dump_result(value) if self._leads else b""
            del value
            self._tidy(context)
            self._capture.finish()
            fitness.note_success()
            cut_short = seat.was_cut_short() or fitness.damaged
            if lockstep:
                cut_short = self._meet(lockstep, cut_short)
            elif used := self._recorder.finish():
                seat.channel.send(used)
            if self._leads:
                seconds = time.perf_counter() - self._began
                report = p.Done(call.ticket, None if cut_short else data, seconds, fitness.spent)
        except BaseException as error:
            report = self._fail(call, error, context)
            fitness.note_failure(call, error, report)
            if used := self._recorder.finish():
                seat.channel.send(used)
            report.failure.printed = self._capture.finish()
        task_context.current = seat.call = None
        if report:
            seat.channel.send(report)
        if lockstep and isinstance(report, p.Failed):
            # The others may sit in a collective. If this rank left, their errors would hide ours.
            _await_death()
        if self._leads:
            seat.dashboard.show_ticket(0)
        if lockstep:
            lockstep.discard_strays()

    def _meet(self, lockstep: Lockstep, cut_short: bool) -> bool:
        """Wait until every rank has returned, and tell whether any was cut short."""
        recorder, fitness = self._recorder, self._fitness
        news = lockstep.largest(3 if cut_short else 2 if fitness.spent else recorder.has_news)
        fitness.spent = fitness.spent or news == 2
        used = recorder.finish()
        # Uses must reach the controller before the result, and so go through rank 0.
        if news and (used := merged(lockstep.gather(used))):
            self._seat.channel.send(used)
        return news == 3

    def _run(self, call: p.CallRequest, loaded: Loaded, context: Context) -> Any:
        os.chdir(self._cwd)
        function = self._library.function(loaded, call)
        if call.bindings is None:
            return self._invoke(function, call, context)
        arguments.current = arguments.Binder(self._seat, call, self._library.blobs)
        try:
            with arguments.current:
                value = self._invoke(function, call, context)
                arguments.current.stop_putting()
                # A reader waits here for its other ranks, which may be waiting in a collective.
                context._leave_collectives()
                return value
        finally:
            arguments.current = None

    def _invoke(self, function: Callable[..., Any], call: p.CallRequest, context: Context) -> Any:
        args: tuple[Any, ...]
        recorder = self._recorder
        if isinstance(function, batches.BatchFunction):
            blobs = self._library.blobs
            function = function.prepare(call, blobs, context.device, self._leads, recorder)
            args, kwargs = (), {}
        elif call.shared:
            # Unpickled for each call, so that one member's changes cannot reach the next.
            args, kwargs = (
                (pickle.loads(call.payload),),
                pickle.loads(self._library.blobs[call.shared]),
            )
            recorder.note_call(call, function, args, kwargs)
        else:
            args, kwargs = pickle.loads(call.payload)
            recorder.note_call(call, function, (*args, *kwargs.values()))
        if self._seat.plan.command:
            os.chdir(context.directory)
        if call.timeout_s and self._leads:
            self._seat.dashboard.allow(call.timeout_s)
        if call.stall_timeout_s:
            self._seat.pulse.mark_loaded()
        if call.seeding:
            self._seeder.seed(call.seed, call.seeding)
        self._began = time.perf_counter()
        self._leftovers.watching = True
        result = function(*args, **kwargs)
        context._returned()
        if call.stall_timeout_s:
            self._seat.pulse.mark_returned()
        return result

    def _fail(self, call: p.CallRequest, error: BaseException, context: Context) -> p.Failed:
        traceback_of_task = error.__traceback__
        while traceback_of_task and traceback_of_task.tb_frame.f_code.co_filename == __file__:
            traceback_of_task = traceback_of_task.tb_next
        failure = describe_failure(error.with_traceback(traceback_of_task), self._seat.rank)
        try:
            context._abandon_checkpoints()
            if self._seat.lockstep is None:
                self._tidy(context)
        except Exception:
            traceback.print_exc()
        return p.Failed(call.ticket, failure, time.perf_counter() - self._began)

    def _tidy(self, context: Context) -> None:
        """Leave nothing for the next task to trip over."""
        context._close()
        if self._seat.plan.command or context._programs:
            with suppress(OSError):  # it holds something
                context.directory.rmdir()


def _await_death() -> NoReturn:
    while True:
        signal.pause()


def _survive_slurm_signals(seat: RankRuntime) -> None:
    """Slurm warns every process of a job. The controller decides when ranks end."""
    warnings = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, seat.site.warning_signal}

    def restore_defaults() -> None:
        for number in warnings:
            signal.signal(number, signal.SIG_DFL)

    if seat.signals:
        for number in warnings:
            signal.signal(number, seat.signals.note)
        os.register_at_fork(after_in_child=restore_defaults)


def main(imports_made: Sequence[tuple[str, Changes]] = ()) -> None:
    directory, start, marker, gang = sys.argv[1:]
    del sys.argv[1:]
    secret = RunFolder(Path(directory), int(start)).secret.read_bytes()
    channel = AgentLink(marker, secret, int(gang))
    setup = channel.receive()
    assert isinstance(setup, p.Setup)
    try:
        seat = RankRuntime(channel, setup)
    except WrongWorld as error:
        channel.announce(0)
        channel.send(p.Unfit(str(error)))
        _await_death()
    channel.announce(seat.rank)
    _survive_slurm_signals(seat)
    imports = ImportLog(lambda: seat.pulse.show_importing(True), imports_made)
    ProgressMonitor(seat, imports)
    Rank(seat).serve()
    gc.freeze()  # with torch loaded, the last collections would keep the slots for a second


if __name__ == "__main__":
    main()
