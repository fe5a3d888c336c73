"""What the ranks of a reader do next: pure functions of what they have told each other."""

from collections.abc import Sequence
from typing import NamedTuple

from ..receiving.policies import Policy


class RankStatus(NamedTuple):
    """One rank's state at a step. Every field travels as a 64-bit integer."""

    available: int
    held: int
    stock: int
    received: int
    used: int
    ended: bool
    finished_members: int
    #: Negative while unknown.
    total_members: int
    started_members: int
    complete_members: int
    complete_samples: int
    #: Whether the allocation is ending, on a rank whose task has asked to be told.
    stopping: bool = False


class Share(NamedTuple):
    """`count` samples that `source` supplies for the batch of `target`, which may be itself."""

    source: int
    target: int
    count: int  # type: ignore[assignment]
    #: Whether they only fill the batch up, and count as no use.
    repeated: bool = False


def last_shares(standings: Sequence[RankStatus], size: int, *, fill: bool) -> list[Share]:
    """One batch for every rank, from a stream that has ended; none if it is used up.

    Ranks that are short borrow what others have over, and samples repeat only to make the batches
    equally long. With `fill`, they are `size` long, for as long as there is anything to repeat.
    """
    left = [standing.available for standing in standings]
    richest = max(range(len(left)), key=lambda rank: standings[rank].stock)
    if not standings[richest].stock:
        return []
    if not fill:
        size = min(size, -(-sum(left) // len(left)))
    own = [min(size, count) for count in left]
    over = {rank: count - size for rank, count in enumerate(left) if count > size}
    shares = []
    for rank, count in enumerate(own):
        shares.append(Share(rank, rank, count))
        short = size - count
        while short and over:
            lender = max(over, key=over.__getitem__)
            lent = min(short, over[lender])
            shares.append(Share(lender, rank, lent))
            short -= lent
            over[lender] -= lent
            if not over[lender]:
                del over[lender]
        source = rank if standings[rank].stock >= size else richest
        shares.append(Share(source, rank, short, repeated=True))
    return [share for share in shares if share.count]


def peek_counts(standings: Sequence[RankStatus], count: int) -> list[int]:
    """How many of its oldest samples each rank gives, as evenly as their holdings allow."""
    counts = [0] * len(standings)
    poorest_first = sorted(range(len(counts)), key=lambda rank: standings[rank].held)
    for place, rank in enumerate(poorest_first):
        counts[rank] = min(standings[rank].held, count // (len(counts) - place))
        count -= counts[rank]
    return counts


def expected_samples(standings: Sequence[RankStatus], restored: int) -> float | None:
    """How many samples the whole stream will have, or None while there is no telling."""
    received, ended, total, best = restored, True, -1, standings[0]
    for standing in standings:
        received += standing.received
        ended &= bool(standing.ended)
        total = max(total, standing.total_members)
        if standing.complete_members > best.complete_members:
            best = standing
    if ended:
        return received
    if total < 0 or not best.complete_members:
        return None
    # Members that failed or put nothing are finished without being complete.
    mean = best.complete_samples / max(best.complete_members, best.finished_members)
    # Short members finish first, so the mean may be low; what has come is a floor.
    return max(mean * total, received + mean * max(0, total - best.started_members))


def will_repeat(
    standings: Sequence[RankStatus], size: int, draws_left: int, restored: int, policy: Policy
) -> bool:
    """Whether the draws after this step outlast a stream that cannot fill the buffers again."""
    expected = expected_samples(standings, restored)
    if expected is None:
        return False
    to_come = expected - restored - sum(standing.received for standing in standings)
    used = sum(standing.used + size for standing in standings)
    owed = max(0, (expected - restored) * policy.min_uses - used)
    # Filling up the last batch takes nothing but that batch's own samples.
    outlasts = draws_left >= owed + (size * len(standings) if owed else 0)
    return outlasts and to_come < policy.capacity * len(standings)
