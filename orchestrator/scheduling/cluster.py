"""The nodes, the gangs on them, and four views of what is left."""

from collections.abc import Iterator

from .events import NodeUp
from .queues import Gang
from .resources import WHOLE_GPU, Placement, Room, RoomIndex, Shape, Share


class Cluster:
    def __init__(self) -> None:
        self.capacity = RoomIndex()
        """All of each node, counting lost ones that may return."""
        self.potential = RoomIndex()
        """What stream readers do not hold: what comes free if the scheduler only waits."""
        self.spare = RoomIndex()
        """What no busy gang holds."""
        self.free = RoomIndex()
        """What no gang holds."""
        self.gangs: dict[int, Gang] = {}
        self.gangs_on: dict[str, dict[Gang, None]] = {}
        self.idle: dict[Shape, dict[Gang, None]] = {}
        self._views = (self.capacity, self.potential, self.spare, self.free)

    def add_node(self, node: NodeUp) -> None:
        self.remove_node(node.name, may_return=False)
        for view in self._views:
            gpus = [WHOLE_GPU] * node.gpus
            view.add(Room(node.name, node.order, node.pool, node.cpus, node.memory_mb, gpus))
        self.gangs_on[node.name] = {}

    def remove_node(self, name: str, may_return: bool) -> None:
        """The caller must have removed its gangs."""
        self.gangs_on.pop(name, None)
        for view in self._views:
            if name in view.rooms and not (may_return and view is self.capacity):
                view.remove(name)

    def add_gang(self, gang: Gang) -> None:
        self.gangs[gang.id] = gang
        self.free.take(gang.placement)
        self.spare.take(gang.placement)
        for share in gang.placement:
            self.gangs_on[share.node][gang] = None

    def remove_gang(self, gang: Gang) -> None:
        del self.gangs[gang.id]
        for node in list(gang.holdings):
            self.hold(gang, node, 0)
        self.free.give(gang.placement)
        if gang.idle:
            self._leave_idle(gang)
        else:
            self.spare.give(gang.placement)
        for share in gang.placement:
            del self.gangs_on[share.node][gang]

    def keep_room(self, lost: Gang, except_on: str | None = None) -> None:
        """Put a gang that takes no calls in the place of one that has been removed."""
        if placement := tuple(share for share in lost.placement if share.node != except_on):
            self.add_gang(Gang(lost.id, lost.shape, placement, 0, lost=True))

    def hold(self, gang: Gang, node: str, memory_mb: int) -> None:
        earlier = [gang.holdings.pop(node)] if node in gang.holdings else []
        now = [Share(node, 0, 0, memory_mb, (), 0)] if memory_mb else []
        gang.holdings.update((node, share) for share in now)
        for view in (self.spare, self.free):
            view.give(earlier)
            view.take(now)

    def set_idle(self, gang: Gang) -> None:
        gang.idle = True
        self.idle.setdefault(gang.shape, {})[gang] = None
        self.spare.give(gang.placement)

    def set_busy(self, gang: Gang) -> None:
        self._leave_idle(gang)
        self.spare.take(gang.placement)

    def idle_in_the_way(self, placement: Placement) -> Iterator[Gang]:
        """Remove each gang as it is given, and the placement will be free."""
        for share in placement:
            for gang in [gang for gang in self.gangs_on[share.node] if gang.idle]:
                left = self.free.rooms[share.node].without([share])
                if not left.overdrawn():
                    break
                if left.lacks_what_is_in(next(s for s in gang.placement if s.node == share.node)):
                    yield gang

    def _leave_idle(self, gang: Gang) -> None:
        gang.idle = False
        equals = self.idle[gang.shape]
        del equals[gang]
        if not equals:
            del self.idle[gang.shape]
