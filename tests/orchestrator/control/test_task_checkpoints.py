import itertools
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from studies import Study, mark, marks

from ranktide.checkpoints import CheckpointLost
from ranktide.checkpoints.memory.housekeeping import ROOT_VARIABLE
from ranktide.orchestrator import Run, task
from ranktide.streams import Fifo
from ranktide.workers import context

from support import BIN, wait_until

SAMPLES = 10


@pytest.fixture(autouse=True)
def memory(tmp_path, monkeypatch):
    """Lists the files in this test's own checkpoint memory."""
    monkeypatch.setenv(ROOT_VARIABLE, str(tmp_path / "memory"))
    return lambda: list(tmp_path.glob("memory/*/*/*"))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def write(n, out, log):
    mark(log, n)
    for index in range(SAMPLES):
        out.put(value=n * 100 + index)


def values(items):
    return [n * 100 + index for n in items for index in range(SAMPLES)]


def collect(samples, stop_file):
    """Checkpoints after 25 samples, and then fails if `stop_file` says how."""
    ctx, state = context(), {"seen": [], "samples": samples}
    restored = ctx.checkpoints.restore(state)
    for count, sample in enumerate(samples, 1):
        state["seen"] = [*state["seen"], int(sample["value"])]
        if count == 25 and not restored:
            ctx.checkpoints.save(1, state)
            ctx.checkpoints.flush()
        if count == 30 and (how := marks(stop_file)):
            os.unlink(stop_file)
            die() if how == ["die"] else sys.exit("interrupted")
    return restored, sorted(state["seen"])


def start(folder, items, fault=None):
    """Give the reader's outcome, and the members that ran."""
    log, stop_file = folder / "log", folder / "stop"
    log.unlink(missing_ok=True)
    if fault:
        mark(stop_file, fault)
    with Run(folder / "run", cpus=2, quiet=True) as run, run.stream("samples", Fifo(4)) as stream:
        result = run.submit(collect, stream.reader, stop_file)
        run.map(write, items, out=stream.writer, log=log)
    return result.exception() or result.result(), list(map(int, marks(log)))


@pytest.mark.slow
def test_a_restarted_reader_is_supplied_only_with_what_its_ledger_lacks(tmp_path, memory):
    outcome, ran = start(tmp_path, range(6), fault="die")
    assert outcome == (1, values(range(6)))
    assert ran.count(0) == 1 and ran.count(2) == 2
    assert not memory()


@pytest.mark.slow
def test_a_resumed_reader_goes_on_unless_a_member_has_changed(tmp_path, capsys):
    with pytest.raises(RuntimeError, match="interrupted"):
        start(tmp_path, range(6), fault="raise")
    shutil.copytree(tmp_path / "run", tmp_path / "before")

    outcome, ran = start(tmp_path, range(8))
    assert outcome == (1, values(range(8))) and 0 not in ran
    # Once it has finished, more members mean training from the start.
    assert start(tmp_path, range(9))[0] == (None, values(range(9)))

    for items, why in [([7, 1, 2, 3, 4, 5], "have changed"), ([0, 1], "has been dropped")]:
        shutil.rmtree(tmp_path / "run")
        shutil.copytree(tmp_path / "before", tmp_path / "run")
        assert start(tmp_path, items)[0] == (None, sorted(values(items)))
        assert why in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("in_state", [True, False])
def test_a_restarted_writer_keeps_its_index(tmp_path, in_state):
    def solve(out):
        ctx, state = context(), {"u": 0, "out": out} if in_state else {"u": 0}
        first = ctx.checkpoints.restore(state) or 0
        for step in range(first, 20):
            out.put(value=state["u"])
            state["u"] += 3
            if step == 9:
                ctx.checkpoints.save(step + 1, state)
                ctx.checkpoints.wait()
            if (step, ctx.attempt) == (14, 1):
                wait_until(lambda: len(marks(tmp_path / "read")) == 15, "the reader")
                die()
        return first

    def read(samples):
        for sample in samples:
            mark(tmp_path / "read", f"{sample.index} {sample['value']}")

    with Run(tmp_path / "run", quiet=True) as run, run.stream("samples") as stream:
        run.submit(read, stream.reader)
        first = run.submit(solve, stream.writer)
    assert first.result() == 10
    assert marks(tmp_path / "read") == [f"{n} {3 * n}" for n in range(20)]


@pytest.mark.slow
@pytest.mark.every_mpi
def test_each_call_has_its_own_checkpoints_across_retries(tmp_path, memory):
    @task(ranks=2, retries=1)
    def count(n):
        ctx, state = context(), {"value": None}
        ctx.checkpoints.configure(disk=False)
        if not ctx.checkpoints.restore(state):
            ctx.checkpoints.save(1, {"value": (n, ctx.rank)})
            ctx.checkpoints.wait()
            raise OSError("once")
        assert n != 2
        return ctx.comm.gather(tuple(state["value"]))

    with Run(tmp_path / "run", cpus=2, quiet=True) as run:
        members = run.map(count, [0, 1, 2])
        assert members.successes() == [(n, [(n, 0), (n, 1)]) for n in (0, 1)]
        assert [item for item, _ in members.failures()] == [2]
        wait_until(lambda: not memory(), "the freeing of the failed one's memory")


