import json
import os
import shutil
import subprocess
import sys
import time

import pytest
import stand_ins

from ranktide.common.slurm_queue import job_has_ended
from ranktide.slurm.batch import queue
from ranktide.slurm.batch.queue import Job, JobState
from ranktide.slurm.batch.sbatch import tagged_jobs
from ranktide.slurm.batch.script import JobRequest, render
from ranktide.slurm.errors import QueryFailed, SlurmError
from ranktide.slurm.profiles import Profile

from slurm_testbed import SCRIPT
from support import wait_until

SLEEPER = "#!/bin/sh\n#SBATCH --time=10 --output=/dev/null --comment='for billing'\nsleep 600\n"
TIMED_OUT = "echo 'error: Socket timed out on send/recv operation' >&2; exit 1"
PURGED = "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1"


@pytest.fixture
def login(testbed, monkeypatch, tmp_path):
    """Sends this process's Slurm commands to the testbed, and gives their real command lines."""
    real = {
        name: f'{SCRIPT} --name {testbed.name} exec {shutil.which(name)} "$@"'
        for name in ("sbatch", "squeue", "scancel", "scontrol")
    }
    stand_ins.install(monkeypatch, tmp_path, **real)
    return real


def queued(field):
    return subprocess.check_output(["squeue", "-ho", field], text=True).splitlines()


def test_a_jobs_life(login, monkeypatch, tmp_path):
    # Each of these would change what a command does.
    for name, value in {
        "SQUEUE_PARTITION": "other",
        "SCANCEL_STATE": "SUSPENDED",
        "SBATCH_TIMELIMIT": "1",
        "SBATCH_WAIT": "1",
        "SLURM_TIME_FORMAT": "relative",
    }.items():
        monkeypatch.setenv(name, value)
    record = tmp_path / "run/job.json"
    assert queue.recorded_job(record) is None
    job = queue.submit(SLEEPER, record=record)
    assert queue.recorded_job(record) == job
    wait_until(lambda: queue.job_state(job).name == "RUNNING", "the start")
    assert not job_has_ended(job.id)
    assert queue.end_time(job.id) == pytest.approx(time.time() + 600, abs=60)
    with pytest.raises(SlurmError, match=f"already has job {job.id}, which is RUNNING"):
        queue.submit(SLEEPER, record=record)
    queue.requeue(job.id)
    wait_until(lambda: queue.job_state(job).name == "PENDING", "the requeue")
    assert queue.end_time(job.id) is None and not job_has_ended(job.id)
    for _ in range(2):
        queue.cancel(job)
    wait_until(lambda: queue.job_state(job).ended, "the end")
    assert queue.job_state(job).name == "CANCELLED" and job_has_ended(job.id)
    assert queue.submit(SLEEPER, record=record).id != job.id


def test_a_forgotten_job_has_ended_without_accounting(login):
    assert queue.job_state("999999") == JobState("FORGOTTEN")
    assert job_has_ended("999999")
    queue.cancel("999999")
    with pytest.raises(SlurmError):
        queue.requeue("999999")


@pytest.mark.parametrize("noise", [f">/dev/null; {TIMED_OUT}", ">/dev/null", "; echo 42"])
def test_a_lost_or_garbled_reply_is_looked_up(login, monkeypatch, tmp_path, noise):
    stand_ins.install(monkeypatch, tmp_path, sbatch=f"{login['sbatch']} {noise}")
    job = queue.submit(SLEEPER, record=tmp_path / "job.json")
    assert queued("%i") == [job.id]
    assert queued("%k")[0].startswith("for billing ranktide:")


def test_repeating_an_unanswered_submission_makes_no_second_job(login, monkeypatch, tmp_path):
    script = SLEEPER.replace("sleep", "#SBATCH hetjob\n#SBATCH --nodes=1\nsleep")
    lost = f"{login['sbatch']} >/dev/null; {TIMED_OUT}"
    stand_ins.install(monkeypatch, tmp_path, sbatch=lost, squeue=TIMED_OUT)
    with pytest.raises(QueryFailed):
        queue.submit(script, record=tmp_path / "job.json")
    stand_ins.install(monkeypatch, tmp_path, **login)
    job = queue.submit(script, record=tmp_path / "job.json")
    assert sorted(queued("%i")) == [f"{job.id}+0", f"{job.id}+1"]
    assert len(stand_ins.calls(tmp_path, "sbatch")) == 1


def test_the_record_follows_a_chain_of_successors(login, tmp_path):
    code = """
import os
from ranktide.slurm import allocation
from ranktide.slurm.batch import successor
with open("jobs", "a+") as jobs:
    print(os.environ["SLURM_JOB_ID"], os.environ.get("RANKTIDE_SUCCESSOR"), file=jobs)
    jobs.seek(0)
    last = len(jobs.readlines()) == 3
if not last:
    successor.submit_successor(successor.describe_job(allocation.discover(os.environ)), exclude=[])
"""
    # Inside the job, the real commands come first again.
    command = ["env", f"PATH={os.defpath}", sys.executable, "-c", code, "$1"]
    request = JobRequest(name="chain", command=command, directory=tmp_path, log=tmp_path / "log")
    first = queue.submit(render(request, Profile()), record=tmp_path / "job.json")
    jobs = tmp_path / "jobs"
    wait_until(lambda: jobs.exists() and jobs.read_text().count("\n") == 3, "two successors")
    ids, marks = zip(*map(str.split, jobs.read_text().splitlines()), strict=True)
    assert marks == ("None", "1", "1")
    assert (first.id, queue.recorded_job(tmp_path / "job.json").id) == (ids[0], ids[2])


