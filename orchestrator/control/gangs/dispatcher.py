"""The shell around the scheduler: obeys its commands, and tells it what the gangs report."""

import time
from collections import Counter, defaultdict

from ranktide.common.run_folder import RunFolder
from ranktide.orchestrator.monitoring.divergence import DivergenceNotices
from ranktide.orchestrator.monitoring.latest_values import LatestValues
from ranktide.orchestrator.monitoring.metrics_log import MetricsLog
from ranktide.orchestrator.monitoring.rates import Timing
from ranktide.orchestrator.monitoring.timeline import Timeline
from ranktide.orchestrator.scheduling import events as e
from ranktide.orchestrator.scheduling.scheduler import Scheduler
from ranktide.workers.protocol import messages as p
from ranktide.workers.protocol import stream_messages as sm
from ranktide.workers.protocol import watchdog_messages as wm
from ranktide.workers.protocol.use_messages import Used

from ..calls.call import Call, Stage
from ..calls.table import CallTable
from ..hangs.watchdog import Hang, HangWatchdog
from ..nodes.registry import NodeRegistry
from . import record
from .attempt_outcomes import AttemptOutcomes
from .attempts import begin_attempts
from .record import Death, GangRecord
from .restarts import Restarts
from .standby_policy import StandbyPolicy

LONGEST_DOUBT_S = 1
"""Failures that are held back wait only this long for their worker's next call to end."""


