"""Checkpoints in memory, erasure coded across nodes, that restore on any number of ranks."""

from typing import TYPE_CHECKING

from ranktide.common.optional import lazy_exports

from .errors import CheckpointLost, CheckpointMismatch, Preempted
from .wrappers import Replicated, Shard

if TYPE_CHECKING:
    from .checkpointer import Checkpointer
    from .disk.reader import load
    from .memory.housekeeping import free_memory
else:
    # Agents import `memory.housekeeping`, and must not wait for numpy to load.
    __getattr__ = lazy_exports(
        __name__,
        Checkpointer=".checkpointer",
        free_memory=".memory.housekeeping",
        load=".disk.reader",
    )


__all__ = [
    "CheckpointLost",
    "CheckpointMismatch",
    "Checkpointer",
    "Preempted",
    "Replicated",
    "Shard",
    "free_memory",
    "load",
]
