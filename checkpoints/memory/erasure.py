"""Reed-Solomon over GF(256) with a Cauchy matrix, computed by Intel's ISA-L."""

import ctypes
import ctypes.util
import importlib.util
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from ..state.arrays import Bytes

MOST_NODES = 128


@cache
def library() -> ctypes.CDLL:
    # pyeclib's wheel bundles ISA-L. Its own interface copies, and holds the GIL.
    spec = importlib.util.find_spec("pyeclib")
    bundled = list(Path(spec.origin or "").parents[1].glob("pyeclib.libs/libisal*")) if spec else []
    path = str(bundled[0]) if bundled else ctypes.util.find_library("isal")
    if path is None:
        raise ImportError(
            "Parity needs Intel's ISA-L library. Install the pyeclib wheel, or pass parity=0."
        )
    isal = ctypes.CDLL(path)
    isal.gf_inv.restype = ctypes.c_ubyte
    return isal


@cache
def parity_row(index: int, data_chunks: int) -> bytes:
    """The weights of the data chunks in parity chunk `index`."""
    return bytes(library().gf_inv((MOST_NODES + index) ^ j) for j in range(data_chunks))


@cache
def recovery_row(wanted: int, survivors: tuple[int, ...]) -> bytes:
    """The weights of `survivors` in data chunk `wanted`. Parity is numbered after the data."""
    count = len(survivors)
    rows = [
        bytes(j == chunk for j in range(count))
        if chunk < count
        else parity_row(chunk - count, count)
        for chunk in survivors
    ]
    matrix = ctypes.create_string_buffer(b"".join(rows))
    inverse = ctypes.create_string_buffer(count * count)
    if library().gf_invert_matrix(matrix, inverse, count):
        raise ArithmeticError(f"Chunks {survivors} do not determine a stripe.")
    return inverse.raw[wanted * count : (wanted + 1) * count]


@cache
def _tables(weights: bytes) -> ctypes.Array[ctypes.c_char]:
    tables = ctypes.create_string_buffer(32 * len(weights))
    library().ec_init_tables(len(weights), 1, weights, tables)
    return tables


def combine(weights: bytes, chunks: Sequence[Bytes], out: Bytes) -> None:
    """Set `out` to the weighted sum of contiguous `chunks` of its length."""
    sources = np.array([chunk.ctypes.data for chunk in chunks], np.uintp)
    targets = np.array([out.ctypes.data], np.uintp)
    library().ec_encode_data(
        len(out), len(chunks), 1, _tables(weights), sources.ctypes, targets.ctypes
    )
