"""Lists the variables of the user's modules that some code may read."""

import ast
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ranktide.common.introspection import names_in
from ranktide.orchestrator.keys.bytecode import analyse
from ranktide.orchestrator.keys.fingerprint import Fingerprint
from ranktide.orchestrator.keys.module_settings import words_in
from ranktide.orchestrator.keys.user_modules import is_users
from ranktide.workers.workflow_state.variable_paths import VariablePath, read

from .snapshots import ModuleSnapshot, Namespace, namespace_of, snapshot_of

_BY_COMPUTED_NAME = {"getattr", "vars", "globals", "eval", "exec", "__dict__", "attrgetter"}


class Variable(NamedTuple):
    snapshot: ModuleSnapshot
    owner: Namespace
    name: str
    keyed: bool  # whether the fingerprint's digest covers its value

    @property
    def place(self) -> VariablePath:
        return self.owner.place.then(self.name)

    def value(self) -> Any:
        return read(self.owner.target, self.name)


def variables_reached(fingerprint: Fingerprint) -> list[Variable]:
    """The variables that the code may read, even missing ones, which may have been deleted."""
    found: dict[VariablePath, Variable] = {}
    for function in fingerprint.functions:
        for chain in analyse(function.__code__).lookups:
            found.update((one.place, one) for one in _along(function.__globals__, chain))
    for code in fingerprint.code:
        if is_users(getattr(code, "__module__", None)):
            snapshot_of(code.__module__)
        cells = code.__closure__ or () if isinstance(code, FunctionType) else ()
        for target in () if isinstance(code, ModuleType) else (code, *cells):
            if known := namespace_of(target):
                found.update((one.place, one) for one in _all_of(*known, keyed=True))
    for variable in _in_whole_modules(fingerprint):
        found.setdefault(variable.place, variable)
    return list(found.values())


def _along(namespace: dict[str, Any], chain: tuple[str, ...]) -> Iterator[Variable]:
    package = str(namespace.get("__name__")).partition(".")[0]
    for name in chain:
        snapshot = snapshot_of(str(namespace.get("__name__")))
        if snapshot and vars(snapshot.module) is namespace:
            yield Variable(snapshot, snapshot.namespaces[id(snapshot.module)], name, keyed=True)
        value = namespace.get(name)
        if not isinstance(value, ModuleType):
            return
        is_folder = not hasattr(value, "__file__") or value.__file__ is None
        if not (is_folder or is_users(value.__name__) or value.__name__.split(".")[0] == package):
            return
        namespace = vars(value)


def _all_of(snapshot: ModuleSnapshot, owner: Namespace, keyed: bool) -> Iterator[Variable]:
    names = owner.initial_values.keys() | owner.variables().keys()
    if not owner.place.steps:
        names |= snapshot.uncertain
    # A fingerprint that was made before an attribute was added does not have it.
    return (
        Variable(snapshot, owner, n, keyed and n in owner.initial_values) for n in sorted(names)
    )


def _in_whole_modules(fingerprint: Fingerprint) -> Iterator[Variable]:
    """The variables of modules that a function imports, as far as some code names them."""
    modules = (name for name in fingerprint.whole_modules if name in sys.modules)
    snapshots = [snapshot for name in modules if (snapshot := snapshot_of(name))]
    if not snapshots:
        return
    words = {word for snapshot in snapshots for word in _words_in_functions(snapshot.tree)}
    words.update(*(names_in(function.__code__) for function in fingerprint.functions))
    for snapshot in snapshots:
        passed_around = any(code is snapshot.module for code in fingerprint.code)
        everything = passed_around or not words.isdisjoint(_BY_COMPUTED_NAME)
        for owner in snapshot.namespaces.values():
            for variable in _all_of(snapshot, owner, keyed=False):
                top, *_ = variable.place.steps
                if everything or top in words:
                    keyed = (snapshot.name, top) in fingerprint.module_globals
                    yield variable._replace(keyed=keyed and not owner.place.steps)


def _words_in_functions(tree: ast.Module) -> Iterator[str]:
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef | ast.Lambda | ast.ClassDef):
            yield from words_in(function)
