"""Which ranks share a node, and which part of a chunk each of them looks after."""

import os
import socket
from collections.abc import Hashable, Iterable, Sequence
from fractions import Fraction
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, TypeVar

Key = TypeVar("Key")
# Cuts fall on multiples of this many elements, so that owners share no cache line and a small
# array crosses the network in one message.
_GRAIN = 1024
_MOST_RANKS_NAMED = 8


def node_identity() -> tuple[str, str]:
    """Host name and boot id. MPI's own `Split_type` can report every rank as alone."""
    return socket.gethostname(), Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def numa_domain() -> int:
    """The NUMA domain that this process is bound to, or -1 if it may run in several."""
    domains = {_domain_of(cpu) for cpu in os.sched_getaffinity(0)}
    return domains.pop() if len(domains) == 1 else -1


@cache
def _domain_of(cpu: int) -> int:
    links = Path(f"/sys/devices/system/cpu/cpu{cpu}").glob("node[0-9]*")
    return next((int(link.name.removeprefix("node")) for link in links), -1)


def cut(length: int, numerator: int, denominator: int) -> int:
    """The index that lies the given fraction of the way through `length` elements."""
    grains = -(-length // _GRAIN)
    return min(length, grains * numerator // denominator * _GRAIN)


def share(length: int, index: int, count: int) -> slice:
    return slice(cut(length, index, count), cut(length, index + 1, count))


def positions_by(keys: Iterable[Key]) -> dict[Key, list[int]]:
    """The positions at which each key occurs, such as the ranks of each host."""
    positions: dict[Key, list[int]] = {}
    for position, key in enumerate(keys):
        positions.setdefault(key, []).append(position)
    return positions


def _domains(numa: Sequence[int]) -> list[list[int]]:
    groups = positions_by(numa)
    # A level helps only if every rank stays in its domain, and some domain has two to combine.
    if -1 in groups or len(groups) == len(numa):
        return [list(range(len(numa)))]
    return list(groups.values())


class Lane(NamedTuple):
    """A range of every chunk, as fractions of it, and the rank that owns it on each node."""

    start: Fraction
    stop: Fraction
    owners: tuple[int, ...]


class Topology:
    """One rank's view of the layout. Ranks with equal `keys` form a node."""

    def __init__(
        self, rank: int, hosts: Sequence[str], keys: Sequence[Hashable], numa: Sequence[int]
    ) -> None:
        self.rank = rank
        self.size = len(keys)
        self.hosts = hosts
        self.nodes = list(positions_by(keys).values())
        self.places = {
            member: (node, local_rank)
            for node, members in enumerate(self.nodes)
            for local_rank, member in enumerate(members)
        }
        """The node of each rank, and its position there."""
        self.node, self.local_rank = self.places[rank]
        self.local_ranks = self.nodes[self.node]
        self.domains = _domains([numa[member] for member in self.local_ranks])
        """The positions on this node, grouped by NUMA domain."""

    def own_slice(self, length: int) -> slice:
        """The part of a chunk that this rank reduces for its node."""
        return share(length, self.local_rank, len(self.local_ranks))

    def proxy(self, rank: int, node: int) -> int:
        """The rank of `node` that exchanges data with `rank`. On its own node, that is `rank`."""
        members = self.nodes[node]
        return members[self.places[rank][1] % len(members)]

    def lanes(self) -> list[Lane]:
        """This rank's slice, divided wherever its counterpart on another node changes.

        Equal nodes give one lane. With unequal ones, every rank still takes an equal share of
        its own node's work.
        """
        start = Fraction(self.local_rank, len(self.local_ranks))
        stop = Fraction(self.local_rank + 1, len(self.local_ranks))
        counts = {len(node) for node in self.nodes}
        edges = {Fraction(index, count) for count in counts for index in range(count + 1)}
        return [
            Lane(low, high, tuple(node[int(low * len(node))] for node in self.nodes))
            for low, high in pairwise(sorted(edge for edge in edges if start <= edge <= stop))
        ]

    def describe(self, ranks: Iterable[int]) -> str:
        """Ranks and their hosts, for an error message."""
        ordered = sorted(set(ranks))
        named = [f"rank {rank} on {self.hosts[rank]}" for rank in ordered[:_MOST_RANKS_NAMED]]
        others = len(ordered) - len(named)
        return ", ".join(named) + (f" and {others} more" if others else "")
