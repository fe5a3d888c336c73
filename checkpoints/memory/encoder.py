"""Computes a save's parity on the other nodes, and hashes every chunk."""

import numpy as np

from ..ranks.group import CheckpointGroup
from ..state.arrays import Bytes
from ..state.description import digest
from . import erasure
from .buffers import SaveBuffer
from .stripes import STRIPE_BYTES, Stripe


def parity_bytes(stripes: list[Stripe], rank: int) -> int:
    return sum(s.length for s in stripes for chunk in s.parity if chunk.rank == rank)


class Encoder:
    """Exchanges chunks and encodes them. It reuses its receive buffer, as new pages are slow."""

    def __init__(self, group: CheckpointGroup) -> None:
        self._group = group
        self._incoming = np.empty(STRIPE_BYTES, np.uint8)

    def protect(self, buffer: SaveBuffer, stripes: list[Stripe]) -> list[int]:
        """Fill the buffer's parity, together with the other ranks. Return this rank's hashes."""
        hashes: list[int] = []
        batch: list[Stripe] = []
        incoming: dict[int, int] = {}
        # All ranks cut the same batches, such that no rank's receive buffer overflows.
        for stripe in stripes:
            needed = stripe.length * len(stripe.data)
            if any(incoming.get(c.rank, 0) + needed > STRIPE_BYTES for c in stripe.parity):
                hashes += self._encode(buffer, batch)
                batch, incoming = [], {}
            batch.append(stripe)
            for chunk in stripe.parity:
                incoming[chunk.rank] = incoming.get(chunk.rank, 0) + needed
        return hashes + self._encode(buffer, batch)

    def _encode(self, buffer: SaveBuffer, stripes: list[Stripe]) -> list[int]:
        sends: list[tuple[int, Bytes]] = []
        receives: list[tuple[int, Bytes]] = []
        mine: list[tuple[Bytes, int, list[Bytes]]] = []
        free = self._incoming
        for stripe in stripes:
            for index, (rank, file, position) in enumerate(stripe.chunks, -len(stripe.data)):
                if rank != self._group.rank:
                    continue
                mapped = buffer.data if file == "data" else buffer.parity
                chunk, inputs = mapped.bytes[position : position + stripe.length], []
                if file == "data":
                    sends += [(target.rank, chunk) for target in stripe.parity]
                else:
                    for source in stripe.data:
                        inputs.append(free[: stripe.length])
                        receives.append((source.rank, inputs[-1]))
                        free = free[stripe.length :]
                mine.append((chunk, index, inputs))
        self._group.exchange(sends, receives, "the exchange of parity")
        hashes = []
        for chunk, index, inputs in mine:
            if inputs:
                erasure.combine(erasure.parity_row(index, len(inputs)), inputs, chunk)
            hashes.append(digest(chunk))
        return hashes
