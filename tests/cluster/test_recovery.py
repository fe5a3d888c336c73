"""Trainers that lose a node, shrink, move and grow, with their checkpoints in memory alone."""

import json

import pytest
from studies import Study

from support import wait_until

SLOW_SLURM = {"SlurmdTimeout": 300}
LINE = "python study.py --node-timeout 6"
EVERY, STRUCK_AT, MEMBERS, STEPS = 100, 450, 200, 50
TRAINING = """
    import json, math
    import numpy as np
    from ranktide.checkpoints import Replicated
    from ranktide.orchestrator.demo import heat
    from ranktide.workers.training import data_parallel

    def simulate(item, out):
        number, params = item
        fields = (heat.solve(params, context().collectives) - heat.MIDDLE_K) / heat.SPREAD_K
        ids = number * heat.STEPS + np.arange(heat.STEPS)
        out.put_many(x=heat.features(params).astype("f4"), y=fields.astype("f4"), id=ids)

    class Trained:
        '''The samples that the weights have learnt from, which roll back with them.'''

        def checkpoint_part(self):
            return {{"ids": self.ids}}

        def restore_parts(self, parts):
            self.ids = np.zeros({MEMBERS} * heat.STEPS, bool)
            for part in parts:
                self.ids |= part["ids"]

    @task(ranks={ranks}, ranks_per_node=1)
    def train(samples):
        import torch

        ctx = context()
        torch.manual_seed(ctx.seed)
        net, trained = heat.surrogate(), Trained()
        model = data_parallel(net)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        state = dict(net=Replicated(net), adam=Replicated(optimizer), samples=samples, ids=trained)
        ctx.checkpoints.configure(every={EVERY}, disk=False)
        done = ctx.checkpoints.restore(state) or 0
        hosts = ctx.comm.allgather(socket.gethostname())
        if ctx.rank == 0:
            mark(json.dumps([done, hosts]), "attempts")
        for step, batch in enumerate(samples.batches(32, device="cpu"), done + 1):
            decay = (1 + math.cos(math.pi * samples.progress)) / 2
            optimizer.param_groups[0]["lr"] = 1e-4 + (1e-2 - 1e-4) * decay
            loss = torch.nn.functional.mse_loss(model(batch["x"]), batch["y"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            trained.ids[batch["id"].numpy()] = True
            if ctx.checkpoints.due():
                ctx.checkpoints.save(step, state)
            if (step, ctx.attempt) == ({STRUCK_AT}, 1):
                ctx.checkpoints.wait()
                mark(ctx.rank, "ready")
                await_file("never")
        return net, int(np.any(ctx.comm.allgather(trained.ids), axis=0).sum())

    @workflow
    def study(run: Run):
        space = Space(**dict.fromkeys(heat.TEMPERATURES, (100.0, 500.0)))
        with run.stream("samples", Reservoir(2500, threshold=400, min_uses=12)) as samples:
            trainer = run.submit(train, samples.reader)
            run.map(simulate, list(enumerate(space.sobol({MEMBERS}))), out=samples.writer)
        net, count = trainer.result()
        held_out = space.random(heat.HELD_OUT)
        truth = np.stack(list(run.map(heat.history.options(ranks=1), held_out)))
        prediction = np.stack([heat.predict(net, params) for params in held_out])
        mark(json.dumps([count, heat.relative_error(prediction, truth)]))
"""


def awaited(study, file, lines=1):
    def written():
        assert "Traceback" not in study.log and "failed" not in study.log, study.log
        return len(study.marks(file)) >= lines

    wait_until(written, f"{lines} line(s) in {file}", timeout_s=240)
    return [json.loads(line) for line in study.marks(file)]


@pytest.mark.slow(seconds=60)
@pytest.mark.parametrize(
    ("ranks", "before", "after"), [(2, 2, 2), ((2, 3), 3, 2)], ids=["spare", "shrunk"]
)
def test_training_outlives_a_node(new_testbed, tmp_path, ranks, before, after):
    cluster = new_testbed(nodes=3, cpus=2, settings=SLOW_SLURM)
    study = Study(tmp_path, TRAINING.format(**globals(), ranks=ranks))
    study.sbatch(cluster, "-N3", "--exclusive", "--no-kill", line=LINE)
    awaited(study, "ready", before)
    [(_, first)] = awaited(study, "attempts")
    cluster.kill(victim := max(first))

    [(samples, error)] = awaited(study, "marks")
    [_, (restored, second)] = awaited(study, "attempts")
    assert len(set(first)) == before and len(set(second)) == after and victim not in second
    assert STRUCK_AT - EVERY < restored < STRUCK_AT and "from parity" in study.log
    assert samples == MEMBERS * STEPS
    assert error <= 0.03
    assert not list(study.run_folder.glob("checkpoints/**/*.h5"))


