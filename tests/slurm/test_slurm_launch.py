"""Gangs, launched as agents launch them: from inside the agents' own step."""

import os

import pytest
from probed_job import ProbedJob

from ranktide.common.launch.library import find_library

pytestmark = pytest.mark.every_mpi


def steps_so_far(cluster, job):
    """Slurm numbers a job's steps in turn, so a new one tells how many came before."""
    step = ["srun", f"--jobid={job.id}", "--overlap", "--mem=0", "--gres=none", "-N1", "-n1"]
    return int(cluster.exec(*step, "printenv", "SLURM_STEP_ID").stdout)


def test_every_shape_of_gang_is_one_world_in_order(testbed, tmp_path):
    # Inherited, these options would give a step one GPU, few tasks and no environment.
    options = ["-N3", "--ntasks-per-node=2", "-c2", "--gpus-per-task=1", "--mem-per-cpu=1G"]
    job = ProbedJob(testbed, tmp_path, *options, prefix="SLURM_EXPORT_ENV=NONE")
    assert [(agent["cpus"], agent["gpus"]) for agent in job.agents.values()] == [("4", "0,1")] * 3
    before, cost, launchers = steps_so_far(testbed, job), 0, []
    for layout in ("node2:2", "node1:3,node3:1", "node2:1,node3:2", "node3:1,node1:1"):
        launch, ranks = job.check_gang(layout)
        hosts = [rank["host"] for rank in ranks]
        assert [rank["neighbours"] for rank in ranks] == [hosts.count(host) for host in hosts]
        cost += launch["steps"]
        launchers.append(launch["argv"][0])
    assert [launcher == "srun" for launcher in launchers] == [False, True, False, False]
    assert steps_so_far(testbed, job) - before - 1 == cost == 3
    # A Slurm type that the user named is kept even for a shape that srun does badly.
    suitable = "pmix" if find_library().name == "Open MPI" else "pmi2"
    launch, _ = job.check_gang("node1:1,node2:2", mpi=suitable)
    assert launch["argv"][0] == "srun"
    assert "This Slurm has no --mpi=pmix_v1" in job.launch("node1:1", mpi="pmix_v1")["error"]


def test_unlike_nodes_from_inside_the_users_own_step(testbed, tmp_path):
    job = ProbedJob(testbed, tmp_path, "-N3", "-n9", "--gpus=5", prefix="srun --mpi=pmix")
    seen = [(agent["cpus"], agent["gpus"]) for agent in job.agents.values()]
    assert seen == [("4", "0,1"), ("4", "0,1"), ("1", "0")]
    for layout in ("node1:1,node2:1", "node1:1,node2:2", "node1:1,node2:1,node3:1"):
        job.check_gang(layout, cpus_per_rank=1)


def test_heterogeneous_jobs(testbed, tmp_path):
    job = ProbedJob(testbed, tmp_path, "-N1", "-c2", ":", "-N2", "-c3", "--gres=gpu:2")
    seen = [(agent["cpus"], agent["gpus"]) for agent in job.agents.values()]
    assert seen == [("2", None), ("3", "0,1"), ("3", "0,1")]
    for layout in ("node2:1,node3:1", "node2:1,node3:2", "node1:1,node2:2,node3:1"):
        job.check_gang(layout)


def test_a_killed_rank_ends_its_gang_and_nothing_else(testbed, tmp_path):
    job = ProbedJob(testbed, tmp_path, "-N2", "--exclusive")
    for layout in ("node1:1,node2:1", "node1:1,node2:2", "node2:1,node1:1"):
        reply = job.launch(layout, role="dying_rank")
        assert "DYING" in reply.get("stdout", ""), reply
        assert reply["status"] != 0
    job.check_gang("node1:1,node2:1")


def test_gangs_start_after_a_node_has_died(new_testbed, tmp_path):
    cluster = new_testbed(nodes=3, cpus=2, gpus=1, settings={"SlurmdTimeout": 300})
    job = ProbedJob(cluster, tmp_path, "-N3", "--exclusive", "--gres=gpu:1", "--no-kill")
    cluster.kill("node2")
    for layout in ("node1:1,node3:1", "node1:1,node3:2", "node3:1,node1:1"):
        job.check_gang(layout)


@pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="needs cores 0 and 1")
def test_no_binding_is_inherited_where_slurm_binds(new_testbed, tmp_path):
    cluster = new_testbed(nodes=2, cpus=2, settings={"TaskPlugin": "task/affinity"})
    job = ProbedJob(cluster, tmp_path, "-N2", "-n4", prefix="srun --cpu-bind=mask_cpu:1")
    assert all(len(agent["affinity"]) >= 2 for agent in job.agents.values())
    for layout in ("node1:2,node2:1", "node1:1,node2:2"):
        job.check_gang(layout)
