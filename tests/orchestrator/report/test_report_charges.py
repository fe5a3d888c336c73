"""What real runs are charged for GPUs, timeouts, hangs, and a stop before their work is done."""

import os
import signal
import time
from itertools import pairwise

import pytest
from report_rig import opened, report, starts_of, table
from studies import Study, await_file

from ranktide.orchestrator import Run, task
from ranktide.orchestrator.report.sections.node_hours import add_up
from ranktide.workers import context

from support import wait_until


@task(gpus_per_rank=2)
def train(gate):
    await_file(gate)


def solve(gate):
    await_file(gate)


@pytest.mark.slow
def test_a_trainer_with_every_gpu_pays_for_the_node_and_shares_it_with_solvers(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")  # only counted: nothing computes on them
    root, gate = tmp_path / "run", tmp_path / "gate"

    def charges_while_running(**cpus):
        """By task, as shares of the node, over a sample in which just those CPUs were held."""
        [start] = starts_of(root)
        samples = start.samples
        for before, sample in pairwise(samples):
            seconds = sample.at - before.at
            held = {name: row[0] / seconds for name, row in sample.busy.items()}
            if held == pytest.approx(cpus, rel=0.005) and not sample.launching:
                start.samples = [sample]
                return {name: s / seconds for name, s in add_up([start]).by_task.items()}

    with Run(root, cpus=4, quiet=True) as run:
        try:
            run.submit(train, gate)
            alone = wait_until(lambda: charges_while_running(train=1), "the trainer", 60)
            run.submit(solve, gate)
            both = wait_until(lambda: charges_while_running(train=1, solve=1), "the solver", 60)
        finally:
            gate.touch()
    assert alone == pytest.approx({"train": 1}, rel=0.02)
    assert both == pytest.approx({"train": 0.8, "solve": 0.2}, rel=0.02)
    accounts = add_up(starts_of(root))
    assert accounts.cpu_busy_s / 4 < accounts.useful < accounts.held


CUT_SHORT = """
    from ranktide.orchestrator.platforms import time_limit

    @task(timeout=1, retries=0)
    def slow():
        await_file("never")

    @task(stall_timeout=1, restarts=0)
    def stuck():
        time.sleep(150)

    def unfinished():
        mark("running")
        await_file("never")

    @workflow
    def study(run: Run):
        time_limit.TERMINATION_GRACE_S = 1
        futures = [run.submit(slow), run.submit(stuck), run.submit(unfinished)]
        mark(" ".join(type(future.exception()).__name__ for future in futures[:2]))
        futures[2].result()
"""


@pytest.mark.slow
def test_a_timeout_a_hang_and_a_stop_leave_nothing_used(browser, tmp_path):
    study = Study(tmp_path, CUT_SHORT)
    process = study.start("--cpus", "3")
    try:
        wait_until(lambda: len(study.marks()) == 2, "both faults", 90)
        os.kill(process.pid, signal.SIGTERM)  # as Slurm does at the time limit
        process.communicate(timeout=60)
    finally:
        process.kill()
    assert sorted(study.marks()) == ["TaskTimeout TaskHung", "running"]
    [start] = starts_of(study.run_folder)
    accounts = add_up([start])
    costs = {fault.task: fault.lost for fault in start.faults} | {"unfinished": start.abandoned}
    assert costs == pytest.approx(dict(accounts.by_task), abs=0.5)
    assert accounts.useful < 0.25 * accounts.lost
    with opened(browser, report(study.run_folder)) as page:
        assert page.inner_text("#state") == "stopped"
        assert table(page, "#starts")[0][-1] == "stopped: it received SIGTERM"
        faults = {row[1]: row[-1] for row in table(page, "#faults > div:first-of-type")}
        assert faults == dict.fromkeys(("timeout", "hang"), "Not tried again")


@task(retries=0)
def save_in_memory_and_fail():
    checkpoints = context().checkpoints
    checkpoints.configure(disk=False)
    time.sleep(1)
    checkpoints.save(1, {"weight": 1.0})
    checkpoints.wait()
    raise ValueError("with nothing on disk")


def test_a_checkpoint_in_memory_keeps_nothing_of_a_call_that_fails_for_good(tmp_path):
    with Run(tmp_path, cpus=1, quiet=True) as run:
        assert "nothing on disk" in str(run.submit(save_in_memory_and_fail).exception())
    accounts = add_up(starts_of(tmp_path))
    assert accounts.useful < 0.5 * accounts.lost
