"""What the ranks of a reader do next: pure functions of what they have told each other."""

from collections.abc import Sequence
from typing import NamedTuple

from ..receiving.policies import Policy


class RankStatus(NamedTuple):
    """One rank's state at a step. Every field travels as a 64-bit integer."""

    available: int
    held: int
    stored: int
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


class BatchShare(NamedTuple):
    """`count` samples that `source` supplies for the batch of `target`, which may be itself."""

    source: int
    target: int
    count: int  # type: ignore[assignment]
    #: Whether they only fill the batch up, and count as no use.
    repeated: bool = False


def last_shares(statuses: Sequence[RankStatus], size: int, *, fill: bool) -> list[BatchShare]:
    """One batch for every rank, from a stream that has ended; none if it is used up.

    Ranks that are short borrow what others have over, and samples repeat only to make the batches
    equally long. With `fill`, they are `size` long, for as long as there is anything to repeat.
    """
    left = [status.available for status in statuses]
    fullest = max(range(len(left)), key=lambda rank: statuses[rank].stored)
    if not statuses[fullest].stored:
        return []
    if not fill:
        size = min(size, -(-sum(left) // len(left)))
    own = [min(size, count) for count in left]
    surplus = {rank: count - size for rank, count in enumerate(left) if count > size}
    shares = []
    for rank, count in enumerate(own):
        shares.append(BatchShare(rank, rank, count))
        short = size - count
        while short and surplus:
            source_rank = max(surplus, key=surplus.__getitem__)
            moved = min(short, surplus[source_rank])
            shares.append(BatchShare(source_rank, rank, moved))
            short -= moved
            surplus[source_rank] -= moved
            if not surplus[source_rank]:
                del surplus[source_rank]
        source = rank if statuses[rank].stored >= size else fullest
        shares.append(BatchShare(source, rank, short, repeated=True))
    return [share for share in shares if share.count]


def peek_counts(statuses: Sequence[RankStatus], count: int) -> list[int]:
    """How many of its oldest samples each rank gives, as evenly as their buffers allow."""
    counts = [0] * len(statuses)
    emptiest_first = sorted(range(len(counts)), key=lambda rank: statuses[rank].held)
    for place, rank in enumerate(emptiest_first):
        counts[rank] = min(statuses[rank].held, count // (len(counts) - place))
        count -= counts[rank]
    return counts


def expected_samples(statuses: Sequence[RankStatus], restored: int) -> float | None:
    """How many samples the whole stream will have, or None while there is no telling."""
    received, ended, total, best = restored, True, -1, statuses[0]
    for status in statuses:
        received += status.received
        ended &= bool(status.ended)
        total = max(total, status.total_members)
        if status.complete_members > best.complete_members:
            best = status
    if ended:
        return received
    if total < 0 or not best.complete_members:
        return None
    # Members that failed or put nothing are finished without being complete.
    mean = best.complete_samples / max(best.complete_members, best.finished_members)
    # Short members finish first, so the mean may be low; what has come is a floor.
    return max(mean * total, received + mean * max(0, total - best.started_members))


def will_repeat(
    statuses: Sequence[RankStatus], size: int, draws_left: int, restored: int, policy: Policy
) -> bool:
    """Whether the remaining draws outlast a stream that is too short to refill the buffers."""
    expected = expected_samples(statuses, restored)
    if expected is None:
        return False
    to_come = expected - restored - sum(status.received for status in statuses)
    used = sum(status.used + size for status in statuses)
    pending = max(0, (expected - restored) * policy.min_uses - used)
    # Filling up the last batch takes nothing but that batch's own samples.
    outlasts = draws_left >= pending + (size * len(statuses) if pending else 0)
    return outlasts and to_come < policy.capacity * len(statuses)
