"""Ranks that die of SIGKILL, and training that goes on after it."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from checkpoint_kills import FAULTS

from support import mpi_run

pytestmark = pytest.mark.slow

KILLS = Path(__file__).with_name("checkpoint_kills.py")
TRAINING = Path(__file__).with_name("checkpoint_training.py")


@pytest.mark.slow(seconds=40)
@pytest.mark.timeout(400)
def test_a_whole_generation_comes_back_after_a_kill_at_each_step(tmp_path):
    faults = list(FAULTS)
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda fault: mpi_run(3, KILLS, "kill", tmp_path, fault), faults))
    for fault, done in zip(faults, runs, strict=True):
        assert (tmp_path / f"{fault}.fired").exists(), f"{fault}: {done.stderr}"
        assert "survived" not in done.stdout
    done = mpi_run(2, KILLS, "check", tmp_path, *faults)
    assert done.stdout, done.stderr
    steps = json.loads(done.stdout)
    for fault in faults:
        assert steps[fault][0] == steps[fault][1] and steps[fault][0] in FAULTS[fault][-1], fault


def test_killed_training_ends_bit_identical(tmp_path):
    """The second run has also lost the killed rank's node, and there is no disk level."""
    killed = mpi_run(2, TRAINING, "killed_training", tmp_path / "run")
    assert len(killed.stdout.splitlines()) == 1, killed.stderr
    start, unbroken = killed.stdout.split()
    resumed = mpi_run(2, TRAINING, "resumed_training", tmp_path / "run")
    assert (start, resumed.stdout.split()) == ("0", ["8", unbroken]), resumed.stderr
    assert "from parity" in resumed.stderr


def test_fsdp2_restores_on_other_rank_counts(tmp_path):
    done = mpi_run(3, TRAINING, "resharded_training", tmp_path / "run")
    assert len(done.stdout.splitlines()) == 4, done.stderr
    steps, restored, saved = zip(*map(str.split, done.stdout.splitlines()), strict=True)
    assert steps == ("0", "1", "2", "3")
    assert restored[1:] == saved[:-1] and len(set(saved)) == 4
    assert "step 1 in memory, with" in done.stderr and done.stderr.count("Restored") == 1
