import json
import time

import pytest
from studies import Study

from ranktide.orchestrator.resume import records

from support import wait_until

SLOW_SLURM = {"SlurmdTimeout": 300}
ENSEMBLE = """
    def member(n):
        ctx, host = context(), socket.gethostname()
        if ctx.rank == 0:
            mark(f"{n} {ctx.attempt} {host} {time.time()}", "starts")
        await_file("gate")
        if ctx.size > 1:
            ctx.comm.Barrier()
        (ctx.directory / f"rank{ctx.rank}").write_text(host)
        return n * n, host, ctx.directory

    @workflow
    def study(run: Run):
        wide = run.submit(task(member, ranks=2, ranks_per_node=1), 100)
        wide_too = run.submit(task(member, ranks=6, ranks_per_node=2), 101)
        members = run.map(member, range(40))
        for n, (square, host, folder) in [*members.successes(), (100, wide.result())]:
            assert (square, (folder / "rank0").read_text()) == (n * n, host)
            mark(f"{n} {host}")
        mark(type(wide_too.exception()).__name__, "wide")
        await_file("end")
        mark(" ".join(node.state for node in run.status().nodes), "nodes")
"""


def recorded_keys(study):
    keys = []
    for segment in study.run_folder.glob("journal/*.log"):
        data, offset = segment.read_bytes(), records.SEGMENT_HEADER.size
        while offset < len(data):
            length, _ = records.RECORD_HEADER.unpack_from(data, offset)
            offset += records.RECORD_HEADER.size
            if data[offset] == records.RecordKind.RESULT:
                keys.append(data[offset + 1 : offset + records.BODY_OFFSET])
            offset += length
    return keys


def status(study):
    path = study.run_folder / "status.json"
    return json.loads(path.read_text()) if path.exists() else {"state": None, "nodes": []}


@pytest.mark.parametrize("fault", [pytest.param("kill", marks=pytest.mark.every_mpi), "cut"])
def test_work_on_a_lost_node_restarts_elsewhere_within_20_s(new_testbed, tmp_path, fault):
    cluster = new_testbed(nodes=3, cpus=4, settings=SLOW_SLURM)
    study = Study(tmp_path, ENSEMBLE)
    study.sbatch(cluster, "-N3", "--exclusive", "--no-kill")
    wait_until(lambda: len(study.marks("starts")) == 6, "full nodes", timeout_s=60)
    stranded = {line.split()[0] for line in study.marks("starts") if "node3" in line}
    assert stranded
    getattr(cluster, fault)("node3")
    struck = time.time()
    study.touch("gate")  # a cut node's ranks finish, write their files, and are not heard

    wait_until(lambda: study.marks("wide"), f"the results\n{study.log}", timeout_s=90)
    restarts = [line.split() for line in study.marks("starts") if line.split()[1] == "2"]
    assert stranded <= {n for n, *_ in restarts}
    assert min(float(began) for *_, began in restarts) - struck < 20
    assert study.marks("wide") == ["Unschedulable"]
    assert len(study.marks()) == 41 and "node3" not in "".join(study.marks())

    if fault == "cut":
        cluster.heal("node3")
        wait_until(lambda: status(study)["nodes"][2]["state"] == "up", "its return", timeout_s=60)
    study.touch("end")
    wait_until(lambda: status(study)["state"] == "finished", "the end")
    assert study.marks("nodes") == ["up up up" if fault == "cut" else "up up lost"]
    keys = recorded_keys(study)
    assert len(keys) == len(set(keys)) == 41


def test_a_stream_survives_the_loss_of_its_readers_node(new_testbed, tmp_path):
    cluster = new_testbed(nodes=3, cpus=2, settings=SLOW_SLURM)
    study = Study(
        tmp_path,
        """
    def write(n, out):
        for index in range(30):
            out.put(value=100 * n + index)

    @task(ranks=2, ranks_per_node=1)
    def read(samples):
        ctx, seen = context(), []
        for sample in samples:
            seen.append(int(sample["value"]))
            if (len(seen), ctx.rank, ctx.attempt) == (20, 1, 1):
                mark(socket.gethostname(), "victim")
                await_file("never")
        return sorted(ctx.comm.allreduce(seen))

    @workflow
    def study(run: Run):
        with run.stream("samples", Fifo(10)) as samples:
            seen = run.submit(read, samples.reader)
            run.map(write, range(20), out=samples.writer)
        mark(seen.result() == [100 * n + index for n in range(20) for index in range(30)])
    """,
    )
    study.sbatch(
        cluster, "-N3", "--exclusive", "--no-kill", line="python study.py --node-timeout 4"
    )
    [victim] = wait_until(lambda: study.marks("victim"), "mid-stream", timeout_s=60)
    cluster.kill(victim)
    assert wait_until(study.marks, "the result", timeout_s=60) == ["True"]


def test_a_node_that_keeps_failing_tasks_is_set_aside(testbed, tmp_path):
    study = Study(
        tmp_path,
        """
    @task(retries=1)
    def member(n):
        if socket.gethostname() == "node2":
            mark(n, "failures")
            raise OSError("the scratch disk is gone")
        time.sleep(0.05)

    @workflow
    def study(run: Run):
        list(run.map(member, range(100)))
        mark(" ".join(node.state for node in run.status().nodes))
        mark("aside", "failures")
        list(run.map(member, range(100)))
    """,
    )
    assert testbed.wait_for_end(study.sbatch(testbed, "-N3", "--exclusive")) == "COMPLETED", (
        study.log
    )
    assert study.marks() == ["up set aside up"] and "node2 is set aside" in study.log
    assert len(study.marks("failures")) > 3 and study.marks("failures")[-1] == "aside"


def test_a_task_restores_from_the_memory_of_its_surviving_nodes(new_testbed, tmp_path):
    cluster = new_testbed(nodes=4, cpus=1, settings=SLOW_SLURM)
    study = Study(
        tmp_path,
        """
    import numpy as np

    @task(ranks=3)
    def hold():
        ctx = context()
        ctx.checkpoints.configure(disk=False)
        state = {"field": np.full(1000, ctx.attempt * (ctx.rank + 1))}
        if ctx.checkpoints.restore(state):
            return ctx.comm.gather(int(state["field"].sum()))
        ctx.checkpoints.save(1, state)
        ctx.checkpoints.wait()
        mark(socket.gethostname(), "holders")
        await_file("never")

    @workflow
    def study(run: Run):
        mark(run.submit(hold).result())
    """,
    )
    line = "python study.py --node-timeout 4"
    study.sbatch(cluster, "-N4", "--no-kill", line=line)
    wait_until(lambda: len(study.marks("holders")) == 3, "the checkpoint", timeout_s=60)
    cluster.kill(max(study.marks("holders")))
    assert wait_until(study.marks, "the result", timeout_s=60) == ["[1000, 2000, 3000]"]
    assert not list(study.run_folder.glob("checkpoints/**/*.h5"))
