"""Scenarios of restores on another number of ranks, or another split."""

import random
from unittest.mock import patch

import numpy as np
import pytest
from checkpoint_rig import (
    Ledger,
    Listener,
    assert_is_step,
    global_arrays,
    restored,
    saved,
    spread_state,
)

from ranktide.checkpoints import Checkpointer, CheckpointMismatch, Replicated, Shard, load
from ranktide.checkpoints.disk import reader


def resharding_from_disk(nodes, directory):
    saved(nodes, "abc", directory, flush_at=2)
    nodes.lose("abc")
    for layout, axis in ("a", 0), ("ab", 1), ("abc", 1), ("aabbc", 0):
        restored(nodes, layout, directory, 2, axis)
    whole = load(directory)
    assert np.array_equal(whole["field"], global_arrays(2)[0]) and whole["model"]["step"] == 2


def ranks_read_only_what_they_need(nodes, directory):
    comm = nodes.gang("abcde")
    length = 1 << 20
    state = {"u": Shard(np.ones(length), comm.rank * length, 5 * length)}
    host = Listener()
    with Checkpointer(comm, directory, host=host) as checkpoints:
        checkpoints.save(1, state | {"w": Replicated(np.ones(5 * length))})
        checkpoints.wait()
        assert host.held[0] < 2 * 8 * length * 1.26  # its fifth of what is replicated
        checkpoints.save(2, state)
        checkpoints.wait()
        neighbour = {"u": Shard(np.zeros(1000), (comm.rank + 1) % 5 * length, 5 * length)}
        group = checkpoints._layout.group
        with patch.object(group, "exchange", wraps=group.exchange) as exchange:
            assert checkpoints.restore(neighbour) == 2 and neighbour["u"].value.all()
        sent = sum(len(data) for call in exchange.call_args_list for _, data in call.args[0])
        assert 8000 < sent < 16000
        checkpoints.save(3, state)
    with (
        Checkpointer(comm, directory) as checkpoints,
        patch.object(reader, "digest", wraps=reader.digest) as digest,
    ):
        checkpoints.restore(neighbour)
    # Whatever is read is hashed: a description, and one block to check and then to deliver.
    assert [len(call.args[0]) for call in digest.call_args_list[1:]] == [1 << 20] * 2


def a_partial_restore_loses_nothing(nodes, directory):
    saved(nodes, "ab", directory)
    if comm := nodes.gang("ab"):
        state = spread_state(0, comm.rank, 4)
        with Checkpointer(comm, directory) as checkpoints:
            assert checkpoints.restore(state) == 2
        assert_is_step(state, 2, comm.rank, 4)
    restored(nodes, "ab", directory, 2)


