"""Room kept for the oldest call that does not fit, so that smaller ones cannot starve it."""

from .cluster import Cluster
from .queues import DemandQueue, Gang
from .resources import Placement


class Reservation:
    """Later calls may backfill the room only while an earlier call blocks it anyway.

    Once those earlier calls are done, the holder waits for at most one more call on each slot.
    """

    def __init__(
        self, cluster: Cluster, queue: DemandQueue, placement: Placement, patience: int
    ) -> None:
        self.queue = queue
        self.order = queue.order
        self.placement = placement
        self.shares = {share.node: share for share in placement}
        self.age = 0  # in ticks
        self._next_check = 2.0
        self.patience = patience
        self.backfilled = False
        self._cluster = cluster
        self._blockers = {
            gang
            for node in self.shares
            for gang in cluster.gangs_on[node]
            if gang.queue and not gang.queue.is_reader
        }
        self._blocked = self._still_blocked()

    def call_ended(self, gang: Gang) -> None:
        if gang in self._blockers:
            self._blockers.remove(gang)
            self._blocked = self._still_blocked()

    def grow_older(self) -> bool:
        """Tell whether enough has changed to look again for calls that may backfill."""
        self.age += 1
        if self.age < self._next_check:
            return False
        self._next_check = self.age * 1.5
        return self._blocked

    def should_move(self) -> bool:
        """Other calls come and go while its blockers stay, so other nodes may clear sooner."""
        return self._blocked and self.backfilled and self.age >= self.patience

    def binds(self, queue: DemandQueue) -> bool:
        if queue is self.queue or queue.order < self.order:
            return False
        # Blockers that have lasted this long will probably outlast a shorter call.
        return not (self._blocked and not queue.is_reader and (queue.pace_s or 0) < self.age - 1)

    def needs_room_of(self, gang: Gang) -> bool:
        """Whether the holder would lack something if the gang were busy."""
        for share in gang.placement:
            if reserved := self.shares.get(share.node):
                taken = [reserved, share] if gang.idle else [reserved]
                if self._cluster.spare.rooms[share.node].without(taken).lacks_what_is_in(share):
                    return True
        return False

    def _still_blocked(self) -> bool:
        for node, reserved in self.shares.items():
            held = [
                share
                for gang in self._cluster.gangs_on[node]
                if gang in self._blockers
                for share in gang.placement
                if share.node == node
            ]
            if held and self._cluster.potential.rooms[node].without([reserved, *held]).overdrawn():
                return True
        return False
