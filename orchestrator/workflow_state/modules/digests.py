"""Digests that tell whether a global has changed, or differs from a worker's."""

import copyreg
import pickle
import sys
import weakref
from functools import lru_cache
from types import BuiltinFunctionType, FunctionType, GeneratorType, ModuleType, SimpleNamespace
from typing import Any

from xxhash import xxh3_128

from ranktide.common.introspection import closure_of
from ranktide.common.optional import is_a, is_tensor
from ranktide.orchestrator.keys.adapters.options import options_of
from ranktide.orchestrator.keys.bytecode import analyse
from ranktide.orchestrator.keys.user_modules import is_users
from ranktide.orchestrator.keys.value_digest import Walker, digest_of

_CODE = (FunctionType, BuiltinFunctionType, type, ModuleType)


def digest_contents(value: Any) -> bytes | None:
    """A digest that holds only in this process, but is quick enough for all globals at each import.

    None if there is no telling, as of a value that is nested too deeply.
    """
    if issubclass(type(value), _CODE):  # isinstance would wake a lazy proxy
        return id(value).to_bytes(8)
    return _digest(value, _ContentPickler) or _digest(value, _LenientPickler)


def portable_digest(value: Any) -> bytes:
    """A digest to compare with a worker's. It includes code, which `Walker` knows only by name."""
    walker = Walker(lenient=True)
    digests, seen = [walker.digest(value)], set()
    for code in walker.code:  # it grows as we go
        if id(code) in seen:
            continue
        seen.add(id(code))
        parts: list[Any] = [getattr(code, "__module__", None)]
        if isinstance(code, FunctionType) and is_users(code.__module__):
            cells = closure_of(code)
            parts += analyse(code.__code__).digest, code.__defaults__, code.__kwdefaults__, cells
        digests.append(walker.digest(tuple(parts)))
    return xxh3_128(b"".join(digests)).digest()


def _digest(value: Any, pickler: type[pickle.Pickler]) -> bytes | None:
    digest = xxh3_128()
    try:
        pickler(SimpleNamespace(write=digest.update), 5).dump(value)
    except Exception:
        return None
    return digest.digest()


def _token(*_: Any) -> None:
    """Stands for an object in a pickle that is only hashed, and never loaded."""


class _ContentPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if value is _token:
            return NotImplemented
        kind: type = type(value)
        if id(value) in _singletons(kind) or issubclass(kind, _CODE):
            return _token, (id(value),)
        if is_a(value, "numpy", "memmap"):  # its file may be far larger than memory
            return _token, (value.filename, value.offset, value.shape)
        if is_tensor(value):
            return _token, (digest_of(value),)
        return NotImplemented


class _LenientPickler(_ContentPickler):
    """Also pickles a value that holds a lock, a file, or the like."""

    def reducer_override(self, value: Any) -> Any:
        if (reduced := super().reducer_override(value)) is not NotImplemented or value is _token:
            return reduced
        kind: type = type(value)
        if _is_from_library(kind):
            if digest := _digest(value, _ContentPickler):
                return _token, (digest,)
            # A client or a registry of units fills private caches whenever it is used.
            public = {k: v for k, v in getattr(value, "__dict__", {}).items() if k[:1] != "_"}
            return _token, (id(value),), public
        try:
            reducer = copyreg.dispatch_table.get(kind)
            return reducer(value) if reducer else value.__reduce_ex__(5)
        except Exception:
            has_options = kind in (GeneratorType, weakref.ref)
            state = options_of(value) if has_options else getattr(value, "__dict__", None)
            return _token, (id(value),), state


@lru_cache(maxsize=1024)
def _is_from_library(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    return package not in sys.stdlib_module_names and not is_users(kind.__module__)


@lru_cache(maxsize=1024)
def _singletons(kind: type) -> frozenset[int]:
    """The ids of objects such as `mpmath.mp`, which are a library's state and not the user's."""
    if kind.__module__ == "builtins" or is_users(kind.__module__):
        return frozenset()
    homes = map(sys.modules.get, (kind.__module__, str(kind.__module__).partition(".")[0]))
    held = (value for home in homes for value in list(getattr(home, "__dict__", {}).values()))
    return frozenset(id(value) for value in held if type(value) is kind)
