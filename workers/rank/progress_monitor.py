"""The thread of a rank that looks for signs of progress, so that the task never pays for them."""

import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import task_context
from ..protocol import stream_messages as sm
from ..protocol import watchdog_messages as wm
from ..standby.import_log import ImportLog, is_importing
from .runtime import RankRuntime

LOOK_EVERY_S = 0.2
REPORT_BUFFERS_EVERY_S = 0.5
SETTLED_AFTER_S = 1.0
"""A call must run this long with no new import before its imports are worth making in advance."""


class ProgressMonitor:
    def __init__(self, runtime: RankRuntime, imports: ImportLog) -> None:
        self._runtime, self._imports = runtime, imports
        self._signs: object = None
        self._files, self._files_due = 0, 0.0
        self._import_mark, self._imports_since = (0, 0), 0.0
        self._reported = (0, 0)  # for which definition, and how many imports
        self._fills: list[sm.Filled] = []
        self._fills_due = 0.0
        threading.Thread(target=self._serve, name="ranktide-progress", daemon=True).start()

    def _serve(self) -> None:
        while True:
            self._look(time.monotonic())
            time.sleep(LOOK_EVERY_S)

    def _look(self, now: float) -> None:
        runtime, call = self._runtime, self._runtime.call
        # The module may be half imported.
        tally = getattr(sys.modules.get("ranktide.collectives.activity"), "tally", None)
        begun, last, waited_s = tally() if tally else (0, "", 0.0)
        # On a node of its own, a rank that has to wait for its core is worth hearing of.
        crowded_s = _waited_for_a_core_s() if runtime.shares_cores and begun else 0
        runtime.progress_page.note(begun, last, waited_s, crowded_s)
        if call is None:
            return
        gauges = runtime.gauges.copy()  # the task may be opening another end
        if gauges and now >= self._fills_due:
            self._report_buffers(now, call.ticket, gauges)
        if call.stall_timeout_s:
            files = self._look_at_files(now, call.stall_timeout_s)
            streams = [gauge.activity() for gauge in gauges.values()]
            signs = begun, len(sys.modules), streams, _checkpoint_activity(), files
            if signs != self._signs:
                self._signs = signs
                runtime.progress_page.beat()
            frame = sys._current_frames().get(threading.main_thread().ident or 0)
            runtime.progress_page.show_importing(is_importing(frame))
        if runtime.rank == 0 and not runtime.plan.command:
            self._report_imports(now, call.ticket, call.definition)

    def _report_buffers(self, now: float, ticket: int, gauges: dict[tuple[str, str], Any]) -> None:
        """Tell the controller how full the readers' buffers are. A slow task could not do so."""
        fills = [
            sm.Filled(ticket, name, self._runtime.rank, *gauge.gauge())
            for (kind, name), gauge in gauges.items()
            if kind == "reader"
        ]
        for fill in fills:
            if fill not in self._fills:
                self._runtime.channel.send(fill)
        self._fills, self._fills_due = fills, now + REPORT_BUFFERS_EVERY_S

    def _look_at_files(self, now: float, limit_s: float) -> int:
        """A number that changes when a program of the task writes a file."""
        context = task_context.current  # read once, since the call may end meanwhile
        state = context and task_context.attempt_state(context)
        if state and state.programs and state.directory and now >= self._files_due:
            self._files = _folder_state(state.directory)
            self._files_due = time.monotonic() + limit_s / 10
        return self._files

    def _report_imports(self, now: float, ticket: int, definition: int) -> None:
        count = len(self._imports.steps)
        if (ticket, count) != self._import_mark:
            self._import_mark, self._imports_since = (ticket, count), now
        elif now - self._imports_since >= SETTLED_AFTER_S and (definition, count) != self._reported:
            self._reported = definition, count
            if imports := self._imports.worth_repeating():
                self._runtime.channel.send(wm.Imported(ticket, imports))


def _checkpoint_activity() -> object:
    sign = getattr(sys.modules.get("ranktide.checkpoints.activity"), "sign", None)
    return sign and sign()


def _waited_for_a_core_s() -> float:
    try:
        return int(Path("/proc/self/schedstat").read_bytes().split()[1]) / 1e9
    except OSError:
        return time.monotonic()  # this kernel does not say, so any delay may be that


def _folder_state(directory: Path) -> int:
    """A number that changes when a file under `directory` does."""
    total = 0
    for folder, _, names in os.walk(directory):
        for name in names:
            with suppress(OSError):
                status = os.stat(os.path.join(folder, name))
                total += hash((name, status.st_size, status.st_mtime_ns))
    return total