def own_leaves(nodes, directory):
    def state(seed):
        generators = [np.random.default_rng(seed), random.Random(seed), np.random.RandomState(seed)]
        return {"generators": generators, "same": Replicated(np.random.default_rng(seed // 10))}

    for name in "bare", "generators":
        if comm := nodes.gang("ab"):
            own = {"particles": np.arange(comm.rank + 1), "nested": {"count": comm.rank}}
            with Checkpointer(comm, directory / name) as checkpoints:
                checkpoints.save(1, own if name == "bare" else state(comm.rank))
                if name == "bare":
                    assert checkpoints.read()["nested"] == {"count": comm.rank}
    assert nodes.world.rank or load(directory / "bare")["nested"] == {"count": [0, 1]}
    if comm := nodes.gang("abc"):
        with pytest.raises(CheckpointMismatch) as refusal:
            template = {"particles": np.arange(1), "nested": {"count": 0}}
            Checkpointer(comm, directory / "bare").restore(template)
        for name in "particles", "nested/count":
            assert f"{name}: each of 2 ranks saved its own, and there are now 3" in str(
                refusal.value
            )
        draws = []
        for seed in 50, 60:
            template = state(seed)
            assert Checkpointer(comm, directory / "generators").restore(template) == 1
            draws.append([generator.random() for generator in template["generators"]])
            assert template["same"].value.random() == np.random.default_rng(0).random()
        assert draws[0] == draws[1] and len(np.unique(comm.allgather(draws[0]))) == 9


def gaps_and_overlaps(nodes, directory):
    if comm := nodes.gang("ab"):
        with Checkpointer(comm, directory) as checkpoints:
            checkpoints.save(1, [Shard(np.full(4, comm.rank), 2 * comm.rank, 8)])
            halo = Shard(np.full(4, -1), 2 * comm.rank, 8)
            checkpoints.restore([halo])
            assert halo.value.tolist() == [comm.rank] * 4
            with pytest.raises(CheckpointMismatch, match=r"no rank saved \[6:8\] \(on rank 1"):
                checkpoints.restore([Shard(np.full(4, -1), 4 * comm.rank, 8)])


def halos_after_a_resize(nodes, directory):
    if comm := nodes.gang("ab"):
        with Checkpointer(comm, directory / "halos") as checkpoints:
            checkpoints.save(1, [Shard(np.ones(5), 3 * comm.rank, 8)])
        with Checkpointer(comm, directory / "replicas") as checkpoints:
            checkpoints.save(1, [Shard(np.arange(8), 0, 8)])
    if comm := nodes.gang("a"):
        with pytest.raises(CheckpointMismatch, match="0: the saved Shards overlap"):
            Checkpointer(comm, directory / "halos").restore([Shard(np.ones(8), 0, 8)])
        with pytest.raises(CheckpointMismatch, match="overlap"):
            load(directory / "halos")
        part = Shard(np.zeros(2, int), 3, 8)
        Checkpointer(comm, directory / "replicas").restore([part])
        assert part.value.tolist() == [3, 4]


class Solver:
    def __init__(self, comm, **rest):
        low, high = (6 * r // comm.size for r in (comm.rank, comm.rank + 1))
        self.content = {"u": Shard(np.arange(low, high), low, 6), **rest}

    def state_dict(self):
        return self.content

    def load_state_dict(self, content):
        self.content = content


def objects_with_shards(nodes, directory):
    if comm := nodes.gang("abc"):
        own = Solver(comm, particles=np.ones(2), count=comm.rank, time=0.5)
        rng, same = np.random.default_rng(comm.rank), Replicated(np.random.default_rng(0))
        for name, solver in ("own", own), ("fit", Solver(comm, rng=rng, same=same, time=0.5)):
            with Checkpointer(comm, directory / name) as checkpoints:
                checkpoints.save(1, {"s": solver})
    if comm := nodes.gang("ab"):
        solver = Solver(comm)
        with pytest.raises(CheckpointMismatch, match="s/particles: each of 3 ranks") as refusal:
            Checkpointer(comm, directory / "own").restore({"s": solver})
        assert "s/count" in str(refusal.value) and "s/time" not in str(refusal.value)
        assert Checkpointer(comm, directory / "fit").restore({"s": solver}) == 1
        rng, same = solver.content["rng"], solver.content["same"]
        assert len(np.unique(comm.allgather([rng.random(), rng.spawn(1)[0].random()]))) == 4
        assert same.random() == np.random.default_rng(0).random() and solver.content["time"] == 0.5


def merged_state(nodes, directory):
    if comm := nodes.gang("abc"):
        checkpoints, ledger = Checkpointer(comm, directory, disk=1), Ledger()
        assert checkpoints.restore({"ledger": ledger}) is None and ledger.parts == []
        for step in 1, 2:
            checkpoints.save(step, {"ledger": Ledger([step * 10 + comm.rank] * comm.rank)})
        checkpoints.flush()
        checkpoints.abandon()
    for refused, step, items in (
        (None, 2, [21, 22]),
        (22, 1, [11, 12]),
        (11, None, []),
        (0, None, []),
    ):
        if comm := nodes.gang("ab"):
            host, ledger = Listener(), Ledger([99], refused if comm.rank else None)
            checkpoints = Checkpointer(comm, directory, disk=False, host=host)
            assert checkpoints.restore({"ledger": ledger}) == step
            assert ledger.items.tolist() == items
            assert [part["count"] for part in ledger.parts] == ([0, 1, 2] if step else [])
            assert comm.rank or ("set aside: it is stale" in str(host.notices)) == bool(refused)
            checkpoints.abandon()
    nodes.barrier()
    assert len(list(directory.glob("outdated/step-*/manifest.json"))) == 2
