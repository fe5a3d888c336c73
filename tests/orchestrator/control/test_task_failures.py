import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path

import psutil
import pytest
from studies import await_file, is_alive, mark, marks

from ranktide.orchestrator import (
    Permanent,
    RemoteError,
    Run,
    TaskTimeout,
    Unschedulable,
    WorkerLost,
    task,
)
from ranktide.workers import context

from support import wait_until


def blow_up():
    raise ValueError("the solver diverged")


FAULTS = {
    "exception": blow_up,
    "exit": lambda: os._exit(3),
    "exit 0": lambda: os._exit(0),
    "segfault": lambda: ctypes.string_at(0),
    "sigkill": lambda: os.kill(os.getpid(), signal.SIGKILL),
}


@task(ranks=3, restarts=1)
def fail_behind_a_barrier(fault, fired):
    ctx = context()
    ctx.comm.Barrier()
    if ctx.rank == 1:
        mark(fired, time.time())
        FAULTS[fault]()
    ctx.comm.Barrier()


@task(ranks=3)
def count_ranks():
    return context().comm.allreduce(1)


class Diverged(Exception):
    def __init__(self, step, residual):
        super().__init__(f"residual {residual} at step {step}")
        self.step = step


@pytest.mark.every_mpi
@pytest.mark.parametrize("fault", FAULTS)
def test_one_ranks_fault_reaches_result_promptly_and_the_next_task_runs(run, tmp_path, fault):
    error = run.submit(fail_behind_a_barrier, fault, tmp_path / "fired").exception()
    fired = marks(tmp_path / "fired")
    assert time.time() - float(fired[-1]) < 2
    text = "".join(traceback.format_exception(error))
    assert "rank 1" in text and socket.gethostname().partition(".")[0] in text
    if fault == "exception":
        assert (type(error), len(fired)) == (ValueError, 1)
        assert 'raise ValueError("the solver diverged")' in text
    else:
        assert (type(error), len(fired)) == (WorkerLost, 2)
    if fault == "segfault":
        assert "fail_behind_a_barrier" in text.partition("The end of")[2]
    assert run.submit(count_ranks).result() == 3


def test_retries_and_restarts_are_counted_apart(run):
    @task(retries=1, restarts=1)
    def stumble(*faults):
        attempt = context().attempt
        return FAULTS[faults[attempt - 1]]() if attempt <= len(faults) else attempt

    assert run.submit(stumble, "exception", "sigkill").result() == 3
    assert isinstance(run.submit(stumble, "exception", "exception").exception(), ValueError)
    with pytest.raises(WorkerLost, match="exited with status 3"):
        run.submit(stumble, "sigkill", "exit").result()


def test_a_seed_is_the_same_on_every_attempt(run, tmp_path):
    @task(retries=2)
    def flaky():
        mark(tmp_path / "seeds", context().seed)
        blow_up()

    assert run.submit(flaky).exception()
    seeds = marks(tmp_path / "seeds")
    assert len(seeds) == 3 and len(set(seeds)) == 1


def test_permanent_is_not_retried_now_or_on_resume(tmp_path):
    @task(retries=5)
    def hopeless():
        mark(tmp_path / "ran")
        raise Permanent("unphysical")

    for _ in range(2):
        with Run(tmp_path / "run", quiet=True) as run, pytest.raises(Permanent, match="unphysical"):
            run.submit(hopeless).result()
    assert len(marks(tmp_path / "ran")) == 1


def test_a_timeout_ends_the_whole_process_tree_though_the_gil_is_held(run, tmp_path):
    @task(timeout=0.5, retries=1)
    def stuck():
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        mark(tmp_path / "pids", f"{os.getpid()}\n{child.pid}")
        ctypes.PyDLL(None).sleep(600)

    with pytest.raises(TaskTimeout, match=r"timeout of 0\.5 s"):
        run.submit(stuck).result()
    pids = marks(tmp_path / "pids")
    assert len(pids) == 4
    wait_until(lambda: not any(is_alive(int(pid)) for pid in pids), "their end", timeout_s=5)


def test_a_task_that_can_never_fit_fails_at_once(run, tmp_path):
    blocker = run.submit(task(await_file, cpus_per_rank=4), tmp_path / "gate")
    with pytest.raises(Unschedulable, match="needs 5 CPUs, and the run has 4"):
        run.submit(count_ranks.options(ranks=5)).result(timeout=10)
    with pytest.raises(Unschedulable, match=r"GPUs.*--no-gpus"):
        run.submit(count_ranks.options(gpus_per_rank=64)).result(timeout=10)
    (tmp_path / "gate").touch()
    blocker.result()


