"""Sums up the controller's state as a `Status`, at a cost that does not grow with members."""

import time
from collections import Counter, defaultdict

from msgspec.structs import replace

from ranktide.common.run_folder import RunFolder
from ranktide.common.text import encodable, first_line

from ..control.calls.internal_calls import PREFIX
from ..control.gangs.dispatcher import Dispatcher
from ..control.nodes.registry import NodeRegistry
from ..control.state import ControlState
from ..control.streams.phases import Phase
from ..control.streams.reader import ReaderState
from ..platforms.base import Platform
from ..scheduling.pending_reasons import ClusterSurvey
from ..scheduling.resources import WHOLE_GPU
from ..status import BufferStatus, Holder, NodeStatus, Pace, Status, StreamStatus, Tally, at_rest
from .rates import Meter
from .wait_reasons import find_waits

STREAM_WINDOW_S = 10


class Snapshots:
    def __init__(
        self,
        folder: RunFolder,
        platform: Platform,
        tables: ControlState,
        dispatcher: Dispatcher,
        registry: NodeRegistry,
    ) -> None:
        self._folder, self._group = folder, platform.group
        self._tables, self._dispatcher, self._registry = tables, dispatcher, registry
        self._streams, self._queue, self._calls, _ = tables
        self._began = time.time()
        self._flows = defaultdict[tuple[str, str], Meter](lambda: Meter(STREAM_WINDOW_S))

    def take(self, state: str, reason: str) -> Status:
        table, dispatcher, now = self._calls, self._dispatcher, time.monotonic()
        running: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
        busy: Counter[str] = Counter()
        for gang in self._queue.gangs.values():
            if (call := gang.head) and gang.shape.cpus:
                if not call.resolved:
                    running[call.plan.name].append((call.count, now - gang.head_since))
                for node, slots in gang.slots.items():
                    busy[node] += len(slots)
        tasks = {
            name: _completed(tally, sum(calls for calls, _ in running[name]))
            for name, tally in table.tallies.items()
            if not name.startswith(PREFIX)
        }
        status = Status(
            state=state,
            reason=first_line(reason),
            directory=encodable(self._folder.root),
            start=self._folder.start,
            job_id=self._group.job.id if self._group.job else None,
            began=self._began,
            updated=time.time(),
            deadline=self._group.deadline,
            tasks=tasks,
            nodes=self._nodes(busy),
            streams=[self._stream(reader, now) for reader in self._streams.readers.values()],
            metrics=dispatcher.latest.metrics(),
            checkpoints=dispatcher.latest.checkpoints(),
            failures=table.failure_groups.causes_first(),
        )
        if not status.live:  # the scheduler may have been cut off halfway through a step
            return at_rest(status)
        self._add_outlook(status, running, now)
        return status

    def _add_outlook(
        self, status: Status, running: defaultdict[str, list[tuple[int, float]]], now: float
    ) -> None:
        survey = self._queue.scheduler.survey()
        for node in status.nodes:
            node.busy_gpus = survey.busy_gpus[node.name] / WHOLE_GPU
        status.holders = _holders(survey)
        status.waits = find_waits(self._tables, self._registry, survey)
        endless = {plan.name for plan, fed in self._calls.feeding.items() if fed.size is None}
        for name, tally in status.tasks.items():
            if tally.ended < tally.total or name in endless:
                pace = self._dispatcher.timings[name].pace(now, tally, running[name])
                status.paces[name] = Pace(pace.calls_per_s, None) if name in endless else pace

    def _nodes(self, busy: Counter[str]) -> list[NodeStatus]:
        return [
            NodeStatus(name, n.state, n.pool, n.node.cpus, busy[name], n.node.gpus)
            for name, n in self._registry.nodes.items()
        ]

    def _stream(self, reader: ReaderState, now: float) -> StreamStatus:
        stream, phase = reader.stream, reader.phase
        status = StreamStatus(
            stream.name, phase.value, stream.submitted, reader.supplied, stream.failures
        )
        status.starved_seconds = reader.starved_seconds
        status.blocked_seconds = stream.blocked_seconds
        if phase is Phase.WAITING and reader.call:
            status.state = Phase.STARTING.value
        if keepers := self._streams.keepers_of(stream):
            status.kept = stream.stored
            if any(each.active for each in keepers) and (phase is Phase.WAITING or reader.over):
                status.state = "keeping"
        if phase is Phase.FLOWING:
            fills, ranks = reader.fills.values(), len(reader.addresses)
            status.buffer = BufferStatus(
                sum(fill.held for fill in fills),
                reader.capacity * ranks,
                reader.threshold * ranks,
                self._flows[stream.name, "in"].read(now, sum(f.received for f in fills))[1],
                self._flows[stream.name, "out"].read(now, sum(f.drawn for f in fills))[1],
            )
        return status


def _completed(tally: Tally, running: int) -> Tally:
    return replace(tally, running=running, waiting=tally.total - tally.ended - running)


def _holders(survey: ClusterSurvey) -> list[Holder]:
    gpus, memory_mb = survey.holders("gpus"), survey.holders("memory")
    return [
        Holder(task, cpus, gpus[task] / WHOLE_GPU, memory_mb[task])
        for task, cpus in survey.holders("cpus").most_common()
    ]
