"""Compute a slot's parity on the other nodes, and hash every chunk."""

import numpy as np

from ..ranks.group import CheckpointGroup
from ..state.arrays import Bytes
from ..state.description import digest
from . import erasure
from .slots import Slot
from .stripes import STRIPE_BYTES, Stripe


def parity_bytes(stripes: list[Stripe], rank: int) -> int:
    return sum(s.length for s in stripes for chunk in s.parity if chunk.rank == rank)


class Encoder:
    """It keeps its receive buffer between saves, since new pages are slow."""

    def __init__(self, team: CheckpointGroup) -> None:
        self._team = team
        self._buffer = np.empty(STRIPE_BYTES, np.uint8)

    def protect(self, slot: Slot, stripes: list[Stripe]) -> list[int]:
        """Collective over the group. Returns this rank's hashes, in the order of the stripes."""
        hashes: list[int] = []
        batch: list[Stripe] = []
        incoming: dict[int, int] = {}
        # All ranks cut the same batches, such that no holder's buffer overflows.
        for stripe in stripes:
            needed = stripe.length * len(stripe.data)
            if any(incoming.get(c.rank, 0) + needed > STRIPE_BYTES for c in stripe.parity):
                hashes += self._encode(slot, batch)
                batch, incoming = [], {}
            batch.append(stripe)
            for chunk in stripe.parity:
                incoming[chunk.rank] = incoming.get(chunk.rank, 0) + needed
        return hashes + self._encode(slot, batch)

    def _encode(self, slot: Slot, stripes: list[Stripe]) -> list[int]:
        sends: list[tuple[int, Bytes]] = []
        receives: list[tuple[int, Bytes]] = []
        mine: list[tuple[Bytes, int, list[Bytes]]] = []
        free = self._buffer
        for stripe in stripes:
            for index, (rank, file, position) in enumerate(stripe.chunks, -len(stripe.data)):
                if rank != self._team.rank:
                    continue
                region = slot.data if file == "data" else slot.parity
                chunk, inputs = region.bytes[position : position + stripe.length], []
                if file == "data":
                    sends += [(holder.rank, chunk) for holder in stripe.parity]
                else:
                    for giver in stripe.data:
                        inputs.append(free[: stripe.length])
                        receives.append((giver.rank, inputs[-1]))
                        free = free[stripe.length :]
                mine.append((chunk, index, inputs))
        self._team.exchange(sends, receives, "the exchange of parity")
        hashes = []
        for chunk, index, inputs in mine:
            if inputs:
                erasure.combine(erasure.parity_row(index, len(inputs)), inputs, chunk)
            hashes.append(digest(chunk))
        return hashes
