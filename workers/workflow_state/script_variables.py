"""Takes back what a call has done to the variables of the workflow's script.

A worker keeps one copy of a task's functions and classes for all its calls. Their globals,
closures, default arguments and attributes are compared with the workflow's values before
each call, which also finds a write through an alias or a method.
"""

import io
import pickle
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set
from types import FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any

from xxhash import xxh3_128

from ..errors import Permanent
from ..pickling.values import WorkerPickler
from .overrides import is_constant
from .variable_paths import ABSENT, Step, read, write

ALWAYS_COMPARED_BYTES = 64 << 10
RUNNING_PER_COMPARING = 20
"""Larger values may take longer to compare than a call runs, so they get this share of the time."""

_Variable = tuple[str, Any, Step]
"""Its name, the object that holds it, and its attribute or key there."""

_kept_in_place: dict[int, Any] = {}


class ScriptVariables:
    def __init__(self, task: str, code: Iterable[FunctionType | type], written: Set[str]) -> None:
        """`written` are the names that the script's source visibly writes to."""
        found = {(id(v[1]), v[2]): v for one in code for v in _variables_of(one)}.values()
        variables = [(*v, value) for v in found if not _is_cache(value := read(*v[1:]))]
        mutable = [v for v in variables if not (is_constant(v[3]) or _stays_in_place(v[3]))]
        self._task = task
        self._bindings = {(id(owner), s): (owner, s, value) for _, owner, s, value in variables}
        self._mutable = [(owner, step) for _, owner, step, _ in mutable]
        self._names = [name for name, *_ in mutable]
        self._values = [value for *_, value in mutable]
        self._in_place: dict[int, Any] = {}
        _LocalPickler(file := io.BytesIO(), self._in_place).dump(self._values)
        self._pickled, self._digest = file.getvalue(), _digest(self._values)
        small = len(self._pickled) <= ALWAYS_COMPARED_BYTES
        self._always_compare = small or not written.isdisjoint(self._names)
        self._calls = self._compared_after = 0
        self._due = 0.0

    def reset(self) -> None:
        """Call it before each call but the first."""
        self._calls += 1
        if self._values and (self._always_compare or self._is_due()):
            self._compare()
        for owner, step, value in self._bindings.values():
            if read(owner, step) is not value:
                write(owner, step, value)

    def _is_due(self) -> bool:
        return self._calls >= 2 * self._compared_after or time.monotonic() >= self._due

    def _compare(self) -> None:
        began = time.monotonic()
        unchanged = self._digest and _digest(self._values) == self._digest
        unchecked, self._compared_after = self._calls - self._compared_after - 1, self._calls
        self._due = began + (time.monotonic() - began) * RUNNING_PER_COMPARING
        if unchanged:
            return
        # Later calls will most likely change them too, so they get new copies without comparing.
        self._always_compare, self._digest = True, b""
        _kept_in_place.update(self._in_place)
        self._values = pickle.loads(self._pickled)
        _kept_in_place.clear()
        for (owner, step), value in zip(self._mutable, self._values, strict=True):
            self._bindings[id(owner), step] = owner, step, value
        if unchecked:
            raise Permanent(
                f"A call of {self._task} has changed a variable of the script (one of "
                f"{', '.join(self._names)}), and up to {unchecked} later calls may have used the "
                f"changed value. Have the task change a copy, and start with --rerun {self._task}."
            )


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


def _find_in_place(identity: int) -> Any:
    return _kept_in_place[identity]


class _LocalPickler(WorkerPickler):
    """Its pickles load only in this process."""

    def __init__(self, file: Any, in_place: dict[int, Any]) -> None:
        super().__init__(file, 5)
        self._in_place = in_place

    def reducer_override(self, value: Any) -> Any:
        if value is _find_in_place:
            return NotImplemented
        if not _stays_in_place(value):
            return super().reducer_override(value)
        self._in_place[id(value)] = value
        return _find_in_place, (id(value),)


def _digest(values: list[Any]) -> bytes:
    digest = xxh3_128()
    try:
        _LocalPickler(SimpleNamespace(write=digest.update), {}).dump(values)
    except Exception:  # a call has put something like an open file there
        return b""
    return digest.digest()
