"""The shell around the scheduler: obeys its commands, and tells it what the gangs report."""

import time
from collections import Counter, defaultdict

from ranktide.common.run_folder import RunFolder
from ranktide.orchestrator.monitoring.divergence import DivergenceNotices
from ranktide.orchestrator.monitoring.latest_values import Latest
from ranktide.orchestrator.monitoring.metrics_log import MetricsLog
from ranktide.orchestrator.monitoring.rates import Timing
from ranktide.orchestrator.monitoring.timeline import Timeline
from ranktide.orchestrator.scheduling import events as e
from ranktide.orchestrator.scheduling.scheduler import Scheduler
from ranktide.workers.protocol import messages as p
from ranktide.workers.protocol import stream_messages as sm
from ranktide.workers.protocol import watchdog_messages as wm
from ranktide.workers.protocol.use_messages import Used

from ..calls.call import Job, Stage
from ..calls.table import Book
from ..hangs.watchdog import Hang, Vigil
from ..nodes.registry import Fleet
from . import record
from .attempt_outcomes import Verdicts
from .attempts import begin_attempts
from .record import Death, GangRecord
from .restarts import Restarts
from .standby_policy import Standbys

LONGEST_DOUBT_S = 1
"""Failures that are held back wait only this long for their worker's next call to end."""


