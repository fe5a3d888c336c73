"""The thread of a rank that looks for signs of progress, so that the task never pays for them."""

import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from .. import task_context
from ..calls import arguments
from ..protocol import watchdog_messages as wm
from .buffer_reports import BufferReports

if TYPE_CHECKING:
    from ..standby.import_log import ImportLog
    from .runtime import RankRuntime

LOOK_EVERY_S = 0.2
SETTLED_AFTER_S = 1.0
"""A call must run this long with no new import before its imports are worth making in advance."""


class ProgressMonitor:
    def __init__(self, seat: "RankRuntime", imports: "ImportLog") -> None:
        self._seat, self._imports = seat, imports
        self._signs: object = None
        self._files, self._files_due = 0, 0.0
        self._import_mark, self._imports_since = (0, 0), 0.0
        self._reported = (0, 0)  # for which definition, and how many imports
        self._gauges = BufferReports(seat.channel)
        threading.Thread(target=self._serve, name="ranktide-pulse", daemon=True).start()

    def _serve(self) -> None:
        while True:
            self._look(time.monotonic())
            time.sleep(LOOK_EVERY_S)

    def _look(self, now: float) -> None:
        seat, call = self._seat, self._seat.call
        # It may be half imported.
        tally = getattr(sys.modules.get("ranktide.collectives.activity"), "tally", None)
        begun, last, waited_s = tally() if tally else (0, "", 0.0)
        # On a node of its own, a rank that has to wait for its core is worth hearing of.
        crowded_s = _waited_for_a_core_s() if seat.shares_cores and begun else 0
        seat.pulse.note(begun, last, waited_s, crowded_s)
        if call is None:
            return
        self._gauges.look(now, call.ticket, seat.rank)
        if call.stall_timeout_s:
            files = self._look_at_files(now, call.stall_timeout_s)
            signs = begun, len(sys.modules), _stream_activity(), _checkpoint_activity(), files
            if signs != self._signs:
                self._signs = signs
                seat.pulse.beat()
            seat.pulse.show_importing(_main_thread_imports())
        if seat.rank == 0 and not seat.plan.command:
            self._report_imports(now, call.ticket, call.definition)

    def _look_at_files(self, now: float, limit_s: float) -> int:
        context = task_context.current
        if context and context._programs and context._directory and now >= self._files_due:
            self._files = _fingerprint(context._directory)
            self._files_due = time.monotonic() + limit_s / 10
        return self._files

    def _report_imports(self, now: float, ticket: int, definition: int) -> None:
        count = len(self._imports.steps)
        if (ticket, count) != self._import_mark:
            self._import_mark, self._imports_since = (ticket, count), now
        elif now - self._imports_since >= SETTLED_AFTER_S and (definition, count) != self._reported:
            self._reported = definition, count
            if imports := self._imports.worth_repeating():
                self._seat.channel.send(wm.Imported(ticket, imports))


def _stream_activity() -> list[int]:
    with suppress(RuntimeError):  # the task is opening another end
        if binder := arguments.current:
            return [end.activity() for end in binder.gauges.values()]
    return []


def _checkpoint_activity() -> object:
    sign = getattr(sys.modules.get("ranktide.checkpoints.activity"), "sign", None)
    return sign and sign()


def _main_thread_imports() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def _waited_for_a_core_s() -> float:
    try:
        return int(Path("/proc/self/schedstat").read_bytes().split()[1]) / 1e9
    except OSError:
        return time.monotonic()  # this kernel does not say, so any delay may be that


def _fingerprint(directory: Path) -> int:
    """Changes when a file under it does."""
    total = 0
    for folder, _, names in os.walk(directory):
        for name in names:
            with suppress(OSError):
                status = os.stat(os.path.join(folder, name))
                total += hash((name, status.st_size, status.st_mtime_ns))
    return total
