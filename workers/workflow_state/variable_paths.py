"""Names a variable inside a module in a way that another process can follow."""

import importlib
from contextlib import suppress
from enum import Enum
from types import ModuleType
from typing import Any, NamedTuple

Step = str | tuple[Any]
"""The name of an attribute, or else the key of an item."""


class Absent(Enum):
    ABSENT = 0


ABSENT = Absent.ABSENT
"""The value of a variable that has been deleted, or was never set."""


class VariablePath(NamedTuple):
    module: str
    steps: tuple[Step, ...]

    def __str__(self) -> str:
        steps = (f".{step}" if isinstance(step, str) else f"[{step[0]!r}]" for step in self.steps)
        return self.module + "".join(steps)

    def then(self, *steps: Step) -> "VariablePath":
        return VariablePath(self.module, (*self.steps, *steps))

    def owner(self) -> Any:
        """The object that holds the variable. Its module is imported if need be."""
        owner: Any = importlib.import_module(self.module)
        for step in self.steps[:-1]:
            found = read(owner, step)
            inherited = found is ABSENT and isinstance(step, str)
            owner = getattr(owner, str(step), ABSENT) if inherited else found
        return owner

    def value(self) -> Any:
        return read(self.owner(), self.steps[-1])


def read(owner: Any, step: Step) -> Any:
    """A variable's value, or ABSENT. A method comes as its class holds it, to be put back."""
    try:
        if not isinstance(step, str):
            return owner[step[0]]
        if isinstance(owner, type) or type(owner) is ModuleType:
            return vars(owner)[step]
        return getattr(owner, step)
    except (AttributeError, LookupError, TypeError, ValueError):  # the last is an empty cell's
        return ABSENT


def write(owner: Any, step: Step, value: Any) -> None:
    if value is ABSENT:
        with suppress(AttributeError, LookupError):
            delattr(owner, step) if isinstance(step, str) else owner.__delitem__(step[0])
    elif isinstance(step, str):
        setattr(owner, step, value)
    else:
        owner[step[0]] = value
