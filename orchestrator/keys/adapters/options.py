"""Reads an object's options: what changes its results, though keys of format 1 left it out."""

import functools
import gc
import re
import sys
from collections.abc import Callable, Iterable
from types import (
    CodeType,
    FrameType,
    FunctionType,
    MethodType,
    SimpleNamespace,
)
from typing import Any

from ranktide.common.introspection import attributes_of

from ..user_modules import is_users
from .inner_functions import writes_of_class
from .recognition import UNREADABLE, by_class, is_librarys_own, package_of
from .state import without_counters

Options = dict[str, Any]
"""The options that differ from their defaults."""

_WRAPPING_PACKAGES = {"ranktide", "functools", "numba", "jax", "jaxlib"}
_NUMBA_WITHOUT_EFFECT = {"nopython", "nogil", "cache", "debug"}
_JIT_OPTIONS = ("static_argnums", "static_argnames", "backend", "compiler_options_kvs")
# Addresses and counters in the names of numba's and TorchScript's types.
_SERIALS = re.compile(r"(?:#|0x)[0-9a-f]{6,}|___torch_mangle_\d+\.")


def wrapped_by_library(value: Any) -> Any:
    """The function inside a task, a cache or a compiler's wrapper. None for any other value."""
    wrapped = getattr(value, "__dict__", {}).get("__wrapped__") if callable(value) else None
    known = package_of(type(value)) in _WRAPPING_PACKAGES
    return wrapped if known and not isinstance(value, functools.partial) else None


def options_of(value: Any) -> Options:
    """The options of a wrapper, a tensor, or an object that pickle refuses or merely names."""
    read = _reader_for(type(value))
    if read is None and not callable(value):
        return {}
    try:
        options = (read or _options_of_unknown)(value)
    except Exception:  # another version of its library lacks a private attribute
        options = {"unreadable": UNREADABLE}
    return {} if not options or is_librarys_own(value) else options


def text_of(thing: object) -> str:
    return _SERIALS.sub("", str(thing))


def _given(**options: Any) -> Options:
    return {name: value for name, value in options.items() if value}


def _public(value: Any) -> Options:
    return {name: item for name, item in sorted(vars(value).items()) if not name.startswith("_")}


def _options_of_unknown(value: Any) -> Options:
    if (wrapped := wrapped_by_library(value)) is None:
        attributes = dict(sorted(attributes_of(value).items()))
        attributes.pop("__doc__", None)
        is_wrapper = "__wrapped__" in attributes or any(map(_may_be_users, attributes.values()))
        return without_counters(attributes, writes_of_class(type(value))) if is_wrapper else {}
    if package_of(type(value)) != "jax":
        return {}
    # custom_jvp and custom_vjp hold their rules so. The rest is copied from what they wrap.
    copied = getattr(wrapped, "__dict__", {})
    return {name: item for name, item in _public(value).items() if copied.get(name, ()) is not item}


def _may_be_users(held: Any) -> bool:
    """Whether `held` is a function, or a wrapper of one, that no library exports."""
    is_function = isinstance(held, FunctionType | MethodType | functools.partial)
    return (is_function or wrapped_by_library(held) is not None) and not is_librarys_own(held)


def _numba(flags: Options, signatures: Iterable[object], local_types: Options) -> Options:
    return _given(
        **{name: flags[name] for name in sorted(flags.keys() - _NUMBA_WITHOUT_EFFECT)},
        signatures=[text_of(signature) for signature in signatures],
        locals={name: text_of(local_types[name]) for name in sorted(local_types)},
    )


def _numba_function(function: Any) -> Options:
    # Signatures that the user did not give only tell how the function has been called.
    signatures = () if function._can_compile else function.nopython_signatures
    return _numba(function.targetoptions, signatures, function.locals)


def _numba_ufunc(ufunc: Any) -> Options:
    inner = ufunc._dispatcher
    options = _numba(inner.targetoptions, ufunc.types if ufunc._frozen else (), inner.locals)
    return options if ufunc.identity is None else options | {"identity": ufunc.identity}


def _numba_generalised_ufunc(ufunc: Any) -> Options:
    builder = ufunc.gufunc_builder
    signatures = () if ufunc.is_dynamic else builder._sigs
    options = _numba(builder.targetoptions, signatures, builder.nb_func.locals)
    return options | {"layout": builder.signature} | _given(writable=builder.writable_args)


def _numba_callback(callback: Any) -> Options:
    return _numba(callback._compiler.targetoptions, [callback._sig], callback._compiler.locals)


def _jax_jit(function: Any) -> Options:
    info = getattr(function, "_jit_info", None) or SimpleNamespace(**function.__getstate__())
    return _given(**{name: getattr(info, name, None) for name in _JIT_OPTIONS})


def _ufunc(ufunc: Any) -> Options:
    held = gc.get_referents(ufunc)  # only the garbage collector is told what it was made from
    if ufunc.__name__.endswith("(vectorized)"):
        functions, counts = list(filter(callable, held)), (ufunc.nin, ufunc.nout)
        return {"functions": functions, "counts": counts, "identity": ufunc.identity}
    if not any(package_of(type(part)) == "numba" for part in held):
        return {}
    # numba's target "parallel" keeps only machine code, so the file that made it counts instead.
    modules = [
        name
        for name, module in list(sys.modules.items())
        if getattr(module, "__dict__", {}).get(ufunc.__name__) is ufunc and is_users(name)
    ]
    return {"modules": [sys.modules[name] for name in sorted(modules)], "types": ufunc.types}


def _tensor(tensor: Any) -> Options:
    options = _public(tensor)
    if tensor.is_quantized:  # its elements say nothing without their scale
        options["_values"] = tensor.dequantize()
    if tensor.is_leaf and tensor.grad is not None:
        options["_grad"] = tensor.grad
    return options


def _generator(generator: Any) -> Options:
    """Its function and variables, which only the garbage collector is told, and its progress."""
    held = [one for one in gc.get_referents(generator) if type(one) not in (CodeType, FrameType)]
    return {"held": held, "position": generator.gi_frame and generator.gi_frame.f_lasti}


def _script_function(function: Any) -> Options:
    return {"graph": text_of(function.inlined_graph.str(False))}  # without file names and lines


def _script_module(compiled: Any) -> Options:
    module = sys.modules["torch"].jit._recursive.wrap_cpp_module(compiled)
    options = {
        "state": dict(module.state_dict()),
        "modes": [getattr(part, "training", None) for part in module.modules()],
    }
    if compiled._has_method("forward"):
        options |= _script_function(module)
        options["constants"] = module.code_with_constants[1].const_mapping
    return options


_reader_for: Callable[[type], Callable[[Any], Options] | None] = by_class(
    {
        "_thread._local": lambda local: dict(sorted(vars(local).items())),
        "_struct.Struct": lambda layout: {"format": layout.format},
        "builtins.generator": _generator,
        "functools.KeyWrapper": lambda key: {"held": gc.get_referents(key)},
        "functools._lru_cache_wrapper": lambda cache: _given(
            typed=cache.cache_parameters()["typed"]
        ),
        "jaxlib.PjitFunction": _jax_jit,
        "numba.CFunc": _numba_callback,
        "numba.Dispatcher": _numba_function,
        "numba.DUFunc": _numba_ufunc,
        "numba.GUFunc": _numba_generalised_ufunc,
        "numpy.ufunc": _ufunc,
        "torch.ScriptFunction": _script_function,
        "torch.ScriptModule": _script_module,
        "torch.Tensor": _tensor,
        "weakref.ReferenceType": lambda reference: {"target": reference()},
    }
)
