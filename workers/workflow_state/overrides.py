"""Puts the workflow's values and environment variables in place of a worker's own, and back."""

import os
import pickle
from collections.abc import Iterable
from types import NoneType
from typing import Any, NamedTuple

from .variable_paths import Absent, VariablePath, read, write

ATOMS = (NoneType, Absent, bool, int, float, complex, str, bytes)


def is_constant(value: Any) -> bool:
    return all(map(is_constant, value)) if type(value) is tuple else isinstance(value, ATOMS)


class PackedValues(NamedTuple):
    places: list[VariablePath]
    pickled: bytes  # a list, so that what is one object in the workflow is one here
    mutable: bool


class Override:
    def __init__(self, values: PackedValues, chosen: Iterable[int] | None = None) -> None:
        """Import the values' modules. `chosen` are the positions of those to use, if not all."""
        self._values = values
        self._loaded: list[Any] = pickle.loads(values.pickled)
        self._used = False
        positions = range(len(values.places)) if chosen is None else chosen
        self._targets = [
            (position, values.places[position].owner(), values.places[position].steps[-1])
            for position in positions
        ]
        self._own = [read(owner, step) for _, owner, step in self._targets]

    def apply(self) -> None:
        """Set the values before each call, since the last may have rebound or changed them."""
        if self._used and self._values.mutable:
            self._loaded = pickle.loads(self._values.pickled)
        self._used = True
        for position, owner, step in self._targets:
            if read(owner, step) is not self._loaded[position]:
                write(owner, step, self._loaded[position])

    def undo(self) -> None:
        for (_, owner, step), value in zip(self._targets, self._own, strict=True):
            if read(owner, step) is not value:  # an enum refuses even its own member
                write(owner, step, value)


class EnvironmentOverrides:
    def __init__(self) -> None:
        self._at_start = dict(os.environb)
        self.wanted: dict[bytes, bytes | None] = {}

    def choose(self, changes: dict[bytes, bytes | None]) -> None:
        for name in self.wanted:
            _set_variable(name, self._at_start.get(name))
        self.wanted = changes
        self.enforce()

    def enforce(self) -> None:
        for name, text in self.wanted.items():
            if os.environb.get(name) != text:
                _set_variable(name, text)


def _set_variable(name: bytes, text: bytes | None) -> None:
    if text is None:
        os.environb.pop(name, None)
    else:
        os.environb[name] = text
