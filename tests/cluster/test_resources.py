import json

import pytest
from studies import Study

RECORDING = """
    import json

    def hold(n, label, together):
        "Stays until `together` ranks with this label have started, and notes what it held."
        ctx, began = context(), time.time()
        mark("here", label)
        while len(Path(os.environ["STUDY_FOLDER"], label).read_text().split()) < together:
            time.sleep(0.01)
        visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        gpu = None if ctx.device == "cpu" else visible[int(ctx.device.removeprefix("cuda:"))]
        row = dict(label=label, host=socket.gethostname(), gpu=gpu, local_rank=ctx.local_rank)
        mark(json.dumps(row | dict(began=began, ended=time.time())))

    def many(run, count, label, together, **options):
        return run.map(task(hold, **options), range(count), label=label, together=together)
"""


def rows(study, label=None):
    return [row for row in map(json.loads, study.marks()) if label in (None, row["label"])]


def companions(row, others, *same):
    """Those that ran at the moment when `row` began, itself included."""
    return [
        other
        for other in others
        if other["began"] <= row["began"] <= other["ended"]
        and all(other[k] == row[k] for k in same)
    ]


def test_half_gpu_tasks_share_a_device_and_whole_ones_never_do(testbed, tmp_path):
    study = Study(
        tmp_path,
        RECORDING
        + """
    @workflow
    def study(run: Run):
        many(run, 8, "half", 8, gpus_per_rank=0.5).wait()
        many(run, 30, "whole", 4, gpus_per_rank=1)
        many(run, 30, "half", 0, gpus_per_rank=0.5)
        many(run, 4, "gang", 0, gpus_per_rank=1, ranks=3)
    """,
    )
    job = study.sbatch(testbed, "-N2", "--exclusive", "--gres=gpu:2")
    assert testbed.wait_for_end(job) == "COMPLETED", study.log
    everything = rows(study)
    assert len(everything) == 8 + 30 + 30 + 12
    assert {(row["host"], row["gpu"]) for row in everything} == {
        (host, gpu) for host in ("node1", "node2") for gpu in "01"
    }
    sharing = [
        [r["label"] for r in companions(row, everything, "host", "gpu")] for row in everything
    ]
    assert ["half", "half"] in sharing
    assert all(labels == ["half", "half"] for labels in sharing if len(labels) > 1)


def test_memory_and_ranks_per_node_shape_the_placement(testbed, tmp_path):
    study = Study(
        tmp_path,
        RECORDING
        + """
    @workflow
    def study(run: Run):
        many(run, 18, "heavy", 6, memory_per_rank="400M").wait()
        many(run, 1, "spread", 5, ranks=5, ranks_per_node=2).wait()
        print(many(run, 1, "huge", 0, memory_per_rank="2G").failures()[0][1])
    """,
    )
    job = study.sbatch(testbed, "-N3", "--ntasks-per-node=4", "--mem=1000")
    assert testbed.wait_for_end(job) == "COMPLETED", study.log
    heavy = rows(study, "heavy")
    assert max(len(companions(row, heavy, "host")) for row in heavy) == 2
    spread = rows(study, "spread")
    assert len({row["host"] for row in spread}) == 3
    assert sorted(row["local_rank"] for row in spread) == [0, 0, 0, 1, 1]
    assert "needs 2048 MB of memory on one node, and the most is 1000" in study.log


@pytest.mark.every_mpi
def test_a_heterogeneous_job_puts_each_task_in_its_pool(testbed, tmp_path):
    study = Study(
        tmp_path,
        RECORDING
        + """
    @workflow
    def study(run: Run):
        many(run, 6, "solve", 6, pool="solvers", ranks=3)
        many(run, 3, "train", 2, pool="trainers", ranks=2, gpus_per_rank=1)
        many(run, 1, "all", 12, ranks=12)
        print(many(run, 1, "lost", 0, pool="trainer").failures()[0][1])
    """,
    )
    components = ("-N2", "--exclusive", ":", "-N1", "--exclusive", "--gres=gpu:2")
    job = study.sbatch(testbed, *components, env={"RANKTIDE_POOLS": "solvers,trainers"})
    assert testbed.wait_for_end(job) == "COMPLETED", study.log
    hosts = {
        label: {row["host"] for row in rows(study, label)} for label in ("solve", "train", "all")
    }
    assert (len(hosts["solve"]), len(hosts["train"])) == (2, 1)
    assert hosts["solve"] | hosts["train"] == hosts["all"] == set(testbed.nodes)
    assert {row["gpu"] for row in rows(study, "train")} == {"0", "1"}
    assert "the pools with nodes are: solvers, trainers" in study.log


@pytest.mark.every_mpi
def test_faults_of_a_rank_on_another_node_reach_the_result(testbed, tmp_path):
    study = Study(
        tmp_path,
        """
    import traceback

    @task(ranks=4, ranks_per_node=2, restarts=0)
    def spanning(fault):
        ctx = context()
        ctx.comm.Barrier()
        if ctx.rank == 3 and fault:
            mark(time.time(), "fired")
            os.kill(os.getpid(), signal.SIGKILL) if fault == "kill" else 1 / 0
        return ctx.comm.allreduce(1)

    @workflow
    def study(run: Run):
        for fault in ("raise", "kill"):
            error = run.submit(spanning, fault).exception()
            mark(time.time(), "heard")
            text = "".join(traceback.format_exception(error))
            mark(f"{type(error).__name__} {'rank 3' in text} {'node2' in text}")
        mark(run.submit(spanning, None).result())
    """,
    )
    assert testbed.wait_for_end(study.sbatch(testbed, "-N2", "--exclusive")) == "COMPLETED", (
        study.log
    )
    assert study.marks() == ["ZeroDivisionError True True", "WorkerLost True True", "4"], study.log
    for fired, heard in zip(study.marks("fired"), study.marks("heard"), strict=True):
        assert float(heard) - float(fired) < 2


def test_the_wrong_mpi_type_is_named(testbed, tmp_path):
    study = Study(
        tmp_path,
        """
    @workflow
    def study(run: Run):
        run.submit(task(mark, ranks=2, ranks_per_node=1), "ran").result()
    """,
    )
    job = study.sbatch(testbed, "-N2", "--exclusive", env={"RANKTIDE_LAUNCHER": "none"})
    assert testbed.wait_for_end(job) == "FAILED"
    assert "(none) started 2 ranks, but each sees a world of 1" in study.log
    assert not study.marks()


def test_an_interface_is_used_or_refused_by_name(testbed, tmp_path):
    study = Study(tmp_path, "@workflow\ndef study(run: Run): run.submit(mark, 'ran').result()")
    job = study.sbatch(testbed, "-N2", env={"RANKTIDE_INTERFACE": "ib9"})
    assert testbed.wait_for_end(job) == "FAILED"
    real = study.log.partition("These have: lo, ")[2].partition(".")[0]
    job = study.sbatch(testbed, "-N2", env={"RANKTIDE_INTERFACE": real})
    assert real and testbed.wait_for_end(job) == "COMPLETED", study.log
    assert study.marks() == ["ran"]
