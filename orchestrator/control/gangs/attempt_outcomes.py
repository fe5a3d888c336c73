"""Tells the book what the end of an attempt means for its job, and keeps score of the nodes."""

from pathlib import Path

from ranktide.common.run_folder import RunFolder
from ranktide.orchestrator.monitoring.timeline import Timeline
from ranktide.workers.protocol import messages as p

from ..calls.call import Job, Stage
from ..calls.table import Book
from ..hangs.watchdog import Hang, Vigil
from ..nodes.health import NodeHealth
from ..nodes.registry import Fleet
from . import record
from .record import Death, GangRecord
from .spoilt_workers import Retrials, Suspect


class Verdicts:
    def __init__(
        self, folder: RunFolder, book: Book, fleet: Fleet, timeline: Timeline, vigil: Vigil
    ) -> None:
        self.health = NodeHealth()
        self.retrials = Retrials(self._confirm, self._excuse, lambda task: book.tallies[task].done)
        self.excusing = False
        """Once Slurm may be signalling ranks, no failure is the task's own."""
        self._folder, self._book, self._fleet = folder, book, fleet
        self._timeline, self._vigil = timeline, vigil

    def on_failure(self, gang: GangRecord, job: Job, report: p.Failed) -> None:
        """The gang is one process, and outlives it."""
        job.stage = Stage.HELD
        if not self.retrials.holds_back(gang, job, report):
            self._charge(gang, job, report, {})

    def on_gang_gone(
        self, gang: GangRecord, job: Job, cause: record.Cause, logs: dict[int, Path]
    ) -> None:
        self.retrials.abandon(job)
        excused = isinstance(cause, p.TimedOut) and self.retrials.excuses_timeout(gang, job)
        self._charge(gang, job, None if excused else cause, logs)

    def nodes_to_set_aside(self, gang: GangRecord, job: Job) -> list[str]:
        """Call it when the job has succeeded there."""
        task, failed_on, job.failed_on = job.plan.name, job.failed_on, frozenset()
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
        self._charge(suspect.gang, suspect.job, suspect.report, {})

    def _excuse(self, suspect: Suspect) -> None:
        # Only one failure of a run counts against the node, which a spoilt worker must not condemn.
        if suspect.job in self.retrials.trials and len(self._fleet.nodes) > 1:
            self.health.failed(suspect.job.plan.name, suspect.gang.slots)
        self._charge(suspect.gang, suspect.job, None, {})

    def _charge(
        self, gang: GangRecord, job: Job, cause: record.Cause, logs: dict[int, Path]
    ) -> None:
        doomed, book = job.doomed, self._book
        job.stage, job.doomed = Stage.IDLE, False
        if doomed or cause is None or self.excusing:
            self._timeline.interrupted(gang, job, at_the_end=self.excusing)
            return book.interrupted(job)
        if isinstance(cause, p.Unfit):
            return book.rejected(job, f"cannot be launched. {cause.reason}")
        if isinstance(cause, p.Failed):
            cause = self._vigil.reconsider(job, cause) or cause
        if len(self._fleet.nodes) > 1 and (nodes := record.suspects(gang, cause)):
            job.failed_on |= nodes
            self.health.failed(job.plan.name, nodes)
        if isinstance(cause, Death):
            flaw = record.loss(gang, job, cause, logs)
            book.lost(job, flaw, announced=bool(cause.whole_node))
        elif isinstance(cause, Hang):
            book.lost(job, flaw := cause.flaw, announced=True)
        elif isinstance(cause, p.TimedOut):
            book.failed(job, flaw := record.timeout(gang, job, logs))
        else:
            flaw = record.task_failure(self._folder, job, cause.failure)
            book.failed(job, flaw, cause.failure.permanent)
        self._timeline.faulted(gang, job, cause, flaw)
