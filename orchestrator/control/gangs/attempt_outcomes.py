"""Tells the book what the end of an attempt means for its call, and keeps score of the nodes."""

from pathlib import Path

from ranktide.common.run_folder import RunFolder
from ranktide.orchestrator.monitoring.timeline import Timeline
from ranktide.workers.protocol import messages as p

from ..calls.call import Call, Stage
from ..calls.table import CallTable
from ..hangs.watchdog import Hang, HangWatchdog
from ..nodes.health import NodeHealth
from ..nodes.registry import NodeRegistry
from . import record
from .record import Death, GangRecord
from .spoilt_workers import SpoiltWorkers, Suspect


class AttemptOutcomes:
    def __init__(
        self,
        folder: RunFolder,
        book: CallTable,
        fleet: NodeRegistry,
        timeline: Timeline,
        vigil: HangWatchdog,
    ) -> None:
        self.health = NodeHealth()
        self.retrials = SpoiltWorkers(
            self._confirm, self._excuse, lambda task: book.tallies[task].done
        )
        self.excusing = False
        """Once Slurm may be signalling ranks, no failure is the task's own."""
        self._folder, self._book, self._fleet = folder, book, fleet
        self._timeline, self._vigil = timeline, vigil

    def on_failure(self, gang: GangRecord, call: Call, report: p.Failed) -> None:
        """The gang is one process, and outlives it."""
        call.stage = Stage.HELD
        if not self.retrials.holds_back(gang, call, report):
            self._charge(gang, call, report, {})

    def on_gang_gone(
        self, gang: GangRecord, call: Call, cause: record.Cause, logs: dict[int, Path]
    ) -> None:
        self.retrials.abandon(call)
        excused = isinstance(cause, p.TimedOut) and self.retrials.excuses_timeout(gang, call)
        self._charge(gang, call, None if excused else cause, logs)

    def nodes_to_set_aside(self, gang: GangRecord, call: Call) -> list[str]:
        """Call it when the call has succeeded there."""
        task, failed_on, call.failed_on = call.plan.name, call.failed_on, frozenset()
        successes = self._book.tallies[task].done
        guilty = self.health.succeeded(task, gang.slots, failed_on, successes)
        aside = [node for node in guilty if self._fleet.set_aside(node)]
        for node in aside:
            self._book.notice(
                f"The node {node} is set aside: {task} keeps failing there and "
                "succeeding elsewhere. Tell the cluster's staff, or exclude it with -x."
            )
        return aside

    def _confirm(self, suspect: Suspect) -> None:
        self._charge(suspect.gang, suspect.call, suspect.report, {})

    def _excuse(self, suspect: Suspect) -> None:
        # Only one failure of a run counts against the node, which a spoilt worker must not condemn.
        if suspect.call in self.retrials.trials and len(self._fleet.nodes) > 1:
            self.health.failed(suspect.call.plan.name, suspect.gang.slots)
        self._charge(suspect.gang, suspect.call, None, {})

    def _charge(
        self, gang: GangRecord, call: Call, cause: record.Cause, logs: dict[int, Path]
    ) -> None:
        doomed, book = call.doomed, self._book
        call.stage, call.doomed = Stage.IDLE, False
        if doomed or cause is None or self.excusing:
            self._timeline.interrupted(gang, call, at_the_end=self.excusing)
            return book.interrupted(call)
        if isinstance(cause, p.Unfit):
            return book.rejected(call, f"cannot be launched. {cause.reason}")
        if isinstance(cause, p.Failed):
            cause = self._vigil.reconsider(call, cause) or cause
        if len(self._fleet.nodes) > 1 and (nodes := record.suspects(gang, cause)):
            call.failed_on |= nodes
            self.health.failed(call.plan.name, nodes)
        if isinstance(cause, Death):
            flaw = record.loss(gang, call, cause, logs)
            book.lost(call, flaw, announced=bool(cause.whole_node))
        elif isinstance(cause, Hang):
            book.lost(call, flaw := cause.flaw, announced=True)
        elif isinstance(cause, p.TimedOut):
            book.failed(call, flaw := record.timeout(gang, call, logs))
        else:
            flaw = record.task_failure(self._folder, call, cause.failure)
            book.failed(call, flaw, cause.failure.permanent)
        self._timeline.faulted(gang, call, cause, flaw)
