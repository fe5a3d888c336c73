"""Recipes for parts of the script's classes and functions that cloudpickle cannot send."""

import functools
import importlib
import sys
from contextvars import ContextVar
from types import FunctionType
from typing import Any

_PYDANTIC_CORE = "pydantic_core._pydantic_core"
_NUMPY_ERRORS = ("all", "divide", "over", "under", "invalid")


def reduce_part(value: Any) -> Any:
    """None for anything else."""
    kind: Any = type(value)
    if kind is functools.cached_property:  # before Python 3.12, it holds a lock
        return kind, (value.func,), {"attrname": value.attrname}
    if kind.__module__ == _PYDANTIC_CORE and kind.__name__ in (
        "SchemaSerializer",
        "SchemaValidator",
    ):
        # Models share parts of their schemas, and one that is being unpickled is still empty.
        rebuild, arguments = value.__reduce__()
        return rebuild, _unshared(arguments)
    if kind.__name__ == "errstate" and _has_no_call(value):
        # numpy knows by identity the object that stands for no `call`.
        return functools.partial(kind, **{n: getattr(value, f"_{n}") for n in _NUMPY_ERRORS}), ()
    return None


def _has_no_call(errstate: Any) -> bool:
    return type(getattr(errstate, "_call", None)).__name__ == "_unspecified"


def _unshared(value: Any) -> Any:
    if type(value) is dict:
        return {key: _unshared(item) for key, item in value.items()}
    return type(value)(map(_unshared, value)) if type(value) in (list, tuple) else value


def with_own_globals(function: FunctionType, recipe: Any) -> Any:
    """A wrapper such as `np.errstate`'s sets its module's context variable, and no copy will do."""
    module = function.__globals__.get("__name__")
    if recipe is NotImplemented or module == "__main__" or module not in sys.modules:
        return recipe
    make, (code, _, *arguments), (attributes, slots), *rest = recipe
    if not any(type(value) is ContextVar for value in slots["__globals__"].values()):
        return recipe
    state = attributes, slots | {"__globals__": {}}
    return (
        make,
        (code, _Call(vars, _Call(importlib.import_module, module)), *arguments),
        state,
        *rest,
    )


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, argument: Any) -> None:
        self._recipe = function, (argument,)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe
