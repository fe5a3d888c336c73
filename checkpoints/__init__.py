"""Checkpoints in memory, erasure coded across nodes, that restore on any number of ranks."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import CheckpointLost, CheckpointMismatch, Preempted
from .wrappers import Replicated, Shard

if TYPE_CHECKING:
    from .checkpointer import Checkpointer
    from .disk.reader import load
    from .memory.housekeeping import free_memory
else:
    # Node agents import `housekeeping`, and should not pay for numpy.
    _MODULES = {
        "Checkpointer": ".checkpointer",
        "free_memory": ".memory.housekeeping",
        "load": ".disk.reader",
    }

    def __getattr__(name):
        if name in _MODULES:
            return getattr(import_module(_MODULES[name], __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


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
