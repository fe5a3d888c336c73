"""Lays out which chunks of parity protect which data, from the nodes and the sizes alone."""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ranktide.collectives.transport.topology import positions_by

GROUP_NODES = 8
CHUNK_BYTES = 4 << 20
STRIPE_BYTES = 16 << 20
"""The most that a rank receives to compute the parity of one stripe."""

ParityGroup = tuple[tuple[int, ...], ...]
"""Nodes that protect each other, each given as its ranks."""


class Chunk(NamedTuple):
    rank: int
    file: str
    """`data` or `parity`."""
    position: int


class Stripe(NamedTuple):
    """Chunks of one length, each on a different node."""

    length: int
    data: tuple[Chunk, ...]
    parity: tuple[Chunk, ...]

    @property
    def chunks(self) -> tuple[Chunk, ...]:
        return self.data + self.parity


def form_groups(nodes: Sequence[object], parity: int) -> tuple[list[ParityGroup], int]:
    """Groups for ranks on these nodes, and the parity that so many nodes allow."""
    members = [tuple(ranks) for ranks in positions_by(nodes).values()]
    parity = min(parity, len(members) - 1)
    count = -(-len(members) // max(GROUP_NODES, 2 * parity + 2))
    # Neighbours share power and switches, so they go to different groups.
    return [tuple(members[first::count]) for first in range(count)], parity


def longest_chunk(groups: list[ParityGroup], parity: int) -> int:
    width = max(map(len, groups)) - parity
    return min(CHUNK_BYTES, STRIPE_BYTES // width // 64 * 64)


@lru_cache(maxsize=2)
def lay_out(
    group: ParityGroup, sizes: tuple[int, ...], parity: int, chunk_bytes: int
) -> list[Stripe]:
    """A group's stripes, given every rank's bytes.

    A node's bytes are cut into as many segments as a stripe has data chunks. In turn `t`, nodes
    `t` to `t + parity - 1` hold the parity, and every other node gives its next segment.
    """
    width = len(group) - parity
    segments = [_segments(ranks, sizes, width) for ranks in group]
    parity_bytes = {rank: 0 for ranks in group for rank in ranks}
    turns = []
    for turn in range(len(group) if parity else width):
        parity_nodes = [(turn + index) % len(group) for index in range(parity)]
        sources = [
            segments[node].popleft() for node in range(len(group)) if node not in parity_nodes
        ]
        turns.append((parity_nodes, sources))
    stripes = []
    # Turns alternate, so that all nodes encode at the same time.
    while turns := [(h, left) for h, sources in turns if (left := [g for g in sources if g])]:
        for parity_nodes, sources in turns:
            length = min(chunk_bytes, *(source[0][2] for source in sources))
            data, checks = [], []
            for source in sources:
                rank, position, remaining = source.popleft()
                data.append(Chunk(rank, "data", position))
                if remaining > length:
                    source.appendleft((rank, position + length, remaining - length))
            for node in parity_nodes:
                rank = min(group[node], key=parity_bytes.__getitem__)
                checks.append(Chunk(rank, "parity", parity_bytes[rank]))
                parity_bytes[rank] += length
            stripes.append(Stripe(length, tuple(data), tuple(checks)))
    return stripes


def _segments(
    ranks: tuple[int, ...], sizes: tuple[int, ...], count: int
) -> deque[deque[tuple[int, int, int]]]:
    """Cut a node's bytes into runs of (rank, position, length), with equal shares of each rank."""
    segments: deque[deque[tuple[int, int, int]]] = deque(deque() for _ in range(count))
    for rank in ranks:
        share = -(-sizes[rank] // (64 * count)) * 64
        for segment, position in zip(segments, range(0, sizes[rank], share), strict=False):
            segment.append((rank, position, min(share, sizes[rank] - position)))
    return segments
