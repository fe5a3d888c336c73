"""Lightning's Trainer on a stream's dataset."""

import re
import shutil
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader

from ranktide.streams import Reader

from support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

DIES_ONCE = """        step += 1
        import os
        with open(f"steps-{ctx.rank}", "a") as log:
            print(step, file=log)
        if (step, ctx.attempt) == (250, 1):
            ctx.checkpoints.wait()
            ctx.comm.Barrier()
            os.kill(os.getpid(), 9)
"""


def numbered():
    return Reader.of({"n": float(n)} for n in range(40))


def fit(dataset, after_batch=lambda: None, record=None, **options):
    """The indices of the samples that were trained on."""
    import lightning

    seen = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            if record:
                record(batch)
            else:
                seen.extend(batch.index.tolist())
            after_batch()
            return (self.weight * batch["n"]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    trainer = lightning.Trainer(accelerator="cpu", barebones=True, **options)
    trainer.fit(Module(), DataLoader(dataset, batch_size=None))
    return seen


@pytest.fixture(autouse=True)
def no_mpi_in_this_process(monkeypatch):
    """Lightning would initialise MPI, to see whether mpiexec started it."""
    monkeypatch.setattr(
        "lightning.pytorch.plugins.environments.MPIEnvironment.detect", lambda: False
    )


@pytest.mark.parametrize("steps", [None, 10])
def test_trainers_that_stop_early_lose_and_repeat_nothing(steps):
    dataset = numbered().dataset(4, steps=steps)
    assert fit(dataset, max_steps=3) == list(range(12))
    assert fit(dataset, max_steps=1) == list(range(12, 16))
    assert fit(dataset, max_epochs=1) == list(range(16, 40))


@pytest.mark.parametrize(("steps", "firsts"), [(10, [0, 4, 8, 12]), (None, [0, 4, 4, 8])])
def test_short_epochs_lose_nothing(steps, firsts):
    dataset = numbered().dataset(4, steps=steps)
    assert fit(dataset, max_epochs=2, limit_train_batches=2)[::4] == firsts


@pytest.mark.parametrize("steps", [None, 10])
def test_a_checkpoint_counts_only_what_lightning_has_trained_on(steps):
    reader, parts = numbered(), []
    fit(
        reader.dataset(4, steps=steps), lambda: parts.append(reader.checkpoint_part()), max_epochs=1
    )
    for done in 1, 9, 10:
        again = numbered()
        again.restore_parts([parts[done - 1]])
        assert fit(again.dataset(4, steps=steps), max_epochs=1) == list(range(4 * done, 40))


def test_a_trainer_may_change_the_precision_of_batches():
    dtypes = []
    fit(
        numbered().dataset(4, steps=2),
        record=lambda batch: dtypes.append(batch["n"].dtype),
        precision="bf16-true",
        max_epochs=1,
    )
    assert dtypes == [torch.bfloat16] * 2


@pytest.mark.slow(seconds=30)
def test_the_example_learns_on_two_ranks_and_goes_on_after_a_kill(tmp_path):
    shutil.copytree(ROOT / "examples/lightning", tmp_path, dirs_exist_ok=True)
    script = tmp_path / "oscillator.py"
    script.write_text(script.read_text().replace("        step += 1\n", DIES_ONCE))
    done = subprocess.run(
        [sys.executable, script, "--no-gpus", "--cpus=4"],
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"Held-out error: (.*)%", done.stdout)[1]) < 20
    for rank in 0, 1:
        steps = list(map(int, (tmp_path / f"steps-{rank}").read_text().split()))
        assert steps == [*range(1, 251), *range(201, 401)]
