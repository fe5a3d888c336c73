"""What counts of an ordinary object: the recipe that pickle has for it, with its lasting state."""

import copyreg
from collections.abc import Callable
from contextlib import suppress
from types import MappingProxyType
from typing import Any

from ranktide.common.stored.names import entry_with_attributes, stored_recipe

from ..user_modules import is_users
from .cached_properties import without_cached
from .inner_functions import writes_of_class
from .recognition import on_failure
from .state import (
    cleaner_for,
    description_for,
    unused_description_for,
    without_addresses,
    without_tallies,
)

_VIEWS: set[type] = {MappingProxyType, type({}.keys()), type({}.values()), type({}.items())}


@on_failure(None)
def description_of(value: Any, kind: type, as_format_1: bool) -> tuple[Any, ...] | None:
    """For an object whose pickle does not serve."""
    if kind in _VIEWS:
        return kind.__name__, dict(value) if kind is MappingProxyType else list(value)
    describe = description_for(kind) or (None if as_format_1 else unused_description_for(kind))
    return ("described", kind, describe(value)) if describe else None


def recipe_of(value: Any, kind: type, as_format_1: bool) -> Any:
    """A tuple or a name. It raises for what cannot be pickled."""
    reducer = copyreg.dispatch_table.get(kind)
    if reducer and isinstance(value, BaseException) and not as_format_1:
        # Importing Dask makes tblib pickle every exception, along with its traceback.
        reducer = None if reducer.__module__.startswith("tblib") else reducer
    return reducer(value) if reducer else value.__reduce_ex__(4)


def lasting_parts(
    value: Any, recipe: Any, as_format_1: bool, describe: Callable[[Any], object]
) -> tuple[Any, ...]:
    """`describe` gives what is equal for equal values, caches and all."""
    kind: type = type(value)
    if len(recipe) < 3:
        return tuple(recipe)
    if entry := entry_with_attributes(kind):
        recipe = stored_recipe(kind, entry, recipe)
    state = without_addresses(recipe[2])
    if not as_format_1:
        if clean := cleaner_for(kind):
            with suppress(Exception):  # with another version of its library, all of it counts
                state = clean(value, state)
        elif type(state) is dict and "__wrapped__" in state and not is_users(kind.__module__):
            state = without_tallies(state, writes_of_class(kind))
        state = without_cached(value, state, describe)
    # The fourth and fifth parts are iterators over its items.
    return (*recipe[:2], state, *(None if part is None else list(part) for part in recipe[3:5]))
