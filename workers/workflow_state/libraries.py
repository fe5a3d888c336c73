"""Keeps a worker's libraries set as the workflow had them, without importing any for it."""

import pickle
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from .import_hook import ImportHook
from .numeric import TABLES, NumericSettings
from .overrides import Override, PackedValues

SettingValues = dict[str, dict[str, Any]]
"""Values of settings, by library and name."""


class LibraryState(NamedTuple):
    settings: dict[str, bytes]  # by library, and pickled, since loading them may import it
    assignments: dict[str, PackedValues]
    imported: frozenset[str]
    """What the workflow has imported. The settings already show what those imports did."""
    named: frozenset[str] | None
    """The modules that the task may import, or None if it finds them at run time."""


class _Library:
    def __init__(self, name: str) -> None:
        self.settings = NumericSettings(name)
        self.read = self.settings.read
        self.wanted = self._own = self.read()

    def want(self, values: dict[str, Any]) -> None:
        pairs = zip(self.settings.table, self._own, strict=True)
        self.wanted = [values.get(setting.name, own) for setting, own in pairs]

    def changes(self, earlier: list[Any]) -> dict[str, Any]:
        rows = zip(self.settings.table, earlier, self.read(), strict=True)
        return {setting.name: now for setting, then, now in rows if now != then}


class _Importing(threading.local):
    def __init__(self) -> None:
        self.settings_before: list[dict[str, list[Any]]] = []


class LibraryOverrides:
    def __init__(self, is_users: Callable[[str], bool]) -> None:
        self._is_users = is_users
        self._state = LibraryState({}, {}, frozenset(), frozenset())
        # Replaced and never changed, since any thread may import.
        self._loaded = {name: _Library(name) for name in TABLES if name in sys.modules}
        self._overrides: list[Override] = []
        self._importing = _Importing()
        # A module's code runs once, but each task that imports it counts on what it sets.
        self._set_by_import: dict[str, SettingValues] = {}
        self.hook = ImportHook(self._matters, self._after_import, self._before_import)

    def choose(self, state: LibraryState) -> None:
        """Make `state` the one that `enforce` puts in force."""
        while self._overrides:
            self._overrides.pop().undo()
        self._state = state
        for name in self._loaded:
            self._want(name)
        for name in [name for name in state.assignments if name in sys.modules]:
            self._overrides.append(Override(state.assignments[name]))

    def enforce(self) -> None:
        """Put the settings in force before a call. It only reads, unless something has changed."""
        for override in self._overrides:
            override.apply()
        for library in self._loaded.values():
            if library.read() != library.wanted:
                library.settings.write(library.wanted)

    def _want(self, name: str) -> None:
        state = self._state
        values = pickle.loads(state.settings[name]) if name in state.settings else {}
        for module, changes in self._set_by_import.items():
            if module not in state.imported and (state.named is None or module in state.named):
                values |= changes.get(name, {})
        self._loaded[name].want(values)

    def _matters(self, name: str) -> bool:
        if "." in name:
            return self._is_users(name) or name in (self._state.named or ())
        return name in TABLES or name not in sys.stdlib_module_names

    def _before_import(self, _: str) -> None:
        before = {name: library.read() for name, library in self._loaded.items()}
        self._importing.settings_before.append(before)

    def _after_import(self, module: str) -> None:
        before = self._importing.settings_before.pop()
        if module not in sys.modules:
            return
        self._note_changes(module, before)
        if module in TABLES and module not in self._loaded:
            self._loaded = self._loaded | {module: (library := _Library(module))}
            self._want(module)
            library.settings.write(library.wanted)
        if module in self._state.assignments:
            self._overrides.append(override := Override(self._state.assignments[module]))
            override.apply()

    def _note_changes(self, module: str, before: dict[str, list[Any]]) -> None:
        for name, library in self._loaded.items():
            earlier = before.get(name, library.wanted)
            if not (changes := library.changes(earlier)):
                continue
            self._set_by_import.setdefault(module, {})[name] = changes
            if self._importing.settings_before:
                continue  # the module that imported this one may count on them
            if module in self._state.imported:
                library.settings.write(earlier)
            self._want(name)
