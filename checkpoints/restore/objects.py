"""Loads objects that alone can tell whether their state fits, and the objects that they hold."""

import copy
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from ranktide.common.loaded_types import is_a, is_tensor

from ..state import arrays, plain
from ..state.description import Array, Dict, Generator, List, Merged, Node, Object, Text
from ..state.inventory import (
    OPTIMIZER_STATE,
    Inventory,
    is_merged,
    is_optimizer,
    is_stateful,
    leaves,
    object_kind,
)
from ..wrappers import Replicated
from .optimizer_matching import Misfit, is_optimizer_state
from .optimizer_state import build_optimizer_state
from .rebuild import Builder, filled_like
from .relinking import Relinker


class _StandIn(OrderedDict[Any, Any]):
    """A state dict, given where an object was saved. Its holder must not keep it for the object."""


class _Trial(NamedTuple):
    name: str
    load: Callable[[Any], object]
    content: Any
    present: Callable[[], Any]


class Objects:
    """What an object holds is restored where it is, before the object, which then gets it back.

    So a held optimizer still trains the held module, and both are the ones that the caller has.
    """

    def __init__(
        self, builder: Builder, inventory: Inventory, changes: list[Callable[[], object]]
    ) -> None:
        """`changes` takes what cannot be undone, and so waits until the restore is certain."""
        self._changes = changes
        self._builder, self._inventory = builder, inventory
        self._trials: list[_Trial] = []
        self._undo: list[tuple[_Trial, Any]] = []
        self._held: dict[int, Any] = {}
        self._accepted: dict[int, Any] = {}
        """By an object's id, the content that it last loaded."""
        self._stood_in = False

    def plan(self, node: Object, rank: int, value: Any, name: str) -> None:
        present = self._inventory.state_of(value)
        if is_optimizer(value) and not holds_objects(node.state):
            content = self.optimizer_state(node, rank, value, name)
        else:
            content = self.content(node.state, rank, present, name)
        snapshot = partial(self._snapshot, present)
        self._trials.append(_Trial(name, partial(self._load, value), content, snapshot))

    def content(self, node: Node, rank: int, present: Any, holder: str) -> Any:
        """Saved state to give to a holder, with the live objects of its `present` state in it."""
        return self._builder.build(node, rank, present, partial(self._adopt, holder))

    def plan_merged(self, node: Merged, value: Any) -> None:
        choose = getattr(value, "wanted_parts", None)
        wanted = choose(len(self._builder.descriptions)) if choose else None
        self._changes.append(partial(value.restore_parts, self._builder.parts(node.name, wanted)))

    def optimizer_state(self, node: Node, rank: int, like: Any, name: str) -> Any:
        """`like` is an optimizer, or its state dict."""
        optimizer = like if is_optimizer(like) else self._inventory.optimizer_behind(like)
        groups = optimizer.param_groups if optimizer else like["param_groups"]
        try:
            return build_optimizer_state(
                self._builder, self._inventory, node, rank, optimizer, groups
            )
        except Misfit as misfit:
            self._builder.differences.append(f"{name or 'the state'}: {misfit}")
            return None

    def try_all(self) -> list[str]:
        """Returns why one of them refused, if it did."""
        snapshots = []
        try:
            for trial in self._trials:
                snapshots.append(trial.present())
            for trial, snapshot in zip(self._trials, snapshots, strict=True):
                self._undo.append((trial, snapshot))
                trial.load(trial.content)
        except Misfit as misfit:
            return [f"{trial.name}: {misfit}"]
        except Exception as error:
            return [f"{trial.name}: its load_state_dict raised {error!r}"]
        return []

    def undo(self) -> None:
        for trial, snapshot in self._undo:
            trial.load(snapshot)

    def _adopt(self, holder: str, node: Node, rank: int, like: Any) -> Any:
        """What stands for a node in a holder's content, or NotImplemented if it is mere data."""
        if isinstance(node, Merged) and is_merged(like):
            self.plan_merged(node, like)
        elif isinstance(node, Object) and is_stateful(like):
            name, kind = self._inventory.name_of(like) or holder, object_kind(like)
            if node.kind == kind:
                self.plan(node, rank, like, name)
            else:
                self._builder.differences.append(f"{name}: saved as {node.kind}, but here {kind}")
        elif is_optimizer_state(like):
            return self.optimizer_state(node, rank, like, holder)
        elif isinstance(node, Object):
            content = self.content(node.state, rank, like, holder)
            expected = node.kind == OPTIMIZER_STATE or isinstance(like, Mapping)
            return content if expected else self._stand_in(content)
        elif _is_same_parameter(node, like):
            self._plan_copy(like, self._builder.build(node, rank, like.detach()), holder)
        elif isinstance(node, Generator) and node.kind == plain.generator_kind(like):
            self._plan_generator(like, node, holder)
        elif isinstance(node, Text) and node.kind == "pickle":
            return self._relinked(node, like, holder)
        else:
            return NotImplemented
        self._held[id(like)] = like
        return like

    def _relinked(self, saved: Text, like: Any, holder: str) -> Any:
        relinker = Relinker(self._inventory)
        content = relinker.relink(saved, like)
        try:
            relinker.check_optimizers()
        except Misfit as misfit:
            self._builder.differences.append(f"{holder}: {misfit}")
        if content is like:  # pickled by name, as a Python module is, which cannot be copied
            self._held[id(like)] = like
        for live, copied in relinker.pairs.values():
            self._held[id(live)] = live
            # What the state holds in its own right is restored there.
            if live is like or not (self._inventory.name_of(live) or live is self._inventory.state):
                self._plan_copy(live, copied, holder)
        return content

    def _plan_copy(self, live: Any, copied: Any, name: str) -> None:
        if kind := plain.generator_kind(live):
            self._plan_generator(live, plain.encode_generator(kind, copied), name)
        elif is_stateful(live):
            snapshot = partial(self._snapshot, self._inventory.state_of(live))
            self._trials.append(_Trial(name, live.load_state_dict, copied.state_dict(), snapshot))
        else:
            data = live.detach()
            self._trials.append(_Trial(name, data.copy_, copied.detach(), data.clone))

    def _plan_generator(self, live: Any, saved: Generator, name: str) -> None:
        now = partial(plain.encode_generator, saved.kind, live)
        self._trials.append(_Trial(name, partial(plain.restore_generator, live), saved, now))

    def _snapshot(self, present: Any) -> Any:
        # The memo keeps held objects out of the copy: each has a trial of its own.
        return copy.deepcopy(present, dict(self._held))

    def _load(self, target: Any, content: Any) -> None:
        try:
            target.load_state_dict(content)
        except Exception:
            # It may be one that passes each entry on to a held object's load_state_dict.
            if not any(id(leaf) in self._accepted for _, leaf in leaves(content)):
                raise
            content = self._as_state_dicts(content)
            target.load_state_dict(content)
        self._accepted[id(target)] = content
        if self._stood_in and _holds_stand_in(target.state_dict()):
            raise Misfit(
                "it would be left with a dict in place of an object that it held when saved. Make "
                "that object before the restore, and let load_state_dict assign all of its objects "
                "or load all of them"
            )

    def _as_state_dicts(self, content: Any) -> Any:
        if id(content) in self._accepted:
            return self._stand_in(self._accepted[id(content)])
        if isinstance(content, Replicated):
            return Replicated(self._as_state_dicts(content.value))
        if isinstance(content, dict):
            return filled_like(content, {k: self._as_state_dicts(v) for k, v in content.items()})
        if isinstance(content, list | tuple):
            items = map(self._as_state_dicts, content)
            return filled_like(content, [*items] if isinstance(content, list) else (*items,))
        return content

    def _stand_in(self, content: Any) -> Any:
        self._stood_in = True
        return _StandIn(content) if isinstance(content, dict) else content


def holds_objects(node: Node) -> bool:
    if isinstance(node, Dict | List):
        return any(map(holds_objects, node.values if isinstance(node, Dict) else node.items))
    return isinstance(node, Object | Merged)


def _is_same_parameter(node: Node, like: Any) -> bool:
    if not (isinstance(node, Array) and is_tensor(like)):
        return False
    trained = is_a(like, "torch.nn", "Parameter") or like.requires_grad
    alike = (node.shape, node.dtype) == (tuple(like.shape), arrays.dtype_name(like.dtype))
    return bool(trained and like.is_leaf and alike)


def _holds_stand_in(content: Any) -> bool:
    if isinstance(content, Replicated):
        content = [content.value]
    if not isinstance(content, dict | list | tuple | deque):
        return False
    items = content.values() if isinstance(content, dict) else content
    return any(isinstance(item, _StandIn) or _holds_stand_in(item) for item in items)
