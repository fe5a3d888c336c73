"""Keeps the attributes of classes that travel by value as each task's definition had them.

cloudpickle makes one class in each process for all copies of it, and sets its attributes again with
every copy that arrives. Left alone, one call's arguments would change another call's settings.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

own: WeakSet[type] = WeakSet()
"""The classes that this process has made and sent out."""
received: WeakSet[type] = WeakSet()


class ClassStates:
    """The attributes of the classes that came with one task's definition."""

    def __init__(self) -> None:
        self.recording = False
        self.setters: dict[type, Callable[[], object]] = {}

    def activate(self) -> None:
        global _active
        _active = self
        for setter in self.setters.values():
            setter()


_active = ClassStates()


def guard(kind: type, reduced: Any) -> Any:
    """Route the state in cloudpickle's reduction for `kind` through `set_state`."""
    if not isinstance(reduced, tuple) or len(reduced) != 6:
        return reduced  # it goes by name
    if kind not in received:
        own.add(kind)
    return (*reduced[:2], (reduced[5], reduced[2]), None, None, set_state)


def set_state(kind: type, packed: tuple[Callable[[type, Any], object], Any]) -> None:
    if kind in own or (kind in _active.setters and not _active.recording):
        return
    setter = partial(packed[0], kind, packed[1])
    received.add(kind)
    setter()
    if _active.recording:
        _active.setters[kind] = setter