def test_a_lost_checkpoint_is_an_error_once_and_then_a_new_start(tmp_path):
    @task(retries=2)
    def forgetful():
        ctx = context()
        ctx.checkpoints.configure(disk=False)
        try:
            step = ctx.checkpoints.restore({"n": 0})
        except CheckpointLost:
            mark(tmp_path / "lost", ctx.attempt)
            raise
        if ctx.attempt == 1:
            ctx.checkpoints.save(1, {"n": 1})
            ctx.checkpoints.wait()
            shutil.rmtree(tmp_path / "memory")
            raise OSError("once")
        return step, ctx.attempt

    with Run(tmp_path / "run", quiet=True) as run:
        assert run.submit(forgetful).result() == (None, 3)
    assert marks(tmp_path / "lost") == ["2"]


HOLDER = """
    def hold():
        checkpoints = context().checkpoints
        checkpoints.configure(disk=False)
        if step := checkpoints.restore({"n": 0}):
            return step
        if not os.path.exists("gate"):
            checkpoints.save(7, {"n": 1})
            checkpoints.wait()
            mark("saved")
            await_file("never")

    @workflow
    def study(run: Run):
        print(run.submit(hold).result())
"""


@pytest.mark.slow
@pytest.mark.parametrize("then", ["resume", "fresh", "clean", "another run", "ctrl-c"])
def test_memory_outlives_a_killed_controller_for_its_own_run_only(tmp_path, memory, then):
    study = Study(tmp_path, HOLDER)
    process = study.start()
    wait_until(study.marks, "the save")
    process.send_signal(signal.SIGINT if then == "ctrl-c" else signal.SIGKILL)
    process.communicate()
    study.touch("gate")
    assert bool(memory()) is (then != "ctrl-c")
    if then == "clean":
        subprocess.run([BIN / "ranktide", "clean", study.run_folder], check=True)
    else:
        flags = {"fresh": ["--fresh"], "another run": ["--run-dir", "other"]}.get(then, [])
        assert study.run(*flags).stdout == ("7\n" if then == "resume" else "None\n")
    assert not memory()


def test_a_task_that_checkpoints_can_be_called_directly():
    @task
    def count():
        checkpoints, state = context().checkpoints, {"n": 0}
        for step in itertools.islice(itertools.count(checkpoints.restore(state) or 1), 3):
            checkpoints.save(step, {"n": step})
        return checkpoints.restore(state), state

    assert count() == (3, {"n": 3})


@pytest.mark.slow
def test_a_checkpoint_that_would_leave_a_stream_behind_is_refused(tmp_path):
    def stage(samples, out):
        checkpoints = context().checkpoints
        with pytest.raises(ValueError, match="reader of 'raw' in the state"):
            checkpoints.save(1, {"out": out})
        with pytest.raises(RuntimeError, match=r"Use restore"):
            checkpoints.read()
        return "refused"

    with Run(tmp_path / "run", quiet=True) as run, run.stream("raw") as raw, run.stream("b") as b:
        run.submit(list, b.reader)
        outcome = run.submit(stage, raw.reader, b.writer)
    assert outcome.result() == "refused"


@pytest.mark.slow
def test_an_unreadable_disk_checkpoint_is_not_taken_for_none(tmp_path):
    def fragile():
        checkpoints = context().checkpoints
        checkpoints.restore({"n": 0})
        checkpoints.save(1, {"n": 1})
        checkpoints.flush()
        raise OSError("once")

    for expected in (OSError, CheckpointLost, CheckpointLost):
        with Run(tmp_path / "run", quiet=True) as run:
            assert type(run.submit(fragile).exception()) is expected
        for file in tmp_path.glob("run/checkpoints/**/*.h5"):
            file.write_bytes(b"")


@pytest.mark.slow
def test_a_forked_rank_that_dies_before_its_restore_is_followed_by_a_cold_one(tmp_path):
    @task(restarts=8)
    def fragile():
        if sys.modules["__main__"].__spec__.name.endswith("standby.fork_server"):
            mark(tmp_path / "forked")
            die()
        import torch  # noqa: F401

        checkpoints = context().checkpoints
        step = checkpoints.restore({"n": 0})
        if marks(tmp_path / "forked"):
            return step
        checkpoints.save(1, {"n": 1})
        checkpoints.wait()
        wait_until(has_standby, "a standby process", timeout_s=120)
        die()

    def has_standby():
        siblings = psutil.Process().parent().children()
        with suppress(psutil.Error):
            return any("standby.fork_server" in " ".join(one.cmdline()) for one in siblings)

    with Run(tmp_path / "run", quiet=True) as run:
        assert run.submit(fragile).result() == 1
    assert len(marks(tmp_path / "forked")) == 1
