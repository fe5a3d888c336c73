"""Adapts or refuses each rank's own values when a restore has another number of ranks."""

from functools import cached_property
from types import ModuleType

from msgspec import Struct
from msgspec.structs import replace

from ..state import plain
from ..state.description import Array, Dict, Generator, List, Node, Object, Text, children_of
from .rebuild import StateBuilder, is_global


class Resizer:
    """Acts for one of the present ranks. `refused` names the values that it cannot adapt."""

    def __init__(self, builder: StateBuilder, rank: int, size: int) -> None:
        self._builder, self._rank, self._size = builder, rank, size
        self.refused: list[str] = []

    def salt(self, name: str) -> str:
        return f"{name} {self._rank} of {self._size}"

    def refuse(self, name: str) -> None:
        self.refused.append(name)
        self._builder.differences.append(
            f"{name or 'the state'}: each of {len(self._builder.descriptions)} ranks saved its "
            f"own, and there are now {self._size}. Save it as Replicated or as a Shard, or "
            "restore on as many ranks"
        )

    def examine(self, node: Node, name: str) -> None:
        """Refuse what a restore on another number of ranks would refuse."""
        if isinstance(node, Object) and node.sharded:
            self.adapt(node, name)
        elif isinstance(node, Generator) or fits_any_size(node):
            return
        elif isinstance(node, Dict) or (
            isinstance(node, List) and any(isinstance(item, Struct) for item in node.items)
        ):
            for path, child in self._builder.children(node, name):
                self.examine(child, path)
        else:
            self.refuse(name)

    def adapt(self, node: Node, name: str) -> Node:
        """Rank 0's saved value with its generators reseeded. Refuses one that differed by rank."""
        if isinstance(node, Object):
            # The rest of a sharded module or optimizer is buffers, step counts and settings.
            if node.sharded and (node.kind == "module" or node.parameters):
                return node
            return replace(node, state=self.adapt(node.state, name))
        if is_global(node):
            return node
        if isinstance(node, Generator):
            return plain.reseeded(node, self.salt(name))
        if isinstance(node, Text) and node.kind == "pickle":
            value = plain.decode(node, unpickle=True)
            # A module is pickled by name, and to reseed it now would change the caller's state.
            if not isinstance(value, ModuleType) and (kind := plain.generator_kind(value)):
                plain.reseed_generator(value, plain.encode_generator(kind, value), self.salt(name))
                return plain.encode(value)
        outline = _outline(node)
        if isinstance(node, Array) or any(o.get(name, ...) != outline for o in self._outlines):
            self.refuse(name)
        elif isinstance(node, Dict | List):
            children = [
                self.adapt(child, path) for path, child in self._builder.children(node, name)
            ]
            if isinstance(node, Dict):
                return replace(node, values=children)
            return replace(node, items=children)
        return node

    @cached_property
    def _outlines(self) -> list[dict[str, object]]:
        return [
            {name: _outline(node) for name, node in self._builder.walk(saved.tree, "")}
            for saved in self._builder.descriptions
        ]


def fits_any_size(node: Node) -> bool:
    if isinstance(node, Dict | List):
        return all(map(fits_any_size, children_of(node)))
    return is_global(node) or (isinstance(node, Object) and fits_any_size(node.state))


def _outline(node: Node) -> object:
    """A node without its children, to compare between ranks."""
    if isinstance(node, Dict):
        return node.keys
    return (node.kind, len(node.items)) if isinstance(node, List) else node
