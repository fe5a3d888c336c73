"""Orders points of the unit cube along a Hilbert curve, so that any run of them lies close."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_WORD_BITS = 64


def neighbour_order(
    coordinates: Sequence[NDArray[np.float64]], categories: Sequence[NDArray[np.intp]], size: int
) -> NDArray[np.intp]:
    """The points' numbers, by category and then along the curve. Both come as columns.

    A point's place on the curve depends on that point alone, and ties keep their order.
    """
    keys = [*categories, *_curve_positions(coordinates)]
    return np.lexsort(keys[::-1]) if keys else np.arange(size)


def _curve_positions(coordinates: Sequence[NDArray[np.float64]]) -> list[NDArray[np.uint64]]:
    """Long integers as columns of words, the most significant first.

    This is the method of J. Skilling, "Programming the Hilbert curve" (2004).
    """
    if not coordinates:
        return []
    bits = min(max(_WORD_BITS // len(coordinates), 8), 30)
    cells = [(column * 2**bits).clip(0, 2**bits - 1).astype(np.uint32) for column in coordinates]
    words: list[NDArray[np.uint64]] = []
    parity, written = np.zeros_like(cells[0]), 0
    for level in reversed(range(bits)):
        finer = np.uint32(2**level - 1)
        for axis in cells:
            upper = (axis >> level) & 1
            # Cells are visited in Gray-code order, which a running parity decodes.
            parity ^= upper
            if written % _WORD_BITS == 0:
                words.append(np.zeros(len(axis), np.uint64))
            words[-1] <<= 1
            words[-1] |= parity
            written += 1
            # Mirror or turn the finer levels, so that the curve enters where it last left.
            mirrored = upper * finer
            swapped = (cells[0] ^ axis) & (finer ^ mirrored)
            cells[0] ^= mirrored | swapped
            axis ^= swapped
    return words
