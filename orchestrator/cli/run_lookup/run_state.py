"""Decides how a run is doing, from its folder, its lease and Slurm's queue."""

import time
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from ranktide.orchestrator.resume import lease
from ranktide.slurm.errors import SlurmError

from .run_files import RunFiles, Submission, read_traces, stat_afresh
from .slurm_jobs import RunJob, jobs_of_run, list_jobs

LIVE_STATES = ("pending", "starting", "running", "stopping", "unresponsive")
PATIENT_QUERY_S = 30
RENEWAL_DUE_S = 3 * lease.RENEW_EVERY_S
CLOCK_SKEW_S = 600
REQUEUE_DUE_S = 300
_RESUME = "The same command resumes the run."


class Pulse(Enum):
    BEATING = auto()
    FAINT = auto()  # the lease is not being renewed, but its holder may be alive
    NONE = auto()


@dataclass(frozen=True)
class RunState:
    state: str
    detail: str
    job: RunJob | None  # the one that explains the state
    jobs: list[RunJob]
    pulse: Pulse
    traces: RunFiles
    slurm_error: str | None

    @property
    def ended(self) -> bool | None:
        return None if self.state == "unknown" else self.state not in LIVE_STATES

    def __str__(self) -> str:
        return f"{self.state}. {self.detail}".strip()


def observe(
    root: Path, submission: Submission | None = None, query_s: float = PATIENT_QUERY_S
) -> RunState:
    traces = read_traces(root, submission)
    listed: list[RunJob] = []
    error = None
    if traces.involves_slurm:
        try:
            listed = list_jobs(traces, query_s)
        except SlurmError as failure:
            error = str(failure)
        # The folder must be the newer witness, or a run that just finished would seem crashed.
        traces = read_traces(root, submission)
    jobs = jobs_of_run(listed, traces)
    pulse = _feel_pulse(traces, jobs)
    later = read_traces(root, submission)
    if (later.folder, later.released) != (traces.folder, traces.released):
        return observe(root, submission, query_s)
    return RunState(*judge(later, jobs, pulse, error), jobs, pulse, later, error)


def _feel_pulse(traces: RunFiles, jobs: list[RunJob]) -> Pulse:
    folder, holder = traces.folder, traces.holder
    # `submit` saw that an earlier holder was gone, and it has renewed nothing since.
    if not folder or not holder or traces.released or traces.awaits_controller:
        return Pulse.NONE
    if (alive := holder.is_alive_here()) is False:
        return Pulse.NONE
    if alive and traces.silent_s < RENEWAL_DUE_S:
        return Pulse.BEATING
    if not alive:
        # Slurm has seen to it if the job is over, or has got as far as its next start.
        same_id = [job for job in jobs if job.id == holder.job_id and job.is_batch]
        if any(job.state.ended or (job.is_next and job.active) for job in same_id):
            return Pulse.NONE
    deadline = time.monotonic() + RENEWAL_DUE_S
    while time.monotonic() < deadline and traces.silent_s < CLOCK_SKEW_S:
        renewal = stat_afresh(folder.lease)
        if not renewal or folder.released.exists():
            return Pulse.NONE
        if renewal.st_mtime != traces.renewed:
            return Pulse.BEATING
        time.sleep(0.05)
    return Pulse.FAINT if alive or traces.silent_s < lease.EXPIRY_S else Pulse.NONE


Verdict = tuple[str, str, RunJob | None]


def judge(traces: RunFiles, jobs: list[RunJob], pulse: Pulse, error: str | None) -> Verdict:
    current = next((job for job in jobs if job.is_current), None)
    if pulse is Pulse.BEATING:
        stopping = traces.status and traces.status.state != "running"
        return "stopping" if stopping else "running", "", current
    if coming := [job for job in jobs if job.active and not job.is_current]:
        job = coming[-1]
        if job.state.name in ("RUNNING", "CONFIGURING"):
            return "starting", f"{job}, and its workflow has not opened the run yet.", job
        return "pending", f"{job}.", job
    concluded = traces.outcome in ("finished", "failed", "cancelled")
    if error and (traces.awaits_controller or not concluded):
        if traces.awaits_controller or (traces.holder and traces.holder.job_id):
            return "unknown", f"Slurm cannot be asked: {error}. Try again on a login node.", None
    in_batch_job = bool(current and current.is_batch and current.active)
    if pulse is Pulse.FAINT or (in_batch_job and not traces.released):
        held = f" {current}." if current else ""
        return "unresponsive", f"Its controller has stopped renewing its lease.{held}", current
    if later := [job for job in jobs if job.is_next]:
        return _never_opened(later[-1])
    if traces.awaits_controller:
        if job_id := traces.submission and traces.submission.job_id:
            return "ended", f"Slurm has forgotten job {job_id}: outcome unknown. See job.log.", None
        return "ended", "sbatch has named no job, and none is queued. Submit it again.", None
    # A controller lets go of the folder before it asks for the next allocation.
    if in_batch_job and traces.outcome == "stopped" and traces.silent_s < REQUEUE_DUE_S:
        return "stopping", f"{current}, and may yet be requeued.", current
    return _ending(traces, current)


def _never_opened(job: RunJob) -> Verdict:
    if job.completing:  # so is one that is being requeued
        return "stopping", f"{job}, and Slurm may start it again.", job
    if job.state.name == "CANCELLED":
        return "cancelled", f"{job}.", job
    return "failed", f"{job}, and its workflow never opened this run folder.", job


def _ending(traces: RunFiles, job: RunJob | None) -> Verdict:
    outcome = traces.outcome
    of_job = f"{job}. " if job and job.state.name != "COMPLETED" else ""
    if outcome in ("finished", "failed"):
        return outcome, of_job.strip(), job
    if job and job.state.name == "CANCELLED":
        return "cancelled", f"{of_job}{_RESUME}", job
    if outcome:
        return outcome, f"{of_job}{_RESUME}", job
    if traces.released:
        return "ended", "Its controller left no last status: outcome unknown.", job
    return "crashed", f"Its controller ended without a word. {of_job}{_RESUME}", job
