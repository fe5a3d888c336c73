"""Reads the code of the inner functions with which a library wraps the user's."""

import dis
import inspect
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import NamedTuple

from ranktide.common.introspection import nested


class Writes(NamedTuple):
    """How a wrapper changes its own state when it is called."""

    incremented: frozenset[str]
    stores_items: bool


def variant_of(function: FunctionType) -> int:
    """The position among inner functions of the same name, of which an option may pick one."""
    code = function.__code__
    namesakes = [one for one in _siblings(function) if one.co_qualname == code.co_qualname]
    return namesakes.index(code) if code in namesakes else 0


def writes_of_function(function: FunctionType) -> Writes:
    """The writes of a wrapper, and of the other inner functions that share its variables."""
    return _writes((function.__code__, *_siblings(function)))


def writes_of_class(kind: type) -> Writes:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return _writes(tuple(one.__code__ for one in members if isinstance(one, FunctionType)))


def _siblings(function: FunctionType) -> Iterable[CodeType]:
    path, is_inner, _ = function.__code__.co_qualname.partition(".<locals>")
    name, *attributes = path.split(".")
    maker = function.__globals__.get(name) if is_inner else None
    for attribute in attributes:
        maker = getattr(maker, attribute, None)
    code = getattr(inspect.unwrap(maker), "__code__", None) if callable(maker) else None
    return nested(code) if isinstance(code, CodeType) else ()


@lru_cache(maxsize=1024)
def _writes(codes: tuple[CodeType, ...]) -> Writes:
    listings = [list(dis.get_instructions(code)) for code in codes]
    return Writes(
        frozenset(name for listing in listings for name in _incremented(listing)),
        any(
            step.opname == "STORE_SUBSCR" or step.argval == "setdefault"
            for listing in listings
            for step in listing
        ),
    )


def _incremented(listing: list[dis.Instruction]) -> Iterator[str]:
    adds = False
    for step in listing:
        if adds and step.opname in ("STORE_DEREF", "STORE_ATTR"):
            yield step.argval
        if step.opname not in ("SWAP", "EXTENDED_ARG"):
            adds = step.opname == "BINARY_OP" and step.argrepr == "+="
