"""Real nodes that lose power, and real Slurm warnings."""

import sys
from pathlib import Path

import pytest

from ranktide.checkpoints.memory import housekeeping

from support import wait_until

PROGRAM = [sys.executable, "-m", "mpi4py", str(Path(__file__).with_name("checkpoint_job.py"))]


@pytest.fixture(autouse=True)
def each_nodes_own_memory(private_memory, monkeypatch):
    monkeypatch.delenv(housekeeping.ROOT_VARIABLE)


def step(cluster, job, nodes, ranks, *args):
    where = f"--jobid={job}", "-w", ",".join(nodes), f"-N{len(nodes)}", f"-n{ranks}"
    done = cluster.exec("srun", *where, "--overlap", "--mem=0", "--mpi=pmi2", "-K", *PROGRAM, *args)
    return done.stdout.strip()


def allocate(cluster, tmp_path):
    every = f"-N{len(cluster.nodes)}"
    job = cluster.sbatch(every, "--exclusive", "--no-kill", "--wrap=sleep 600", cwd=tmp_path)
    wait_until(lambda: cluster.job_state(job) == "RUNNING", "the allocation")
    return job


# Stripes rotate, so every node has the same role. tests/checkpoints/checkpoint_losses.py loses
# every node and every pair; here real power cuts take each node once, the batch host included.
@pytest.mark.parametrize(("first", "second"), [("node1", "node3"), ("node4", "node2")])
def test_nodes_lose_power(new_testbed, tmp_path, first, second):
    cluster = new_testbed(nodes=4, cpus=2, settings={"SlurmdTimeout": 300})
    job = allocate(cluster, tmp_path)
    cases = "1-one", "2-two", "1-two", "1-two-disk"
    assert step(cluster, job, cluster.nodes, 5, "save", tmp_path, *cases) == "saved"
    assert [path.parent.name for path in tmp_path.glob("*/step-*")] == ["1-two-disk"]
    cluster.kill(first)
    left = [node for node in cluster.nodes if node != first]
    assert step(cluster, job, left, 3, "restore", tmp_path, "1-one") == "2"
    cluster.kill(second)
    left.remove(second)
    assert step(cluster, job, left, 3, "restore", tmp_path, *cases[1:]) == "2 lost 1"


def test_a_warned_job_goes_on_in_the_next_allocation_which_frees_old_memory(testbed, tmp_path):
    def held():
        root = housekeeping.memory_root()
        owners = testbed.node_exec("node2", "sh", "-c", f"cat {root}/*/owner.json", check=False)
        return str(tmp_path) in owners.stdout

    job = allocate(testbed, tmp_path)
    step(testbed, job, testbed.nodes, 3, "save", tmp_path, "1-left")
    testbed.cancel_all_jobs()
    assert held()
    outcomes = []
    for ranks in 3, 4:
        command = " ".join(["srun --mpi=pmi2 -K", *PROGRAM, "until_warned", str(tmp_path)])
        options = "-N3", f"-n{ranks}", f"--output={ranks}.out", f"--error={ranks}.err"
        job = testbed.sbatch(*options, f"--wrap={command}", cwd=tmp_path)
        if ranks == 3:
            wait_until((tmp_path / "running").exists, "the loop")
            testbed.exec("scancel", "--signal=USR1", job)
        assert testbed.wait_for_end(job) == "COMPLETED", (tmp_path / f"{ranks}.err").read_text()
        outcomes.append((tmp_path / f"{ranks}.out").read_text().split())
    assert outcomes[0][:2] == ["stopped", "at"] and int(outcomes[0][2]) > 0
    assert outcomes[1] == ["went", "on", "from", outcomes[0][2]]
    assert not held()


def test_a_disk_that_is_really_full(testbed, tmp_path):
    mount = 'mount -t tmpfs -o size=1m small "$0" && exec "$@"'
    argv = "unshare", "--mount", "sh", "-c", mount, tmp_path, *PROGRAM, "fill_the_disk", tmp_path
    done = testbed.node_exec("node1", *argv)
    assert done.stdout == f"28 ['step-00000001.1.1'] {1 << 20}\n"
