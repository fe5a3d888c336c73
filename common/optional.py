"""Imports of optional dependencies."""

import importlib
import importlib.util
from types import ModuleType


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
