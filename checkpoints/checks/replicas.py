"""Compares ranks' `Replicated` values by content, since equal values may pickle differently."""

import re
from collections import deque
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from ranktide.common.optional import is_tensor

from ..state import arrays, plain
from ..state.description import digest
from ..state.inventory import is_module, is_stateful

_STATISTIC = re.compile(r"(?<![^/._])(running|mean|var|variance|std|tracked)(_[^/.]*)?$")


def names_statistic(name: str) -> bool:
    return bool(_STATISTIC.search(name))


def fingerprint(value: Any) -> str:
    """A hash of a value's content. Each object is described once, since they may form cycles."""
    pending: list[Any] = []
    top, seen, descriptions = _describe(value, pending), {}, []
    while pending:
        if id(one := pending.pop()) not in seen:
            seen[id(one)] = one
            descriptions.append(_describe(_parts(one), pending))
    return _short(repr([top, *sorted(descriptions)]))


def _describe(value: Any, objects: list[Any], inside: tuple[int, ...] = ()) -> str:
    """Describe a value as text. Objects within it are only named, and are added to `objects`."""
    if id(value) in inside:
        return ""
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        value = value.tolist()
    if isinstance(value, dict | list | tuple | deque | set | frozenset):
        items: Any = value
        if isinstance(value, dict):
            items = [item for item in value.items() if not names_statistic(str(item[0]))]
        parts = [_describe(item, objects, (*inside, id(value))) for item in items]
        return _short(repr(sorted(parts) if isinstance(value, dict | set | frozenset) else parts))
    if plain.is_plain(value):
        return repr(value)
    if arrays.is_array(value):
        if is_tensor(value):
            value = value.detach().to_dense().cpu().resolve_conj().resolve_neg()
        return hex(digest(np.ascontiguousarray(arrays.raw(value)).reshape(-1).view(np.uint8)))
    if kind := plain.generator_kind(value):
        # Every scipy distribution holds the global generator, of which each rank has its own.
        is_global = value is np.random.mtrand._rand
        return "" if is_global else _short(plain.encode_generator(kind, value).state)
    objects.append(value)
    return type(value).__qualname__


def _parts(value: Any) -> list[Any]:
    if is_module(value):
        return list(value.parameters())
    if is_stateful(value) or isinstance(value, type | ModuleType | FunctionType):
        return []
    try:
        recipe = value.__reduce_ex__(4)
    except TypeError:  # only cloudpickle can store it
        return []
    if isinstance(recipe, str):
        return [recipe]
    return [list(part) if isinstance(part, Iterator) else part for part in recipe[1:]]


def _short(text: str) -> str:
    return hex(digest(text.encode()))
