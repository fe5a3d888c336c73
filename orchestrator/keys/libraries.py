"""Finds the libraries that a task's code names."""

import sys
from collections.abc import Iterator
from types import ModuleType

from .bytecode import analyse
from .fingerprint import Fingerprint
from .user_modules import imports_in, is_users, module_file


def libraries_named(fingerprint: Fingerprint) -> frozenset[str]:
    """Top-level import names, without the standard library and Ranktide."""
    packages = {name.partition(".")[0] for name in modules_named(fingerprint)}
    packages -= {*sys.stdlib_module_names, "ranktide", "__main__"}
    return frozenset(name for name in packages if is_library(name))


def modules_named(fingerprint: Fingerprint) -> Iterator[str]:
    for code in fingerprint.code:
        yield code.__name__ if isinstance(code, ModuleType) else str(code.__module__)
    for function in fingerprint.functions:
        analysis = analyse(function.__code__)
        yield from (module for module, _, level in analysis.imports if not level)
        for name, *_ in analysis.lookups:  # compiled functions are not among the code
            if callable(value := function.__globals__.get(name)):
                yield str(getattr(value, "__module__", None))
    for name, path in fingerprint.whole_modules.items():
        yield from imports_in(name, path)


def is_library(name: str) -> bool:
    if module_file(name):
        return not is_users(name)
    # A namespace package, such as `google`, has no file of its own.
    folders = getattr(sys.modules.get(name), "__path__", ())
    return any("site-packages" in folder or "dist-packages" in folder for folder in folders)
