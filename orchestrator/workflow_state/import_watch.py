"""Watches the workflow's imports, from the moment that it imports Ranktide."""

import os
import sys

from ranktide.workers.system.processes import MARKER_VARIABLE
from ranktide.workers.workflow_state.import_hook import ImportHook
from ranktide.workers.workflow_state.numeric import TABLES

from ..keys.user_modules import is_users
from ..randomness.workflow_seed import note_torchs_own_seed, watch_random_seed
from .library_settings import assigned_modules, note_defaults
from .modules.snapshots import note_import, watch_modules
from .script import script


def watch_imports() -> None:
    if MARKER_VARIABLE in os.environ:  # a worker, which has imported a module of tasks
        return
    libraries = {*TABLES, *assigned_modules()}

    def wanted(name: str) -> bool:
        package, dot, _ = name.partition(".")
        if name in libraries or package in sys.stdlib_module_names or package == "ranktide":
            return name in libraries
        is_folder = getattr(sys.modules.get(package), "__file__", None) is None
        return not dot or is_folder or is_users(package)

    def after(name: str) -> None:
        note_import(name)
        if name in libraries:
            note_defaults()
            note_torchs_own_seed()

    hook = ImportHook(wanted, after)
    watch_modules(hook)
    note_defaults(script().line_reached())
    note_torchs_own_seed()
    watch_random_seed()
    hook.install()
