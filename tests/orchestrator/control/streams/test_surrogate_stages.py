"""Batch tasks as stages of a chain, with a keeper that dies, and across nodes."""

import os
import signal

import numpy as np
import pytest
from studies import Study, await_file

from ranktide.orchestrator import Run, task
from ranktide.streams import Fifo, StreamError
from ranktide.workers import context

from support import wait_until


@task(batch=8)
def coarse(numbers, out, gate=None, fails=None):
    assert fails not in numbers
    if gate and 32 in numbers:
        await_file(gate)
    out.put_many(n=numbers, u=np.array(numbers) + 0.5)


def refine(samples, out, gate=None, dies=False):
    for step, batch in enumerate(samples.batches(4)):
        out.put_many(n=batch["n"], u=2 * batch["u"])
        if gate:
            gate.touch()
        if dies and (step, context().attempt) == (5, 1):
            out.checkpoint_part()  # it sends what has been put
            os.kill(os.getpid(), signal.SIGKILL)
    return context().attempt


def pairs(samples):
    return sorted((int(sample["n"]), float(sample["u"])) for sample in samples)


def kept_pairs(dataset):
    return sorted(zip(dataset["n"][:].tolist(), dataset["u"][:].tolist(), strict=True))


REFINED = [(n, 2 * n + 1) for n in range(40)]


def test_a_stage_of_results_starts_before_the_one_before_it_ends(run, tmp_path):
    @task(batch=4)
    def first(numbers, gate):
        if 8 in numbers:
            await_file(gate)
        return np.array(numbers) + 1

    @task(batch=3)
    def second(numbers, gate):
        gate.touch()
        return np.array(numbers) * 2

    gate = tmp_path / "gate"
    results = run.map(second, run.map(first, range(11), gate=gate), gate=gate)
    assert list(results) == [2 * (n + 1) for n in range(11)]


def test_three_live_stages_run_at_once(run, tmp_path):
    gate = tmp_path / "gate"
    with run.stream("rough", Fifo(8)) as rough, run.stream("fine", Fifo(8)) as fine:
        seen = run.submit(pairs, fine.reader)
        run.submit(refine, rough.reader, fine.writer, gate)
        run.map(coarse, range(40), out=rough.writer, gate=gate)
    assert seen.result(timeout=100) == REFINED


@pytest.mark.parametrize("options", [{"keep": True}, {"atomic": True}], ids=["kept", "atomic"])
def test_a_middle_stage_that_dies_passes_each_sample_on_once(run, options):
    with run.stream(f"in {options}", Fifo(8)) as rough, run.stream(str(options), **options) as fine:
        seen = None if "keep" in options else run.submit(pairs, fine.reader)
        attempt = run.submit(refine, rough.reader, fine.writer, dies=True)
        run.map(coarse, range(40), out=rough.writer)
    assert attempt.result(timeout=100) == 2
    assert (seen.result(timeout=100) if seen else kept_pairs(fine.dataset())) == REFINED


def test_a_failed_batch_leaves_no_later_stage_complete(run):
    with run.stream("flawed", Fifo(8)) as rough, run.stream("after", keep=True) as fine:
        run.submit(refine, rough.reader, fine.writer)
        run.map(coarse, range(40), out=rough.writer, fails=17)
    with pytest.raises(StreamError, match="after"):
        fine.dataset(timeout=100)


@pytest.mark.slow
def test_live_stages_are_reused_on_resume_and_follow_a_larger_design(tmp_path):
    def start(members):
        with Run(tmp_path, cpus=2, quiet=True) as run:
            with run.stream("rough", Fifo(8)) as rough, run.stream("fine", keep=True) as fine:
                run.submit(refine, rough.reader, fine.writer)
                run.map(coarse, range(members), out=rough.writer)
            assert kept_pairs(fine.dataset(timeout=100)) == REFINED[:members]
        return run.status().all_tasks.done

    assert (start(16), start(16)) == (17, 0)
    assert start(40) == 25


def test_batches_are_kept_and_chained_across_nodes_though_one_dies(new_testbed, tmp_path):
    cluster = new_testbed(nodes=3, cpus=2, settings={"SlurmdTimeout": 300})
    study = Study(
        tmp_path,
        """
    import numpy as np

    @task(batch=256)
    def predict(points, scale, out):
        xs = np.array([point["x"] for point in points])
        out.put_many(u=scale * xs)
        if context().attempt == 1:
            out.checkpoint_part()
            mark(socket.gethostname(), "hosts")
            await_file("gate")
        out.put_many(u=-scale * xs)
        return [context().attempt] * len(points)

    @task(batch=1000)
    def halve(values):
        return np.array(values) / 2

    @workflow
    def study(run: Run):
        design = Space(x=(0, 1)).sobol(10_000)
        with run.stream("out", keep=True) as out:
            attempts = run.map(predict, design, scale=run.submit(abs, -2), out=out.writer)
        xs, dataset = [point["x"] for point in design], out.dataset()
        assert dataset.parameters["x"].tolist() == xs
        assert list(run.map(halve, dataset["u"])) == [sign * x for x in xs for sign in (1, -1)]
        mark(max(attempts) > 1)
    """,
    )
    line = "python study.py --node-timeout 6"
    study.sbatch(cluster, "-N3", "--exclusive", "--no-kill", line=line)
    wait_until(lambda: study.marks("hosts").count("node3") >= 2, "batches on node3", timeout_s=90)
    cluster.kill("node3")
    study.touch("gate")
    wait_until(lambda: study.marks() or "Traceback" in study.log, "the end", timeout_s=120)
    assert study.marks() == ["True"], study.log
