"""Why calls are not computing. The cost follows lanes, gangs and maps, and never members."""

from collections import Counter
from collections.abc import Iterator

from ranktide.common.text import counted, listed

from ..control.calls.call import Call
from ..control.calls.table import CallTable
from ..control.gangs.dispatcher import Dispatcher
from ..control.gangs.record import GangRecord
from ..control.nodes.registry import NodeRegistry
from ..control.streams.held_back import streams_held_back
from ..control.streams.state import Phase, StreamState
from ..scheduling.pending_reasons import TURN, Obstacle, Survey
from ..scheduling.resources import Shape
from ..status import Wait

MOST_SHAPES_EXPLAINED = 4
"""For each task. Explaining one searches the nodes, and each call may have its own."""

_Finding = tuple[str, int, Obstacle]  # a task, and how many of its calls


def find_waits(
    book: CallTable, dispatcher: Dispatcher, fleet: NodeRegistry, survey: Survey
) -> list[Wait]:
    counts: dict[tuple[str, Obstacle, bool], int] = {}
    unstarted = (
        *_for_results(book),
        *_parked(book),
        *_queued(dispatcher, survey),
        *_handed_out(dispatcher),
        *_unread(book),
    )
    for started, findings in ((True, _started(dispatcher)), (False, unstarted)):
        for task, count, obstacle in findings:
            counts[task, obstacle, started] = counts.get((task, obstacle, started), 0) + count
    waits = [Wait(task, n, *obstacle, started) for (task, obstacle, started), n in counts.items()]
    return [Wait("", 0, *obstacle) for obstacle in _of_the_run(book, fleet)] + waits


def _of_the_run(book: CallTable, fleet: NodeRegistry) -> Iterator[Obstacle]:
    if starting := [name for name, link in fleet.nodes.items() if link.state == "starting"]:
        yield "agents", f"for Ranktide to start on {listed(starting)}"
    elif not (book.unresolved or book.feeding):
        if closed := [s.name for s in book.streams.states if s.closed and s.keep and s.keep.call]:
            yield "disk", f"for the last members of {listed(map(repr, closed))} to reach the disk"
        else:
            yield "workflow", "for the workflow's own code: all that it has submitted has ended"


def _for_results(book: CallTable) -> Iterator[_Finding]:
    for task, count in (+book.dependants.calls).items():
        yield task, count, ("dependency", f"for results of {listed(+book.dependants.needs[task])}")
    for task, count in book.lookup.waiting.items():
        yield task, count, ("checking", "to learn whether the files that it used have changed")


def _parked(book: CallTable) -> Iterator[_Finding]:
    for lot in book.streams.parking.lots.values():
        call = next(iter(lot.calls))
        yield call.plan.name, lot.count, next(_held_back(call, call in book.streams.held), TURN)


def _held_back(call: Call, gave_way: bool) -> Iterator[Obstacle]:
    if gave_way:
        yield "gave way", "to start again, after giving way to a task that needed its slots"
    for member in call.members:
        stream, name = member.stream, repr(member.stream.name)
        if member.number is None:
            yield "numbering", f"for the items of an earlier map to {name} to end"
        elif stream.keep and stream.keep.active and not stream.keep.listening:
            yield "disk", f"for the keeper of {name} to start, and see what is on disk"
        elif stream.phase is Phase.CHECKING:
            yield _comparing(stream)
        elif stream.paused:
            yield "gave way", f"for {name} to be read again, after giving way to other writers"
        elif stream.reader is None and not stream.keep:
            yield "no reader", f"for a reader of {name}: submit a task with its .reader"
        elif stream.reader and member.owed_live and stream.phase in (Phase.NO_READER, Phase.WANTED):
            yield "reader", f"for {stream.reader.plan.name}, the reader of {name}, to start"
    for stream in call.plan.reads:
        if stream.phase is Phase.CHECKING:
            yield _comparing(stream)
        elif not stream.ended and not stream.has_ready_writer:
            yield _left_open(stream) or ("writer", f"for a writer of {stream.name!r} to be ready")


