"""Parallel, atomic and finite writers on the MPI ranks of a real run."""

import os
import signal

import numpy as np
import pytest

from ranktide.orchestrator import Run, task
from ranktide.streams import Block, Fifo, StreamError
from ranktide.workers import context

STEPS = 12


def plate(member, step):
    return np.arange(20.0).reshape(5, 4) + 1000 * member + 100 * step


@task(ranks=2)
def solve(member, out, fault=None):
    ctx = context()
    low, high = (0, 1, 4)[ctx.rank : ctx.rank + 2]
    state = {"out": out}
    first = (ctx.checkpoints.restore(state) or 0) if fault == "kill" else 0
    for step in range(first, STEPS + (fault == "extra" and ctx.rank)):
        u = plate(member, step)
        if fault == "nan" and step == 7:
            u[4, 3] = np.nan
        if fault == "alone":
            if ctx.rank == 0:
                out.put(t=step, u=u)
        else:
            out.put(t=step, u=Block(u[:, low:high], offset=(0, low), shape=(5, 4)))
        ctx.comm.Barrier()
        if fault == "kill" and ctx.attempt == 1:
            if step == 3:
                ctx.checkpoints.save(4, state)
                ctx.checkpoints.flush()
            if step == 8 and ctx.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
    if fault == "late" and ctx.rank == 1:
        raise ZeroDivisionError
    return ctx.attempt, first


@task(ranks=2)
def collect(samples):
    seen = []
    for sample in samples:
        assert np.array_equal(sample["u"], plate(sample.member, sample.index))
        seen.append((sample.member, int(sample["t"])))
    return sorted(each for part in context().comm.allgather(seen) for each in part)


@pytest.fixture(scope="module")
def shared_run(tmp_path_factory):
    with Run(tmp_path_factory.mktemp("run"), cpus=4) as run:
        yield run


def steps_of(*members):
    return [(member, step) for member in members for step in range(STEPS)]


@pytest.mark.slow
def test_each_sample_enters_once_though_a_rank_is_killed(shared_run):
    with shared_run.stream("plain", Fifo(2)) as samples:
        seen = shared_run.submit(collect, samples.reader)
        members = [
            shared_run.submit(solve, member, samples.writer, fault)
            for member, fault in enumerate([None, "alone", "kill"])
        ]
    assert [member.result(120) for member in members] == [(1, 0), (1, 0), (2, 4)]
    assert seen.result(120) == steps_of(0, 1, 2)


@pytest.mark.parametrize("atomic", [False, True])
def test_a_rank_that_puts_too_many_fails_its_member(shared_run, atomic):
    with shared_run.stream(f"uneven {atomic}", Fifo(2), max_failures=1, atomic=atomic) as samples:
        seen = shared_run.submit(collect, samples.reader)
        member = shared_run.submit(solve, 0, samples.writer, "extra")
    with pytest.raises(StreamError, match="Rank 1 put more blocks of 'u' than rank 0"):
        member.result(120)
    assert set(seen.result(120)) <= set(steps_of(0))


def test_members_that_fail_on_an_atomic_stream_poison_nothing(shared_run):
    with shared_run.stream("atomic", Fifo(2), max_failures=2, atomic=True, finite=True) as samples:
        seen = shared_run.submit(collect, samples.reader)
        good, diverged, late = (
            shared_run.submit(solve, member, samples.writer, fault)
            for member, fault in enumerate([None, "nan", "late"])
        )
    with pytest.raises(StreamError, match=r"'u' of sample 7 is nan at \[4, 3\]"):
        diverged.result(120)
    assert isinstance(late.exception(120), ZeroDivisionError)
    assert good.result(120) == (1, 0)
    assert seen.result(120) == steps_of(0)