def test_awkward_exceptions_arrive(run):
    def raise_it(make):
        raise make()

    def holding_a_socket():
        return ValueError("with luggage", socket.socket())

    error = run.submit(raise_it, lambda: Diverged(7, 1e9)).exception()
    assert (type(error), error.step) == (Diverged, 7)
    with pytest.raises(RemoteError, match="with luggage"):
        run.submit(raise_it, holding_a_socket).result()
    with pytest.raises(RuntimeError, match=r"SystemExit\(2\)"):
        run.submit(sys.exit, 2).result()


def test_closing_raises_an_error_that_nobody_looked_at(tmp_path):
    with pytest.raises(ValueError, match="diverged"), Run(tmp_path, quiet=True) as run:
        run.submit(blow_up)
    assert run.status().state == "failed"
    with pytest.raises(RuntimeError, match="closed"):
        run.submit(blow_up)


def test_an_exception_in_the_workflow_ends_its_tasks(tmp_path):
    def linger():
        mark(tmp_path / "pid", os.getpid())
        await_file(tmp_path / "never")

    with pytest.raises(KeyError), Run(tmp_path / "run", quiet=True) as run:
        future = run.submit(linger)
        [pid] = wait_until(lambda: marks(tmp_path / "pid"), "the start")
        raise KeyError
    assert future.cancelled() and not is_alive(int(pid))


def test_a_killed_agent_takes_its_ranks_along_and_is_replaced(run, tmp_path):
    def linger():
        mark(tmp_path / "pids", os.getpid())
        if context().attempt == 1:
            ctypes.PyDLL(None).sleep(600)
        return "done"

    future = run.submit(linger)
    rank = psutil.Process(int(wait_until(lambda: marks(tmp_path / "pids"), "the start")[0]))
    rank.parent().kill()
    assert future.result(timeout=30) == "done"
    assert not is_alive(rank.pid)


@pytest.mark.every_mpi
def test_a_launcher_that_gives_each_rank_its_own_world_is_named(tmp_path, monkeypatch):
    launcher = tmp_path / "mpiexec"
    launcher.write_text(
        "#!/bin/bash\n"
        '[[ $1 == -*version ]] && { echo "HYDRA build details"; exit; }\n'
        f'while [[ $1 != "{sys.executable}" ]]; do shift; done\n'
        'for _ in 1 2 3; do "$@" & done; wait\n'
    )
    launcher.chmod(0o755)
    monkeypatch.setenv("RANKTIDE_LAUNCHER", str(launcher))
    with Run(tmp_path / "run", quiet=True) as run:
        error = run.submit(count_ranks).exception()
    assert isinstance(error, Unschedulable)
    assert re.search(r"mpiexec.*a world of 1.*(MPICH|Open MPI)", str(error))


def test_a_run_folder_that_vanishes_stops_the_run(tmp_path):
    run = Run(tmp_path / "run", quiet=True)
    future = run.submit(lambda: (mark(tmp_path / "started"), await_file(tmp_path / "never")))
    wait_until(lambda: marks(tmp_path / "started"), "the start")
    (tmp_path / "run").rename(tmp_path / "moved")
    with pytest.raises(RuntimeError, match="moved or deleted"):
        future.result(timeout=30)
    with pytest.raises(RuntimeError, match="moved or deleted"):
        run.close()


@pytest.mark.every_mpi
def test_a_killed_gang_leaves_no_shared_memory_of_its_mpi_library(run):
    @task(ranks=2)
    def mapped_and_fail():
        maps = Path("/proc/self/maps").read_text()
        paths = context().comm.allreduce(re.findall(r"/dev/shm/(?:mpich_|\w+_segment)\S+", maps))
        raise OSError(paths)

    [paths] = run.submit(mapped_and_fail).exception().args
    assert paths and not any(map(os.path.exists, paths))


def test_the_first_restarts_of_a_task_are_announced(run, capfd):
    @task(restarts=4)
    def fragile():
        if context().attempt <= 4:
            os.kill(os.getpid(), signal.SIGKILL)
        return context().attempt

    assert run.submit(fragile).result(timeout=120) == 5
    notice = r"fragile lost .* on attempt (\d).*\nIt starts again"
    assert re.findall(notice, capfd.readouterr().err) == ["1", "2", "3"]
