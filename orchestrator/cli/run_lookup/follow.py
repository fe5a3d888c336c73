"""Follows a run through requeues and successor jobs, to its end."""

import time
from collections.abc import Iterator
from pathlib import Path

from ..terminal import UNDECIDED, Refusal, command_for
from .queue_reasons import needs_a_person
from .run_files import Submission
from .run_state import RunState, observe
from .slurm_jobs import RunJob

DEFAULT_PATIENCE_S = 900
TICK_S = 0.25
LONGEST_PAUSE_S = 30
COMPLETING_S = 10


def is_stuck(job: RunJob) -> bool:
    return job.active and (not job.state.known or needs_a_person(job.state.reason))


def watch(
    root: Path, submission: Submission | None = None, patience_s: float = DEFAULT_PATIENCE_S
) -> Iterator[RunState]:
    """Yield the run's condition a few times a second. The last one is that of an ended run.

    A job that is queued or running is waited for, since Slurm limits it. Doubt is limited here.
    """
    seen = None
    changed_at = trusted_at = time.monotonic()
    while True:
        condition = observe(root, submission)
        now = time.monotonic()
        if (news := (condition.state, condition.job and condition.job.state)) != seen:
            seen, changed_at = news, now
        yield condition
        # The job's exit status counts too, and it may have more to print.
        lingering = any(
            job.is_submitted
            and (
                job.active
                or (job.is_current and job.completing and now - changed_at < COMPLETING_S)
            )
            for job in condition.jobs
        )
        unconfirmed = submission is not None and condition.slurm_error is not None
        if condition.ended and not lingering and not unconfirmed:
            return
        in_doubt = condition.slurm_error or any(map(is_stuck, condition.jobs))
        orphaned = condition.state == "unresponsive" and not condition.job
        if condition.state == "running" or not (in_doubt or orphaned):
            trusted_at = now
        elif now - trusted_at >= patience_s:
            raise Refusal(
                f"Gave up waiting after {patience_s:g} s: {condition.slurm_error or condition} "
                f"(nothing was cancelled). Look again with {command_for('status', root)}.",
                UNDECIDED,
            )
        # Slurm is shared, so it is asked ever less often while nothing changes.
        traces = condition.traces
        calm_s = now - changed_at if traces.involves_slurm else 0
        look_at = now + min(LONGEST_PAUSE_S, max(2 * TICK_S, calm_s / 10))
        while time.monotonic() < look_at:
            time.sleep(TICK_S)
            if traces.folder and traces.folder.released.exists() != traces.released:
                break
            yield condition
