"""Takes back what a call has done to the variables of the workflow's script.

A worker keeps one copy of a task's functions and classes for all its calls. Their globals,
closures, default arguments and attributes are compared with the workflow's values before
each call, which also finds a write through an alias or a method. Large arrays and the data of
tensors are compared apart from the objects around them, so `model.eval()` has no weights copied.
"""

import io
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from types import FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any

from xxhash import xxh3_128

from ranktide.common.optional import is_a

from ..errors import Permanent
from ..pickling.values import WorkerPickler
from .overrides import is_constant
from .variable_paths import ABSENT, Step, read, write

ALWAYS_COMPARED_BYTES = 64 << 10
RUNNING_PER_COMPARING = 20
"""Larger values may take longer to compare than a call runs, so they get this share of the time."""

_Variable = tuple[str, Any, Step]
"""Its name, the object that holds it, and its attribute or key there."""

_Kept = dict[object, Any]
"""The objects that a pickle refers to and does not copy, by their `_key_of`."""

_loading: _Kept = {}


class _Copy:
    """A value that calls use, and the pickle from which it is made again if they change it."""

    def __init__(self, value: Any, kept: _Kept) -> None:
        self.value, self._kept = value, kept
        self.pickled = _dumps(value, kept)
        self.digest = xxh3_128(self.pickled).digest()

    def current_digest(self) -> bytes:
        digest = xxh3_128()
        try:
            _LocalPickler(SimpleNamespace(write=digest.update), self._kept).dump(self.value)
        except Exception:  # a call has put something like an open file there
            return b""
        return digest.digest()

    def load(self) -> Any:
        _loading.update(self._kept)
        try:
            return pickle.loads(self.pickled)
        finally:
            _loading.clear()


class ScriptVariables:
    def __init__(
        self, task: str, code: Iterable[FunctionType | type], written: Set[str], describer: bytes
    ) -> None:
        """`written` are the names that the task's source visibly changes in place.

        `describer` is a pickled function that is equal for values which differ only in caches.
        """
        found = {(id(v[1]), v[2]): v for one in code for v in _variables_of(one)}.values()
        variables = [(*v, value) for v in found if not _is_cache(value := read(*v[1:]))]
        mutable = [v for v in variables if not (is_constant(v[3]) or _stays_in_place(v[3]))]
        self._task, self._describer = task, describer
        self._bindings = {(id(owner), s): (owner, s, value) for _, owner, s, value in variables}
        self._mutable = [(owner, step) for _, owner, step, _ in mutable]
        self._names = [name for name, *_ in mutable]
        values = [value for *_, value in mutable]
        self._kept = _arrays_in(values)
        self._arrays = {key: _Copy(array, {}) for key, array in self._kept.items()}
        self._objects = _Copy(values, self._kept)
        self._copies = [self._objects, *self._arrays.values()] if values else []
        self._renewed: set[_Copy] = set()  # for each call, since one has changed them
        visible = [value for name, *_, value in mutable if name in written]
        self._always = {self._arrays[key] for key in self._arrays.keys() & _arrays_in(visible)}
        if _are_small(self._arrays.values()):
            self._always.update(self._arrays.values())
        self._is_written = bool(visible)
        if values and (visible or _are_small([self._objects])):
            self._always.add(self._objects)
        self._calls = self._compared_after = 0
        self._due = 0.0

    def reset(self) -> None:
        """Call it before each call but the first."""
        self._calls += 1
        if self._copies:
            self._reset_contents()
        for owner, step, value in self._bindings.values():
            if read(owner, step) is not value:
                write(owner, step, value)

    def _reset_contents(self) -> None:
        began, unchecked = time.monotonic(), self._calls - self._compared_after - 1
        is_due = self._calls >= 2 * self._compared_after or began >= self._due
        compared = self._copies if is_due else list(self._always)
        changed = {one for one in compared if one not in self._renewed and self._has_changed(one)}
        if is_due:
            self._compared_after = self._calls
            self._due = began + (time.monotonic() - began) * RUNNING_PER_COMPARING
        # Later calls will most likely change them too, so they get new copies without comparing.
        self._renewed |= changed
        if self._renewed:
            self._renew()
        if unchecked and not changed <= self._always:
            raise Permanent(
                f"A call of {self._task} has changed a variable of the script (one of "
                f"{', '.join(self._names)}), and up to {unchecked} later calls may have used the "
                f"changed value. Have the task change a copy, and start with --rerun {self._task}."
            )

    def _has_changed(self, copy: _Copy) -> bool:
        if (digest := copy.current_digest()) == copy.digest:
            return False
        if not digest or copy is not self._objects:
            return True
        describe: Callable[[Any], object] = pickle.loads(self._describer)
        if describe(copy.value) != describe(copy.load()):
            return True
        # Mere use has filled a cache, as in a triangulation or a sparse matrix. That may stay.
        copy.digest = digest
        if not self._is_written and len(_dumps(copy.value, self._kept)) > ALWAYS_COMPARED_BYTES:
            self._always.discard(copy)
        return False

    def _renew(self) -> None:
        self._renewed.add(self._objects)  # which hold the arrays
        for key, array in self._arrays.items():
            if array in self._renewed:
                self._kept[key] = array.value = array.load()
        self._objects.value = self._objects.load()
        for (owner, step), value in zip(self._mutable, self._objects.value, strict=True):
            self._bindings[id(owner), step] = owner, step, value


