"""The nodes, the gangs on them, and four views of what is left."""

from collections.abc import Iterator

from .events import NodeUp
from .queues import Gang
from .resources import WHOLE_GPU, Ledger, Placement, Room, Shape, Share


class Cluster:
    def __init__(self) -> None:
        self.capacity = Ledger()
        """All of each node, counting lost ones that may return."""
        self.potential = Ledger()
        """Less what readers hold: what comes free if the scheduler only waits."""
        self.spare = Ledger()
        """Less what busy gangs hold."""
        self.free = Ledger()
        """Less what any gang holds."""
        self.gangs: dict[int, Gang] = {}
        self.gangs_on: dict[str, dict[Gang, None]] = {}
        self.idle: dict[Shape, dict[Gang, None]] = {}
        self._ledgers = (self.capacity, self.potential, self.spare, self.free)

    def add_node(self, node: NodeUp) -> None:
        self.remove_node(node.name, may_return=False)
        for ledger in self._ledgers:
            gpus = [WHOLE_GPU] * node.gpus
            ledger.add(Room(node.name, node.order, node.pool, node.cpus, node.memory_mb, gpus))
        self.gangs_on[node.name] = {}

    def remove_node(self, name: str, may_return: bool) -> None:
        """Remove its gangs first."""
        self.gangs_on.pop(name, None)
        for ledger in self._ledgers:
            if name in ledger.rooms and not (may_return and ledger is self.capacity):
                ledger.remove(name)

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
            keeper = Gang(lost.id, lost.shape, placement, 0)
            keeper.lost = True
            self.add_gang(keeper)

    def hold(self, gang: Gang, node: str, memory_mb: int) -> None:
        earlier = [gang.holdings.pop(node)] if node in gang.holdings else []
        now = [Share(node, 0, 0, memory_mb, (), 0)] if memory_mb else []
        gang.holdings.update((node, share) for share in now)
        for ledger in (self.spare, self.free):
            ledger.give(earlier)
            ledger.take(now)

    def rest(self, gang: Gang) -> None:
        gang.idle = True
        self.idle.setdefault(gang.shape, {})[gang] = None
        self.spare.give(gang.placement)

    def wake(self, gang: Gang) -> None:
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
