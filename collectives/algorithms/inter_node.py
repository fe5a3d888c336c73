"""Moves one chunk between nodes. Each generator pauses while its messages travel."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..transport.network import Network, Tag
from ..transport.topology import Lane, cut
from .compression import Codec
from .reduction import Reduction


def _blocks(lane: Lane, length: int, count: int) -> list[slice]:
    start = cut(length, *lane.start.as_integer_ratio())
    stop = cut(length, *lane.stop.as_integer_ratio())
    edges = [start + cut(stop - start, index, count) for index in range(count + 1)]
    return [slice(edges[index], edges[index + 1]) for index in range(count)]


def _others(network: Network) -> list[int]:
    """The other nodes, from the next one on, so that all do not send to the same one at once."""
    here, count = network.topology.node, len(network.topology.nodes)
    return [(here + turn) % count for turn in range(1, count)]


def allreduce(network: Network, chunk: NDArray[Any], reduction: Reduction) -> Iterator[None]:
    """Turn this rank's slice of `chunk` from its node's result into everyone's.

    Each lane is cut into a block per node. That node's owner alone reduces the block and sends
    it to the rest, so all hold the same bytes.
    """
    here, others = network.topology.node, _others(network)
    sums, incoming, remote_blocks, outgoing = [], [], [], []
    for lane in network.lanes:
        blocks = [chunk[span] for span in _blocks(lane, len(chunk), len(others) + 1)]
        parts = [blocks[here]]
        for node in others:
            parts.append(np.empty_like(blocks[here]))
            incoming.append((lane.owners[node], parts[-1]))
            remote_blocks.append((lane.owners[node], blocks[node]))
            outgoing.append((lane.owners[node], blocks[here]))
        sums.append(parts)
    transfer = network.start(Tag.SCATTER, incoming, remote_blocks)
    yield
    network.finish(transfer)
    for parts in sums:
        reduction.combine(parts, parts[0])
        reduction.conclude(parts[0])
    transfer = network.start(Tag.GATHER, remote_blocks, outgoing)
    yield
    network.finish(transfer)


def compressed_allreduce(
    network: Network,
    chunk: NDArray[Any],
    reduction: Reduction,
    codec: Codec,
    residual: NDArray[Any] | None,
) -> Iterator[None]:
    """As `allreduce`. An owner decodes its own message too, so all still hold the same bytes.

    A rank encodes each value of its slice exactly once, so one residual serves both phases.
    """

    def encode(span: slice) -> NDArray[np.uint8]:
        return codec.encode(chunk[span], None if residual is None else residual[span])

    here, others = network.topology.node, _others(network)
    lanes = [(lane, _blocks(lane, len(chunk), len(others) + 1)) for lane in network.lanes]
    sums, incoming, remote_blocks = [], [], []
    for lane, spans in lanes:
        own = chunk[spans[here]]
        for node in others:
            incoming.append((lane.owners[node], codec.message_for(len(own))))
            sums.append((incoming[-1][1], own))
            remote_blocks.append((lane.owners[node], encode(spans[node])))
    transfer = network.start(Tag.SCATTER, incoming, remote_blocks)
    yield
    network.finish(transfer)
    for message, own in sums:
        codec.decode(message, own, add=True)
    outgoing, results = [], []
    for lane, spans in lanes:
        results.append((encode(spans[here]), chunk[spans[here]]))
        outgoing += [(lane.owners[node], results[-1][0]) for node in others]
    # The messages that were sent have just the sizes of the results that come back.
    theirs = (chunk[spans[node]] for _, spans in lanes for node in others)
    results += zip((message for _, message in remote_blocks), theirs, strict=True)
    transfer = network.start(Tag.GATHER, remote_blocks, outgoing)
    yield
    network.finish(transfer)
    for message, block in results:
        codec.decode(message, block)
        reduction.conclude(block)


def broadcast(network: Network, chunk: NDArray[Any], source: int) -> Iterator[None]:
    """Node `source` scatters the chunk among the others, which then exchange their parts."""
    here = network.topology.node
    receivers = [node for node in range(len(network.topology.nodes)) if node != source]
    scattered, missing, passed_on = [], [], []
    for lane in network.lanes:
        spans = _blocks(lane, len(chunk), len(receivers))
        blocks = {node: chunk[span] for node, span in zip(receivers, spans, strict=True)}
        if here == source:
            scattered += [(lane.owners[node], block) for node, block in blocks.items()]
            continue
        scattered.append((lane.owners[source], blocks[here]))
        for node in _others(network):
            if node != source:
                missing.append((lane.owners[node], blocks[node]))
                passed_on.append((lane.owners[node], blocks[here]))
    transfer = network.start(Tag.SCATTER, *(([], scattered) if here == source else (scattered, [])))
    yield
    network.finish(transfer)
    transfer = network.start(Tag.GATHER, missing, passed_on)
    yield
    network.finish(transfer)
