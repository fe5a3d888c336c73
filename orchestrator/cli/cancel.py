"""`ranktide cancel`: ends a run, and whatever job would carry it on."""

import os
import subprocess
import sys
import time
from pathlib import Path

from ranktide.slurm.batch import queue
from ranktide.slurm.batch.sbatch import submission_environment

from .interrupt import interrupt_here
from .run_lookup.follow import COMPLETING_S
from .run_lookup.run_state import Pulse, RunState, observe
from .run_lookup.slurm_jobs import RunJob
from .terminal import UNDECIDED, Refusal, command_for, say

STEP_LIMIT_S = 60


def cancel_run(root: Path, timeout_s: float) -> None:
    began = time.monotonic()
    cancelled: set[tuple[str, int]] = set()
    interrupted = set()
    # Again at each look, since a run that is being cancelled may just have queued a successor.
    while True:
        condition = observe(root)
        doomed = [job for job in condition.jobs if _carries_run(job, condition)]
        fresh = [job for job in doomed if (job.id, job.restarts) not in cancelled]
        for job in fresh:
            queue.cancel(job.handle)
            cancelled.add((job.id, job.restarts))
            say(f"Cancelled job {job.id}.")
        holder = condition.traces.holder
        doomed_with_job = holder and holder.job_id in dict(cancelled)
        if condition.pulse is Pulse.NONE:
            if condition.ended is None:
                raise Refusal(f"The run may still have a job. {condition.detail}", UNDECIDED)
            # A job's last moments may bring a requeue. With a dead node they last for minutes.
            completing = cancelled and any(job.completing for job in condition.jobs)
            settling = completing and time.monotonic() - began < min(COMPLETING_S, timeout_s - 1)
            if not fresh and not settling and not any(job.active for job in doomed):
                break
        elif not doomed_with_job and condition.traces.folder not in interrupted:
            if _interrupt(condition):
                interrupted.add(condition.traces.folder)
        if not fresh and time.monotonic() - began > timeout_s:
            harder = (
                f"kill process {holder.pid} on {holder.host}" if holder and not doomed else None
            )
            raise Refusal(
                f"The run is still {condition.state} after {timeout_s:g} s. Look again with "
                f"{command_for('status', root)}{f', or {harder}' if harder else ''}.",
                UNDECIDED,
            )
        time.sleep(min(3.0, 0.1 + (time.monotonic() - began) / 10))
    if cancelled or interrupted:
        say(f"The run in {root} has ended. The same command that started it resumes it.")
    else:
        say(f"Nothing to cancel: the run in {root} has already ended ({condition.state}).")
    if (kept := condition.job) and kept.active:
        say(f"Job {kept.id} keeps its nodes, for your other work. `scancel {kept.id}` frees them.")


def _carries_run(job: RunJob, condition: RunState) -> bool:
    """An interactive allocation is the user's, and so is a script that has left the run behind."""
    if job.state.ended or not job.is_batch:
        return False
    if job.is_current:
        return not condition.ended or (job.is_submitted and job.active)
    return job.is_next or job.active


def _interrupt(condition: RunState) -> bool:
    """False if there is only waiting to do, for the lease of an unreachable holder to expire."""
    holder, job, root = condition.traces.holder, condition.job, condition.traces.root
    assert holder is not None
    if holder.job_id and condition.slurm_error:
        raise Refusal(
            f"Slurm cannot be asked about job {holder.job_id}: {condition.slurm_error}. "
            "The run goes on, so try again on a login node.",
            UNDECIDED,
        )
    if interrupt_here(holder):
        return True
    if condition.pulse is Pulse.FAINT or (job and job.completing):
        return False
    nodes = job.nodes if job else {}
    node = next((name for name in (holder.host, holder.host.split(".")[0]) if name in nodes), None)
    complaint = "" if node is None else _interrupt_in_step(nodes[node], node, root)
    if node is None or complaint:
        alternative = f", or end its whole allocation with `scancel {job.id}`" if job else ""
        raise Refusal(
            f"The controller is process {holder.pid} on {holder.host}, out of reach from here"
            f"{complaint}. Run {command_for('cancel', root)} there{alternative}."
        )
    return True


def _interrupt_in_step(job_id: str, node: str, root: Path) -> str:
    step = ["srun", f"--jobid={job_id}", f"--nodelist={node}", "--nodes=1", "--ntasks=1"]
    step += ["--overlap", "--mem=0", "--gres=none", "--mpi=none", "--export=ALL", "--chdir=/"]
    try:
        done = subprocess.run(
            [*step, sys.executable, "-P", "-m", "ranktide.orchestrator.cli.interrupt", root],
            env=submission_environment(os.environ, ""),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=STEP_LIMIT_S,
        )
    except subprocess.TimeoutExpired:
        return f" (srun gave no answer within {STEP_LIMIT_S} s)"
    # The step ends with the job, which it may just have brought about.
    if done.returncode and observe(root).pulse is not Pulse.NONE:
        return f" ({' '.join(done.stderr.split()) or 'srun failed'})"
    return ""
