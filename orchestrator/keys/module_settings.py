"""Finds the globals of a module that are settings: the same in every process that imports it.

Keys of format 1 hold their values, and its workers got them. Any other global, such as an MPI rank
or a device, may be meant to differ between processes.
"""

import ast
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import TypeGuard

_PURE_NAMES = frozenset(
    {"dict", "list", "tuple", "set", "frozenset", "range", "len", "min", "max", "abs", "round"}
    | {"int", "float", "complex", "bool", "str", "np", "numpy", "math", "Path", "SimpleNamespace"}
)
_IMPURE_ATTRIBUTES = ("random", "load", "from", "genfrom", "memmap", "cwd", "home", "read")


@lru_cache(maxsize=256)
def settings_in(source: bytes) -> tuple[str, ...]:
    """The names, also as `Class.name`, that are assigned once, from literals and other settings."""
    try:
        body = ast.parse(source).body
    except SyntaxError:
        return ()
    pure = set(_PURE_NAMES)
    pure.update(node.name for node in body if _is_dataclass(node))
    found = list(_assigned(body, pure))
    for node in body:
        if isinstance(node, ast.ClassDef) and not node.bases:
            found += (f"{node.name}.{name}" for name in _assigned(node.body, set(pure)))
    return tuple(name for name in found if not name.endswith("__"))


def _assigned(body: list[ast.stmt], pure: set[str]) -> Iterator[str]:
    statements = [s for s in body if not isinstance(s, ast.FunctionDef | ast.ClassDef)]
    stores = Counter(
        name for statement in statements for name in variables_in(statement, ast.Store)
    )
    for statement in statements:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and (value := statement.value):
            attributes = (node.attr for node in ast.walk(value) if isinstance(node, ast.Attribute))
            if pure.issuperset(variables_in(value, ast.Load)) and not any(
                attribute.startswith(_IMPURE_ATTRIBUTES) for attribute in attributes
            ):
                names = [name for name in variables_in(statement, ast.Store) if stores[name] == 1]
                pure.update(names)
                yield from names


def variables_in(tree: ast.AST, use: type) -> list[str]:
    return [n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, use)]


def words_in(tree: ast.AST) -> Iterator[str]:
    """The variables, attributes and imported names that appear in `tree`."""
    for node in ast.walk(tree):
        match node:
            case ast.Name(word) | ast.Attribute(attr=word) | ast.alias(word):
                yield word


def _is_dataclass(node: ast.stmt) -> TypeGuard[ast.ClassDef]:
    return isinstance(node, ast.ClassDef) and any(
        "dataclass" in ast.unparse(decorator) for decorator in node.decorator_list
    )
