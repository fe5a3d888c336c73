"""Objects of a library that must travel by name, since a copy would not follow its settings."""

import importlib
import sys
from functools import lru_cache
from types import ModuleType
from typing import Any


def reduce_by_name(value: Any) -> Any:
    """A recipe for pickle, or None. It serves `from mpmath import mp, mpf`, for one."""
    if isinstance(value, ModuleType) and type(value) is not ModuleType:
        if sys.modules.get(value.__name__) is value:  # as torch.backends.cudnn is
            return importlib.import_module, (value.__name__,)
    elif (mpmath := sys.modules.get("mpmath")) and (name := _names_in(mpmath).get(id(value))):
        return getattr, (mpmath, name)
    elif value is getattr(sys.modules.get("jax"), "config", None) is not None:
        return getattr, (sys.modules["jax"], "config")
    return None


@lru_cache(maxsize=1)
def _names_in(module: ModuleType) -> dict[int, str]:
    variables = vars(module).items()
    return {id(value): name for name, value in variables if not isinstance(value, ModuleType)}
