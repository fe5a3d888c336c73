"""Finds seeded generators that the user's modules make at import, by reading their source.

A module that a task imports for itself may never be loaded in the workflow.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ..keys.module_settings import variables_in, words_in

_MAKERS = frozenset(
    {"Random", "default_rng", "RandomState", "SeedSequence", "Generator"}
    | {"MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"}
)
_ENGINES = frozenset({"Sobol", "Halton", "LatinHypercube"})
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class MadeAtImport(NamedTuple):
    """Like `HeldGenerator`, for a generator that each worker makes by importing a module."""

    name: str
    kind: str = "made from the same seed in every worker"

    @property
    def identity(self) -> str:
        return self.name

    def is_remade_by_holder(self) -> bool:
        return False

    def fresh_seed(self) -> None:
        return None


def made_at_import(modules: Mapping[str, str], names: Iterable[str]) -> Iterator[MadeAtImport]:
    """The generators that code using `names` can get to. `modules` gives each module's file."""
    statements = [
        (module, statement)
        for module, path in modules.items()
        if path.endswith(".py")
        for statement in _top_level(ast.parse(Path(path).read_bytes(), path).body)
    ]
    binders: defaultdict[str, list[ast.stmt]] = defaultdict(list)
    for _, statement in statements:
        for name in _bound_by(statement):
            binders[name].append(statement)
    used, pending = set(), list(names)
    while pending:
        if (name := pending.pop()) not in used:
            used.add(name)
            pending += (other for statement in binders[name] for other in words_in(statement))
    # Calling one of these gives a generator, or an object that holds one.
    holders = {
        statement.name
        for _, statement in statements
        if isinstance(statement, _DEFINITIONS) and any(map(_keeps_generator, ast.walk(statement)))
    }
    for module, statement in statements:
        if isinstance(statement, ast.ClassDef):
            prefix, body = f"{module}.{statement.name}", statement.body
        else:
            prefix, body = module, [statement]
        for part in body:
            if isinstance(part, ast.Assign | ast.AnnAssign) and _is_generator(part.value, holders):
                for name in sorted(used.intersection(_bound_by(part))):
                    yield MadeAtImport(f"the global {prefix}.{name}")


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        if isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test):
            continue
        if isinstance(statement, ast.If | ast.Try | ast.With):
            yield from _top_level(statement.body + getattr(statement, "orelse", []))
        else:
            yield statement


def _bound_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, _DEFINITIONS):
        return [statement.name]
    if isinstance(statement, ast.ImportFrom):
        return [alias.asname for alias in statement.names if alias.asname]
    return variables_in(statement, ast.Store)


def _keeps_generator(node: ast.AST) -> bool:
    if isinstance(node, ast.Return):
        return _is_generator(node.value, set())
    return (
        isinstance(node, ast.Assign)
        and isinstance(node.targets[0], ast.Attribute)
        and _is_generator(node.value, set())
    )


def _is_generator(value: ast.expr | None, holders: set[str]) -> bool:
    """Whether the value is or holds a seeded generator, unlike `default_rng(0).random()`."""
    if isinstance(value, ast.Dict):
        return any(_is_generator(part, holders) for part in value.values)
    if isinstance(value, ast.List | ast.Tuple):
        return any(_is_generator(part, holders) for part in value.elts)
    if not isinstance(value, ast.Call):
        return False
    called = ast.unparse(value.func).rpartition(".")[2]
    arguments = [*value.args, *(keyword.value for keyword in value.keywords)]
    if called == "Generator":  # torch's has a fixed seed, and numpy's wraps a bit generator
        return all(not isinstance(a, ast.Call) or _is_generator(a, holders) for a in arguments)
    if called in _ENGINES:
        return any(keyword.arg in ("rng", "seed", "scramble") for keyword in value.keywords)
    if called == "manual_seed" and isinstance(value.func, ast.Attribute):
        return _is_generator(value.func.value, holders)
    return called in holders or (called in _MAKERS and bool(arguments))