class Dispatcher:
    def __init__(
        self,
        folder: RunFolder,
        book: CallTable,
        fleet: NodeRegistry,
        metrics: MetricsLog,
        timeline: Timeline,
    ) -> None:
        self.gangs: dict[int, GangRecord] = {}
        self.queued: dict[int, Call] = {}
        self.more_in_batches: Counter[e.Demand | None] = Counter()
        """By how many a lane's calls outnumber its calls."""
        self.timings: defaultdict[str, Timing] = defaultdict(Timing)
        self.latest = LatestValues()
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
        self._vigil = HangWatchdog(folder, fleet.send, book.notice)
        self.verdicts = AttemptOutcomes(folder, book, fleet, timeline, self._vigil)
        self._retrials, self._health = self.verdicts.retrials, self.verdicts.health
        self._standbys = StandbyPolicy(fleet.broadcast)
        self._events: list[e.Event] = []

    # For the book.

    def queue(self, call: Call, demand: e.Demand) -> None:
        if call.attempt:
            demand = self._restarts.demand(call, demand)
            self._events += self._restarts.release(call)
            if call in self._retrials.trials:
                demand = demand._replace(new_gang=True)
        call.stage, call.demand = Stage.QUEUED, demand
        self.queued[call.number] = call
        if call.count != 1:
            self.more_in_batches[demand] += call.count - 1
        last = self._events[-1] if self._events else None
        if type(last) is e.Submit and last.demand == demand:
            last.calls.append(call.number)
        else:
            self._events.append(e.Submit(demand, [call.number]))

    def stop(self, call: Call) -> None:
        """A dispatched call comes back through `CallTable.interrupted`, unless it succeeds."""
        if call.stage is Stage.QUEUED:
            assert call.demand is not None
            call.stage = Stage.IDLE
            self._unqueue([call.number])
            self._events.append(e.Withdraw(call.demand, call.number))
        elif (gang := call.gang) and not call.doomed:
            call.doomed = True
            if gang.head is call:
                self._end(gang, None)
            elif not gang.has_doomed:
                self._fleet.send(gang.lead, p.Recall(gang.id))
            gang.has_doomed = True
        elif call.stage is Stage.HELD:
            call.doomed = True

    def tell_reader(self, reader: Call, message: sm.StreamSupply) -> None:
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
                case e.Dispatch(number, calls):
                    self._dispatch(self.gangs[number], self._unqueue(calls))
                case e.Launch(number, shape, placement):
                    self.gangs[number] = self._fleet.launch(number, shape, placement)
                case e.Retire(number):
                    self._dismantle(self.gangs[number], gently=True)
                case e.Evict(number):
                    self._end(self.gangs[number], None)
                case e.Reject(calls, reason):
                    rejected += [(call, reason) for call in self._unqueue(calls)]
        # Only now, since the book may withdraw calls, and must know which are still queued.
        for call, _ in rejected:
            call.stage = Stage.IDLE
        for call, reason in rejected:
            self._book.rejected(call, reason)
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
            case p.CallsReturned(_, tickets):
                self._events.append(e.Returned(gang.id, len(tickets)))
                self._take_back(gang, tickets)
                gang.has_doomed = any(call.doomed for call in gang.calls.values())
            case p.Blocked(_, ticket, stream) if gang.head is gang.calls.get(ticket):
                gang.blocked_on = stream
            case p.TimedOut(_, ticket) if ticket in gang.calls:
                self._end(gang, message)
            case wm.GangProgress() | wm.Examined():
                if hang := self._vigil.hear(gang, node, message):
                    self._end(gang, hang)
            case p.Broken(_, rank):
                self._end(gang, Death(node, rank))
            case p.GangGone():
                if node == gang.lead:
                    gang.last_words = message
                self._heard_from(gang, node)
        self._timeline.follow(gang)

    def _unqueue(self, numbers: list[int]) -> list[Call]:
        """They are of one lane."""
        calls = list(map(self.queued.pop, numbers))
        if self.more_in_batches and calls[0].demand in self.more_in_batches:
            self.more_in_batches[calls[0].demand] -= sum(call.count - 1 for call in calls)
        return calls

    def _dispatch(self, gang: GangRecord, calls: list[Call]) -> None:
        if (first := gang.next_ticket) == 1 and calls[0] not in self._restarts.starting_cold:
            self._standbys.offer(gang, calls[0])
        requests, blobs = begin_attempts(gang, calls, self._book.streams, self._restarts)
        self._retrials.grant_leeway(calls, requests)
        self._fleet.assign(gang, first, requests, blobs)
        self._timeline.follow(gang)

    def _on_reports(self, gang: GangRecord, items: list[p.FromRank]) -> None:
        book, calls = self._book, gang.calls
        retrials = self._retrials
        ended, seconds, spent = 0, 0.0, False
        for item in items:
            if type(item) is p.Done:
                ended, seconds, spent = ended + 1, seconds + item.seconds, item.last
                call = calls.pop(item.ticket)
                call.stage, call.gang, call.doomed = Stage.IDLE, None, False
                if item.value is None:
                    self._timeline.interrupted(gang, call)
                    book.interrupted(call)
                    continue
                book.succeeded(call, item.value)
                if retrials.streaks or retrials.trials:
                    retrials.note_success(gang, call)
                if call.failed_on or self._health.streaks:
                    self._judge_nodes(gang, call)
            elif type(item) is p.Failed and gang.plan.processes == 1:
                ended, seconds, spent = ended + 1, seconds + item.seconds, item.last
                self._end_attempt(gang, call := calls.pop(item.ticket), item)
                self.verdicts.on_failure(gang, call, item)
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
            case Used(ticket) if call := gang.calls.get(ticket):
                self._book.lookup.hear(call, item, gang.cached_uses)
            case p.Ready():
                gang.ready, gang.head_since = True, time.monotonic()
            case p.CheckpointSaved(ticket) if call := gang.calls.get(ticket):
                self.latest.save(call, gang.slots, item)
            case _ if isinstance(item, sm.StreamReport):
                if (call := gang.calls.get(item.ticket)) and not gang.ending:
                    self._book.streams.report(call, item, gang.plan.processes)
            case p.HoldingCheckpoint(ticket, rank, size) if call := gang.calls.get(ticket):
                node, megabytes = gang.note_holding(rank, size)
                self._events.append(e.Holding(gang.id, node, megabytes))
                call.checkpointed_on = gang.layout if any(gang.holdings.values()) else ()
            case p.Failed() | p.Unfit():
                self._end(gang, item)
            case wm.Imported():
                self._standbys.hear(gang, item)
            case p.Notice(text):
                self._book.notice(text)
            case p.StepsUsed(count):
                self.steps_used += count

    def _take_back(self, gang: GangRecord, tickets: list[int]) -> None:
        calls = [gang.calls.pop(ticket) for ticket in tickets if ticket in gang.calls]
        for call in calls:
            call.stage, call.gang, call.doomed = Stage.IDLE, None, False
            call.attempt -= 1
        if gang.head in calls:
            gang.note_head()
        for call in calls:
            self._book.interrupted(call)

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
        """Once no node runs it any more, settle what became of its calls."""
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
            ticket = None  # it died idle. One that never ran a call is charged, or it could loop
        culprit = gang.calls.pop(ticket or 0, None)
        logs = record.name_logs(self._folder, gang, culprit)
        self._take_back(gang, [ticket for ticket in gang.calls if ticket in unstarted])
        ended: list[tuple[Call, record.Cause]] = [(call, None) for call in gang.calls.values()]
        for call, its_cause in [*ended, (culprit, cause)] if culprit else ended:
            self._end_attempt(gang, call, its_cause)
            self.verdicts.on_gang_gone(gang, call, its_cause, logs)
        self._retrials.begin_trials(gang)
        self._timeline.follow(gang)

    def _end_attempt(self, gang: GangRecord, call: Call, cause: record.Cause) -> None:
        call.gang = None
        self._restarts.note_attempt(call, gang, cause)
        if gang.holdings:
            gang.holdings.clear()
            self._events += [e.Holding(gang.id, node, 0) for node in gang.slots]

    def _judge_nodes(self, gang: GangRecord, call: Call) -> None:
        for node in self.verdicts.nodes_to_set_aside(gang, call):
            for other in [other for other in self.gangs.values() if node in other.slots]:
                self._end(other, None)
            self._events.append(e.NodeLost(node))