def _comparing(stream: StreamState) -> Obstacle:
    more = "" if stream.closed else ", and the stream is still open"
    return "checking", f"to learn whether {stream.name!r} has the same members as before{more}"


def _left_open(stream: StreamState) -> Obstacle | None:
    if stream.closed or stream.owed:
        return None
    return "open stream", (
        f"for {stream.name!r} to get a writer or to be closed: it has none, and ends only with "
        "close() or its `with` block"
    )


def _queued(dispatcher: Dispatcher, survey: Survey) -> Iterator[_Finding]:
    explained: dict[tuple[str, Shape, bool], Obstacle] = {}
    shapes: Counter[str] = Counter()
    for lane in survey.waiting:
        task, calls = lane.demand.kind, lane.size + dispatcher.more_in_batches[lane.demand]
        if (key := (task, lane.shape, bool(lane.avoid))) not in explained:
            shapes[task] += 1
            explained[key] = (
                survey.obstacle(lane) if shapes[task] <= MOST_SHAPES_EXPLAINED else TURN
            )
        yield task, calls, explained[key]


def _handed_out(dispatcher: Dispatcher) -> Iterator[_Finding]:
    for gang in dispatcher.gangs.values():
        if (head := gang.head) and len(gang.calls) > 1:
            calls = (
                sum(j.count for j in gang.calls.values()) if head.plan.batch else len(gang.calls)
            )
            yield head.plan.name, calls - head.count, TURN


def _unread(book: CallTable) -> Iterator[_Finding]:
    for ensemble, plan in book.feeding.items():
        if ensemble._size is None:
            if len(ensemble._finish_order) == len(ensemble._outcomes):
                yield plan.name, 0, ("items", "for the map's iterator to give another item")
        elif unread := ensemble._size - ensemble._fed:
            yield plan.name, unread, TURN


def _started(dispatcher: Dispatcher) -> Iterator[_Finding]:
    held = streams_held_back(gang.head for gang in dispatcher.gangs.values() if gang.head)
    for gang in dispatcher.gangs.values():
        if (call := gang.head) and gang.shape.cpus and (obstacle := _in_gang(gang, call, held)):
            yield call.plan.name, call.count, obstacle


def _in_gang(gang: GangRecord, call: Call, held: set[StreamState]) -> Obstacle | None:
    if gang.ending:
        return "ending", "for the processes of an attempt to end"
    if not gang.ready:
        return "launching", f"for {counted(gang.plan.ranks, 'rank')} to be launched"
    if gang.blocked_on is None or call.plan.servant:
        return None
    stream = (*call.plan.reads, *call.plan.writes)[gang.blocked_on]
    is_reader = gang.blocked_on < len(call.plan.reads)
    return _starved(stream, stream in held) if is_reader else _blocked(stream)


def _starved(stream: StreamState, is_held_back: bool) -> Obstacle:
    name = repr(stream.name)
    if stream.inquiry:
        return _comparing(stream)
    if stream.ended:
        return "samples", f"for its other ranks to reach the end of {name}"
    if left_open := _left_open(stream):
        return left_open
    if is_held_back:
        return "held back", (
            f"for members of {name} to finish: their samples are held back until they succeed "
            "(atomic)"
        )
    least = min((fill.held for fill in stream.fills.values()), default=0)
    if least < (threshold := stream.threshold):
        return (
            "threshold",
            f"for {name} to reach its threshold: a rank has {least:,} of {threshold:,} samples",
        )
    return "samples", f"for samples of {name}, which come slower than they are read"


def _blocked(stream: StreamState) -> Obstacle:
    name = repr(stream.name)
    if not (stream.hungry and stream.reader):
        return "disk", f"for {name} to be written to disk"
    reader = stream.reader.plan.name
    if not any(fill.received for fill in stream.fills.values()):
        return "reader", f"for {reader} to begin reading {name}"
    disk = ", or else for the disk" if stream.keep else ""
    return "room", f"for {reader} to make room in the buffer of {name}{disk}"
