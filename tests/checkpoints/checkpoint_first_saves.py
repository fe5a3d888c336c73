"""Scenarios of what a first save refuses."""

import math
import random
from unittest.mock import patch

import numpy as np
import pytest
from checkpoint_resizes import Solver
from checkpoint_rig import Ledger, Listener

from ranktide.checkpoints import Checkpointer, CheckpointMismatch, Replicated, Shard, load
from ranktide.checkpoints.checkpointer import abandon_after_failure, note_metrics
from ranktide.checkpoints.disk import flusher


class Holder(Solver):
    def __init__(self, **content):
        self.content = content


class Cell:
    def __init__(self, size, rank=0):
        self.size, self.running_mean, self.neighbours = np.array([size]), rank, []


def mesh(last_size, rank=0):
    cells = [Cell(size, rank) for size in (*range(30), last_size)]
    for cell in cells:
        cell.neighbours = set(cells)
    return Holder(b=cells[0])


def replicas_that_differ(nodes, directory):
    if comm := nodes.gang("abc"):
        last = comm.rank == 2
        large = np.zeros(1 << 17)
        large[0] = last  # in the part that rank 0 saves
        with Checkpointer(comm, directory, host=Listener()) as checkpoints:
            held = Holder(b=large[:2]), mesh(int(last))
            for value in large, float(last), {last}, random.Random(last), *held:
                with pytest.raises(CheckpointMismatch, match=r"ranks 0 and 2.*them: m/x(/b)?\. "):
                    checkpoints.save(1, {"m": Replicated({"same": np.ones(2), "x": value})})
            assert checkpoints.read() is None
            scaler = Holder(running_mean=np.full((400, 400), comm.rank + 1.0))
            alike = {"nan": math.nan, "set": {"a", "b", "c"}, "strided": np.ones((4, 4))[::2].T}
            alike["keys"] = dict.fromkeys([1, 2][:: -1 if last else 1])
            checkpoints.save(1, Replicated([scaler, alike, mesh(0, comm.rank)]))
            assert (checkpoints.read()[0]["running_mean"] == 1).all()


def state_for_a_range_of_ranks(nodes, directory):
    def fitting(comm):
        draws = [random.Random(comm.rank), np.random.default_rng(comm.rank)]
        solver, holder = Solver(comm, time=0.5, draws=random), Holder(n=Replicated(comm.size))
        return {"draws": draws, "solver": solver, "holder": holder, "ledger": Ledger(), "log": []}

    if comm := nodes.gang("ab"):
        with Checkpointer(comm, directory) as checkpoints:
            checkpoints._resizable = True
            for value, words in [
                (np.ones(2), r"its own x\. "),
                ([0.5] * comm.rank, r"its own x\. "),
                (Holder(n=1), r"its own x\. "),
                (Solver(comm, count=comm.rank, time=0.5), r"its own x/count\. "),
                (Shard(np.ones(5), 3 * comm.rank, 8), "Shards of x overlap"),
            ]:
                with pytest.raises(CheckpointMismatch, match=f"range of ranks.*{words}"):
                    checkpoints.save(1, fitting(comm) | {"x": value})
            checkpoints.save(1, fitting(comm))
    if comm := nodes.gang("abc"):
        assert Checkpointer(comm, directory).restore(state := fitting(comm)) == 1
        assert state["holder"].content["n"].value == 2
        assert len(set(comm.allgather(random.random()))) == 3


def one_rank_diverges(nodes, directory):
    if comm := nodes.gang("ab"):
        with Checkpointer(comm, directory, keep=1) as checkpoints:
            for step in range(1, 7):
                note_metrics(checkpoints, {"loss": math.inf if comm.rank and step > 3 else 1})
                checkpoints.save(step, Replicated(step))
        assert [load(folder) for folder in sorted(directory.glob("step-*"))] == [3, 6]


def ranks_fail_after_diverging(nodes, directory):
    if comm := nodes.gang("ab"):
        for name, failing in ("both", (0, 1)), ("one", (0,)):
            with patch.object(flusher, "FAILING_TOGETHER_S", 60 if name == "both" else 0.1):
                checkpoints = Checkpointer(comm, directory / name, disk=False, host=Listener())
                checkpoints.save(1, Replicated(1))
            if comm.rank in failing:
                note_metrics(checkpoints, {"loss": math.nan})
                abandon_after_failure(checkpoints)
            comm.Barrier()
            checkpoints.abandon()
        assert [path.parts[-3] for path in directory.glob("*/*/keep")] == ["both"]
