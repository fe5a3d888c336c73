"""Translates between the names in today's source and those in stored data."""

import pkgutil
import sys
from collections.abc import Iterable
from functools import lru_cache
from types import FunctionType
from typing import Any, NamedTuple

from .table import ROWS, NameRow

PREFIX = "ranktide."


class Name(NamedTuple):
    module: str
    qualname: str

    def __str__(self) -> str:
        return f"{self.module}:{self.qualname}"


class TableEntry:
    """A row of the table, parsed. Its dicts go from stored names to today's."""

    def __init__(self, row: NameRow) -> None:
        self.stored = Name(*f"{PREFIX}{row.stored}".split(":"))
        self.current = Name(*f"{PREFIX}{row.at or row.stored}".split(":"))
        self.attributes = _pairs(row.attributes.split())
        self.methods = _pairs(row.methods.split())
        self.code = row.code
        self.renames_attributes = any(old != new for old, new in self.attributes.items())


def _pairs(words: Iterable[str]) -> dict[str, str]:
    # Interned as real attributes' names are, since pickle's bytes show which strings are shared.
    return {sys.intern(word.partition("=")[0]): word.rpartition("=")[2] for word in words}


ENTRIES = [TableEntry(row) for row in ROWS]
_BY_STORED = {entry.stored: entry for entry in ENTRIES}
_BY_CURRENT: dict[tuple[str, str], TableEntry] = {entry.current: entry for entry in ENTRIES}


def stored_name(thing: Any) -> Name | None:
    """The stored name of a class, a function or a method. None if the table does not have it."""
    module = getattr(thing, "__module__", None)
    if not isinstance(module, str) or not module.startswith(PREFIX):
        return None
    if isinstance(thing, FunctionType) and thing.__globals__.get("__name__") != module:
        return None  # `functools.wraps` lent it the name
    owner, dot, member = getattr(thing, "__qualname__", "").partition(".")
    entry = _BY_CURRENT.get((module, owner))
    if entry is None or "<" in member:
        return None
    member = next((old for old, new in entry.methods.items() if new == member), member)
    return Name(entry.stored.module, entry.stored.qualname + dot + member)


def current_name(module: str, qualname: str) -> Name:
    """Where to find what stored data calls so. Names that are not in the table stay as they are."""
    owner, dot, member = qualname.partition(".")
    entry = _BY_STORED.get(Name(module, owner))
    if entry is None:
        return Name(module, qualname)
    member = entry.methods.get(member, member)
    return Name(entry.current.module, entry.current.qualname + dot + member)


def find(stored: str) -> Any:
    """The thing that stored data calls "module:qualname"."""
    return pkgutil.resolve_name(str(current_name(*stored.split(":"))))


def stored_code(function: Any) -> bytes | None:
    """What stands for the code of a task of ours, so that it can be edited."""
    entry = _BY_STORED.get(name) if (name := stored_name(function)) else None
    if entry is None or entry.code is None:
        return None
    return bytes.fromhex(entry.code[max(v for v in entry.code if v <= sys.version_info[:2])])


@lru_cache(maxsize=1024)
def entry_with_attributes(kind: type) -> TableEntry | None:
    """The entry that lists the attributes of this class, or of the class of ours behind it."""
    for base in kind.__mro__:
        if (entry := _BY_CURRENT.get((base.__module__, base.__qualname__))) and entry.attributes:
            return entry
    return None


def stored_reduction(kind: type, entry: TableEntry, reduction: Any) -> Any:
    """What `__reduce_ex__` gave for an instance of `kind`, with its attributes as stored."""
    if isinstance(reduction, str) or len(reduction) < 3:
        return reduction
    return (*reduction[:2], _stored_state(kind, entry, reduction[2]), *reduction[3:])


def _stored_state(kind: type, entry: TableEntry, state: Any) -> Any:
    if type(state) is tuple:  # its dict and its slots
        return tuple(_stored_state(kind, entry, part) for part in state)
    if type(state) is not dict:
        return state
    listed = {new: old for old, new in entry.attributes.items() if new in state}
    in_order = iter(listed.items())
    stored = {}
    for name, value in state.items():
        if name in listed:
            new, old = next(in_order)
            stored[old] = state[new]
        elif kind.__module__ != entry.current.module or not _is_default(kind, name, value):
            stored[name] = value
    return stored


def _is_default(kind: type, name: str, value: Any) -> bool:
    if name.startswith("__") or not hasattr(kind, name):
        return False
    default = getattr(kind, name)
    return type(default) is type(value) and bool(default == value)


def current_state(entry: TableEntry, state: Any) -> Any:
    """The reverse of what `stored_reduction` does to a state."""
    if type(state) is tuple:
        return tuple(current_state(entry, part) for part in state)
    if type(state) is not dict:
        return state
    return {entry.attributes.get(name, name): value for name, value in state.items()}
