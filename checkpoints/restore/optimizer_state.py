"""Builds an optimizer's saved state for the parameters that it has at the restore."""

from collections.abc import Iterator
from typing import Any

from ..state import arrays
from ..state.description import Dict, List, Node, Object, Shared
from ..state.inventory import Inventory, parameters_of
from .optimizer_matching import (
    Groups,
    Misfit,
    check_declared_alike,
    has_own_names,
    is_optimizer_state,
    pair_parameters,
    rearranged,
    saved_keys,
)
from .rebuild import Builder


def build_optimizer_state(
    builder: Builder, inventory: Inventory, node: Node, rank: int, optimizer: Any, groups: Groups
) -> Any:
    """`optimizer` is None if only the `groups` of its state dict are known. Raises `Misfit`."""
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
        check_declared_alike(declared, _names(builder, builder.descriptions[rank].tree, ""))
    if isinstance(node, Object):
        shapes = [shape for group in node.parameters for shape in group]
        for here, parameter in enumerate(parameters):
            if (shape := shapes[order[here]]) != tuple(parameter.shape):
                raise Misfit(
                    f"parameter {here} was saved with shape {shape}, but here "
                    f"{tuple(parameter.shape)}"
                )
    # Before its first step it has no state, so each parameter shows how to slice it.
    keys = saved_keys(saved) if standard else range(len(order))
    like = {
        keys[order[here]]: _Everywhere(parameter)
        for here, parameter in enumerate(parameters)
        if arrays.is_dtensor(parameter)
    }
    content = builder.build(state, rank, {"state": like})
    if standard:
        return rearranged(content, order, groups, optimizer)
    if order != sorted(order):
        raise Misfit("its parameters are in another order, and its state dict is not torch's")
    return content


class _Everywhere(dict[Any, Any]):
    """A mapping that has one value under every key."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def get(self, key: Any, default: Any = None) -> Any:
        return self._value


def _names(builder: Builder, node: Node, name: str) -> Iterator[str]:
    if isinstance(node, Shared):
        yield from _names(builder, builder.shared(node), name)
    elif isinstance(node, Object):
        yield from _names(builder, node.state, name)
    elif isinstance(node, Dict | List):
        for path, child in builder.children(node, name):
            yield from _names(builder, child, path)
    else:
        yield name
