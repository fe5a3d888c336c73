"""Reductions for the objects that cloudpickle cannot send, or would wrongly copy."""

import functools
import importlib
import sys
from contextvars import ContextVar
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

_PYDANTIC_CORE = "pydantic_core._pydantic_core"
_PYDANTIC_PARTS = ("SchemaSerializer", "SchemaValidator")
_NUMPY_ERRORS = ("all", "divide", "over", "under", "invalid")


def reduce_part(value: Any) -> Any:
    """Reduces a part of the script's classes and functions. None for anything else."""
    kind: Any = type(value)
    if kind is functools.cached_property:  # before Python 3.12, it holds a lock
        return kind, (value.func,), {"attrname": value.attrname}
    if kind.__module__ == _PYDANTIC_CORE and kind.__name__ in _PYDANTIC_PARTS:
        # Models share parts of their schemas, and one that is being unpickled is still empty.
        rebuild, arguments = value.__reduce__()
        return rebuild, _unshared(arguments)
    # numpy knows by identity the object that stands for no `call`.
    if kind.__name__ == "errstate" and type(getattr(value, "_call", 0)).__name__ == "_unspecified":
        return functools.partial(kind, **{n: getattr(value, f"_{n}") for n in _NUMPY_ERRORS}), ()
    return None


def _unshared(value: Any) -> Any:
    if type(value) is dict:
        return {key: _unshared(item) for key, item in value.items()}
    return type(value)(map(_unshared, value)) if type(value) in (list, tuple) else value


def with_own_globals(function: FunctionType, reduction: Any) -> Any:
    """Keep a wrapper such as `np.errstate`'s in its module, whose context variable it must set."""
    module = function.__globals__.get("__name__")
    if reduction is NotImplemented or module == "__main__" or module not in sys.modules:
        return reduction
    make, (code, _, *arguments), (attributes, slots), *rest = reduction
    if not any(type(value) is ContextVar for value in slots["__globals__"].values()):
        return reduction
    state = attributes, slots | {"__globals__": {}}
    namespace = PickledCall(vars, PickledCall(importlib.import_module, module))
    return make, (code, namespace, *arguments), state, *rest


class PickledCall:
    """Unpickles as the result of `function(*arguments)`."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduction


def reduce_by_name(value: Any) -> Any:
    """Reduces to its name a library's object, like `mpmath.mp`, whose copy would go stale."""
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
