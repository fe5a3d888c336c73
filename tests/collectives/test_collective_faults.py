import os
from functools import partial

import collective_rig
import pytest
from collective_rig import launch, passes_on_nodes

SCRIPT = "fault_scenarios.py"
passes = partial(collective_rig.passes, SCRIPT)
INTERRUPTIONS = "interrupted,error_with_work_in_flight,pending_message"


@pytest.mark.every_mpi
def test_disagreement_is_reported_on_every_rank_and_changes_nothing():
    passes("mismatches", "aaa")


@pytest.mark.slow
@pytest.mark.every_mpi
def test_across_nodes_disagreement_and_a_late_rank_are_named_by_all():
    passes("mismatches", "abcab", "late_rank", "abcdd")


@pytest.mark.slow
def test_creation_times_out():
    done = launch(2, SCRIPT, "late_to_create")
    assert "gave up" in done.stdout, done.stderr


@pytest.mark.slow
@pytest.mark.every_mpi
@pytest.mark.parametrize("layout", ["aa", "abcb"])
def test_a_rank_that_closed_ends_the_wait_and_one_that_works_on_is_no_fault(layout):
    passes("early_close,working_long_after_the_last_collective", layout)


@pytest.mark.slow
@pytest.mark.every_mpi
@pytest.mark.parametrize("finalize", ["", "yes"])
def test_a_rank_whose_program_ended_ends_the_wait(finalize):
    passes("early_end", "ab", env={"FINALIZE": finalize})


@pytest.mark.slow
def test_interruptions_a_late_rank_and_a_shared_array_without_room():
    last = "no_interrupt_is_swallowed,late_rank,no_room_for_an_array"
    passes(INTERRUPTIONS, "aa", INTERRUPTIONS, "ab", last, "aa")


@pytest.mark.slow
def test_interruptions_without_the_c_extension():
    passes(INTERRUPTIONS, "aa", env={"RANKTIDE_NATIVE": "0"})


@pytest.mark.slow
def test_a_node_without_room_for_its_segment_takes_the_slower_path():
    passes("no_room", "abab")


@pytest.mark.slow
def test_no_segment_outlives_killed_ranks():
    done = launch(2, SCRIPT, "killed")
    inodes = set(map(int, done.stdout.split()[:2]))
    assert "Killed" in done.stderr and len(inodes) == 2
    assert not inodes & {entry.inode() for entry in os.scandir("/dev/shm")}


@pytest.mark.every_mpi
def test_faults_on_real_nodes(testbed, tmp_path):
    hosts = ["node1", "node2", "node3", "node2"]
    scenarios = "mismatches,early_close,working_long_after_the_last_collective,late_rank"
    passes_on_nodes(testbed, tmp_path, hosts, SCRIPT, scenarios)
