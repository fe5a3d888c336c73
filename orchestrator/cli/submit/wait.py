"""`ranktide submit --wait`: tells each change of state, and exits as the run ended."""

from contextlib import suppress
from pathlib import Path

from ..logs import start_of_tail
from ..run_lookup.follow import watch
from ..run_lookup.run_files import JOB_LOG, Submission
from ..status import describe
from ..terminal import INTERRUPTED, STOPPED, CommandError, command_for, remark, say

LINES_QUOTED = 15


def wait_for_run(root: Path, submission: Submission, patience_s: float) -> None:
    """Return only if the run finished and its job succeeded."""
    printed = None
    try:
        for run in watch(root, submission, patience_s):
            job = run.job
            summary = str(run) if run.detail or not job else f"{run} {job}."
            if summary != printed and not run.ended:
                remark(printed := summary)
    except KeyboardInterrupt:
        raise CommandError(
            f"No longer waiting. The job goes on, unless you run {command_for('cancel', root)}.",
            INTERRUPTED,
        ) from None
    for line in describe(run):
        say(line)
    ours = [job for job in run.jobs if job.is_submitted]
    last = next((job for job in ours if job.is_current), ours[-1] if ours else None)
    succeeded = not last or (last.is_current and last.state.name in ("COMPLETED", "COMPLETING"))
    if run.state == "finished" and succeeded:
        return
    with suppress(OSError), (root / JOB_LOG).open("rb") as log:
        log.seek(start_of_tail(log, LINES_QUOTED))
        for line in log.read(2**16).decode(errors="replace").splitlines():
            say(f"  | {line}")
    cause = f"{last}, though the run finished" if run.state == "finished" else None
    raise CommandError(
        f"{cause or 'The run did not finish'}. See {command_for('logs', root)}.",
        STOPPED if run.state == "stopped" else 1,
    )
