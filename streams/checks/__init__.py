"""The checks that `put` makes of a sample, and the `finite` option that chooses among them.

The controller imports this file, so it must not import numpy.
"""

from collections.abc import Collection, Iterable
from typing import TypeAlias

from ..errors import StreamError

#: Whether all fields must be finite, or the sorted names of the only ones that must.
Finite: TypeAlias = bool | tuple[str, ...]


def parse_finite(finite: bool | Iterable[str]) -> Finite:
    if isinstance(finite, bool):
        return finite
    if isinstance(finite, Iterable) and not isinstance(finite, str | dict):
        names = list(finite)
        if all(isinstance(name, str) and name for name in names):
            return tuple(sorted(set(map(str, names)))) or False
    raise TypeError(
        f"finite is True, False or a list of the fields to check, such as ['u'], not {finite!r}."
    )


def fields_to_check(finite: Finite, fields: Collection[str], *, whole: bool = True) -> list[str]:
    """The fields that must be finite. In a `whole` sample, each listed name must occur."""
    if isinstance(finite, bool):
        return list(fields) if finite else []
    if whole and (unknown := [name for name in finite if name not in fields]):
        raise StreamError(
            f"finite lists the field {unknown[0]!r}, but the sample's fields are "
            f"{', '.join(map(repr, fields))}. Correct the name."
        )
    return [name for name in fields if name in finite]
