"""The ranks of a testbed step: `checkpoint_job.py VERB DIRECTORY ...`. Rank 0 prints a line."""

import os
import sys
import time
from pathlib import Path

import numpy as np
from checkpoint_rig import assert_is_step, spread_state

from ranktide.checkpoints import Checkpointer, CheckpointLost, Preempted, Replicated
from ranktide.workers.system.mpich_pmi2_workaround import gaps_filled

with gaps_filled():
    from mpi4py import MPI

comm = MPI.COMM_WORLD
ROWS = 20_000


def save(top, *cases):
    """A case is a directory's name: its parity, then "disk" if step 1 is to be flushed."""
    for case in cases:
        checkpoints = Checkpointer(comm, top / case, parity=int(case[0]), disk=False)
        for step in 1, 2:
            checkpoints.save(step, spread_state(step, comm.rank, comm.size, rows=ROWS))
            if step == 1 and "disk" in case:
                checkpoints.flush()
        checkpoints.wait()
        checkpoints.abandon()
    return "saved"


def restore(top, *cases):
    outcomes = []
    for case in cases:
        state = spread_state(0, comm.rank, comm.size, axis=1, rows=ROWS)
        try:
            with Checkpointer(comm, top / case, disk=False) as checkpoints:
                step = checkpoints.restore(state)
        except CheckpointLost:
            step = 0
        assert_is_step(state, step, comm.rank, comm.size, axis=1, rows=ROWS)
        outcomes.append(str(step or "lost"))
    return " ".join(outcomes)


def until_warned(top):
    state = {"total": Replicated(np.zeros(1, int))}
    try:
        with Checkpointer(comm, top / "counting") as checkpoints:
            step = start = checkpoints.restore(state) or 0
            assert state["total"].value[0] == sum(range(start + 1))
            while not start:
                step += 1
                state["total"].value += step
                time.sleep(0.01)
                if checkpoints.due():
                    checkpoints.save(step, state)
                (top / "running").touch()
            checkpoints.save(step, state)
    except Preempted:
        return f"stopped at {step}"
    return f"went on from {start}"


def fill_the_disk(top):
    """`top` is a small file system."""
    with Checkpointer(comm, top / "full", disk=False, keep=1) as checkpoints:
        checkpoints.save(1, [np.ones(1000)])
        checkpoints.flush()
        checkpoints.save(2, [np.ones(1 << 20)])
        try:
            checkpoints.flush()
        except OSError as error:
            kept = [name for name in os.listdir(top / "full") if name.startswith("step")]
            total = checkpoints.read()[0].sum()
            checkpoints.close(flush=False)  # another flush would fail alike
            return f"{error.errno} {kept} {total:.0f}"


if __name__ == "__main__":
    verb, top, *rest = sys.argv[1:]
    outcome = globals()[verb](Path(top), *rest)
    if comm.rank == 0:
        print(outcome)
