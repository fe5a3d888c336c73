"""Guards a generator expression that is read after the workflow has moved on.

In `for nu in values: run.map(f, ((nu, n) for n in range(10**6)))`, late items would get a later nu.
"""

import dis
from collections.abc import Iterator
from types import GeneratorType, ModuleType
from typing import Any

from ..keys.bytecode import analyse


def outer_values(items: object) -> dict[str, Any]:
    """The data that a generator expression reads from the code around it."""
    if not isinstance(items, GeneratorType) or items.gi_code.co_name != "<genexpr>":
        return {}
    code, frame = items.gi_code, items.gi_frame
    if frame is None:
        return {}
    values = {name: frame.f_locals.get(name) for name in code.co_freevars}
    values |= {
        name: frame.f_globals[name] for name, *_ in analyse(code).lookups if name in frame.f_globals
    }
    # Variables that the expression itself assigns, with :=, are meant to change.
    for step in dis.get_instructions(code):
        if step.opname in ("STORE_DEREF", "STORE_GLOBAL"):
            values.pop(step.argval, None)
    return {
        n: value
        for n, value in values.items()
        if not (callable(value) or isinstance(value, ModuleType))
    }


def may_block(values: dict[str, Any]) -> bool:
    """Whether reading the generator could wait for something that the workflow does after `map`."""
    libraries = ("threading", "queue", "_queue", "multiprocessing", "concurrent", "ranktide")
    return any(type(value).__module__.startswith(libraries) for value in values.values())


def guarded(items: "GeneratorType[Any, Any, Any]", values: dict[str, Any]) -> Iterator[Any]:
    closure = items.gi_code.co_freevars
    for item in items:
        frame = items.gi_frame
        assert frame is not None
        for name, value in values.items():
            if (frame.f_locals if name in closure else frame.f_globals).get(name) is not value:
                raise RuntimeError(
                    f"The generator expression given to map reads {name}, which the workflow "
                    "changed before all its items were read. Pass a list instead."
                )
        yield item