def test_an_ordinary_users_job_in_a_hidden_partition_is_found(new_testbed, monkeypatch, tmp_path):
    cluster = new_testbed(nodes=1, settings=["PartitionName=hidden Nodes=ALL Hidden=YES"])
    nobody = "setpriv --reuid=nobody --regid=nogroup --clear-groups"
    sbatch = f"{nobody} sbatch --parsable --hold -phidden --comment=tag --wrap=true"
    job_id = cluster.exec(*sbatch.split(), cwd="/").stdout.strip()
    assert not cluster.exec(*f"{nobody} squeue --noheader --me".split()).stdout
    squeue = f'{SCRIPT} --name {cluster.name} exec {nobody} {shutil.which("squeue")} "$@"'
    stand_ins.install(monkeypatch, tmp_path, squeue=squeue)
    assert tagged_jobs("tag") == [job_id]


def test_a_refusal_is_quoted_and_leaves_no_record(login, tmp_path):
    with pytest.raises(SlurmError, match="invalid partition specified: nowhere"):
        queue.submit("#!/bin/sh\n#SBATCH -p nowhere\ntrue\n", record=tmp_path / "job.json")
    assert not (tmp_path / "job.json").exists()


def test_the_cluster_is_remembered(monkeypatch, tmp_path):
    sbatch = "echo 7 >&2; echo 'Balance: 5'; echo '123;east'"
    stand_ins.install(
        monkeypatch, tmp_path, sbatch=sbatch, squeue="echo 'CLUSTER: east'", scancel=""
    )
    queue.submit(SLEEPER, record=tmp_path / "job.json")
    queue.cancel(queue.recorded_job(tmp_path / "job.json"))
    assert stand_ins.calls(tmp_path, "scancel") == ["--clusters=east 123"]


def test_a_sites_default_cluster_gets_the_job_and_is_searched_for_it(monkeypatch, tmp_path):
    sbatch = f'echo "$SLURM_CLUSTERS $SLURM_HINT" >"$0.saw"; {TIMED_OUT}'
    stand_ins.install(monkeypatch, tmp_path, sbatch=sbatch, squeue="")
    monkeypatch.setenv("SLURM_CLUSTERS", "east")
    monkeypatch.setenv("SLURM_HINT", "nomultithread")
    with pytest.raises(QueryFailed):
        queue.submit(SLEEPER, record=tmp_path / "job.json")
    assert queue.recorded_job(tmp_path / "job.json") is None
    assert (tmp_path / "sbatch.saw").read_text() == "east nomultithread\n"
    assert {call.split()[-1] for call in stand_ins.calls(tmp_path, "squeue")} == {"--clusters=east"}


STORED_RECORD = """{"tag": "ranktide:0f", "script_digest": "ab", "submitted": 1800000000.5,
"cluster": "east", "job_id": "12", "version": 1}"""


def test_a_stored_record_is_read_and_a_later_version_refused(monkeypatch, tmp_path):
    stand_ins.install(monkeypatch, tmp_path, squeue="")
    record = tmp_path / "job.json"
    record.write_text(STORED_RECORD)
    assert queue.recorded_job(record) == Job("12", "east")
    record.write_text(STORED_RECORD.replace('"version": 1', '"version": 2, "new": 0'))
    with pytest.raises(SlurmError, match="later Ranktide"):
        queue.recorded_job(record)


def test_a_damaged_record_is_not_taken_for_none(tmp_path):
    (tmp_path / "job.json").write_text(json.dumps({"tag": "x"})[:-3])
    with pytest.raises(SlurmError, match="damaged"):
        queue.submit(SLEEPER, record=tmp_path / "job.json")


def test_a_failed_query_is_not_an_end(monkeypatch, tmp_path):
    stand_ins.install(monkeypatch, tmp_path, squeue=TIMED_OUT)
    with pytest.raises(QueryFailed, match="Socket timed out"):
        queue.job_state("5")
    assert len(stand_ins.calls(tmp_path, "squeue")) == 3
    assert not job_has_ended("5")


@pytest.mark.parametrize(
    ("squeue", "name", "ended", "known"),
    [
        ("echo 'RUNNING|None'", "RUNNING", False, True),
        ("echo 'OUT_OF_MEMORY|None'", "OUT_OF_MEMORY", True, True),
        ("echo 'FAILED|None'; echo 'COMPLETING|None'", "COMPLETING", False, True),
        ("echo 'HIBERNATING|None'", "HIBERNATING", False, False),
        (PURGED, "FORGOTTEN", True, True),
        ("", "FORGOTTEN", True, True),
    ],
)
def test_states(monkeypatch, tmp_path, squeue, name, ended, known):
    stand_ins.install(monkeypatch, tmp_path, squeue=squeue)
    state = queue.job_state("5")
    assert (state.name, state.ended, state.known) == (name, ended, known)
