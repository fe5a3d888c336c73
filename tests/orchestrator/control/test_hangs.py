import ctypes
import os
import re
import signal
import time

import numpy as np
import pytest
from studies import Study

from ranktide.orchestrator import Run, TaskHung, command, task
from ranktide.orchestrator.control.hangs import stragglers
from ranktide.streams import Block, Fifo
from ranktide.workers import context

from support import wait_until

pytestmark = pytest.mark.slow

# Tasks that must not be found hung go without progress for milliseconds at a time.
AMPLE_S = 4


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with Run(tmp_path_factory.mktemp("run"), cpus=20, quiet=True) as shared:
        yield shared


def hold_the_gil():
    lock, mutex = ctypes.PyDLL(None).pthread_mutex_lock, ctypes.create_string_buffer(128)
    lock(mutex)
    lock(mutex)


def stop():
    while True:  # the kernel wakes it when its launcher is killed
        os.kill(os.getpid(), signal.SIGSTOP)


def meet(library, fault):
    """Rank 1 goes wrong in the third round."""
    ctx, x = context(), np.zeros(4)
    for step in range(3):
        if (ctx.rank, step) == (1, 2):
            if fault is None:
                continue
            fault()
        if library == "ours":
            ctx.collectives.allreduce(x)
        else:
            ctx.comm.Allreduce(np.ones(4), x)
    if library == "ours":
        ctx.comm.Barrier()


def put_blocks(out):
    rank = context().rank
    for step in range(3):
        if (rank, step) == (0, 2):
            time.sleep(600)
        out.put(u=Block(np.zeros(1), offset=rank, shape=2))


def read_by_sample(samples):
    if context().rank == 1:
        hold_the_gil()
    return sum(1 for _ in samples)


def hang_of(future):
    error = future.exception(timeout=120)
    assert isinstance(error, TaskHung), error
    return str(error)


@pytest.mark.every_mpi
def test_the_rank_that_others_wait_for_is_named(run):
    watched = {"ranks": 2, "stall_timeout": AMPLE_S, "restarts": 0}
    hanging = task(meet, **watched)
    cases = [("ours", hold_the_gil), ("ours", None), ("mpi4py", stop), ("mpi4py", None)]
    futures = [run.submit(hanging, *case) for case in cases]
    with run.stream("blocks", Fifo(8)) as blocks:
        reader = run.submit(lambda samples: sum(1 for _ in samples), blocks.reader)
        writer = run.submit(task(put_blocks, **watched), blocks.writer)
    with run.stream("single", Fifo(8)) as single:
        starved = run.submit(task(read_by_sample, **watched), single.reader)
        run.submit(lambda out: out.put_many(x=np.arange(100)), single.writer)
    assert "The others wait for rank 1 on " in hang_of(starved)
    assert "The others wait for rank 0 on " in hang_of(writer)
    assert reader.exception(timeout=120)
    gil, skipped, stopped, returned = texts = list(map(hang_of, futures))
    for text in texts:
        assert "The others wait for rank 1 on " in text
    assert re.search(r"Rank 1 on \S+ is at .* in hold_the_gil .*, and holds the GIL", gil)
    assert "waits in collective number 3, allreduce(op=sum) of float64 with shape (4,)" in gil
    assert re.search(r"Rank 1 on \S+ waits at .*`ctx.comm.Barrier\(\)`", skipped)
    assert "stopped by SIGSTOP or a like signal, and cannot give its stack" in stopped
    assert "has returned from the task" in returned and "ctx.comm.Allreduce(" in returned
    with open(re.search(r"The stacks are in (\S+)", skipped)[1]) as log:
        report = log.read()
    assert report.count("in meet\n") == 2
    assert "Last collective: number 2, allreduce(op=sum)" in report


def test_ranks_that_a_collective_finds_out_of_step_are_restarted(run):
    def skip_once():
        ctx = context()
        collectives = ctx.collectives
        if (ctx.rank, ctx.attempt) != (1, 1):
            collectives.barrier()
        return ctx.attempt

    assert run.submit(task(skip_once, ranks=2, stall_timeout=60)).result() == 2


def keep_going(sign, out=None):
    ctx, end = context(), time.monotonic() + AMPLE_S + 1.5
    for step in range(10**6):
        time.sleep(0.02)
        going = np.array([time.monotonic() < end], float)
        if sign == "collective":
            ctx.collectives.allreduce(going, "min")
        elif sign == "log":
            ctx.log(step, loss=0)
        elif sign == "put":
            out.put(x=step)
        elif sign == "checkpoint":
            ctx.checkpoints.save(step, {"step": step})
        elif ctx.rank == 0:
            ctx.progress()
        else:
            break
        if not going[0]:
            break
    if ctx.size > 1:
        ctx.collectives.barrier()
    return ctx.attempt


def save_to_a_slow_disk(pause_s, timeout):
    """Its process must be its own."""

    def fsync(fd):
        if os.readlink(f"/proc/self/fd/{fd}").endswith(".h5"):
            time.sleep(pause_s)

    os.fsync = fsync
    ctx = context()
    ctx.checkpoints.configure(timeout=timeout)
    ctx.checkpoints.save(1, {"step": 1})
    return ctx.attempt


