import os
import signal

import numpy as np
import pytest

from ranktide.orchestrator import Run, task
from ranktide.streams import Block, open_dataset
from ranktide.workers import context

from support import wait_until


@task(ranks=2)
def solve(out):
    ctx = context()
    for index in range(6):
        out.put(u=Block(np.array([index + ctx.rank]), offset=(ctx.rank,), shape=(2,)))


@task
def read(samples, folder):
    ctx = context()
    if ctx.checkpoints.restore({"samples": samples}):
        return [sample.index for sample in samples]
    next(iter(samples))
    wait_until(lambda: len(open_dataset(folder, partial=True)), "the kept member", timeout_s=120)
    ctx.checkpoints.save(1, {"samples": samples})
    ctx.checkpoints.wait()
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_blocks_that_come_back_from_disk_whole_are_not_said_to_differ(tmp_path, capfd):
    with Run(tmp_path, cpus=4) as run:
        with run.stream("samples", keep=True) as samples:
            rest = run.submit(read, samples.reader, samples.directory)
            run.submit(solve, samples.writer)
        assert rest.result() == [1, 2, 3, 4, 5]
    assert "differs" not in capfd.readouterr().err
