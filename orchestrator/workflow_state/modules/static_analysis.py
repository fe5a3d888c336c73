"""Finds, by reading code, the globals that may not be what a fresh import would make them.

That is needed where watching cannot tell: for what ran before Ranktide was imported, and for what
a module computed at its import from a module that the workflow had changed.
"""

import ast
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType, NoneType
from typing import NamedTuple

from ranktide.workers.workflow_state.variable_paths import VariablePath

from ..script import Chain, Mention, bound_by, mentions_in, place_of, script

_PER_PROCESS = re.compile(
    r"(mpi4py|socket|platform|time|datetime|uuid|tempfile|os\.(getpid|environ|getenv|uname)"
    r"|torch\.(cuda|distributed|accelerator)|jax\.(local_)?devices)\b"
)
_IMMUTABLE = (NoneType, int, float, complex, str, bytes, type, FunctionType, ModuleType)


def possibly_changed(
    trees: dict[str, ast.Module], so_far: Iterable[Mention]
) -> dict[str, set[str]]:
    """The names in each module that the script so far, or the other imports, may have changed."""
    mentions = list(so_far)
    for name, tree in trees.items():
        aliases = _aliases(tree, name)
        for statement in tree.body:
            found = mentions_in(statement, aliases, _package(name))
            acts = isinstance(statement, ast.Expr) or hasattr(statement, "decorator_list")
            mentions += (m for m in found if not m.in_function and (m.assigns or acts))
    names: dict[str, set[str]] = {module: set() for module in trees}
    if _note(mentions, trees, names):  # any function of theirs may have run
        for module, tree in trees.items():
            names[module].update(written_by_functions(tree, module))
            _note(_writes_to_others(tree, module), trees, names)
    return names


def _note(
    mentions: Iterable[Mention], trees: dict[str, ast.Module], names: dict[str, set[str]]
) -> bool:
    """Add to `names` what the mentions may change, and tell whether they may run code."""
    calls = False
    for mention in mentions:
        place = mention.place()
        if place is None or place.module not in trees:
            continue
        namespace = vars(sys.modules[place.module])
        if not place.steps or place.steps[0] == "__dict__":  # as in setattr(config, name, value)
            names[place.module].update(_any_of(place.module, trees[place.module]))
            continue
        value = namespace.get(first := str(place.steps[0]))
        mutable = _is_mutable(value)
        if mention.assigns or mutable:
            names[place.module].add(first)
        calls = calls or (not mention.assigns and (callable(value) or mutable))
    return calls


class _Statement(NamedTuple):
    defines: list[str]
    reads: set[str]  # names in its own module
    mentions: set[Chain]  # of other modules


class Outline:
    """What each of a module's globals is made from."""

    def __init__(self, tree: ast.Module, module: str) -> None:
        aliases = _aliases(tree, module)
        self._statements = [
            _Statement([name], set(), {chain}) for name, chain in aliases.items() if chain[1:]
        ]
        self.always_imported: dict[str, Chain] = {}
        for statement in tree.body:
            if isinstance(statement, ast.ImportFrom):
                self.always_imported.update(bound_by(statement, _package(module)))
            chains = {one.chain for one in mentions_in(statement, aliases, _package(module))}
            reads = set(_names(statement, ast.Load))
            self._statements.append(_Statement(_defined_by(statement), reads, chains))

    def depending(
        self, picks: Callable[[VariablePath], bool], names: Iterable[str] = ()
    ) -> set[str]:
        """`names`, and those whose definitions use them, or what `picks` picks in other modules."""
        found, pending = set(names), []
        for statement in self._statements:
            places = filter(None, map(place_of, statement.mentions))
            if any(picks(place) for place in places if place.steps or statement.reads):
                found.update(statement.defines)
            else:
                pending.append(statement)
        while ready := [one for one in pending if not found.isdisjoint(one.reads)]:
            pending = [one for one in pending if found.isdisjoint(one.reads)]
            found.update(*(one.defines for one in ready))
        return found


def imported_modules(tree: ast.Module, module: str) -> set[str]:
    places = map(place_of, _aliases(tree, module).values())
    return {place.module for place in places if place}


def _defined_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    imported = (one.asname or one.name for one in ast.walk(statement) if isinstance(one, ast.alias))
    return [*_names(statement, ast.Store), *_changed_in_place(statement), *imported]


def _any_of(module: str, tree: ast.Module) -> set[str]:
    """What code could mean that sets names which it computes: not a rank, a device or a time."""
    own = Outline(tree, module).depending(lambda place: bool(_PER_PROCESS.match(str(place))))
    return vars(sys.modules[module]).keys() - (own - script().words)


def _aliases(tree: ast.Module, module: str) -> dict[str, Chain]:
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom))
    return {name: chain for node in imports for name, chain in bound_by(node, _package(module))}


def _package(module: str) -> str:
    return getattr(sys.modules.get(module), "__package__", None) or ""


def _is_mutable(value: object) -> bool:
    return not issubclass(type(value), _IMMUTABLE)


def _writes_to_others(tree: ast.Module, module: str) -> Iterator[Mention]:
    """Mere reads are left out, or a device that a function names would be the workflow's."""
    aliases = _aliases(tree, module)
    yield from (one for one in mentions_in(tree, aliases, _package(module)) if one.assigns)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and (target := _target_of(node)):
            for one in mentions_in(target, aliases, _package(module)):
                # `config.setup()` is no way to write to any global of `config`.
                if (place := one.place()) and (place.steps or not _is_method_call(node, target)):
                    yield one


def _is_method_call(statement: ast.Expr, target: ast.expr) -> bool:
    return getattr(getattr(statement.value, "func", None), "value", None) is target


def _target_of(node: ast.AST) -> ast.expr | None:
    """`X` in `X.y = 1`, `X[0] = 1`, `X.update(...)`, `vars(X).update(...)` or `setattr(X, ...)`."""
    match node:
        case (
            ast.Attribute(target, ctx=ast.Store())
            | ast.Subscript(target, ctx=ast.Store())
            | ast.Expr(ast.Call(ast.Name("setattr"), [target, *_]))
            | ast.Expr(ast.Call(ast.Attribute(ast.Call(ast.Name("vars"), [target]))))
            | ast.Expr(ast.Call(ast.Attribute(target)))
        ):
            return target
    return None


def written_by_functions(tree: ast.Module, module: str) -> frozenset[str]:
    """The variables that the functions in `tree` visibly rebind, or may change in place."""
    names: set[str] = set()
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        if "globals" in _names(function, ast.Load):
            names |= _any_of(module, tree)
        names.update(*(node.names for node in ast.walk(function) if isinstance(node, ast.Global)))
        names.update(_changed_in_place(function))
    return frozenset(names)


def _changed_in_place(tree: ast.AST) -> Iterator[str]:
    for root in map(_target_of, ast.walk(tree)):
        while isinstance(root, ast.Attribute | ast.Subscript):
            root = root.value
        if isinstance(root, ast.Name):
            yield root.id


def _names(tree: ast.AST, use: type) -> list[str]:
    return [n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, use)]