def test_progress_of_any_kind_keeps_a_task_alive_and_a_silent_program_does_not(run, tmp_path):
    (tmp_path / "slow_to_import.py").write_text(f"import time\ntime.sleep({AMPLE_S + 1.5})\n")

    def read(samples, pause_s):
        for _ in samples:
            time.sleep(pause_s)
        return context().attempt

    def write_late(out):
        time.sleep(AMPLE_S + 1.5)
        out.put_many(x=np.arange(1))

    def load():
        import sys

        sys.path.append(str(tmp_path))
        return __import__("slow_to_import") and context().attempt

    def shell(lines):
        context().execute(["sh", "-c", lines])
        return context().attempt

    watched = {"stall_timeout": AMPLE_S, "restarts": 0}
    going = task(keep_going, **watched)
    futures = [run.submit(going, sign) for sign in ("log", "checkpoint")]
    futures += [run.submit(going.options(ranks=2), sign) for sign in ("collective", "rank 0")]
    futures.append(run.submit(task(load, **watched)))
    saving = task(save_to_a_slow_disk, fresh_process=True, **watched)
    futures.append(run.submit(saving, AMPLE_S + 2, "30m"))
    dead_disk = run.submit(saving, 600, "1s")
    with run.stream("steady", Fifo(1000)) as steady, run.stream("late", Fifo(8)) as late:
        futures.append(run.submit(going, "put", steady.writer))
        futures += [run.submit(task(read, **watched), s.reader, 0.02) for s in (steady, late)]
        run.submit(write_late, late.writer)
    talk = f"for n in $(seq {10 * AMPLE_S + 15}); do echo $n; sleep 0.1; done"
    futures.append(run.submit(command(shell, **watched), talk))
    silent = run.submit(command(shell, **watched), "kill -STOP $$")
    assert [future.result(timeout=120) for future in futures] == [1] * len(futures)
    assert "A signal or a debugger has stopped sh (process" in hang_of(silent)
    assert "has returned from the task" in hang_of(dead_disk)


@pytest.mark.parametrize("saves", [False, True])
def test_a_slow_rank_is_reported_once(tmp_path, monkeypatch, capfd, saves):
    monkeypatch.setattr(stragglers, "WINDOW_S", 0.9)
    monkeypatch.setattr(stragglers, "WINDOWS", 2)
    enough, said = tmp_path / "enough", []

    def lag():
        ctx = context()
        while not ctx.collectives.allreduce(np.array([float(enough.exists())]))[0]:
            time.sleep(0.1 * ctx.rank)
            if saves:
                ctx.checkpoints.due()
        for _ in range(15):
            time.sleep(0.1 * ctx.rank)
            ctx.collectives.barrier()

    def reported():
        said.append(capfd.readouterr().err)
        return "held back" in "".join(said)

    with Run(tmp_path / "run", cpus=2) as own:
        own.submit(task(lag, ranks=2))
        try:
            wait_until(reported, "the notice", timeout_s=120)
        finally:
            enough.touch()
    assert reported() and re.findall(r"lag is held back by (rank \d)", "".join(said)) == ["rank 1"]


TRAINING = """
    @task(ranks=3, ranks_per_node=1, stall_timeout=10)
    def train():
        import torch
        from ranktide.checkpoints import Replicated
        from ranktide.workers.training import data_parallel

        ctx, net = context(), torch.nn.Linear(4, 1)
        model = data_parallel(net)
        state = {"net": Replicated(net)}
        done = ctx.checkpoints.restore(state) or 0
        mark(f"{ctx.attempt} {ctx.rank} {socket.gethostname()} {done}")
        for step in range(done + 1, 10):
            loss = model(torch.ones(2, 4)).sum()
            while (ctx.attempt, ctx.rank, step) == (1, 2, 4):
                os.kill(os.getpid(), signal.SIGSTOP)
            if (ctx.attempt, ctx.rank, step) != (2, 1, 7):
                loss.backward()
            ctx.comm.Barrier()
            if step % 3 == 0:
                ctx.checkpoints.save(step, state)
                ctx.checkpoints.wait()
        return ctx.attempt

    @workflow
    def study(run: Run):
        mark(run.submit(train).result(), "attempts")
"""


@pytest.mark.slow(seconds=60)
def test_a_stopped_rank_and_one_that_skips_a_collective_are_named_across_nodes(testbed, tmp_path):
    study = Study(tmp_path, TRAINING)
    job = study.sbatch(testbed, "-N3", "--exclusive")
    assert testbed.wait_for_end(job, timeout_s=300) == "COMPLETED", study.log
    starts = {(a, rank): (host, done) for a, rank, host, done in map(str.split, study.marks())}
    assert study.marks("attempts") == ["3"]
    assert [starts[attempt, "0"][1] for attempt in "123"] == ["0", "3", "6"]
    stopped, skipped = [line for line in study.marks("log") if "made no progress" in line]
    assert f"The others wait for rank 2 on {starts['1', '2'][0]}. " in stopped
    assert "SIGSTOP" in stopped and "loss.backward()" in stopped
    assert f"The others wait for rank 1 on {starts['2', '1'][0]}. " in skipped
    assert "ctx.comm.Barrier()" in skipped and "allreduce(" in skipped
    assert len(list(study.run_folder.glob("logs/train/*.hang.log"))) == 2
