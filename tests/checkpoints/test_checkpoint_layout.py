"""Seeded property tests of the stripes, the code and the resharding."""

import itertools
import random

import numpy as np
import pytest

from ranktide.checkpoints.memory import erasure
from ranktide.checkpoints.memory.stripes import form_groups, lay_out
from ranktide.checkpoints.restore.resharding import plan_reads
from ranktide.checkpoints.state.description import Piece


def test_stripes_cover_every_byte_once_and_never_share_a_node():
    for seed in range(200):
        rng = random.Random(seed)
        nodes = [rng.randrange(rng.choice([2, 5, 30])) for _ in range(rng.randint(1, 40))]
        sizes = tuple(4096 * rng.choice([1, 2, 50]) for _ in nodes)
        asked = rng.randint(0, 5)
        groups, parity = form_groups(nodes, asked)
        assert parity == min(asked, len(set(nodes)) - 1)
        spans = {(rank, file): [] for rank in range(len(nodes)) for file in ("data", "parity")}
        for stripe in (s for group in groups for s in lay_out(group, sizes, parity, 1 << 15)):
            assert len(stripe.parity) == parity
            assert len({nodes[chunk.rank] for chunk in stripe.chunks}) == len(stripe.chunks)
            for rank, file, position in stripe.chunks:
                spans[rank, file].append((position, stripe.length))
        for (rank, file), held in spans.items():
            end = 0
            for position, length in sorted(held):
                assert position == end
                end += length
            assert file == "parity" or end == sizes[rank]


def test_even_nodes_hold_the_least_parity_possible():
    [group], parity = form_groups("aabbccdd", 1)
    stripes = lay_out(group, (3 << 20,) * 8, parity, 1 << 18)
    for rank in range(8):
        assert sum(s.length for s in stripes if s.parity[0].rank == rank) == 1 << 20


@pytest.mark.parametrize(("width", "parity"), [(1, 1), (1, 3), (3, 1), (2, 2), (6, 2), (5, 4)])
@pytest.mark.parametrize("length", [1, 31, 1000])
def test_any_survivors_rebuild_the_data(width, parity, length):
    chunks = np.random.default_rng(0).integers(0, 256, (width + parity, length), np.uint8)
    for index in range(parity):
        erasure.combine(erasure.parity_row(index, width), chunks[:width], chunks[width + index])
    for survivors in itertools.combinations(range(width + parity), width):
        for wanted in set(range(width)) - set(survivors):
            out = np.empty(length, np.uint8)
            erasure.combine(erasure.recovery_row(wanted, survivors), chunks[[*survivors]], out)
            assert np.array_equal(out, chunks[wanted])


def test_any_block_is_filled_from_any_tiling():
    for seed in range(300):
        rng = random.Random(seed)
        shape = tuple(rng.choice([1, 3, 9, 1500 if axis == 1 else 4]) for axis in range(seed % 4))
        whole = np.arange(int(np.prod(shape))).reshape(shape)
        cuts = [sorted({0, n, rng.randint(0, n), rng.randint(0, n)}) for n in shape]
        tiles = [
            [slice(*pair) for pair in tile]
            for tile in itertools.product(*map(itertools.pairwise, cuts))
        ]
        blocks = [whole[(*tile, ...)].copy() for tile in tiles]
        pieces = [
            (rank, Piece("u", "int64", shape, tuple(s.start for s in tile), block.shape, 0))
            for rank, (tile, block) in enumerate(zip(tiles, blocks, strict=True))
        ]
        window = [slice(*sorted(rng.sample(range(n + 1), 2))) for n in shape]
        target = np.full_like(whole[(*window, ...)], -1)
        reads, gap = plan_reads(target, tuple(s.start for s in window), pieces)
        for read in reads:
            data = blocks[read.rank].reshape(-1).view(np.uint8)
            read.deliver(data[read.offset : read.offset + read.length])
        assert gap is None and np.array_equal(target, whole[(*window, ...)])
        assert sum(read.target.size for read in reads) == target.size
