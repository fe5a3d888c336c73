import shlex

import pytest
from command_tasks import HERE, LIBRARIES, Sprawl, build_solver

from support import BIN, wait_until

TWO_NODES = ["--nodelist=node[1-2]", "--ntasks-per-node=2", "--output=log"]
OPEN_MPIEXEC = "/usr/bin/mpiexec.openmpi"


def submit(testbed, folder, *words, options=(), then=""):
    line = shlex.join(["python", str(HERE / "command_job.py"), *map(str, words)]) + then
    env = {"PYTHONPATH": str(HERE.parents[1])}
    return testbed.sbatch(*TWO_NODES, *options, f"--wrap={line}", cwd=folder, env=env)


def test_solvers_of_every_mpi_span_nodes_and_their_steps_are_counted(testbed, tmp_path):
    solvers = [build_solver(name, tmp_path) for name, path in LIBRARIES.items() if path.exists()]
    job = submit(testbed, tmp_path, "worlds", *solvers)
    assert testbed.wait_for_end(job) == "COMPLETED", (tmp_path / "log").read_text()


@pytest.mark.every_mpi
def test_ranks_on_other_nodes_get_their_setup_and_share(testbed, tmp_path):
    wheel = LIBRARIES["openmpi5"].parent.parent / "bin/mpiexec"
    launchers = [BIN / "mpiexec", OPEN_MPIEXEC, *([wheel] if wheel.exists() else [])]
    job = submit(testbed, tmp_path, "shares", *launchers, options=["--gres=gpu:2"])
    assert testbed.wait_for_end(job) == "COMPLETED", (tmp_path / "log").read_text()


@pytest.mark.every_mpi
def test_cancel_timeout_and_a_killed_controller_end_remote_trees(testbed, tmp_path):
    cancelled, timed_out, orphaned = sprawls = Sprawl(), Sprawl(), Sprawl()
    words = [sprawl.seconds for sprawl in sprawls]
    job = submit(testbed, tmp_path, "endings", *words, OPEN_MPIEXEC, then="; exec sleep 120")
    cancelled.await_spread(4)
    (tmp_path / "cancel").touch()
    timed_out.await_spread(4)
    cancelled.await_end()
    orphaned.await_spread(4)
    timed_out.await_end()
    (tmp_path / "die").touch()
    orphaned.await_end()
    assert testbed.job_state(job) == "RUNNING"  # so it was not Slurm that ended them


def test_a_program_that_loses_a_node_starts_again_elsewhere(new_testbed, tmp_path):
    cluster = new_testbed(nodes=3, cpus=1, settings={"SlurmdTimeout": 300})
    solver = build_solver("openmpi4", tmp_path)
    line = f"--wrap=python {HERE}/command_job.py outlive {solver}"
    env = {"PYTHONPATH": str(HERE.parents[1])}
    cluster.sbatch("-N3", "--no-kill", "--output=log", line, cwd=tmp_path, env=env)
    wait_until(lambda: len(list(tmp_path.glob("on-*"))) == 2, "both ranks")
    victim = max(path.name for path in tmp_path.glob("on-*")).removeprefix("on-")
    cluster.kill(victim)
    wait_until((tmp_path / "hosts").exists, "the second attempt")
    assert set((tmp_path / "hosts").read_text().split()) == set(cluster.nodes) - {victim}
