"""Replaces the copies of live objects within an unpickled value by those objects.

Otherwise a controller of the learning rate, say, would go on to steer a copy of the optimizer.
"""

import functools
import io
import pickle
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import cloudpickle

from ranktide.common.optional import is_a
from ranktide.common.stored import pickles

from ..state import plain
from ..state.description import Text
from ..state.inventory import Inventory, is_module, is_optimizer, is_stateful, parameters_of
from .optimizers import ObjectMismatch


def pickle_with_names(value: Any, inventory: Inventory) -> Text:
    """Pickle a value, followed by a second pickle that names the state's objects within it."""
    file = io.BytesIO()
    pickler = plain.LeafPickler(file)
    pickler.dump(value)
    pickled = pickler.memo.copy()
    if named := {name: one for name, one in inventory.objects.items() if id(one) in pickled}:
        pickler.dump(named)
    return plain.as_pickle(file.getvalue())


class Relinker:
    """Pairs each copy with a live object: by name in the state, or else by place in the value."""

    def __init__(self, inventory: Inventory) -> None:
        self.pairs: dict[int, tuple[Any, Any]] = {}
        """By the id of each copy, its live object and the copy."""
        self._inventory = inventory
        self._seen: dict[int, Any] = {}

    def relink(self, node: Text, like: Any) -> Any:
        """Unpickle a saved value with live objects in it. `like` is the present value."""
        unpickler = pickles.unpickler(plain.decode(node, unpickle=False).data)
        saved, named = unpickler.load(), {}
        with suppress(EOFError):
            named = unpickler.load()
        for name, copy in named.items():
            self._pair(copy, self._inventory.objects.get(name))
        self._pair(saved, like)
        return self._replace_copies(saved) if self.pairs else saved

    def check_optimizers(self) -> None:
        """A pickled optimizer is loaded by position, so its parameters must not have moved."""
        live: dict[int, Any] = {}
        for like, saved in self.pairs.values():
            if is_module(like):
                present = dict(like.named_parameters())
                live |= {id(p): present.get(name) for name, p in saved.named_parameters()}
        for like, saved in self.pairs.values():
            if is_optimizer(like) and not self._follows_names(like):
                pairs = zip(parameters_of(saved), parameters_of(like), strict=False)
                if any(live.get(id(old), new) is not new for old, new in pairs):
                    raise ObjectMismatch(
                        "the parameters of a pickled optimizer are in another order. Declare "
                        "them as they were"
                    )

    def _follows_names(self, optimizer: Any) -> bool:
        return bool(self._inventory.name_of(optimizer)) and all(self._inventory.paths(optimizer))

    def _pair(self, saved: Any, like: Any) -> None:
        # Classes are compared by name, since the script's own are pickled by value.
        alike = type(saved).__qualname__ == type(like).__qualname__
        if saved is like or not alike or plain.is_plain(saved) or id(saved) in self._seen:
            return
        self._seen[id(saved)] = saved
        if is_stateful(like) or _is_parameter(like, saved) or _is_generator(like, saved):
            self.pairs[id(saved)] = like, saved
            return
        present = _parts(like)
        for key, part in _parts(saved).items():
            if key in present:
                self._pair(part, present[key])

    def _replace_copies(self, saved: Any) -> Any:
        """Pickle it again, as only pickle finds every reference and can remake tuples."""
        file = io.BytesIO()
        pickler = cloudpickle.Pickler(file)
        pickler.persistent_id = lambda value: id(value) if id(value) in self.pairs else None
        pickler.dump(saved)
        return _LiveUnpickler(file.getvalue(), self.pairs).load()


class _LiveUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, pairs: dict[int, tuple[Any, Any]]) -> None:
        super().__init__(io.BytesIO(data))
        self._pairs = pairs

    def persistent_load(self, key: int) -> Any:
        return self._pairs[key][0]


def _is_parameter(like: Any, saved: Any) -> bool:
    return is_a(like, "torch.nn", "Parameter") and like.shape == saved.shape


def _is_generator(like: Any, saved: Any) -> bool:
    kind = plain.generator_kind(like)
    return kind is not None and kind == plain.generator_kind(saved)


def _parts(value: Any) -> Mapping[Any, Any]:
    """The values that `value` refers to, by key, index or attribute name."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, functools.partial):
        return {"": value.func, **dict(enumerate(value.args)), **value.keywords}
    if isinstance(value, MethodType):
        return {"self": value.__self__}
    if isinstance(value, type | ModuleType):
        return {}
    if isinstance(value, FunctionType):
        parts: dict[Any, Any] = {0: value.__defaults__, 1: value.__kwdefaults__}
        parts |= value.__globals__
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is not yet assigned
                parts[name] = cell.cell_contents
        return parts
    members = [item for kind in type(value).__mro__ for item in vars(kind).items()]
    slots = [name for name, member in members if type(member) is MemberDescriptorType]
    return {
        **{name: getattr(value, name, None) for name in slots},
        **getattr(value, "__dict__", {}),
    }
