"""What the checkpoint tests and their rank programs share."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np

from ranktide.checkpoints import Checkpointer, CheckpointLost, Replicated, Shard
from ranktide.checkpoints.memory import housekeeping

ROWS, COLUMNS = 301, 257


class Listener:
    """A host that records what it is told."""

    def __init__(self):
        self.notices, self.held, self.stop = [], [], False
        self.levels = []

    def stopping(self):
        return self.stop

    def notify(self, text):
        self.notices.append(text)

    def holding(self, bytes_in_shared_memory):
        self.held.append(bytes_in_shared_memory)

    def committed(self, step, parity):
        self.levels.append(("memory", step, parity))

    def written(self, step, age_s=0):
        self.levels.append(("disk", step, round(age_s / 3600)))


def alone(directory, **options):
    return Checkpointer(None, directory, **{"host": Listener(), **options})


def memory_files(pattern="*"):
    return sorted(housekeeping.memory_root().glob(f"*/{pattern}"))


def flip(path, position):
    with open(path, "r+b") as file:
        file.seek(position)
        byte = file.read(1)
        file.seek(position)
        file.write(bytes([byte[0] ^ 0x10]))


def global_arrays(step, rows=ROWS):
    rng = np.random.default_rng(step)
    return rng.random((rows, COLUMNS)), rng.random((400, 300), np.float32)


def spread_state(step, rank, size, axis=0, rows=ROWS):
    """Shards of growing size along `axis`, and replicated values. Step 0 is a blank template."""
    field, weights = global_arrays(step, rows)
    low, high = (field.shape[axis] * r**2 // size**2 for r in (rank, rank + 1))
    block = field[low:high] if axis == 0 else field[:, low:high]
    return {
        "field": Shard(block.copy(), (low, 0) if axis == 0 else (0, low), field.shape),
        "model": Replicated({"weights": weights, "bias": weights[0, :7].copy(), "step": step}),
    }


def assert_is_step(state, step, rank, size, axis=0, rows=ROWS):
    expected = spread_state(step, rank, size, axis, rows)
    assert state["field"].value.tobytes() == expected["field"].value.tobytes()
    for name, value in expected["model"].value.items():
        assert np.asarray(state["model"].value[name]).tobytes() == np.asarray(value).tobytes()


def killer(comm):
    """Collective. Gives a function that kills its caller and the other ranks, as `srun -K` does."""
    pids = comm.allgather(os.getpid())

    def die():
        # MPICH leaks these when killed, and a later launcher with the same pid then hangs.
        for line in Path("/proc/self/maps").read_text().splitlines():
            if "/dev/shm/mpich_" in line:
                Path(line.split()[5]).unlink(missing_ok=True)
        for pid in sorted(pids, key=lambda pid: pid == os.getpid()):
            os.kill(pid, signal.SIGKILL)

    return die


class Nodes:
    """Pretends that ranks are on several nodes, by giving each node memory of its own."""

    def __init__(self, world):
        self.world = world
        self.base = Path(os.environ[housekeeping.ROOT_VARIABLE])

    def gang(self, layout):
        """A communicator with a rank for each letter, which names its node. None for the rest."""
        self.barrier()
        inside = self.world.rank < len(layout)
        comm = self.world.Split(int(inside))
        if not inside:
            return None
        os.environ[housekeeping.ROOT_VARIABLE] = str(self.base / layout[comm.rank])
        return comm

    def barrier(self):
        request = self.world.Ibarrier()
        while not request.Test():
            os.sched_yield()

    def on_one_rank(self, action):
        self.barrier()
        if self.world.rank == 0:
            action()
        self.barrier()

    def lose(self, names):
        self.on_one_rank(lambda: [shutil.rmtree(self.base / name) for name in names])

    def files(self, name, pattern):
        return sorted((self.base / name).glob(f"*/*/{pattern}"))


def saved(nodes, layout, directory, steps=(1, 2), flush_at=None, **options):
    """Save some steps and stop as a crash would, with the memory left in place."""
    if comm := nodes.gang(layout):
        host = Listener()
        checkpoints = Checkpointer(comm, directory, disk=False, host=host, **options)
        for step in steps:
            checkpoints.save(step, spread_state(step, comm.rank, comm.size))
            if step == flush_at:
                checkpoints.flush()
        checkpoints.wait()
        checkpoints.abandon()
        return host.notices


def restored(nodes, layout, directory, step, axis=0, **options):
    """`step=None` expects a loss."""
    if comm := nodes.gang(layout):
        host, state = Listener(), spread_state(0, comm.rank, comm.size, axis)
        checkpoints = Checkpointer(comm, directory, disk=False, host=host, **options)
        if step is None:
            import pytest  # only here, as sixty ranks that are to be killed import this file

            with pytest.raises(CheckpointLost, match="none can be read"):
                checkpoints.restore(state)
        else:
            assert checkpoints.restore(state) == step
        assert_is_step(state, step or 0, comm.rank, comm.size, axis)
        checkpoints.abandon()
        return " ".join(host.notices)


class Ledger:
    def __init__(self, items=(), refused=None):
        self.items, self.refused, self.parts = np.array(items, int), refused, None

    def checkpoint_part(self):
        return {"items": self.items, "count": len(self.items)}

    def restore_parts(self, parts):
        self.parts = parts
        self.items = np.array(sorted({i for part in parts for i in part["items"]}), int)

    def accepts_parts(self, parts):
        return "it is stale" if any(self.refused in part["items"] for part in parts) else None
