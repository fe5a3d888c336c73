"""Restores an optimizer's state by the names of its parameters, where torch goes by position."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ranktide.common.optional import is_a

from ..state import arrays
from ..state.description import Dict, List, Node, Object, SharedRef
from ..state.inventory import Inventory, is_optimizer, parameters_of
from .rebuild import StateBuilder

Groups = Sequence[Mapping[str, Any]]
Names = Sequence[Sequence[str]]
"""For each parameter, all the names that it has. A tied one has several."""

_WRAPPERS = re.compile(r"(?<![^./])(module|_orig_mod|_(checkpoint|fsdp)_wrapped_module)\.")
_MEMBERS = ("params", "param_names")


class ObjectMismatch(Exception):
    """The saved state does not fit the present object, or its parameters."""


def build_optimizer_state(
    builder: StateBuilder, inventory: Inventory, node: Node, rank: int, like: Any
) -> Any:
    """The state dict to load into `like`, which is an optimizer or an optimizer's state dict."""
    optimizer = like if is_optimizer(like) else inventory.optimizer_behind(like)
    groups = optimizer.param_groups if optimizer else like["param_groups"]
    state = node.state if isinstance(node, Object) else node
    entries = dict(builder.children(state, "")) if isinstance(state, Dict) else {}
    saved = builder.build(entries.get("param_groups"), rank)
    parameters = parameters_of(optimizer) if optimizer else []
    standard = "state" in entries and is_optimizer_state({"state": {}, "param_groups": saved})
    if not standard:
        saved = [{"params": group} for group in node.parameters] if isinstance(node, Object) else []
    paths = inventory.paths(optimizer) if optimizer else []
    order = pair_parameters(saved, node.paths if isinstance(node, Object) else [], groups, paths)
    if builder.descriptions[0].revision < 2 and not (
        has_own_names(saved) and has_own_names(groups)
    ):
        own = {names[0] for names in paths if names}
        declared = [names[0] for names in inventory.parameter_paths.values() if names[0] in own]
        check_declared_alike(declared, _leaf_names(builder, builder.descriptions[rank].tree, ""))
    if isinstance(node, Object):
        shapes = [shape for group in node.parameters for shape in group]
        for here, parameter in enumerate(parameters):
            if (shape := shapes[order[here]]) != tuple(parameter.shape):
                raise ObjectMismatch(
                    f"parameter {here} was saved with shape {shape}, but here "
                    f"{tuple(parameter.shape)}"
                )
    # Before its first step it has no state, so each parameter shows how to slice it.
    keys = saved_keys(saved) if standard else range(len(order))
    slices = {
        keys[order[here]]: _Everywhere(parameter)
        for here, parameter in enumerate(parameters)
        if arrays.is_dtensor(parameter)
    }
    content = builder.build(state, rank, {"state": slices})
    if standard:
        return rearranged(content, order, groups, optimizer)
    if order != sorted(order):
        raise ObjectMismatch(
            "its parameters are in another order, and its state dict is not torch's"
        )
    return content


def is_optimizer_state(content: Any) -> bool:
    if not isinstance(content, dict) or not isinstance(content.get("state"), dict):
        return False
    groups = content.get("param_groups")
    return isinstance(groups, list) and all(isinstance(g, dict) and "params" in g for g in groups)


def has_own_names(groups: Groups) -> bool:
    return all("param_names" in group for group in groups)


def has_moved(saved: Groups, present: Groups) -> bool:
    """Whether the saved and present groups name the same parameters in different orders."""
    if not (has_own_names(saved) and has_own_names(present)):
        return False
    old, new = (_unwrapped(_own_names(groups)) for groups in (saved, present))
    return old != new and sorted(map(list, old)) == sorted(map(list, new))


def unwrapped(name: str) -> str:
    """A name without what DDP, FSDP, `compile` and activation checkpointing add to it."""
    return _WRAPPERS.sub("", name)


