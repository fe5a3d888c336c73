"""Gathers all of the workflow's state that goes to workers with one task."""

import pickle
import sys
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

from ranktide.workers.protocol.use_messages import SCRIPT, open_in, scope_of
from ranktide.workers.workflow_state.libraries import LibraryState

from ..keys.additions import merge_additions
from ..keys.bytecode import nested
from ..keys.fingerprint import Fingerprint
from ..keys.libraries import libraries_named, modules_named
from ..keys.user_modules import is_users
from .code_usage import own_modules, settings_made
from .library_settings import Snapshot, Use
from .modules.module_globals import GlobalsUsed, pack_globals
from .modules.static_analysis import written_by_functions
from .script import script

_HARMLESS = {"__main__", "builtins", "math", "cmath", "time", "os", "posix", "itertools"}


class TaskState:
    def __init__(
        self,
        name: str,
        used: Sequence[GlobalsUsed],
        snapshot: Snapshot,
        argument_packages: frozenset[str],
        has_gpus: bool,
    ) -> None:
        fingerprints = [fingerprint for one in used for fingerprint in one.fingerprints]
        named = frozenset(module for one in fingerprints for module in modules_named(one))
        self.libraries = frozenset[str]().union(*map(libraries_named, fingerprints))
        modules = own_modules(fingerprints, named)
        self.scopes = frozenset(scope for one in fingerprints for scope in _scopes(one))
        self.scopes |= frozenset(map(open_in, modules))
        packages = argument_packages.union(module.partition(".")[0] for module in named)
        made = settings_made(fingerprints, modules)
        use = Use(name, packages, self.libraries, made, has_gpus)
        self.additions = merge_additions(*(one.additions for one in used), snapshot.additions(use))
        self.module_globals = pack_globals(name, used)
        imported = (m for m in list(sys.modules) if "." not in m or m in named or is_users(m))
        by_name = any(one.imports_by_name for one in fingerprints)
        codes = (code for one in fingerprints for f in one.functions for code in nested(f.__code__))
        evaluates = any("eval" in code.co_names or "exec" in code.co_names for code in codes)
        harmless = all(name in _HARMLESS or name in modules for name in named)
        self.inert = harmless and not (argument_packages or by_name or evaluates)
        state = LibraryState(
            snapshot.settings(),
            snapshot.assignments(use),
            frozenset(imported) - sys.stdlib_module_names,
            None if by_name else named | packages | modules,
        )
        self.library_state = pickle.dumps(state, 5)


def script_code(fingerprint: Fingerprint) -> list[Any]:
    """The script's functions and classes, whose variables workers reset after each call."""
    classes = (one for one in fingerprint.code if isinstance(one, type))
    functions = [one for one in fingerprint.functions if one.__globals__.get("__name__") == SCRIPT]
    return [*functions, *(one for one in classes if one.__module__ == SCRIPT)]


def written_in_script() -> frozenset[str]:
    return frozenset[str]().union(*map(_written_in, script().trees))


_written_in = cache(partial(written_by_functions, module=SCRIPT))


def _scopes(fingerprint: Fingerprint) -> Iterator[str]:
    yield from fingerprint.whole_modules
    for function in fingerprint.functions:
        yield scope_of(function.__code__, function.__globals__)
