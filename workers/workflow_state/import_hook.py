"""Calls back just before and just after a module's own code runs at its import."""

import importlib.abc
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

Callback = Callable[[str], None]


class _WatchedSpec(ModuleSpec):
    """A spec that calls its hooks when importlib marks and unmarks it around the module's code.

    Unlike a wrapped loader, that also shows the end of an import which is already under way.
    """

    hooks: list["ImportHook"]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name != "_initializing":
            return
        if value:
            for hook in self.hooks:
                hook.before(self.name)
        else:
            hooks = vars(self).pop("hooks")
            self.__class__ = ModuleSpec  # type: ignore[assignment]
            for hook in hooks:
                hook.after(self.name)


class ImportHook(importlib.abc.MetaPathFinder):
    def __init__(
        self, wanted: Callable[[str], bool], after: Callback, before: Callback = lambda _: None
    ) -> None:
        """If an import fails, `after` finds its module missing from `sys.modules`."""
        self.before, self.after = before, after
        self._wanted = wanted
        self._searching: set[tuple[int, str]] = set()

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def watch(self, spec: ModuleSpec) -> None:
        if type(spec) is ModuleSpec:
            vars(spec)["hooks"] = []
            spec.__class__ = _WatchedSpec
        if isinstance(spec, _WatchedSpec) and self not in spec.hooks:
            spec.hooks.append(self)

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        search = (threading.get_ident(), name)
        if search in self._searching or not self._wanted(name):
            return None
        self._searching.add(search)  # another hook may ask all finders too
        try:
            for finder in sys.meta_path[:]:
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, *where)):
                    self.watch(spec)
                    return spec
        finally:
            self._searching.discard(search)
        return None


def is_being_imported(module: object) -> bool:
    return bool(getattr(getattr(module, "__spec__", None), "_initializing", False))
