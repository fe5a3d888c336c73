"""Uses libraries and modules without importing them before they are needed."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def is_a(value: Any, module: str, kind: str) -> bool:
    """`isinstance` with no import: if `value` is of that class, its module is loaded already."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def is_tensor(value: Any) -> bool:
    return is_a(value, "torch", "Tensor")


def require(module: str, *, extra: str) -> ModuleType:
    """Import `module`, or say in one line which of Ranktide's extras provides it."""
    package = module.partition(".")[0]
    # Asking first keeps the real error of a package that is installed but broken.
    if importlib.util.find_spec(package) is None:
        raise ImportError(
            f"{package} is not installed; add it with: pip install 'ranktide[{extra}]'",
            name=package,
        )
    return importlib.import_module(module)


def lazy_exports(package: str, **modules: str) -> Callable[[str], Any]:
    """A `__getattr__` for `package`, which imports each name from its module on first use."""

    def look_up(name: str) -> Any:
        if name in modules:
            return getattr(importlib.import_module(modules[name], package), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return look_up
