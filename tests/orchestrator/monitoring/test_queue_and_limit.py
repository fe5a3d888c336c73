"""What is made of Slurm's words about a job that waits, and of its silence about one that runs."""

import threading
import time
from queue import SimpleQueue

import pytest

from ranktide.orchestrator.cli.run_lookup.queue_reasons import is_permanent, why_pending
from ranktide.orchestrator.platforms import slurm, time_limit
from ranktide.slurm.allocation import Allocation


# As Slurm 22.05 spells them.
@pytest.mark.parametrize(
    ("reason", "words", "stuck"),
    [
        (None, "to consider it", False),
        ("Dependency", "for another job", False),
        ("DependencyNeverSatisfied", "in vain", True),
        ("JobHeldUser", "scontrol release 7", False),
        ("launch failed requeued held", "scontrol release 7", True),
        ("job_requeued_in_held_state", "scontrol release 7", True),
        ("ReqNodeNotAvail, Reserved for maintenance", "A shorter --time", False),
        ("ReqNodeNotAvail, UnavailableNodes:n[1-2]", "down, drained or reserved", False),
        ("QOSMaxWallDurationPerJobLimit", "limit for one job", True),
        ("AssocMaxGRESPerNode", "limit for one job", True),
        ("QOSMinGRES", "with more", True),
        ("QOSNotAllowed", "partition refuses", True),
        ("QOSMaxNodePerUserLimit", "until other jobs end", False),
        ("MaxGRESPerAccount", "until other jobs end", False),
        ("{job} of a later Slurm", "man squeue", False),
    ],
)
def test_a_reason_for_pending_is_explained(reason, words, stuck):
    assert words in why_pending("7", reason) and is_permanent(reason) is stuck


def test_a_run_stops_for_its_time_limit_while_slurm_gives_no_answer(monkeypatch):
    asked, answer, stops = threading.Event(), threading.Event(), SimpleQueue()

    def end_time(_):
        asked.set()
        answer.wait(60)

    monkeypatch.setattr(slurm.queue, "end_time", end_time)
    monkeypatch.setattr(time_limit, "PATIENCE_S", 0.01)
    monkeypatch.setenv(slurm.FIRST_JOB_VARIABLE, "")
    allocation = Allocation("7", (), time.time(), 0, None, False, is_batch=False, script=None)
    watch = time_limit.TimeLimitMonitor(None, slurm.Slurm(allocation, []), stops.put)
    watch.start(after_sigterm=lambda: None)
    try:
        assert stops.get(timeout=30).reason == "its time limit is near" and asked.wait(30)
    finally:
        answer.set()
        watch.close()
