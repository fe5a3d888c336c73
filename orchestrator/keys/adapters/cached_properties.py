"""Leaves out of a key the `cached_property` values that follow from the rest of their object.

A cached value may also have been assigned, be out of date, or come from a file or a generator. So
it is left out only if its code merely computes, and gives the same value again.
"""

import copy
import re
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from types import FunctionType, ModuleType
from typing import Any

from ranktide.common.introspection import closure_of, names_in

from ..user_modules import is_users

_MOST_REMEMBERED = 4096
# Names by which code reads or changes the world, or draws random numbers.
_EFFECTS = re.compile(
    r"open|read|load|file|txt|memmap|dataset|glob|dir$|^l?stat$|exists|environ|getenv|import"
    r"|system|subprocess|^run$|exec|eval|request|connect|write|save|print|input|logg|time|^now$"
    r"|today|uuid|rand|rng|rvs|sampl|shuffle|choice|normal|uniform|integers|permut|^next$|^pop",
    re.IGNORECASE,
)
_redundant_names: dict[tuple[type, object], list[str]] = {}


def without_cached(value: Any, state: Any, describe: Callable[[Any], object]) -> Any:
    """The state without its redundant cached values. `describe` is equal for equal values."""
    kind: type = type(value)
    properties = _properties_of(kind)
    if not properties or type(state) is not dict:
        return state
    if type(inner := state.get("__dict__")) is dict:  # pydantic's
        return state | {"__dict__": without_cached(value, inner, describe) or {}}
    held = [
        name
        for name in state
        if name in properties and not any(callable(state.get(other)) for other in properties[name])
    ]
    if not held:
        return state
    key = kind, describe(value)
    if (redundant := _redundant_names.get(key)) is None:
        if len(_redundant_names) >= _MOST_REMEMBERED:
            _redundant_names.clear()
        redundant = []
        for name in reversed(held):  # of two that follow from each other, the earlier stays
            if _recomputes_equal(value, name, redundant, describe):
                redundant.append(name)
        _redundant_names[key] = redundant
    return {name: item for name, item in state.items() if name not in redundant} or None


def _recomputes_equal(
    value: Any, name: str, absent: list[str], describe: Callable[[Any], object]
) -> bool:
    try:
        blank = copy.copy(value)
        if blank is value:
            return False
        for other in absent:
            del vars(blank)[other]
        held = vars(blank).pop(name)
        return describe(getattr(blank, name)) == describe(held)
    except Exception:  # the user's code needs what has since gone
        return False


@lru_cache(maxsize=1024)
def _properties_of(kind: type) -> dict[str, set[str]]:
    """The user's cached properties that only compute, each with the names that it uses."""
    members = {name: m for base in reversed(kind.__mro__) for name, m in vars(base).items()}
    found = {}
    for name, member in members.items():
        function = member.func if isinstance(member, cached_property) else None
        if isinstance(function, FunctionType) and is_users(function.__module__):
            names = _names_reached(function, members)
            if not any(map(_EFFECTS.search, names)):
                found[name] = names
    return found


def _names_reached(root: FunctionType, members: dict[str, Any]) -> set[str]:
    functions, reached = [root], set[str]()
    for function in functions:  # it grows as we go
        names = names_in(function.__code__)
        reached |= names
        known = [function.__globals__.get(name) for name in names]
        known += closure_of(function).values()
        modules = (one for one in known if isinstance(one, ModuleType) and is_users(one.__name__))
        for namespace in (members, *map(vars, modules)):
            known += [namespace.get(name) for name in names]
        functions += {inner for one in known for inner in _functions_of(one)} - {*functions}
    return reached


def _functions_of(thing: Any) -> Iterator[FunctionType]:
    """The user's functions that may run when `thing` is used."""
    parts = vars(thing).values() if isinstance(thing, type) else [thing]
    for part in parts:
        inner = (getattr(part, name, None) for name in ("fget", "func", "__wrapped__"))
        for one in (part, *inner):
            if isinstance(one, FunctionType) and is_users(one.__module__):
                yield one
