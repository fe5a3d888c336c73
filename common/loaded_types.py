"""Tests for the types of libraries, without importing them: a value's class is loaded already."""

import sys
from typing import Any


def is_a(value: Any, module: str, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def is_tensor(value: Any) -> bool:
    return is_a(value, "torch", "Tensor")
