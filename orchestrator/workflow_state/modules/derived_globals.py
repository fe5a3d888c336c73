"""Follows the workflow's changes into the globals that other modules computed from them."""

from collections.abc import Mapping

from ranktide.workers.workflow_state.variable_paths import VariablePath

from .static_analysis import ModuleSource


class DerivedGlobals:
    """The globals that follow from some changes. No source is parsed until a task needs them."""

    def __init__(
        self, changes: dict[ModuleSource, set[str]], modules: Mapping[str, ModuleSource]
    ) -> None:
        """`modules` may grow. They are in the order in which their imports ended."""
        self.changes = changes
        self._modules = modules
        self._followed: list[ModuleSource] = []
        self._affected: dict[str, set[str]] = {}

    def on(self, module: ModuleSource) -> set[str]:
        """The module's globals that depend on a change in another module."""
        if not self.changes:
            return set()
        if (modules := list(self._modules.values())) != self._followed:
            self._followed = modules
            self._follow(modules)
        return self._depending(module, set())

    def _follow(self, modules: list[ModuleSource]) -> None:
        self._affected, growing = {}, True
        while growing:  # imports inside functions, and cycles, go against the order
            growing = False
            for module in modules:
                known = self._affected.get(module.name, set())
                if new := self._depending(module, self.changes.get(module, set())) - known:
                    self._affected[module.name], growing = known | new, True

    def _depending(self, module: ModuleSource, changed: set[str]) -> set[str]:
        names = (name.rpartition(".")[2].encode() for name in self._affected)
        may_import = b"from ." in module.source or any(name in module.source for name in names)
        return module.depending(self._reach, changed) if changed or may_import else set()

    def _reach(self, place: VariablePath) -> bool:
        names = self._affected.get(place.module, set())
        return place.steps[0] in names if place.steps else bool(names)
