"""Runs a Mersenne Twister backwards, to the state that its seed gave it.

Neither `random` nor numpy remembers its seed, and wrapping their `seed` functions would miss
aliases and confuse compilers such as numba. But the generator's step can be undone, and a state
that came straight from a seed has a pattern. A block is the 624 words of a state as one
integer, first word lowest, so that each operation below works on hundreds of words.
"""

import struct
from collections.abc import Sequence
from itertools import islice, pairwise

WORDS = 624
MOST_BLOCKS = 2**15
"""Enough for ten million floats, and about a second's search."""

_MIDDLE = 397
_MASK = 2**32 - 1
_STRIDE = 208  # a third of a block; at most 226 words can be recovered at once
_LOW_BITS = sum(1 << 32 * word for word in range(_STRIDE + 1))
_TOP_BITS = _LOW_BITS << 31
_SPAN = _LOW_BITS * _MASK
_BLOCK = 2 ** (32 * WORDS) - 1
_LANES = sum(_MASK << 64 * pair for pair in range(WORDS // 2))
"""Every other word, which leaves each room for a product."""


def block_of(words: Sequence[int]) -> int:
    return int.from_bytes(struct.pack(f"<{WORDS}I", *words), "little")


def previous(block: int) -> int:
    for _ in range(WORDS // _STRIDE):
        newest = block >> 32 * (WORDS - _STRIDE - 1)
        twisted = (newest ^ block >> 32 * (_MIDDLE - _STRIDE - 1)) & _SPAN
        odd = (twisted & _TOP_BITS) >> 31
        # Each word of `mixed` has the top bit of one old word, and the other bits of the next.
        mixed = (twisted ^ odd * 0x9908B0DF) << 1 | odd
        tops = mixed & _TOP_BITS
        old = (tops >> 32 | mixed ^ tops) & _SPAN >> 32
        block = (block << 32 * _STRIDE | old) & _BLOCK
    return block


def _followers(lanes: int, multiplier: int) -> int:
    return ((lanes ^ lanes >> 30) & _LANES) * multiplier & _LANES


def _from_integer(seed: int, count: int) -> list[int]:
    words = [seed]
    for place in range(1, count):
        words.append(_followers(words[-1], 1812433253) + place & _MASK)
    return words


_PLACES = block_of(range(WORDS))
_EVEN_PLACES, _ODD_PLACES = _PLACES & _LANES, _PLACES >> 32 & _LANES
_ODD_BEFORE_KEY = block_of(_from_integer(19650218, WORDS)) >> 32 & _LANES
_CARRIES = _LANES // _MASK << 32
_FACTORS = [0x8B51F9DD * 0x58F38DED**place & _MASK for place in range(8)]  # of a SeedSequence
_STRETCHES = [(before, pow(after, -1, 2**32)) for before, after in pairwise(_FACTORS)]


def comes_from_seed(block: int) -> bool:
    """Whether a seed gave this block directly, rather than later draws or the system's entropy."""
    words = _head(block)
    if all(words[i] == _followers(words[i - 1], 1812433253) + i & _MASK for i in (2, 3)):
        return True  # numpy's way with an integer
    # Any other seed is a key that is added in over and over. Undo both passes that mix it.
    even, odd = block & _LANES, block >> 32 & _LANES
    even_pass = (even + _EVEN_PLACES ^ _followers(odd << 64, 1566083941)) & _LANES
    odd_pass = (odd + _ODD_PLACES ^ _followers(even, 1566083941)) & _LANES
    key = odd_pass + _CARRIES - (_ODD_BEFORE_KEY ^ _followers(even_pass, 1664525)) & _LANES
    text = key.to_bytes(4 * WORDS, "little")[16:]  # the passes go over the first words twice
    return text.find(text[:16], 8) > 0


def _head(block: int) -> tuple[int, ...]:
    return struct.unpack("<7I", (block & 2**224 - 1).to_bytes(28, "little"))


def comes_from_entropy(block: int) -> bool:
    """Whether `numpy.random.seed(None)` made the block, from four words that repeat."""
    steps = zip(_head(block), _STRETCHES, strict=True)
    pool = [(word ^ word >> 16) * inverse & _MASK ^ before for word, (before, inverse) in steps]
    return pool[1:3] == pool[5:7]


class SeedFinder:
    """Finds the seed of one generator. Each search ends at the state where the last one began."""

    def __init__(self, knows_entropy: bool) -> None:
        """`knows_entropy` says that `comes_from_entropy` finds every state that had no seed."""
        self._knows_entropy = knows_entropy
        self._seeds: dict[int, int | None] = {}
        """The seeds of the state last searched and of one noted since, which may be taken back."""

    def find(self, block: int) -> int | None:
        """A number that stands for the seed, or None if none was given."""
        seed = self._search(block)
        self._seeds = {block >> 32: seed}  # a first word cannot be recovered
        return seed

    def note(self, block: int, is_seeded: bool) -> None:
        """The generator has just got this state, from a seed or else from the system's entropy."""
        self._seeds = dict(islice(self._seeds.items(), 1))
        self._seeds[block >> 32] = block >> 32 if is_seeded else None

    def _search(self, block: int) -> int | None:
        start, undrawn = block >> 32, block & _MASK == 0x80000000
        for _ in range(1 if undrawn else MOST_BLOCKS):
            if block >> 32 in self._seeds:
                return self._seeds[block >> 32]
            if comes_from_seed(block):
                return block >> 32
            if self._knows_entropy and comes_from_entropy(block):
                return None
            block = previous(block)
        if self._knows_entropy:
            return start  # a seed is out of reach, but the state that it led to is as telling
        return None if undrawn else next(reversed(self._seeds.values()), None)
