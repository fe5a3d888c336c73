"""Restores and their refusals on a run's own ranks, which the tests share."""

import errno
import math

import numpy as np
import pytest
import torch

from ranktide.checkpoints import CheckpointMismatch, Replicated, load
from ranktide.checkpoints.disk import writer
from ranktide.checkpoints.memory.housekeeping import ROOT_VARIABLE
from ranktide.orchestrator import Run, task
from ranktide.workers import context
from ranktide.workers.training import data_parallel, device_mesh, diloco

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("restores")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(ROOT_VARIABLE, str(folder / "memory"))
        with Run(folder / "run", cpus=2, quiet=True) as run:
            yield run


@pytest.mark.parametrize("fused", [False, True])
def test_diloco_counts_the_steps_that_a_scaler_skips(run, fused):
    @task(ranks=2, timeout="2m")
    def train(fused):
        ctx, net = context(), torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(net.weight)
        optimizer = torch.optim.SGD(net.parameters(), 1, fused=fused)
        training = diloco(net, optimizer, 2, outer_lr=1, outer_momentum=0)
        scaler = torch.amp.GradScaler("cpu")
        for step in range(4):
            optimizer.zero_grad()
            overflow = ctx.rank == 1 and step in (0, 3)
            scaler.scale(net.weight.sum() * (math.inf if overflow else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            ctx.comm.Barrier()
        ctx.checkpoints.save(4, [training, Replicated(scaler)])
        return ctx.comm.gather(net.weight.item())

    assert run.submit(train, fused).result() == [-3, -3]


def test_running_statistics_alone_may_differ(run):
    @task(ranks=2)
    def train():
        ctx = context()
        torch.manual_seed(ctx.rank)
        net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        with pytest.raises(CheckpointMismatch, match=r"them: net/0\.weight, net/0\.bias\. "):
            ctx.checkpoints.save(0, {"net": Replicated(net)})
        model, optimizer = data_parallel(net), torch.optim.Adam(net.parameters())
        model(torch.rand(4, 2)).square().sum().backward()
        optimizer.step()
        ctx.checkpoints.save(1, Replicated([model, optimizer]))
        saved = ctx.checkpoints.read()[0]["module.1.running_mean"]
        return saved.tolist(), ctx.comm.gather(net[1].running_mean.tolist())

    saved, (first, second) = run.submit(train).result()
    assert saved == first != second


def test_sharded_optimizer_state_follows_its_parameter(run):
    @task(ranks=2)
    def train():
        from torch.distributed.fsdp import fully_shard

        mesh, rows = device_mesh(), {"a": 1, "b": 3, "c": 3}

        def build(order):
            net = torch.nn.Sequential()
            for name in order:
                net.add_module(name, torch.nn.Linear(2, rows[name], bias=False))
            return fully_shard(net, mesh=mesh), torch.optim.SGD(net.parameters(), 1, momentum=0.5)

        net, optimizer = build("abc")
        for slope, parameter in enumerate(net.parameters()):
            parameter.grad = torch.full_like(parameter, slope)
        optimizer.step()
        context().checkpoints.save(1, [net, optimizer])
        net, optimizer = build("cab")
        context().checkpoints.restore([net, optimizer])
        return [
            optimizer.state[p]["momentum_buffer"].full_tensor().tolist() for p in net.parameters()
        ]

    assert run.submit(train).result() == [[[2, 2]] * 3, [[0, 0]], [[1, 1]] * 3]


def test_a_range_of_ranks_refuses_state_that_fits_one_size(run):
    def save():
        context().checkpoints.save(1, {"particles": np.ones(2)})
        return "saved"

    with pytest.raises(CheckpointMismatch, match=r"range of ranks.* its own particles"):
        run.submit(task(save, ranks=(2, 4))).result()
    assert run.submit(task(save, ranks=2)).result() == "saved"


def test_a_result_outlasts_a_full_disk_on_one_rank(run, capsys):
    @task(ranks=2)
    def finish():
        def full(*arguments):
            writer._write_rank_file = write
            raise OSError(errno.ENOSPC, "No space left on device")

        ctx, write = context(), writer._write_rank_file
        ctx.checkpoints.configure(disk=2)
        ctx.checkpoints.save(1, {})
        if ctx.rank:
            writer._write_rank_file = full
        return ctx.attempt

    assert run.submit(finish).result() == 1
    assert "No space left on device. It has returned" in capsys.readouterr().err


def test_divergence_is_told_once_and_its_last_checkpoint_kept(run, capsys):
    @task(ranks=2)
    def diverge():
        ctx = context()
        ctx.checkpoints.configure(keep=1)
        for step in range(1, 8):
            ctx.log(step, loss=1 if step < 4 else math.nan, rate=0.1)
            ctx.checkpoints.save(step, Replicated(step))
        return ctx.checkpoints.directory

    directory = run.submit(diverge).result()
    assert [load(folder) for folder in sorted(directory.glob("step-*"))] == [3, 7]
    told = capsys.readouterr().err
    assert told.count("not finite") == 1 and "diverge logged loss=nan at step 4" in told
