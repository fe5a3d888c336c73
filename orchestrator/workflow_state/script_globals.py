"""Finds the script's globals that a task writes to, and that each call must therefore get anew."""

import ast
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cache
from types import FunctionType, ModuleType, NoneType
from typing import Any

from ..keys.bytecode import analyse, nested
from ..keys.fingerprint import Fingerprint
from .script import script

_MUTATORS = {"add", "append", "clear", "discard", "extend", "fill", "insert", "remove", "reverse"}
_MUTATORS |= {"sort", "update"}  # where the result is used, as of a tensor's `add`, they copy
_MUTATORS_WITH_RESULT = {"pop", "popitem", "popleft", "setdefault"}


def script_functions(fingerprint: Fingerprint) -> list[FunctionType]:
    return [one for one in fingerprint.functions if one.__globals__.get("__name__") == "__main__"]


def written_globals(functions: list[FunctionType]) -> dict[str, Any]:
    """Empty ones are left out. They are caches, which a worker fills once for all its calls."""
    names = {code.co_name for one in functions for code in nested(one.__code__)}
    writes = (pair for tree in script().trees for pair in _writes(tree))
    written = {variable for function, variable in writes if function in names}
    read = {
        chain[0]: one.__globals__.get(chain[0])
        for one in functions
        for chain in analyse(one.__code__).lookups
    }
    return {name: read[name] for name in sorted(written & read.keys()) if not _is_empty(read[name])}


@cache
def _writes(tree: ast.Module) -> set[tuple[str, str]]:
    """The names of functions, each with that of a variable which it rebinds or changes in place."""
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return {(function.name, name) for function in functions for name in _written_in(function)}


def _written_in(function: ast.FunctionDef) -> Iterator[str]:
    for node in ast.walk(function):
        match node:
            case ast.Global(names):
                yield from names
            case ast.Attribute() | ast.Subscript() if not isinstance(node.ctx, ast.Load):
                yield from _root_of(node)
            case ast.Expr(ast.Call(ast.Attribute(target, method))) if method in _MUTATORS:
                yield from _root_of(target)
            case ast.Call(ast.Attribute(target, method)) if method in _MUTATORS_WITH_RESULT:
                yield from _root_of(target)
            case ast.Call(ast.Name("setattr"), [target, *_]):
                yield from _root_of(target)


def _root_of(node: ast.expr) -> Iterator[str]:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    if isinstance(node, ast.Name):
        yield node.id


def _is_empty(value: Any, depth: int = 3) -> bool:
    """As `None`, `0`, `{}` and `{"model": None}` are. Modules and code go by other rules."""
    if isinstance(value, NoneType | int | float | str):
        return not value
    if isinstance(value, ModuleType | FunctionType | type):
        return True
    if isinstance(value, Mapping):
        parts: Any = value.values()
    elif isinstance(value, list | tuple | set | deque):
        parts = value
    elif not (parts := getattr(value, "__dict__", {}).values()):
        return False
    return depth > 0 and all(_is_empty(part, depth - 1) for part in parts)
