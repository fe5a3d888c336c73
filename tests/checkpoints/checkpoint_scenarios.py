"""Runs scenarios on MPI ranks: `checkpoint_scenarios.py NAME... DIRECTORY`."""

import os
import sys
from pathlib import Path

import checkpoint_agreement
import checkpoint_first_saves
import checkpoint_formats
import checkpoint_holders
import checkpoint_losses
import checkpoint_resizes
import mpi4py
from checkpoint_rig import Nodes

from ranktide.checkpoints.memory import stripes
from ranktide.checkpoints.ranks import group

MODULES = [
    checkpoint_agreement,
    checkpoint_first_saves,
    checkpoint_formats,
    checkpoint_holders,
    checkpoint_losses,
    checkpoint_resizes,
]
stripes.CHUNK_BYTES = 64 << 10  # many stripes from little data
group.GRACE_S = 0.3

if __name__ == "__main__":
    *names, top = sys.argv[1:]
    if names == ["without_threads"]:
        mpi4py.rc.thread_level = "funneled"
    from mpi4py import MPI

    nodes = Nodes(MPI.COMM_WORLD)
    for name in names:
        [scenario] = [getattr(module, name) for module in MODULES if hasattr(module, name)]
        scenario(nodes, Path(top, name))
        nodes.barrier()
        nodes.lose(os.listdir(nodes.base))  # the next scenario finds empty memory
        if MPI.COMM_WORLD.rank == 0:
            print(name, "passed", flush=True)
