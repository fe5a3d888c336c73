"""Digests an array or a tensor by its elements, however they lie in memory."""

import sys
from typing import Any

from xxhash import xxh3_128

_EXTENDED_BITS, _EXTENDED_BYTES = 63, 10  # x86's long double


def is_array(kind: type) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and kind in (numpy.ndarray, numpy.memmap)


def digest_elements(array: Any) -> str:
    numpy = sys.modules["numpy"]
    flat = numpy.ascontiguousarray(array).reshape(-1).view("u1")
    if array.dtype.char in "gG" and (info := numpy.finfo(array.dtype)).nmant == _EXTENDED_BITS:
        flat = flat.reshape(-1, info.dtype.itemsize).copy()
        flat[:, _EXTENDED_BYTES:] = 0  # padding, which is arbitrary
    return xxh3_128(flat).hexdigest()


def describe_tensor(value: Any) -> tuple[Any, ...] | None:
    """What stands for a dense tensor, whose pickle holds a memory address. Otherwise None."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(value, torch.Tensor) and value.layout == torch.strided):
        return None
    dense = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
    data = dense.reshape(-1).view(torch.uint8).numpy() if dense.numel() else None
    return type(value), str(value.dtype), tuple(value.shape), value.requires_grad, data
