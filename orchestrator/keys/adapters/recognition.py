"""Recognises a library's classes and functions."""

import os
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeVar

from ..user_modules import is_users

P = ParamSpec("P")
T = TypeVar("T")

UNREADABLE = os.urandom(16)
"""Stands for options that could not be read. It differs in each start, so no result is reused."""


def on_failure(fallback: Any) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorates an adapter that reads private attributes, which another version may lack."""

    def decorate(adapter: Callable[P, T]) -> Callable[P, T]:
        @wraps(adapter)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> Any:
            try:
                return adapter(*args, **kwargs)
            except Exception:
                return fallback

        return guarded

    return decorate


def package_of(thing: Any) -> str:
    return str(thing.__module__).partition(".")[0]


def by_class(table: Mapping[str, T]) -> Callable[[type], T | None]:
    """Looks up a class or its nearest base as "package.Class", since inner modules often move."""

    @lru_cache(maxsize=1024)
    def look_up(kind: type) -> T | None:
        names = (f"{package_of(base)}.{base.__name__}" for base in kind.__mro__)
        return next((table[name] for name in names if name in table), None)

    return look_up


def is_librarys_own(thing: Any) -> bool:
    """Whether a library exports `thing` under its own name. If not, it was made for the user."""
    module = getattr(thing, "__module__", None)
    if not isinstance(module, str) or is_users(module):
        return False
    found = sys.modules.get(module)
    for name in str(getattr(thing, "__qualname__", "")).split("."):
        found = getattr(found, name, None)
    return found is thing or getattr(found, "__func__", None) is thing
