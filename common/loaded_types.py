"""`isinstance` for the classes of libraries that need not be imported, or even installed."""

import sys
from typing import Any


def is_a(value: Any, module: str, kind: str) -> bool:
    """If `value` is of that class, its module has been imported already."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def is_tensor(value: Any) -> bool:
    return is_a(value, "torch", "Tensor")
