"""The codecs for float32 values that travel between nodes. The numpy forms define them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..acceleration import available, native

_BLOCK = 256
_LARGEST_CODE, _INFINITY_CODE, _NAN_CODE = 126, 127, -128
# Any larger, and the largest code times its scale could round to infinity.
_LARGEST_PEAK = np.float32(3.4e38)


@dataclass(frozen=True)
class Codec:
    """bfloat16, or int8: a float32 scale for each block of 256, then a code for each value."""

    int8: bool
    accelerated: bool = available

    def message_for(self, count: int) -> NDArray[np.uint8]:
        return np.empty(4 * _blocks(count) + count if self.int8 else 2 * count, np.uint8)

    def encode(self, values: NDArray[Any], residual: NDArray[Any] | None) -> NDArray[np.uint8]:
        """A residual is added to the values first, and then receives what was lost."""
        message = self.message_for(len(values))
        if residual is not None and _peak(residual) > _peak(values):
            residual[...] = 0  # It is left from a spike, and would drown these values.
        if self.accelerated:
            native.encode(self.int8, values, residual, message)
            return message
        with np.errstate(all="ignore"):
            wanted = values if residual is None else values + residual
            (_encode_int8 if self.int8 else _encode_bf16)(wanted, message)
            if residual is not None:
                self.decode(message, residual)
                # One overflow must not poison every later step.
                residual[...] = np.nan_to_num(wanted - residual, nan=0, posinf=0, neginf=0)
        return message

    def decode(self, message: NDArray[np.uint8], out: NDArray[Any], add: bool = False) -> None:
        if self.accelerated:
            return native.decode(self.int8, message, out, add)
        with np.errstate(all="ignore"):
            if self.int8:
                values = _decode_int8(message, len(out))
            else:
                values = (message.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
            out[...] = out + values if add else values


CODECS = {"bf16": Codec(int8=False), "int8": Codec(int8=True)}


def _peak(values: NDArray[Any]) -> float:
    return max(float(values.max(initial=0)), -float(values.min(initial=0)))


def _blocks(count: int) -> int:
    return -(-count // _BLOCK)


def _encode_bf16(values: NDArray[Any], message: NDArray[np.uint8]) -> None:
    import ml_dtypes

    message.view(ml_dtypes.bfloat16)[...] = values


def _encode_int8(values: NDArray[Any], message: NDArray[np.uint8]) -> None:
    blocks = _blocks(len(values))
    padded = np.pad(values, (0, blocks * _BLOCK - len(values))).reshape(blocks, _BLOCK)
    finite = np.isfinite(padded)
    peaks = np.abs(padded).max(axis=1, where=finite, initial=0)
    scales = np.minimum(peaks, _LARGEST_PEAK) / np.float32(_LARGEST_CODE)
    steps = np.where(scales > 0, scales, np.float32(1))
    codes = np.rint(padded / steps[:, None]).clip(-_LARGEST_CODE, _LARGEST_CODE)
    codes[~finite] = np.copysign(_INFINITY_CODE, padded[~finite])
    codes[np.isnan(padded)] = _NAN_CODE
    message[: 4 * blocks].view(np.float32)[...] = scales
    message[4 * blocks :].view(np.int8)[...] = codes.reshape(-1)[: len(values)]


def _decode_int8(message: NDArray[np.uint8], count: int) -> NDArray[Any]:
    scales = message[: 4 * _blocks(count)].view(np.float32)
    codes = message[4 * _blocks(count) :].view(np.int8)
    values: NDArray[Any] = codes * scales.repeat(_BLOCK)[:count]
    for code, value in ((_INFINITY_CODE, np.inf), (-_INFINITY_CODE, -np.inf), (_NAN_CODE, np.nan)):
        values[codes == code] = value
    return values
