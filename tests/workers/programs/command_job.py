"""Workflows that the tests start as programs: `command_job.py NAME ARGUMENTS...`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from command_tasks import AWKWARD, Sprawl, execute, failing_early, hosts_of_one_world, report

from ranktide.orchestrator import CommandFailed, Run, TaskTimeout, command
from ranktide.workers import context

from support import BIN, wait_until


def steps_so_far():
    step = ["srun", "--overlap", "--mem=0", "--gres=none", "-N1", "-n1", "printenv"]
    return int(subprocess.check_output([*step, "SLURM_STEP_ID"]))


def worlds(run, *solvers):
    """On two nodes of two CPUs."""
    across = execute.options(ranks=3, timeout=60)
    run.submit(execute, ["true"]).result()
    before = steps_so_far()
    for solver in solvers:
        hosts = hosts_of_one_world(run.submit(across, [solver]).result())
        assert (len(hosts), len(set(hosts))) == (3, 2)
        with pytest.raises(CommandFailed, match=r"task 2: Killed\)|signal 9"):
            run.submit(across, [solver, "crash"]).result()
        with pytest.raises(CommandFailed, match="srun --mpi=none does not suit"):
            run.submit(across, [solver], mpi="none").result()
    with pytest.raises(CommandFailed, match="no licence"):
        run.submit(across, failing_early(solvers[0], rank=2), mpi=BIN / "mpiexec").result()
    assert run._controller._dispatcher.steps_used == steps_so_far() - before - 1 > 0


def shares(run, *launchers):
    """On two nodes of two CPUs and two GPUs."""
    everywhere = report.options(ranks=4, gpus_per_rank=1, timeout=60)
    setup = ["export MY_SETUP='a b'", "ulimit -n 999", "echo >>count"]
    env = {"MY_GIVEN": "one\ntwo $HOME"}
    for mpi in (None, *launchers):
        ranks = run.submit(everywhere, *AWKWARD, env=env, setup=setup, mpi=mpi).result()
        gpus = {(rank["host"], rank["env"]["CUDA_VISIBLE_DEVICES"]) for rank in ranks}
        assert gpus == {(node, gpu) for node in ("node1", "node2") for gpu in "01"}, mpi
        cores = [(rank["host"], core) for rank in ranks for core in rank["cores"]]
        assert len(set(cores)) == len(cores) or len(os.sched_getaffinity(0)) == 1, mpi
        expected = env | {"MY_SETUP": "a b", "OMP_NUM_THREADS": "1"}
        for rank in ranks:
            assert (rank["argv"], rank["files"]) == (AWKWARD, 999), mpi
            assert rank["env"].items() >= expected.items(), mpi
            assert Path(rank["cwd"], "count").read_text() == "\n"


def sprawl(run, seconds, ranks):
    run.submit(execute.options(ranks=int(ranks)), Sprawl(seconds).argv).result()


def endings(run, cancelled, timed_out, orphaned, mpiexec):
    """The test watches from outside, where it sees every node's processes."""
    across = execute.options(ranks=4)
    future = run.submit(across, Sprawl(cancelled).argv)
    wait_until(Path("cancel").exists, "the word to cancel")
    assert future.cancel()
    future = run.submit(across.options(timeout=4), Sprawl(timed_out).argv, mpi=mpiexec)
    assert isinstance(future.exception(), TaskTimeout)
    run.submit(across, Sprawl(orphaned).argv)
    wait_until(Path("die").exists, "the word to die")
    os.kill(os.getpid(), 9)


@command(ranks=2)
def lingering_at_first(solver, folder):
    ctx = context()
    mode = "linger" if ctx.attempt == 1 else "finish"
    lines = f'touch "$1/on-$(hostname)"; exec {solver} {mode}'
    return ctx.execute(["sh", "-c", lines, "sh", folder])


def outlive(run, solver):
    done = run.submit(lingering_at_first, solver, Path.cwd()).result()
    Path("draft").write_text(" ".join(hosts_of_one_world(done)))
    Path("draft").rename("hosts")


if __name__ == "__main__":
    with Run("run", quiet=True, node_timeout=4 if sys.argv[1] == "outlive" else 15) as run:
        globals()[sys.argv[1]](run, *sys.argv[2:])
