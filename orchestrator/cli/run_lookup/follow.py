"""Follows a run through requeues and successor jobs, to its end."""

import time
from collections.abc import Iterator
from pathlib import Path

from ..terminal import UNDECIDED, CommandError, command_for
from .queue_reasons import is_permanent
from .run_files import Submission
from .run_state import RunState, observe
from .slurm_jobs import RunJob

DEFAULT_PATIENCE_S = 900
TICK_S = 0.25
LONGEST_PAUSE_S = 30
COMPLETING_S = 10


def is_stuck(job: RunJob) -> bool:
    return job.active and (not job.state.known or is_permanent(job.state.reason))


def watch(
    root: Path, submission: Submission | None = None, patience_s: float = DEFAULT_PATIENCE_S
) -> Iterator[RunState]:
    """Yield the run's state a few times a second. The last one is that of an ended run.

    A queued or running job is waited for, since Slurm limits it. If Slurm is silent, or the job is
    stuck, the wait ends after `patience_s`.
    """
    seen = None
    changed_at = certain_at = time.monotonic()
    while True:
        run = observe(root, submission)
        now = time.monotonic()
        if (summary := (run.state, run.job and run.job.state)) != seen:
            seen, changed_at = summary, now
        yield run
        # The job's exit status counts too, and it may have more to print.
        lingering = any(
            job.is_submitted
            and (
                job.active
                or (job.is_current and job.completing and now - changed_at < COMPLETING_S)
            )
            for job in run.jobs
        )
        unconfirmed = submission is not None and run.slurm_error is not None
        if run.ended and not lingering and not unconfirmed:
            return
        in_doubt = run.slurm_error or any(map(is_stuck, run.jobs))
        orphaned = run.state == "unresponsive" and not run.job
        if run.state == "running" or not (in_doubt or orphaned):
            certain_at = now
        elif now - certain_at >= patience_s:
            raise CommandError(
                f"Gave up waiting after {patience_s:g} s: {run.slurm_error or run} "
                f"(nothing was cancelled). Look again with {command_for('status', root)}.",
                UNDECIDED,
            )
        # Slurm is shared, so it is asked ever less often while nothing changes.
        files = run.files
        unchanged_s = now - changed_at if files.involves_slurm else 0
        look_at = now + min(LONGEST_PAUSE_S, max(2 * TICK_S, unchanged_s / 10))
        while time.monotonic() < look_at:
            time.sleep(TICK_S)
            if files.folder and files.folder.released.exists() != files.released:
                break
            yield run