def _are_small(copies: Iterable[_Copy]) -> bool:
    return sum(len(copy.pickled) for copy in copies) <= ALWAYS_COMPARED_BYTES


def _variables_of(code: FunctionType | type) -> Iterator[_Variable]:
    for name, value in vars(code).items():
        is_internal = name == "_abc_impl" or (name.startswith("_") and name.endswith("_"))
        if not (is_internal or hasattr(type(value), "__get__")):
            yield name, code, name
    if isinstance(code, type):
        return
    # A function that came by value has only the globals that the task's code names.
    yield from ((n, code.__globals__, (n,)) for n in code.__globals__ if not n.startswith("__"))
    for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
        yield name, cell, "cell_contents"
    for name in code.__kwdefaults__ or ():
        yield name, code.__kwdefaults__, (name,)
    if not all(is_constant(value) or _is_cache(value) for value in code.__defaults__ or ()):
        yield f"the defaults of {code.__name__}", code, "__defaults__"


def _is_cache(value: Any, depth: int = 3) -> bool:
    """An empty value, such as `None`, `0` or `{"model": None}`, is for the worker to fill."""
    if isinstance(value, NoneType | int | float | str):
        return not value
    if value is ABSENT or isinstance(value, ModuleType | FunctionType | type):
        return True
    if isinstance(value, Mapping):
        parts: Any = value.values()
    elif isinstance(value, list | tuple | set | deque):
        parts = value
    elif not (parts := getattr(value, "__dict__", {}).values()):
        return False
    return depth > 0 and all(_is_cache(part, depth - 1) for part in parts)


def _stays_in_place(value: Any) -> bool:
    """Code and sentinels keep their identity, and a compiled function what it has compiled."""
    if isinstance(value, FunctionType | type | ModuleType) or type(value) is object:
        return True
    return callable(value) and "__wrapped__" in getattr(value, "__dict__", ())


def _is_array(value: Any) -> bool:
    if is_a(value, "numpy", "ndarray"):
        return bool(value.nbytes > ALWAYS_COMPARED_BYTES and not value.dtype.hasobject)
    return is_a(value, "torch", "TypedStorage")


def _key_of(value: Any) -> object:
    """An object's identity. torch wraps a tensor's data anew for each pickle."""
    if is_a(value, "torch", "TypedStorage"):
        return value._untyped_storage._cdata, str(value.dtype)
    return id(value)


def _find_kept(key: object) -> Any:
    return _loading[key]


class _LocalPickler(WorkerPickler):
    """Its pickles load only in this process. It adds to `kept` the objects that `keeps` picks."""

    def __init__(
        self, file: Any, kept: _Kept, keeps: Callable[[Any], bool] = _stays_in_place
    ) -> None:
        super().__init__(file, 5)
        self._kept, self._keeps = kept, keeps

    def reducer_override(self, value: Any) -> Any:
        if value is _find_kept:
            return NotImplemented
        if (key := _key_of(value)) not in self._kept:
            if not self._keeps(value):
                return super().reducer_override(value)
            self._kept[key] = value
        return _find_kept, (key,)


def _dumps(value: Any, kept: _Kept) -> bytes:
    _LocalPickler(file := io.BytesIO(), kept).dump(value)
    return file.getvalue()


def _arrays_in(values: list[Any]) -> _Kept:
    found: _Kept = {}
    nowhere = SimpleNamespace(write=id)
    _LocalPickler(nowhere, found, lambda v: _stays_in_place(v) or _is_array(v)).dump(values)
    return {key: value for key, value in found.items() if _is_array(value)}
