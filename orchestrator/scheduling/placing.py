"""Where a lane's next gang goes, how wide it is, and who must make way for it."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence

from .cluster import Cluster
from .queues import CallQueue, Gang
from .resources import Ledger, Placement, Shape, Share, withholding


def find(
    cluster: Cluster, ledger: Ledger, lane: CallQueue, shape: Shape, kept: Sequence[Placement]
) -> Placement | None:
    """Room in `ledger` that is outside `kept`, and leaves some for the lane's partners."""

    def search(*more: Iterable[Share]) -> Placement | None:
        withheld = withholding(*kept, *more)
        if lane.avoid:
            withheld |= dict.fromkeys(lane.avoid)
        preferred = lane.demand.prefer and ledger.find(shape, withheld, lane.demand.prefer)
        return preferred or ledger.find(shape, withheld)

    if not shape.cpus:
        return _least_burdened(cluster, lane)
    placement = search()
    if placement is None or leaves_room(cluster, lane, placement):
        return placement
    for partner in lane.demand.partners or ():
        # Away from the preferred nodes if it can, and on them if it must.
        for shunned in (dict.fromkeys(node for node, _ in lane.demand.prefer), {}):
            theirs = cluster.potential.find(partner, shunned)
            if theirs and (placement := search(theirs)) and leaves_room(cluster, lane, placement):
                return placement
    return None


def leaves_room(cluster: Cluster, lane: CallQueue, placement: Placement) -> bool:
    if not (partners := lane.demand.partners):
        return True
    return all(cluster.potential.find(shape, withholding(placement)) for shape in partners)


def widest(cluster: Cluster, lane: CallQueue, kept: Sequence[Placement]) -> Shape:
    """The most ranks that could start now, or the fewest if none could."""

    def fits(ranks: int) -> bool:
        return bool(find(cluster, cluster.spare, lane, lane.shape._replace(ranks=ranks), kept))

    most = min(lane.demand.most, cluster.spare.cpus // lane.shape.cpus)
    widths = range(most, lane.shape.ranks, -1)
    position = 0 if widths and fits(most) else bisect_left(widths, True, key=fits)
    return lane.shape._replace(ranks=widths[position]) if position < len(widths) else lane.shape


def victims(cluster: Cluster, lane: CallQueue, kept: Sequence[Placement]) -> list[Gang]:
    """Busy gangs that the lane may displace, and whose end lets its fewest ranks start."""
    yielding = [
        gang
        for gang in cluster.gangs.values()
        if gang.lane and not gang.lane.resident and gang.lane.demand.kind in lane.demand.displaces
    ]
    spare = cluster.spare
    for gang in yielding:
        spare.give(gang.placement)
    placement = find(cluster, spare, lane, lane.shape, kept)
    needed = []
    if placement:
        spare.take(placement)
    for gang in yielding:  # the oldest keep their place first
        if placement and any(
            spare.rooms[share.node].without([share]).lacks_what_is_in(share)
            for share in gang.placement
        ):
            needed.append(gang)
        else:
            spare.take(gang.placement)
    for gang in needed:
        spare.take(gang.placement)
    if placement:
        spare.give(placement)
    return needed


def crowds_out(cluster: Cluster, reader: Gang, writer: Shape) -> bool:
    """Whether the writer cannot run until the reader has moved, shrunk or been refused.

    A reader that no other place would help is left alone while a lost node may return.
    """
    capacity = cluster.capacity
    lost = dict.fromkeys(capacity.rooms.keys() - cluster.gangs_on.keys())
    if reader.lane is None or capacity.find(writer, withholding(reader.placement) | lost):
        return False
    if not lost:
        return True
    for first, second in ((reader.lane.shape, writer), (writer, reader.lane.shape)):
        placed = capacity.find(first, lost)
        if placed and capacity.find(second, withholding(placed) | lost):
            return True
    return False


def _least_burdened(cluster: Cluster, lane: CallQueue) -> Placement | None:
    """Gangs that take no slot are spread over the nodes, however full those are."""

    def burden(node: str) -> tuple[bool, int]:
        slotless = sum(not (gang.shape.cpus or gang.idle) for gang in cluster.gangs_on[node])
        return node in lane.avoid, slotless

    rooms = cluster.spare.rooms
    fitting = [node for node in cluster.gangs_on if rooms[node].ranks_that_fit(lane.shape) > 0]
    if not fitting:
        return None
    return (rooms[min(fitting, key=burden)].share(lane.shape, lane.shape.ranks),)
