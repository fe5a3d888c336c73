"""Several MPI ranks, on nodes that are told apart by their memory."""

import shutil
import tarfile
from pathlib import Path

import pytest

from ranktide.checkpoints import load
from ranktide.checkpoints.disk.directory_record import read_record
from ranktide.checkpoints.memory import housekeeping

from support import mpi_run

HERE = Path(__file__).parent
SCENARIOS = {
    2: [
        "ranks_that_disagree",
        "one_full_node",
        "beside_busy_python",
        "a_rank_that_stays_away",
        "ranks_fail_after_diverging",
    ],
    3: [
        "own_leaves",
        "gaps_and_overlaps",
        "merged_state",
        "one_rank_stops_all",
        "halos_after_a_resize",
        "objects_with_shards",
        "a_rollback_keeps_its_buffers",
        "replicas_that_differ",
        "state_for_a_range_of_ranks",
        "one_rank_diverges",
    ],
    4: [
        "losses_in_turn",
        "one_loss_too_many",
        "too_few_nodes",
        "a_partial_restore_loses_nothing",
        "damaged_memory",
        "a_lone_manifest_is_spread",
        "other_nodes_altogether",
        "holders_that_fail",
        "a_refused_generation_leaves_its_holders",
    ],
    5: [
        "node_losses",
        "several_groups",
        "resharding_from_disk",
        "ranks_read_only_what_they_need",
    ],
}


def check(ranks, directory, *scenarios):
    done = mpi_run(ranks, HERE / "checkpoint_scenarios.py", *scenarios, directory, timeout_s=400)
    assert done.stdout.splitlines() == [f"{name} passed" for name in scenarios], done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("ranks", SCENARIOS)
def test_scenarios(tmp_path, ranks):
    check(ranks, tmp_path, *SCENARIOS[ranks])


def test_an_mpi_without_threads(tmp_path):
    check(2, tmp_path, "without_threads")


def test_stored_formats(tmp_path, private_memory):
    """Node b's memory is left out, so the stored parity is decoded too.

    For a new format, add an archive of what the scenario `write_stored_formats` leaves.
    """
    with tarfile.open(HERE / "fixtures" / "format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    directory = (tmp_path / "checkpoints").rename(tmp_path / "stored_formats")
    name = read_record(directory).memory_name(str(directory.resolve()))
    for node in "ac":
        root = Path(private_memory, node, housekeeping.memory_root().name)
        root.mkdir(mode=0o700, parents=True)
        shutil.copytree(tmp_path / node, root / name)
    assert load(directory)["u"].tolist() == list(range(600))
    check(2, tmp_path, "stored_formats")
