"""Decides how a run is doing, from its folder, its lease and Slurm's queue."""

import time
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from ranktide.common.files import stat_afresh
from ranktide.orchestrator.resume import lease
from ranktide.slurm.errors import SlurmError

from .run_files import RunFiles, Submission, read_run_files
from .slurm_jobs import RunJob, jobs_of_run, list_jobs

LIVE_STATES = ("pending", "starting", "running", "stopping", "unresponsive")
PATIENT_QUERY_S = 30
BRIEF_QUERY_S = 5  # for commands that can do without Slurm's answer
RENEWAL_DUE_S = 3 * lease.RENEW_EVERY_S
CLOCK_SKEW_S = 600
REQUEUE_DUE_S = 300
_RESUME = "The same command resumes the run."


class Liveness(Enum):
    """Whether the run's last controller is still there."""

    ALIVE = auto()
    SILENT = auto()  # the lease is not being renewed, but its holder may be alive
    GONE = auto()


@dataclass(frozen=True)
class RunState:
    """How a run is doing, and the evidence for it."""

    state: str
    detail: str
    job: RunJob | None  # the one that explains the state
    jobs: list[RunJob]
    liveness: Liveness
    files: RunFiles
    slurm_error: str | None

    @property
    def ended(self) -> bool | None:
        return None if self.state == "unknown" else self.state not in LIVE_STATES

    def __str__(self) -> str:
        return f"{self.state}. {self.detail}".strip()


def observe(
    root: Path, submission: Submission | None = None, query_s: float = PATIENT_QUERY_S
) -> RunState:
    files = read_run_files(root, submission)
    listed: list[RunJob] = []
    error = None
    if files.involves_slurm:
        try:
            listed = list_jobs(files, query_s)
        except SlurmError as failure:
            error = str(failure).rstrip(".")
        # The folder must be read after the queue, or a run that just finished would seem crashed.
        files = read_run_files(root, submission)
    jobs = jobs_of_run(listed, files)
    liveness = _liveness(files, jobs)
    later = read_run_files(root, submission)
    if (later.folder, later.released) != (files.folder, files.released):
        return observe(root, submission, query_s)
    return RunState(*_decide(later, jobs, liveness, error), jobs, liveness, later, error)


def _liveness(files: RunFiles, jobs: list[RunJob]) -> Liveness:
    folder, holder = files.folder, files.holder
    # `submit` saw that an earlier holder was gone, and it has renewed nothing since.
    if not folder or not holder or files.released or files.awaits_controller:
        return Liveness.GONE
    if (alive := holder.is_alive_here()) is False:
        return Liveness.GONE
    if alive and files.silent_s < RENEWAL_DUE_S:
        return Liveness.ALIVE
    if not alive:
        # Slurm has killed the holder if its job is over, or has got as far as its next start.
        same_id = [job for job in jobs if job.id == holder.job_id and job.is_batch]
        if any(job.state.ended or (job.is_next and job.active) for job in same_id):
            return Liveness.GONE
    deadline = time.monotonic() + RENEWAL_DUE_S
    while time.monotonic() < deadline and files.silent_s < CLOCK_SKEW_S:
        renewal = stat_afresh(folder.lease)
        if not renewal or folder.released.exists():
            return Liveness.GONE
        if renewal.st_mtime != files.renewed:
            return Liveness.ALIVE
        time.sleep(0.05)
    return Liveness.SILENT if alive or files.silent_s < lease.EXPIRY_S else Liveness.GONE


_Decision = tuple[str, str, RunJob | None]  # as the first fields of RunState


def _decide(
    files: RunFiles, jobs: list[RunJob], liveness: Liveness, error: str | None
) -> _Decision:
    current = next((job for job in jobs if job.is_current), None)
    if liveness is Liveness.ALIVE:
        stopping = files.status and files.status.state != "running"
        return "stopping" if stopping else "running", "", current
    if coming := [job for job in jobs if job.active and not job.is_current]:
        job = coming[-1]
        if job.state.name in ("RUNNING", "CONFIGURING"):
            return "starting", f"{job}, and its workflow has not opened the run yet.", job
        return "pending", f"{job}.", job
    concluded = files.outcome in ("finished", "failed", "cancelled")
    if error and (files.awaits_controller or not concluded):
        if files.awaits_controller or (files.holder and files.holder.job_id):
            return "unknown", f"Slurm cannot be asked: {error}. Try again on a login node.", None
    in_batch_job = bool(current and current.is_batch and current.active)
    if liveness is Liveness.SILENT or (in_batch_job and not files.released):
        held = f" {current}." if current else ""
        return "unresponsive", f"Its controller has stopped renewing its lease.{held}", current
    if later := [job for job in jobs if job.is_next]:
        return _never_opened(later[-1])
    if files.awaits_controller:
        if job_id := files.submission and files.submission.job_id:
            return "ended", f"Slurm has forgotten job {job_id}: outcome unknown. See job.log.", None
        return "ended", "sbatch has named no job, and none is queued. Submit it again.", None
    # A controller releases its lease before it asks for the next allocation.
    if in_batch_job and files.outcome == "stopped" and files.silent_s < REQUEUE_DUE_S:
        return "stopping", f"{current}, and may yet be requeued.", current
    return _ending(files, current)


def _never_opened(job: RunJob) -> _Decision:
    if job.completing:  # so is one that is being requeued
        return "stopping", f"{job}, and Slurm may start it again.", job
    if job.state.name == "CANCELLED":
        return "cancelled", f"{job}.", job
    return "failed", f"{job}, and its workflow never opened this run folder.", job


def _ending(files: RunFiles, job: RunJob | None) -> _Decision:
    outcome = files.outcome
    of_job = f"{job}. " if job and job.state.name != "COMPLETED" else ""
    if outcome in ("finished", "failed"):
        return outcome, of_job.strip(), job
    if job and job.state.name == "CANCELLED":
        return "cancelled", f"{of_job}{_RESUME}", job
    if outcome:
        return outcome, f"{of_job}{_RESUME}", job
    if files.released:
        return "ended", "Its controller left no last status: outcome unknown.", job
    return "crashed", f"Its controller ended without a word. {of_job}{_RESUME}", job
