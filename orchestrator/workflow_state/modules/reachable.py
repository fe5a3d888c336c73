"""Lists the variables of the user's modules that some code may read."""

import ast
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ranktide.orchestrator.keys.bytecode import analyse, nested
from ranktide.orchestrator.keys.fingerprint import Fingerprint
from ranktide.orchestrator.keys.user_modules import is_users
from ranktide.workers.workflow_state.variable_paths import VariablePath, read

from .baselines import Baseline, Owner, baseline_of, owner_of

_BY_COMPUTED_NAME = {"getattr", "vars", "globals", "eval", "exec", "__dict__", "attrgetter"}


class Variable(NamedTuple):
    baseline: Baseline
    owner: Owner
    name: str
    keyed: bool  # whether the fingerprint's digest covers its value

    @property
    def place(self) -> VariablePath:
        return self.owner.place.then(self.name)

    def value(self) -> Any:
        return read(self.owner.target, self.name)


def variables_reached(fingerprint: Fingerprint) -> list[Variable]:
    """Missing ones are listed too, since the workflow may have deleted them."""
    found: dict[VariablePath, Variable] = {}
    for function in fingerprint.functions:
        for chain in analyse(function.__code__).lookups:
            found.update((one.place, one) for one in _along(function.__globals__, chain))
    for code in fingerprint.code:
        if is_users(getattr(code, "__module__", None)):
            baseline_of(code.__module__)
        cells = code.__closure__ or () if isinstance(code, FunctionType) else ()
        for target in () if isinstance(code, ModuleType) else (code, *cells):
            if known := owner_of(target):
                found.update((one.place, one) for one in _all_of(*known, keyed=True))
    for variable in _in_whole_modules(fingerprint):
        found.setdefault(variable.place, variable)
    return list(found.values())


def _along(namespace: dict[str, Any], chain: tuple[str, ...]) -> Iterator[Variable]:
    package = str(namespace.get("__name__")).partition(".")[0]
    for name in chain:
        baseline = baseline_of(str(namespace.get("__name__")))
        if baseline and vars(baseline.module) is namespace:
            yield Variable(baseline, baseline.owners[id(baseline.module)], name, keyed=True)
        value = namespace.get(name)
        if not isinstance(value, ModuleType):
            return
        is_folder = not hasattr(value, "__file__") or value.__file__ is None
        if not (is_folder or is_users(value.__name__) or value.__name__.split(".")[0] == package):
            return
        namespace = vars(value)


def _all_of(baseline: Baseline, owner: Owner, keyed: bool) -> Iterator[Variable]:
    names = owner.originals.keys() | owner.variables().keys()
    if not owner.place.steps:
        names |= baseline.doubtful
    # A fingerprint that was made before an attribute was added does not have it.
    return (Variable(baseline, owner, n, keyed and n in owner.originals) for n in sorted(names))


def _in_whole_modules(fingerprint: Fingerprint) -> Iterator[Variable]:
    """Of a module that is imported in a function, only what some code there names."""
    modules = (name for name in fingerprint.whole_modules if name in sys.modules)
    baselines = [baseline for name in modules if (baseline := baseline_of(name))]
    if not baselines:
        return
    words = {word for baseline in baselines for word in _words_in_functions(baseline.tree)}
    for function in fingerprint.functions:
        words.update(word for code in nested(function.__code__) for word in code.co_names)
    for baseline in baselines:
        passed_around = any(code is baseline.module for code in fingerprint.code)
        everything = passed_around or not words.isdisjoint(_BY_COMPUTED_NAME)
        for owner in baseline.owners.values():
            for variable in _all_of(baseline, owner, keyed=False):
                top, *_ = variable.place.steps
                if everything or top in words:
                    keyed = (baseline.name, top) in fingerprint.module_globals
                    yield variable._replace(keyed=keyed and not owner.place.steps)


def _words_in_functions(tree: ast.Module) -> Iterator[str]:
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef | ast.Lambda | ast.ClassDef):
            for node in ast.walk(function):
                match node:
                    case ast.Name(word) | ast.Attribute(attr=word) | ast.alias(word):
                        yield word
