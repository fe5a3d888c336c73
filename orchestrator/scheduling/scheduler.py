"""Events in, commands out. No I/O and no clock."""

from bisect import insort
from collections import Counter
from collections.abc import Iterable
from operator import attrgetter

from . import events as e
from . import feasibility, placing
from .cluster import Cluster
from .pending_reasons import Survey
from .queues import CallQueue, Gang
from .reservation import Reservation
from .resources import Placement, Shape

TENURE_TICKS = 3
"""How long a displaced shape keeps its next gangs. Mixed short calls would swap gangs for ever."""
FIRST_PATIENCE_TICKS = 4

_order = attrgetter("order")


class Scheduler:
    """Serves higher priorities first and then older calls, and reuses gangs where it can."""

    def __init__(self) -> None:
        self.cluster = Cluster()
        self._lanes: dict[e.Demand, CallQueue] = {}
        self._waiting: dict[CallQueue, None] = {}
        self._displacing: dict[CallQueue, None] = {}
        self._waiting_by_shape: dict[Shape, list[CallQueue]] = {}
        self._waiting_priorities: Counter[int] = Counter()
        self._reservations: dict[object, Reservation] = {}
        self._shortages: dict[object, str | None] = {}
        self._commands: list[e.Command] = []
        self._advanced: dict[Gang, None] = {}
        self._unchecked: dict[CallQueue, None] = {}
        self._changed = False  # whether a full pass could start something
        self._halted = False
        self._ticks = 0
        self._newest_gang = 0

    def step(self, events: Iterable[e.Event]) -> list[e.Command]:
        """Apply the events, and return the commands that they cause, to be obeyed in order."""
        for event in events:
            self._apply(event)
        while self._unchecked:
            self._reject_if_hopeless(self._unchecked.popitem()[0])
        for gang in self._advanced:
            self._continue(gang)
        self._advanced.clear()
        if self._changed and not self._halted:
            self._serve_lanes()
        commands, self._commands = self._commands, []
        return commands

    def shortage(self, shape: Shape, reader: Shape | None = None) -> str | None:
        """Why the shape can never run, alone or beside that reader; None if it can."""
        if (shape, reader) not in self._shortages:
            capacity = self.cluster.capacity
            self._shortages[shape, reader] = (
                feasibility.explain_pair(capacity, reader, shape)
                if reader
                else feasibility.explain(capacity, shape)
            )
        return self._shortages[shape, reader]

    def crowds_out(self, reader: int, writer: Shape) -> bool:
        """Whether calls of that shape wait, and will for as long as the reader's gang stays."""
        gang = self.cluster.gangs.get(reader)
        waiting = self._waiting_by_shape.get(writer)
        return bool(gang and waiting and placing.crowds_out(self.cluster, gang, writer))

    def survey(self) -> Survey:
        return Survey(self.cluster, list(self._waiting), self._reservations.values(), self._halted)

    def _apply(self, event: e.Event) -> None:
        gangs = self.cluster.gangs
        match event:
            case e.Finished(number, calls, seconds) if (gang := gangs.get(number)) and gang.lane:
                gang.lane.observe(calls, seconds)
                self._call_ended(gang)
                self._advance(gang, calls, slow=False)
            case e.Submit(demand, calls) if calls:
                lane = self._lanes.get(demand) or self._lanes.setdefault(demand, CallQueue(demand))
                lane.push(calls)
                self._note_size(lane)
                self._changed = True
            case e.Returned(number, calls) if (gang := gangs.get(number)) and gang.lane:
                gang.lane.observe_long_call()
                self._advance(gang, calls, slow=True)
            case e.Withdraw(demand, call):
                self._lanes[demand].withdraw(call)
                self._note_size(self._lanes[demand])
            case e.Holding(number, node, memory_mb) if gang := gangs.get(number):
                self.cluster.hold(gang, node, memory_mb)
                self._changed = True
            case e.GangLost(number, keep_room) if gang := gangs.get(number):
                self._drop(gang)
                if keep_room:
                    self.cluster.keep_room(gang)
            case e.NodeUp(name) if name not in self.cluster.gangs_on:
                self.cluster.add_node(event)
                self._nodes_changed()
            case e.NodeLost(name, may_return):
                self._nodes_changed()
                for gang in list(self.cluster.gangs_on.get(name, ())):
                    self._drop(gang)
                    if gang.lost:
                        self.cluster.keep_room(gang, except_on=name)
                self.cluster.remove_node(name, may_return)
            case e.Tick():
                self._ticks += 1
                for reservation in self._reservations.values():
                    self._changed |= reservation.grow_older()
            case e.Halt():
                self._halted = True

    def _nodes_changed(self) -> None:
        self._shortages.clear()
        self._reservations.clear()
        self._unchecked |= self._waiting
        self._changed = True

    def _reject_if_hopeless(self, lane: CallQueue) -> None:
        if not lane.size:
            return
        reasons = [self.shortage(lane.shape)]
        reasons += [
            f"reads a stream whose writer {reason}"
            for writer in lane.demand.partners or ()
            if (reason := self.shortage(writer, lane.shape))
        ]
        if reason := next(filter(None, reasons), None):
            self._commands.append(e.Reject(lane.pop(lane.size), reason))
            self._note_size(lane)
        elif lane.demand.avoid:
            widest = lane.shape._replace(ranks=lane.demand.most or lane.shape.ranks)
            elsewhere = self.cluster.capacity.find(widest, dict.fromkeys(lane.demand.avoid))
            lane.avoid = lane.demand.avoid if elsewhere and not lane.resident else frozenset()

    def _note_size(self, lane: CallQueue) -> None:
        """Keep the indexes true after calls entered or left a lane."""
        reservation = self._reservations.get(lane.claim)
        if reservation and reservation.lane is lane:
            if not lane.size or reservation.order != lane.order:
                del self._reservations[lane.claim]
                self._changed = True
        if lane.size and lane not in self._waiting:
            self._waiting[lane] = self._unchecked[lane] = None
            self._waiting_by_shape.setdefault(lane.shape, []).append(lane)
            self._waiting_priorities[lane.priority] += 1
            if lane.demand.displaces:
                self._displacing[lane] = None
        elif not lane.size and lane in self._waiting:
            del self._waiting[lane]
            self._displacing.pop(lane, None)
            self._waiting_by_shape[lane.shape].remove(lane)
            self._waiting_priorities[lane.priority] -= 1
            if not self._waiting_priorities[lane.priority]:
                del self._waiting_priorities[lane.priority]
            lane.displaced = False

    def _call_ended(self, gang: Gang) -> None:
        for reservation in self._reservations.values():
            reservation.call_ended(gang)

    def _advance(self, gang: Gang, calls: int, slow: bool) -> None:
        gang.outstanding -= calls
        gang.slow = slow and gang.outstanding > 0
        if not gang.outstanding:
            self._leave_lane(gang)
        self._advanced[gang] = None

    def _leave_lane(self, gang: Gang) -> None:
        if lane := gang.lane:
            lane.gangs -= 1
            lane.hungry.pop(gang, None)
            if lane.resident and lane.cpus:
                self.cluster.potential.give(gang.placement)
                self._changed = True
            gang.lane = None

    def _drop(self, gang: Gang) -> None:
        self._leave_lane(gang)
        self._call_ended(gang)
        self._advanced.pop(gang, None)
        self.cluster.remove_gang(gang)
        self._changed = True

    def _continue(self, gang: Gang) -> None:
        """The quick path: a gang that has made progress takes more work of its own shape."""
        if gang.shape.fresh:
            self._commands.append(e.Retire(gang.id))
            self._leave_lane(gang)
            self.cluster.remove_gang(gang)
            self._changed = True
            return
        lanes = self._waiting_by_shape.get(gang.shape)
        lane = min(lanes, key=_order) if lanes and not self._halted else None
        if (
            lane
            and gang.lane in (None, lane)
            and not (gang.slow or lane.placed_anew)
            and lane.priority == max(self._waiting_priorities)
            and self._may_serve(gang, lane)
        ):
            self._dispatch(gang, lane)
        elif gang.lane is None:
            self.cluster.rest(gang)
            self._changed = True
        elif not gang.slow:
            gang.lane.hungry[gang] = None

    def _may_serve(self, gang: Gang, lane: CallQueue) -> bool:
        if lane.avoid and any(share.node in lane.avoid for share in gang.placement):
            return False
        return not any(
            reservation.binds(lane)
            and not (gang.tenure_end > self._ticks and reservation.lane.priority <= lane.priority)
            and reservation.needs_room_of(gang)
            for reservation in self._reservations.values()
        )

    def _dispatch(self, gang: Gang, lane: CallQueue) -> None:
        if gang.lane is None:
            gang.lane = lane
            lane.gangs += 1
            if lane.resident and lane.cpus:
                self.cluster.potential.take(gang.placement)
                self._reservations.clear()  # they counted on this room
        wanted = 1 if gang.slow else lane.depth
        idle_equals = len(self.cluster.idle.get(lane.shape, ())) if wanted > 1 else 0
        fair_share = -(-lane.size // (lane.gangs + idle_equals))
        if (count := min(wanted - gang.outstanding, fair_share)) > 0:
            gang.outstanding += count
            self._commands.append(e.Dispatch(gang.id, lane.pop(count)))
            self._note_size(lane)
            for reservation in self._reservations.values():
                if reservation.age and any(s.node in reservation.shares for s in gang.placement):
                    reservation.backfilled = True
        if gang.outstanding < wanted:
            lane.hungry[gang] = None
        else:
            lane.hungry.pop(gang, None)

    def _serve_lanes(self) -> None:
        spare = self.cluster.spare
        reserved_claims: set[object] = set()
        for lane in tuple(self._displacing):
            if not self._start(lane):
                self._evict_for(lane)
        lanes = sorted(self._waiting, key=_order)
        if len(lanes) > 1:
            self._interleave(lanes)
        for lane in lanes:
            while lane.cpus <= spare.cpus and lane.size and self._start(lane):
                pass
            if lane.hungry and lane.size:
                self._prefetch(lane)
            if lane.size and lane.claim not in reserved_claims:
                if len(self._waiting) > 1 and self._reserve(lane):
                    reserved_claims.add(lane.claim)
        self._changed = False

    def _evict_for(self, lane: CallQueue) -> None:
        for gang in placing.victims(self.cluster, lane, self._reserved_from(lane)):
            self._commands.append(e.Evict(gang.id))
            self._drop(gang)
        self._start(lane)

    def _reserved_from(self, lane: CallQueue) -> list[Placement]:
        return [r.placement for r in self._reservations.values() if r.binds(lane)]

    def _interleave(self, lanes: list[CallQueue]) -> None:
        """Start calls in their order for as long as each one fits."""
        while lanes and lanes[0].cpus <= self.cluster.spare.cpus and self._start(lanes[0]):
            if (lane := lanes.pop(0)).size:
                insort(lanes, lane, key=_order)

    def _prefetch(self, lane: CallQueue) -> None:
        if lane is min(self._waiting_by_shape[lane.shape], key=_order):
            for gang in list(lane.hungry):
                if lane.size and not gang.slow and self._may_serve(gang, lane):
                    self._dispatch(gang, lane)

    def _start(self, lane: CallQueue) -> bool:
        cluster, shape = self.cluster, lane.shape
        if lane.demand.most:
            shape = placing.widest(cluster, lane, self._reserved_from(lane))
        for gang in () if lane.demand.new_gang else reversed(cluster.idle.get(shape, {})):
            if self._may_serve(gang, lane) and placing.leaves_room(cluster, lane, gang.placement):
                cluster.wake(gang)
                self._dispatch(gang, lane)
                return True
        reserved = self._reserved_from(lane)
        placement = placing.find(cluster, cluster.spare, lane, shape, reserved)
        if placement is None:
            return False
        if cluster.idle and not lane.demand.prefer:
            # Warm gangs are kept, unless that would spread this one over more nodes.
            beside = placing.find(cluster, cluster.free, lane, shape, reserved)
            if beside and len(beside) <= len(placement):
                placement = beside
        for gang in cluster.idle_in_the_way(placement):
            for displaced in self._waiting_by_shape.get(gang.shape, ()):
                displaced.displaced = True
            self._commands.append(e.Retire(gang.id))
            cluster.remove_gang(gang)
        self._newest_gang += 1
        tenure_end = self._ticks + TENURE_TICKS if lane.displaced else 0
        gang = Gang(self._newest_gang, shape, placement, tenure_end)
        cluster.add_gang(gang)
        self._commands.append(e.Launch(gang.id, shape, placement))
        self._dispatch(gang, lane)
        return True

    def _reserve(self, lane: CallQueue) -> bool:
        patience = FIRST_PATIENCE_TICKS
        current = self._reservations.get(lane.claim)
        if current and current.lane is lane:
            if not current.should_move():
                return True
            patience = 2 * current.patience
        potential = self.cluster.potential
        if (placement := placing.find(self.cluster, potential, lane, lane.shape, [])) is None:
            return False
        for share in placement:
            potential.try_last(share.node)
        self._reservations[lane.claim] = Reservation(self.cluster, lane, placement, patience)
        return True
