"""Scenarios of the stored formats."""

import random
import shutil

import numpy as np
from checkpoint_rig import Ledger

from ranktide.checkpoints import Checkpointer, Replicated, Shard
from ranktide.checkpoints.memory import stripes


def stored_formats(nodes, directory):
    """`directory` holds the fixture's two levels, which format 1 wrote for these same arrays."""
    for layout, step in ("ac", 2), ("xy", 1):
        if comm := nodes.gang(layout):
            state = stored_state(0, comm.rank, 2)
            checkpoints = Checkpointer(comm, directory, disk=False)
            assert checkpoints.restore(state) == step
            checkpoints.abandon()
            expected = stored_state(step, comm.rank, 2)
            assert np.array_equal(state["u"].value, expected["u"].value)
            assert state["rest"].value[:-1] == expected["rest"].value[:-1]
            assert state["rest"].value[-1].random() == expected["rest"].value[-1].random()
            assert state["ledger"].items.tolist() == [step, step + 1, step + 2]


def stored_state(step, rank, size):
    low, high = 600 * rank // size, 600 * (rank + 1) // size
    rest = [step, {"big": 2**70 * step}, np.float32(step), random.Random(step)]
    u = Shard(np.arange(low, high) * float(step), low, 600)
    return {"u": u, "rest": Replicated(rest), "ledger": Ledger([step + rank])}


def write_stored_formats(nodes, directory):
    """Makes a new fixture: see test_stored_formats."""
    stripes.CHUNK_BYTES = 1024
    comm = nodes.gang("abc")
    checkpoints = Checkpointer(comm, directory / "checkpoints", disk=False)
    checkpoints.save(1, stored_state(1, comm.rank, 3))
    checkpoints.flush()
    checkpoints.save(2, stored_state(2, comm.rank, 3))
    checkpoints.abandon()
    nodes.barrier()
    [folder] = {path.parent for path in nodes.files("abc"[comm.rank], "*.data")}
    shutil.copytree(folder, directory / "abc"[comm.rank], ignore=shutil.ignore_patterns("owner*"))