class Dispatcher:
    def __init__(
        self, folder: RunFolder, book: Book, fleet: Fleet, metrics: MetricsLog, timeline: Timeline
    ) -> None:
        self.gangs: dict[int, GangRecord] = {}
        self.queued: dict[int, Job] = {}
        self.more_in_batches: Counter[e.Demand | None] = Counter()
        """By how many a lane's calls outnumber its jobs."""
        self.timings: defaultdict[str, Timing] = defaultdict(Timing)
        self.latest = Latest()
        self.steps_used = 0
        self._folder = folder
        self._book = book
        self._fleet = fleet
        self._metrics, self._timeline = metrics, timeline
        self._scheduler = Scheduler()
        self.shortage, self.survey = self._scheduler.shortage, self._scheduler.survey
        self._divergence = DivergenceNotices(book.notice)
        self._restarts = Restarts(folder, fleet)
        self.free_checkpoints = self._restarts.free_checkpoints
        self._vigil = Vigil(folder, fleet.send, book.notice)
        self.verdicts = Verdicts(folder, book, fleet, timeline, self._vigil)
        self._retrials, self._health = self.verdicts.retrials, self.verdicts.health
        self._standbys = Standbys(fleet.broadcast)
        self._events: list[e.Event] = []

    # For the book.

    def queue(self, job: Job, demand: e.Demand) -> None:
        if job.attempt:
            demand = self._restarts.demand(job, demand)
            self._events += self._restarts.release(job)
            if job in self._retrials.trials:
                demand = demand._replace(new_gang=True)
        job.stage, job.demand = Stage.QUEUED, demand
        self.queued[job.number] = job
        if job.count != 1:
            self.more_in_batches[demand] += job.count - 1
        last = self._events[-1] if self._events else None
        if type(last) is e.Submit and last.demand == demand:
            last.jobs.append(job.number)
        else:
            self._events.append(e.Submit(demand, [job.number]))

    def stop(self, job: Job) -> None:
        """A dispatched job comes back through `Book.interrupted`, unless it succeeds first."""
        if job.stage is Stage.QUEUED:
            assert job.demand is not None
            job.stage = Stage.IDLE
            self._unqueue([job.number])
            self._events.append(e.Withdraw(job.demand, job.number))
        elif (gang := job.gang) and not job.doomed:
            job.doomed = True
            if gang.head is job:
                self._end(gang, None)
            elif not gang.has_doomed:
                self._fleet.send(gang.lead, p.Recall(gang.id))
            gang.has_doomed = True
        elif job.stage is Stage.HELD:
            job.doomed = True

    def tell_reader(self, reader: Job, message: sm.StreamSupply) -> None:
        if gang := reader.gang:
            message.gang, message.ticket = gang.id, next(iter(gang.calls))
            for node in gang.slots:
                self._fleet.send(node, message)

    # For the controller.

    def tell(self, event: e.Event) -> None:
        self._events.append(event)

    def tick(self) -> None:
        self._events += [*self._restarts.release_unclaimed(), e.Tick()]
        self._restarts.forget_ended()
        self._retrials.abandon_unwanted()
        for gang in self._retrials.doubted():
            if time.monotonic() - gang.head_since > LONGEST_DOUBT_S:
                self._retrials.begin_trials(gang)
        for reader in self._restarts.in_their_writers_way(self.gangs.values(), self._scheduler):
            self._book.notice(f"{reader.plan.name} starts again, to leave its writers room.")
            self.stop(reader)

    def step(self) -> bool:
        """Tell whether there was anything to do."""
        if not self._events:
            return False
        events, self._events = self._events, []
        rejected = []
        for command in self._scheduler.step(events):
            match command:
                case e.Dispatch(number, jobs):
                    self._dispatch(self.gangs[number], self._unqueue(jobs))
                case e.Launch(number, shape, placement):
                    self.gangs[number] = self._fleet.launch(number, shape, placement)
                case e.Retire(number):
                    self._dismantle(self.gangs[number], gently=True)
                case e.Evict(number):
                    self._end(self.gangs[number], None)
                case e.Reject(jobs, reason):
                    rejected += [(job, reason) for job in self._unqueue(jobs)]
        # Only now, since the book may withdraw jobs, and must know which are still queued.
        for job, _ in rejected:
            job.stage = Stage.IDLE
        for job, reason in rejected:
            self._book.rejected(job, reason)
        for gang in self._retrials.doubted():
            if not gang.calls:
                self._replace(gang)
        return True

    def lose_node(self, node: str, why: str, for_good: bool = True) -> None:
        self._timeline.node_lost(node, why)
        for gang in [gang for gang in self.gangs.values() if node in gang.slots]:
            self._end(gang, Death(node, whole_node=why))
            self._heard_from(gang, node)
        if for_good:
            self.latest.lose_node(node)
            self._events.append(e.NodeLost(node, may_return=True))

    def name_last_logs(self) -> None:
        for gang in self.gangs.values():
            record.name_logs(self._folder, gang, gang.head)

    def handle(self, node: str, message: p.ToController) -> None:
        if (gang := self.gangs.get(getattr(message, "gang", 0))) is None:
            return
        match message:
            case p.Reports(_, items):
                self._on_reports(gang, items)
            case p.Returned(_, tickets):
                self._events.append(e.Returned(gang.id, len(tickets)))
                self._take_back(gang, tickets)
                gang.has_doomed = any(job.doomed for job in gang.calls.values())
            case p.Blocked(_, ticket, stream) if gang.head is gang.calls.get(ticket):
                gang.blocked_on = stream
            case p.TimedOut(_, ticket) if ticket in gang.calls:
                self._end(gang, message)
            case wm.Pulses() | wm.Examined():
                if hang := self._vigil.hear(gang, node, message):
                    self._end(gang, hang)
            case p.Broken(_, rank):
                self._end(gang, Death(node, rank))
            case p.GangGone():
                if node == gang.lead:
                    gang.last_words = message
                self._heard_from(gang, node)
        self._timeline.follow(gang)

    def _unqueue(self, numbers: list[int]) -> list[Job]:
        """They are of one lane."""
        jobs = list(map(self.queued.pop, numbers))
        if self.more_in_batches and jobs[0].demand in self.more_in_batches:
            self.more_in_batches[jobs[0].demand] -= sum(job.count - 1 for job in jobs)
        return jobs

    def _dispatch(self, gang: GangRecord, jobs: list[Job]) -> None:
        if (first := gang.next_ticket) == 1 and jobs[0] not in self._restarts.starting_cold:
            self._standbys.offer(gang, jobs[0])
        calls, blobs = begin_attempts(gang, jobs, self._book.streams, self._restarts)
        self._retrials.grant_leeway(jobs, calls)
        self._fleet.assign(gang, first, calls, blobs)
        self._timeline.follow(gang)

    def _on_reports(self, gang: GangRecord, items: list[p.FromRank]) -> None:
        book, calls = self._book, gang.calls
        retrials = self._retrials
        ended, seconds, spent = 0, 0.0, False
        for item in items:
            if type(item) is p.Done:
                ended, seconds, spent = ended + 1, seconds + item.seconds, item.last
                job = calls.pop(item.ticket)
                job.stage, job.gang, job.doomed = Stage.IDLE, None, False
                if item.value is None:
                    self._timeline.interrupted(gang, job)
                    book.interrupted(job)
                    continue
                book.succeeded(job, item.value)
                if retrials.streaks or retrials.trials:
                    retrials.note_success(gang, job)
                if job.failed_on or self._health.streaks:
                    self._judge_nodes(gang, job)
            elif type(item) is p.Failed and gang.plan.processes == 1:
                ended, seconds, spent = ended + 1, seconds + item.seconds, item.last
                self._end_attempt(gang, job := calls.pop(item.ticket), item)
                self.verdicts.on_failure(gang, job, item)
            else:
                self._on_other_report(gang, item)
        if ended:
            if head := gang.head:
                task = head.plan.name
                self.timings[task].add(ended * head.count, seconds, task not in gang.warm_for)
                gang.warm_for.add(task)
            gang.calls_ended += ended
            gang.note_head()
            self._events.append(e.Finished(gang.id, ended, seconds))
            if spent:
                self._replace(gang)
            elif gang.head and gang.head.doomed:
                self._end(gang, None)

    def _on_other_report(self, gang: GangRecord, item: p.FromRank) -> None:
        self._timeline.hear(gang, item)
        match item:
            case p.Metrics():
                self._metrics.add(item)
                self.latest.log(item)
                self._divergence.hear(item)
            case Used(ticket) if job := gang.calls.get(ticket):
                self._book.lookup.hear(job, item, gang.cached_uses)
            case p.Ready():
                gang.ready, gang.head_since = True, time.monotonic()
            case p.Saved(ticket) if job := gang.calls.get(ticket):
                self.latest.save(job, gang.slots, item)
            case _ if isinstance(item, sm.StreamReport):
                if (job := gang.calls.get(item.ticket)) and not gang.ending:
                    self._book.streams.report(job, item, gang.plan.processes)
            case p.Holding(ticket, rank, size) if job := gang.calls.get(ticket):
                node, megabytes = gang.note_holding(rank, size)
                self._events.append(e.Holding(gang.id, node, megabytes))
                job.checkpointed_on = gang.layout if any(gang.holdings.values()) else ()
            case p.Failed() | p.Unfit():
                self._end(gang, item)
            case wm.Imported():
                self._standbys.hear(gang, item)
            case p.Notice(text):
                self._book.notice(text)
            case p.StepsUsed(count):
                self.steps_used += count

    def _take_back(self, gang: GangRecord, tickets: list[int]) -> None:
        jobs = [gang.calls.pop(ticket) for ticket in tickets if ticket in gang.calls]
        for job in jobs:
            job.stage, job.gang, job.doomed = Stage.IDLE, None, False
            job.attempt -= 1
        if gang.head in jobs:
            gang.note_head()
        for job in jobs:
            self._book.interrupted(job)

    def _end(self, gang: GangRecord, cause: record.Cause) -> None:
        gang.blame(cause)
        if not gang.ending:
            self._events.append(e.GangLost(gang.id, self._restarts.keeps_room(gang)))
            self._dismantle(gang, gently=False)

    def _replace(self, gang: GangRecord) -> None:
        """It runs no call, and may be spoilt. Those that it holds come back once it has ended."""
        if not gang.ending:
            self._events.append(e.GangLost(gang.id))
            self._dismantle(gang, gently=True)
        self._retrials.begin_trials(gang)

    def _dismantle(self, gang: GangRecord, gently: bool) -> None:
        gang.ending = True
        gang.unheard = set(gang.slots)
        self._fleet.dismantle(gang, gently)

    def _heard_from(self, gang: GangRecord, node: str) -> None:
        """Once no node runs it any more, settle what became of its jobs."""
        gang.unheard.discard(node)
        if gang.unheard:
            return
        del self.gangs[gang.id]
        cause, words = gang.cause, gang.last_words
        unstarted = {*words.unstarted, *range(words.next_ticket, gang.next_ticket)} if words else ()
        ticket = next(iter(gang.calls), None)
        if isinstance(cause, p.Failed | p.TimedOut | Hang):
            ticket = cause.ticket
        elif ticket in unstarted and (cause is None or gang.calls_ended):
            ticket = None  # it died idle. One that never ran a job is charged, or it could loop
        culprit = gang.calls.pop(ticket or 0, None)
        logs = record.name_logs(self._folder, gang, culprit)
        self._take_back(gang, [ticket for ticket in gang.calls if ticket in unstarted])
        ended: list[tuple[Job, record.Cause]] = [(job, None) for job in gang.calls.values()]
        for job, its_cause in [*ended, (culprit, cause)] if culprit else ended:
            self._end_attempt(gang, job, its_cause)
            self.verdicts.on_gang_gone(gang, job, its_cause, logs)
        self._retrials.begin_trials(gang)
        self._timeline.follow(gang)

    def _end_attempt(self, gang: GangRecord, job: Job, cause: record.Cause) -> None:
        job.gang = None
        self._restarts.note_attempt(job, gang, cause)
        if gang.holdings:
            gang.holdings.clear()
            self._events += [e.Holding(gang.id, node, 0) for node in gang.slots]

    def _judge_nodes(self, gang: GangRecord, job: Job) -> None:
        for node in self.verdicts.nodes_to_set_aside(gang, job):
            for other in [other for other in self.gangs.values() if node in other.slots]:
                self._end(other, None)
            self._events.append(e.NodeLost(node))
