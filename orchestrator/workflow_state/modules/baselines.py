"""Remembers the user's modules as their imports left them, to tell what the workflow changed."""

import ast
import sys
from functools import cached_property
from inspect import getattr_static
from pathlib import Path
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ranktide.orchestrator.keys.user_modules import is_users, module_file
from ranktide.workers.workflow_state.import_hook import ImportHook, is_being_imported
from ranktide.workers.workflow_state.variable_paths import ABSENT, VariablePath, read

from ..script import parse, script
from .derived_globals import Effects
from .digests import digest_contents
from .static_analysis import Outline, imported_modules, possibly_changed


class Original(NamedTuple):
    identity: int
    digest: bytes | None
    code: object  # kept alive, since its digest is its address

    @classmethod
    def of(cls, value: Any) -> "Original":
        return cls(id(value), digest_contents(value), value if callable(value) else None)


class Owner:
    """A module, class, function or closure cell, with the variables that it had."""

    def __init__(self, place: VariablePath, target: Any) -> None:
        self.place, self.target = place, target
        self.originals = {name: Original.of(value) for name, value in self.variables().items()}

    def variables(self) -> dict[str, Any]:
        target = self.target
        if isinstance(target, CellType):
            return {"cell_contents": read(target, "cell_contents")}
        found = {name: value for name, value in list(vars(target).items()) if _counts(name, value)}
        if isinstance(target, FunctionType):
            defaults = {name: getattr(target, name) for name in ("__defaults__", "__kwdefaults__")}
            found |= {name: value for name, value in defaults.items() if value}
        return found

    def differs(self, name: str, value: Any) -> bool:
        if (original := self.originals.get(name)) is None:
            return value is not ABSENT and _counts(name, value)
        return digest_contents(value) != original.digest


def _counts(name: str, value: Any) -> bool:
    """Python, enum and pydantic keep caches under special names, and packages gain submodules."""
    if name.startswith("_") and name.endswith("_"):
        return name.startswith("__") and name != "__wrapped__" and type(value) is FunctionType
    is_submodule = type(value) is ModuleType and value.__name__.endswith(f".{name}")
    return name != "_abc_impl" and not is_submodule


class Baseline:
    def __init__(self, name: str, effects: Effects, watched: bool) -> None:
        self.name = name
        self.effects = effects
        """Of the changes that came before its import."""
        self.module = sys.modules[name]
        self.spec = self.module.__spec__
        self.source = Path(module_file(name) or "").read_bytes()
        self.watched = watched
        """Whether it was taken as the import ended, and not later."""
        self.suspected: set[str] = set()
        """Names that code may have changed before that."""
        self.owners: dict[int, Owner] = {}
        self.take()

    @cached_property
    def doubtful(self) -> set[str]:
        """Names that may have differed from the start from what a worker's import gives."""
        return self.suspected | self.effects.on(self)

    @cached_property
    def outline(self) -> Outline:
        return Outline(self.tree, self.name)

    @cached_property
    def tree(self) -> ast.Module:
        return parse(self.source)

    @cached_property
    def imports(self) -> set[str]:
        return imported_modules(self.tree, self.name)

    def take(self) -> None:
        self.owners = {}
        self._add(VariablePath(self.name, ()), self.module)

    def changed_names(self) -> set[str]:
        """The globals that have changed, or whose class or function has."""
        return {
            str(owner.place.then(name).steps[0])
            for owner in self.owners.values()
            for name, value in owner.variables().items()
            if owner.differs(name, value)
        }

    def _add(self, place: VariablePath, target: Any) -> None:
        if id(target) in self.owners:
            return
        owner = self.owners[id(target)] = Owner(place, target)
        for name, value in owner.variables().items():
            self._look_into(place.then(name), value)
        if isinstance(target, FunctionType):
            for position, cell in enumerate(target.__closure__ or ()):
                self._add(place.then("__closure__", (position,)), cell)

    def _look_into(self, place: VariablePath, value: Any) -> None:
        kind = type(value)
        if kind is FunctionType or issubclass(kind, type):
            if value.__module__ == self.name or "<locals>" in value.__qualname__:
                self._add(place, value)
        elif kind in (staticmethod, classmethod):
            self._look_into(place.then("__func__"), value.__func__)
        elif callable(value) and callable(wrapped := getattr_static(value, "__wrapped__", 0)):
            self._look_into(place.then("__wrapped__"), wrapped)


_baselines: dict[str, Baseline] = {}


def baseline_of(name: str) -> Baseline | None:
    """None for the script, whose globals travel with its functions, and for compiled modules."""
    known, module = _baselines.get(name), sys.modules.get(name)
    if known and known.module is module and known.spec is module.__spec__:
        return known
    if not _has_source(name):
        return None
    _take_late([name])
    return _baselines[name]


def owner_of(target: object) -> tuple[Baseline, Owner] | None:
    for baseline in list(_baselines.values()):
        owner = baseline.owners.get(id(target))
        if owner and baseline_of(baseline.name) is baseline:
            return baseline, owner
    return None


def watch_modules(hook: ImportHook) -> None:
    """Catch up with the imports that came before `hook`."""
    finished = []
    for name, module in list(sys.modules.items()):
        if is_users(name) and _has_source(name):
            if module.__spec__ and is_being_imported(module):
                hook.watch(module.__spec__)
            else:
                finished.append(name)
    _take_late(finished)


def note_import(name: str) -> None:
    if not (is_users(name) and _has_source(name)):
        return
    for other in list(_baselines.values()):
        # Whoever imports a submodule runs this package first, with what it does to the submodule.
        if other.name.startswith(f"{name}.") and other.module is sys.modules.get(other.name):
            other.take()
    _baselines.pop(name, None)
    _baselines[name] = Baseline(name, _history.before_import_of(name), watched=True)


def _take_late(names: list[str]) -> None:
    effects = _history.now()
    new = {name: Baseline(name, effects, watched=False) for name in names}
    script().read_new_cells()
    line = script().line_reached()
    mentions = (mention for mention in script().mentions if mention.line <= line)
    for name, found in possibly_changed({n: one.tree for n, one in new.items()}, mentions).items():
        new[name].suspected = found
    _baselines.update(new)
    effects = _history.now()  # they may have built on each other's changes
    for one in new.values():
        one.effects = effects


class _History:
    """All that has been changed so far. A change that was taken back may have left its effects."""

    def __init__(self) -> None:
        self._effects = Effects({}, _baselines)
        self._under_way: list[ModuleType] = []

    def now(self) -> Effects:
        changes = {}
        for name, one in list(_baselines.items()):
            if one.module is sys.modules.get(name):
                earlier = self._effects.changes.get(one, set())
                if names := earlier | one.suspected | one.changed_names():
                    changes[one] = names
        if changes != self._effects.changes:
            self._effects = Effects(changes, _baselines)
        return self._effects

    def before_import_of(self, name: str) -> Effects:
        """The modules that a package loads in one go share one look, which reads all globals."""
        if any(map(is_being_imported, self._under_way)):
            return self._effects
        prefix = name.partition(".")[0] + "."
        family = (m for other, m in list(sys.modules.items()) if f"{other}.".startswith(prefix))
        self._under_way = list(filter(is_being_imported, family))
        return self.now()


_history = _History()


def _has_source(name: str) -> bool:
    module = sys.modules.get(name)
    if type(module) is not ModuleType or name.partition(".")[0] in ("__main__", "ranktide"):
        return False
    path = vars(module).get("__file__")
    is_itself = module.__name__ == name and module is not sys.modules["__main__"]
    return is_itself and isinstance(path, str) and path.endswith(".py") and Path(path).is_file()
