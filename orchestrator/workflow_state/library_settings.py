"""Finds what the workflow has set in libraries: numeric settings, and assigned attributes."""

import os
import sys
from collections.abc import Callable, Iterator, Set
from functools import cache
from typing import Any, NamedTuple

from ranktide.workers.pickling.values import dump_for_workers
from ranktide.workers.workflow_state.import_hook import is_being_imported
from ranktide.workers.workflow_state.numeric import (
    DEFAULT_DTYPE,
    TABLES,
    Effect,
    NumericSettings,
    Setting,
)
from ranktide.workers.workflow_state.overrides import PackedValues
from ranktide.workers.workflow_state.variable_paths import VariablePath

from ..keys.additions import KeyAddition, KeyAdditions, merge_additions
from ..keys.fingerprint import Fingerprint
from ..keys.user_modules import is_library
from ..keys.value_digest import digest_of
from .modules.digests import digest_contents
from .modules.module_globals import pack_values
from .script import Mention, script

_defaults: dict[VariablePath, bytes | None] = {}
"""Digests of the attributes that the script assigns, from before it did. None if too late."""


class LibraryUse(NamedTuple):
    """What a task does with libraries."""

    task: str
    packages: Set[str]
    libraries: Set[str]  # the same, without the user's own and the standard library
    sets: Set[str]  # the words of the settings that it makes itself, or its modules do
    has_gpus: bool


@cache
def _settings_of(library: str) -> tuple[NumericSettings, list[Any]]:
    """A library's settings, and their values when they were first seen."""
    settings = NumericSettings(library)
    return settings, settings.read()


def assigned_modules() -> set[str]:
    chains = (mention.chain for mention in _assignments())
    return {".".join(map(str, chain[:end])) for chain in chains for end in range(1, len(chain))}


def note_defaults(line_reached: int = 0) -> None:
    """Call it when a library has been imported, before the script can change it."""
    for library in TABLES:
        if _is_loaded(library):
            _settings_of(library)
    too_late = {m.chain for m in _assignments() if m.line <= line_reached and not m.in_function}
    for mention in _assignments():
        if _is_loaded(str(mention.chain[0])) and (place := mention.place()):
            if mention.chain in too_late:
                _defaults[place] = None
            elif place not in _defaults:
                _defaults[place] = digest_contents(place.value())


def _is_loaded(name: str) -> bool:
    return sys.modules.get(name) is not None and not is_being_imported(sys.modules[name])


def _assignments() -> Iterator[Mention]:
    for mention in script().mentions:
        package = mention.chain[0]
        if mention.assigns and package not in sys.stdlib_module_names and package != "ranktide":
            yield mention


class LibrarySettings:
    def __init__(self, fingerprint: Callable[[Any], Fingerprint]) -> None:
        self._fingerprint = fingerprint
        self._script = script()
        self._seen = (0, 0)  # how many cells and modules
        self._settings: dict[str, NumericSettings] = {}
        self._places: list[VariablePath] = []
        self._latest = NO_SETTINGS

    def current(self) -> "SettingsSnapshot":
        """The settings now. They are the same object for as long as nothing changes."""
        if (seen := (self._script.read_new_cells(), len(sys.modules))) != self._seen:
            self._seen = seen
            self._settings = {name: _settings_of(name)[0] for name in TABLES if _is_loaded(name)}
            self._places = list(dict.fromkeys(self._assigned_places()))
        latest = self._latest
        values, assigned = {}, {}
        for name, settings in self._settings.items():
            values[name] = settings.read()
        for place in self._places:
            assigned[place] = self._fingerprint(place.value())
        digests = {place: one.digest for place, one in assigned.items()} if assigned else {}
        if values != latest.values or digests != latest.digests:
            self._latest = SettingsSnapshot(values, assigned, digests)
        return self._latest

    def _assigned_places(self) -> Iterator[VariablePath]:
        for mention in _assignments():
            package = str(mention.chain[0])
            if not (_is_loaded(package) and is_library(package) and (place := mention.place())):
                continue
            table = self._settings[package].table if package in self._settings else []
            is_numeric = any(mention.chain[-1] in setting.words for setting in table)
            # A function may never run, or be a task. Only a change from the default shows.
            if not is_numeric and (not mention.in_function or _defaults.get(place)):
                yield place


class SettingsSnapshot:
    def __init__(
        self,
        values: dict[str, list[Any]],
        assigned: dict[VariablePath, Fingerprint],
        digests: dict[VariablePath, bytes],
    ) -> None:
        self.values, self.assigned, self.digests = values, assigned, digests
        self._changed = [
            place
            for place, one in assigned.items()
            if not _defaults.get(place) or _defaults[place] != digest_contents(one.root)
        ]

    def settings(self) -> dict[str, bytes]:
        chosen: dict[str, dict[str, Any]] = {}
        for library, setting, value, differs in self._rows():
            if differs or setting.defaults:  # workers may have another default, from a variable
                chosen.setdefault(library, {})[setting.name] = value
        return {library: dump_for_workers(values) for library, values in chosen.items()}

    def assignments(self, use: LibraryUse) -> dict[str, PackedValues]:
        by_package: dict[str, dict[VariablePath, Any]] = {}
        for place, one in self.assigned.items():
            by_package.setdefault(place.module.partition(".")[0], {})[place] = one.root
        packed = {}
        for package, values in by_package.items():
            packed[package], refusals = pack_values(use.task, values)
            for place, refusal in refusals.items():
                if package in use.packages and place in self._changed:
                    raise TypeError(refusal)
        return packed

    def additions(self, use: LibraryUse) -> KeyAdditions:
        additions = {}
        for library, setting, value, differs in self._rows():
            if differs and setting.name != DEFAULT_DTYPE:  # format 1 has that in its own digest
                label = f"{library}'s {setting.name}"
                digest = digest_of((label, _comparable(value)))
                additions[label] = KeyAddition(digest, _alters(library, setting, use))
        for place in self._changed:
            named, last = place.module.partition(".")[0] in use.packages, place.steps[-1]
            # An item, as of matplotlib's rcParams, should not make every simulation run again.
            if named or isinstance(last, str):
                slight = place.module.startswith("torch.backends") or last in use.sets
                own = {str(place): KeyAddition(self.digests[place], named and not slight)}
                additions = merge_additions(additions, own, self.assigned[place].additions)
        return additions

    def _rows(self) -> Iterator[tuple[str, Setting, Any, bool]]:
        """Each library, setting and value, and whether the value differs from the default."""
        for library, values in self.values.items():
            settings, first = _settings_of(library)
            for setting, value, earlier in zip(settings.table, values, first, strict=True):
                if setting.defaults:
                    differs = getattr(value, "value", value) not in setting.defaults
                else:
                    differs = value != earlier or setting.name in script().words
                yield library, setting, value, differs


def _comparable(value: Any) -> Any:
    return sorted(value.items(), key=repr) if isinstance(value, dict) else value


def _alters(library: str, setting: Setting, use: LibraryUse) -> bool:
    """Whether a worker of format 1, which was not told of the setting, gave another result."""
    if setting.effect is Effect.SLIGHT or (setting.effect is Effect.ON_GPUS and not use.has_gpus):
        return False
    if not use.sets.isdisjoint(setting.words):
        return False
    if library == "jax" and setting.name.upper() in os.environ:
        return False
    built_on_it = library != "decimal" and bool(use.libraries - {*TABLES, "scipy", "pandas"})
    return library in use.packages or built_on_it


NO_SETTINGS = SettingsSnapshot({}, {}, {})
