"""Names the script's functions and classes in a process that has only copies of them.

Their own names will not do. A worker's `__main__` is not the script, and it may hold several copies
of one function, each with its own globals.
"""

import functools
import itertools
import os
from collections.abc import Callable
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

by_token: WeakValueDictionary[bytes, Any] = WeakValueDictionary()
"""The copies that this process has loaded."""
token_of: WeakKeyDictionary[Any, bytes] = WeakKeyDictionary()
_Cached = type(functools.cache(abs))
_CODE = (FunctionType, type, _Cached)
_numbers = itertools.count()
_prefix = os.urandom(8)


def is_of_script(value: Any) -> bool:
    return isinstance(value, _CODE) and value.__module__ == "__main__"


def reduce_cached(value: Any) -> Any:
    """Reduces a script's function under `functools.cache`, which pickle would only name."""
    if type(value) is not _Cached or value.__module__ != "__main__":
        return None
    return _cache, (value.__wrapped__, value.cache_parameters())


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    cached = functools.lru_cache(**parameters)(function)
    cached.__module__ = "__main__"  # a function that calls itself is not yet whole
    return cached


def with_token(value: Any, reduction: Any) -> Any:
    """Extend a reduction, so that loading the script's code also registers it under a token."""
    if type(reduction) is not tuple or not is_of_script(value):
        return reduction
    token = _prefix + os.getpid().to_bytes(4) + next(_numbers).to_bytes(6)
    if isinstance(value, type):  # all copies of a class load as one
        token = token_of.setdefault(value, token)
    return load_with_token, (token, *reduction[:2]), *reduction[2:]


def load_with_token(token: bytes, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    value = by_token[token] = make(*arguments)
    token_of[value] = token
    return value
