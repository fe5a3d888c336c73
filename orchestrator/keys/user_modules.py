"""Tells the user's modules from libraries, and digests their files."""

import ast
import hashlib
import importlib.machinery
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from xxhash import xxh3_128

_STANDARD_LIBRARY = os.path.join(os.path.realpath(sysconfig.get_path("stdlib")), "")


def module_file(name: str) -> str | None:
    """The path of a module's file, found without importing anything."""
    if module := sys.modules.get(name):
        path = vars(module).get("__file__")
        return path if isinstance(path, str) else None
    spec = _find(name)
    return spec.origin if spec and spec.has_location else None


def _find(name: str) -> importlib.machinery.ModuleSpec | None:
    parent = name.rpartition(".")[0]
    if parent and parent not in sys.modules:
        package = _find(parent)
        folders = list(package.submodule_search_locations or ()) if package else []
        return importlib.machinery.PathFinder.find_spec(name.rpartition(".")[2], folders)
    try:
        return importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None


def is_users(name: str | None) -> bool:
    if name == "__main__":
        return True
    if not name or name.startswith("ranktide."):
        return False
    path = module_file(name)
    return path is not None and _outside_libraries(path)


def is_library(name: str) -> bool:
    if module_file(name):
        return not is_users(name)
    # A namespace package, such as `google`, has no file of its own.
    folders = getattr(sys.modules.get(name), "__path__", ())
    return any("site-packages" in folder or "dist-packages" in folder for folder in folders)


@cache
def _outside_libraries(path: str) -> bool:
    real = os.path.realpath(path)
    installed = {"site-packages", "dist-packages"} & {*Path(real).parts, *Path(path).parts}
    return not installed and not real.startswith(_STANDARD_LIBRARY) and os.path.isfile(real)


def file_digest(path: str | Path) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxh3_128).digest()


def imported_names(module: str, names: tuple[str, ...], level: int, package: str) -> Iterator[str]:
    """The modules that one import statement may load."""
    try:
        parts = importlib.util.resolve_name("." * level + module, package).split(".")
    except ImportError:
        return
    yield from (".".join(parts[:count]) for count in range(1, len(parts) + 1))
    yield from (".".join([*parts, name]) for name in names if name != "*")


def imports_in(name: str, path: str) -> Iterator[str]:
    if not path.endswith(".py"):
        return
    package = name if path.endswith("__init__.py") else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(Path(path).read_bytes(), path)):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from imported_names(alias.name, (), 0, package)
        elif isinstance(node, ast.ImportFrom):
            names = tuple(alias.name for alias in node.names)
            yield from imported_names(node.module or "", names, node.level, package)
