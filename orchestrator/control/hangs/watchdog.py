"""The controller's watch over running calls, for hangs and for slow ranks."""

import linecache
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from ranktide.common.package import ROOT
from ranktide.common.run_folder import RunFolder
from ranktide.common.text import encodable
from ranktide.orchestrator.errors import TaskHung
from ranktide.workers.agent.rank_monitor import REPORT_EVERY_S
from ranktide.workers.protocol import Message
from ranktide.workers.protocol import messages as p
from ranktide.workers.protocol import watchdog_messages as wm

from ..calls.call import Call
from ..calls.failure import CallFailure
from ..gangs.record import GangRecord, Hang
from . import diagnosis
from .stragglers import Slow, StragglerWatch

UNHEARD_MARGIN_S = 60
"""A rank that is not heard of has not begun the call, or its agent is behind."""
_ROOT = f"{ROOT}/"


@dataclass
class _CallWatch:
    ticket: int
    reports: dict[int, wm.RankProgress] = field(default_factory=dict)  # by rank
    nodes: dict[int, str] = field(default_factory=dict)
    stragglers: StragglerWatch = field(default_factory=StragglerWatch)
    examinations: dict[str, wm.Examined] | None = None  # by node, once they have been asked for


def is_hung(reports: Iterable[wm.RankProgress], processes: int, limit_s: float) -> bool:
    """One rank's progress is the task's, since the others may rightly be waiting for it."""
    reports = list(reports)
    if any(report.stopped_s >= limit_s for report in reports):
        return True
    # Another node's report may be this old.
    margin_s = REPORT_EVERY_S if processes > 1 else 0
    if len(reports) < processes:
        margin_s = UNHEARD_MARGIN_S
    return bool(reports) and all(report.quiet_s >= limit_s + margin_s for report in reports)


def starves_itself(reports: Collection[wm.RankProgress], processes: int, limit_s: float) -> bool:
    """A reader's rank that keeps the GIL answers no writer, so the others wait in vain."""
    return (
        len(reports) == processes
        and any(report.frozen_s >= limit_s for report in reports)
        and all(report.on_stream or report.quiet_s >= limit_s for report in reports)
        and any(report.on_stream for report in reports)
    )


class HangWatchdog:
    def __init__(
        self, folder: RunFolder, send: Callable[[str, Message], None], notice: Callable[[str], None]
    ) -> None:
        self._folder, self._send, self._notice = folder, send, notice
        self._watches: WeakKeyDictionary[GangRecord, _CallWatch] = WeakKeyDictionary()
        self._told_slow: set[tuple[str, frozenset[str]]] = set()

    def on_message(
        self, gang: GangRecord, node: str, message: wm.GangProgress | wm.Examined
    ) -> Hang | None:
        """Give the hang for which the gang must end, once it has been examined."""
        if gang.ending or (call := gang.head) is None:
            return None
        ticket, watch = next(iter(gang.calls)), self._watches.get(gang)
        if watch is None or watch.ticket != ticket:
            watch = self._watches[gang] = _CallWatch(ticket)
        if watch.examinations is None and isinstance(message, wm.GangProgress):
            self._take_reports(gang, call, watch, node, message.reports)
        elif watch.examinations is not None and isinstance(message, wm.Examined):
            watch.examinations[node] = message
            if len(watch.examinations) == len(gang.slots):
                return self._conclude(call, ticket, watch.examinations)
        return None

    def as_hang(self, call: Call, failed: p.Failed) -> Hang | None:
        """Ranks that a collective finds out of step would have hung under any other library."""
        failure = failed.failure
        if not (call.plan.stall_timeout_s and failure.out_of_step):
            return None
        opening = f"{call.plan.name}'s ranks fell out of step on attempt {call.attempt}."
        hung = self._publish(call, f"{opening} {failure.summary}", failure.traceback)
        return Hang(failed.ticket, frozenset(), hung)

    def _take_reports(
        self,
        gang: GangRecord,
        call: Call,
        watch: _CallWatch,
        node: str,
        reports: list[wm.RankProgress],
    ) -> None:
        for report in reports:
            if report.ticket == watch.ticket or report.stopped_s:
                watch.reports[report.rank], watch.nodes[report.rank] = report, node
            else:
                watch.reports.pop(report.rank, None)
        # Judging at every node's report would take time in the square of their number.
        if node != gang.lead and not any(report.stopped_s for report in reports):
            return
        limit_s, processes = call.plan.stall_timeout_s, gang.plan.processes
        judged = watch.reports.values(), processes, limit_s
        # A task that also writes may be waiting for room, and its other ranks rightly for that.
        only_reads = call.plan.reads and not call.plan.writes
        if limit_s and (is_hung(*judged) or (only_reads and starves_itself(*judged))):
            watch.examinations = {}
            for name in gang.slots:
                self._send(name, wm.Examine(gang.id))
        elif len(watch.reports) == processes > 1:
            if slow := watch.stragglers.observe(time.monotonic(), watch.reports):
                self._report_slow(call, watch, slow)

    def _report_slow(self, call: Call, watch: _CallWatch, slow: Slow) -> None:
        nodes = frozenset(watch.nodes[rank] for rank in slow.ranks)
        if (call.plan.name, nodes) in self._told_slow:
            return
        self._told_slow.add((call.plan.name, nodes))
        ranks = diagnosis.name_ranks((rank, watch.nodes[rank]) for rank in slow.ranks)
        advice = "Check that the work is shared evenly."
        if all(rank in slow.ranks for rank, node in watch.nodes.items() if node in nodes):
            advice = (
                "No rank there keeps up. If the work is shared evenly, tell the cluster's staff, "
                f"or exclude {','.join(sorted(nodes))} with -x."
            )
        self._notice(
            f"{call.plan.name} is held back by {ranks}: the other ranks have spent "
            f"{slow.loss:.0%} of the last {slow.seconds:.0f} s waiting. {advice}"
        )

    def _conclude(self, call: Call, ticket: int, examinations: dict[str, wm.Examined]) -> Hang:
        ranks = [
            diagnosis.RankView(node, found, diagnosis.parse_stacks(found.stacks, linecache.getline))
            for node, examined in examinations.items()
            for found in examined.ranks
        ]
        programs = [(node, one) for node, found in examinations.items() for one in found.programs]
        nodes, text = diagnosis.diagnose(ranks, programs, ticket, _ROOT)
        opening = (
            f"{call.plan.name} made no progress for {call.plan.stall_timeout_s:g} s on attempt "
            f"{call.attempt}."
        )
        details = diagnosis.report(ranks, programs, ticket, _ROOT)
        return Hang(ticket, nodes, self._publish(call, f"{opening} {text}", details))

    def _publish(self, call: Call, summary: str, details: str) -> CallFailure:
        path = self._folder.output(call.plan.name, call.number, call.attempt, 0)
        path = path.with_name(path.name.replace(".rank0.", ".hang."))
        with suppress(OSError):  # a full disk must not stop the restart
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{summary}\n\n{details}\n", "utf-8", "backslashreplace")
            summary += f" The stacks are in {path}"
        summary = encodable(summary)
        if call.losses < call.plan.restarts:
            self._notice(f"{summary}\nIt starts again.")
        remedy = "If it was only slow, raise `stall_timeout`, or call context().progress()."
        return CallFailure(
            TaskHung(f"{summary}\nIts restarts={call.plan.restarts} are used up. {remedy}")
        )