def pair_parameters(saved: Groups, saved_paths: Names, present: Groups, paths: Names) -> list[int]:
    """For each present parameter, the position of the saved one that has its name.

    Paths in the state count first, and then the optimizer's own names. Parameters that have
    neither, or share a name, are paired in order.
    """
    sizes = [[len(group["params"]) for group in groups] for groups in (saved, present)]
    if sorted(sizes[0]) != sorted(sizes[1]):
        raise ObjectMismatch(f"saved with groups of {sizes[0]} parameters, but here {sizes[1]}")
    count = sum(sizes[0])
    namings = [(saved_paths, paths)] if saved_paths and paths else []
    if has_own_names(saved) and has_own_names(present):
        namings.append((_own_names(saved), _own_names(present)))
    pairs: dict[int, int] = {}
    for old, new in namings:
        _pair_by_name(old, new, pairs)
        if len(pairs) < count:
            _pair_by_name(_unwrapped(old), _unwrapped(new), pairs)
    spare = sorted(set(range(count)) - set(pairs.values()))
    for here, there in zip([n for n in range(count) if n not in pairs], spare, strict=True):
        for old, new in namings:
            if old[there] and new[here]:
                raise ObjectMismatch(
                    f"saved for the parameter {old[there][0]}, but here {new[here][0]}"
                )
        pairs[here] = there
    return [pairs[here] for here in range(count)]


def rearranged(content: Any, order: list[int], present: Groups, optimizer: Any) -> Any:
    """A saved state dict, with its parameters and groups in the present order."""
    saved = content["param_groups"]
    groups, start = [], 0
    group_of = [number for number, group in enumerate(saved) for _ in group["params"]]
    for number, group in enumerate(present):
        positions = range(start, start := start + len(group["params"]))
        sources = {group_of[order[here]] for here in positions} or {number}
        source = saved[min(sources)]
        if len(sources) > 1 or len(source["params"]) != len(positions):
            raise ObjectMismatch(
                f"the parameters of group {number} were grouped otherwise when saved"
            )
        if "initial_lr" in source and _settings(source) != _settings(saved[number]):
            raise ObjectMismatch(
                "its groups are in another order than when saved, which the lists of a "
                "learning-rate scheduler cannot follow"
            )
        settings = {key: value for key, value in source.items() if key not in _MEMBERS}
        groups.append(settings | {"params": list(positions)})
    if order == sorted(order):
        return content
    if is_a(optimizer, "torch.optim", "LBFGS"):
        raise ObjectMismatch(
            "its parameters are in another order, and LBFGS keeps one vector for all"
        )
    keys = saved_keys(saved)
    moved = {keys[there]: here for here, there in enumerate(order)}
    state = {moved.get(key, key): entry for key, entry in content["state"].items()}
    # With no names in the groups, torch keeps the present ones.
    return {**content, "state": state, "param_groups": groups}


def saved_keys(groups: Groups) -> list[Any]:
    """By position, each parameter's key in the state dict."""
    return [key for group in groups for key in group["params"]]


def check_declared_alike(declared: Iterable[str], saved: Iterable[str]) -> None:
    """Raise if a module's order has changed, on which a checkpoint without names relies."""
    position = {unwrapped(name): number for number, name in enumerate(saved)}
    last: dict[str, str] = {}
    for name in filter(position.__contains__, map(unwrapped, declared)):
        module = name.rpartition("/")[0]
        if position[last.get(module, name)] > position[name]:
            raise ObjectMismatch(
                f"{name} was declared before {last[module]} when saved, and this checkpoint is "
                "too old to name its optimizer's parameters. Declare them in that order"
            )
        last[module] = name


def _own_names(groups: Groups) -> Names:
    return [[name] for group in groups for name in group["param_names"]]


def _unwrapped(names: Names) -> Names:
    return [list(map(unwrapped, of_one)) for of_one in names]


def _pair_by_name(saved: Names, present: Names, pairs: dict[int, int]) -> None:
    taken = set(pairs.values())
    named: defaultdict[str, deque[int]] = defaultdict(deque)
    for there, names in enumerate(saved):
        for name in names:
            named[name].append(there)
    for here, names in enumerate(present):
        for name in names:
            while here not in pairs and named[name]:
                if (there := named[name].popleft()) not in taken:
                    pairs[here] = there
                    taken.add(there)


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's settings, to compare. A tensor may not be read yet, so it equals only itself."""
    return {
        key: id(value) if arrays.is_array(value) else repr(value)
        for key, value in group.items()
        if key not in _MEMBERS
    }


class _Everywhere(dict[Any, Any]):
    """A mapping that has one value under every key."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def get(self, key: Any, default: Any = None) -> Any:
        return self._value


def _leaf_names(builder: StateBuilder, node: Node, name: str) -> Iterator[str]:
    for path, inner in builder.walk(node, name):
        if isinstance(inner, SharedRef):
            yield from _leaf_names(builder, builder.shared(inner), path)
        elif not isinstance(inner, Dict | List):
            yield path