def test_a_task_restores_on_wholly_different_nodes_and_then_grows(new_testbed, tmp_path):
    cluster = new_testbed(nodes=4, cpus=1, settings=SLOW_SLURM)
    study = Study(
        tmp_path,
        """
    import json
    import numpy as np
    from ranktide.checkpoints import Shard

    @task(ranks=(2, 4))
    def hold():
        ctx = context()
        low, high = (1_200_000 * rank // ctx.size for rank in (ctx.rank, ctx.rank + 1))
        field = np.zeros(high - low)
        ctx.checkpoints.configure(disk=False)
        step = ctx.checkpoints.restore(state := {"u": Shard(field, low, 1_200_000)}) or 0
        assert np.array_equal(field, step * np.arange(low, high))
        field += np.arange(low, high)
        ctx.checkpoints.save(step + 1, state)
        ctx.checkpoints.wait()
        hosts = ctx.comm.allgather(socket.gethostname())
        if ctx.rank == 0:
            mark(json.dumps([step, hosts]), "attempts")
            if ctx.attempt < 3:
                await_file(f"die{ctx.attempt}")
                os.kill(os.getpid(), signal.SIGKILL)

    @task(ranks=2)
    def occupy(name):
        mark(json.dumps(socket.gethostname()), name)
        await_file(f"end {name}")

    @workflow
    def study(run: Run):
        run.submit(occupy, "early")
        held = run.submit(hold)
        await_file("attempts")
        urgent = run.submit(occupy.options(priority=1), "urgent")
        run.status()
        mark(1, "queued")
        urgent.result()
        mark(1, "free")
        held.result()
    """,
    )

    def slots_on(node):
        return cluster.node_exec(node, "find", "/dev/shm", "-name", "*.data").stdout.split()

    job = study.sbatch(cluster, "-N4", "--no-kill")
    awaited(study, "queued")
    study.touch("die1")
    urgent = awaited(study, "urgent", 2)
    assert all(map(slots_on, urgent))
    study.touch("end early")
    [(_, first), (restored, second)] = awaited(study, "attempts", 2)
    assert set(first) == set(urgent) and not set(first) & set(second) and restored == 1
    assert not any(map(slots_on, first))

    study.touch("end urgent")
    awaited(study, "free")
    study.touch("die2")
    assert awaited(study, "attempts", 3)[2] == [2, cluster.nodes]
    assert cluster.wait_for_end(job) == "COMPLETED", study.log


@pytest.mark.parametrize(("ranks", "outcome"), [((1, 2), [1, 200]), (2, "Unschedulable")])
def test_a_reader_makes_way_when_the_writers_node_is_lost(new_testbed, tmp_path, ranks, outcome):
    cluster = new_testbed(nodes=3, cpus=1, settings=SLOW_SLURM)
    study = Study(
        tmp_path,
        f"""
    import json

    def keep_the_reader_off_node3(_):
        mark(1, "everywhere")
        while len(Path("everywhere").read_text().split()) < 3:
            time.sleep(0.01)
        if socket.gethostname() == "node3":
            await_file("reading")

    def write(n, out):
        if (n, context().attempt) == (5, 1):
            mark(json.dumps(socket.gethostname()), "victim")
            await_file("never")
        out.put_many(value=list(range(20 * n, 20 * n + 20)))

    @task(ranks={ranks}, restarts=0)
    def read(samples):
        mark(1, "reading")
        seen = []
        for batch in samples.batches(4):  # a reservoir never starves, so nothing looks stuck
            seen += batch["value"].tolist()
            time.sleep(0.005)
        return context().size, len(set(context().comm.allreduce(seen)))

    @workflow
    def study(run: Run):
        ushers = run.map(keep_the_reader_off_node3, range(3)).as_completed()
        next(ushers), next(ushers)
        with run.stream("samples", Reservoir(100, threshold=8)) as samples:
            reader = run.submit(read, samples.reader)
            writers = run.map(write, range(10), out=samples.writer)
        error, _ = reader.exception(), writers.failures()
        mark(json.dumps(type(error).__name__ if error else reader.result()))
    """,
    )
    study.sbatch(cluster, "-N3", "--no-kill", line="python study.py --node-timeout 4")
    assert awaited(study, "victim") == ["node3"]
    cluster.kill("node3")
    assert json.loads(*wait_until(study.marks, "the outcome", timeout_s=120)) == outcome, study.log
