"""An agent's watch over the lease. Real successors are in tests/cluster."""

import json
import os
from types import SimpleNamespace as Fake
from unittest.mock import Mock

import pytest

from ranktide.common.run_folder import RunFolder
from ranktide.slurm.errors import QueryFailed
from ranktide.slurm.launch import launcher
from ranktide.workers.agent import failover


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Its clock moves only in `sleep`, and its lease is renewed while `job.lives`."""
    folder = RunFolder(tmp_path, 1)
    folder.scratch.mkdir(parents=True)
    folder.journal.mkdir()
    folder.lease.touch()
    folder.job_description.write_text(json.dumps({"job_id": "5"}))
    job = Fake(now=0, lives=False, queue=Mock())

    def sleep(seconds):
        job.now += seconds
        assert job.now < 1000
        if job.lives:
            os.utime(folder.lease, (job.now, job.now))

    monkeypatch.setattr(failover, "time", Fake(monotonic=lambda: job.now, sleep=sleep))
    monkeypatch.setattr(launcher, "queue", job.queue)
    monkeypatch.setattr(launcher, "submit_successor", job.queue.submit_successor)
    monkeypatch.setenv("SLURMD_NODENAME", "node2")
    settings = Fake(node_timeout_s=10, controller_node="node1", controller_pid=0)
    job.watch = failover.LeaseWatch(folder, launcher.SlurmLauncher((), False), settings)
    return job


def test_an_agent_that_cannot_reach_a_live_controller_leaves_its_job_alone(job):
    job.lives = True
    job.watch.wait_for_outcome(1)
    assert job.now == 1 and not job.queue.mock_calls


def test_a_cancel_that_slurm_did_not_answer_is_repeated(job):
    job.queue.cancel.side_effect = [QueryFailed("no answer"), None]
    job.watch.wait_for_outcome(1)
    assert job.now == 20 and job.queue.cancel.call_count == 2
