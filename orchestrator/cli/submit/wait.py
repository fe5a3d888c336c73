"""`ranktide submit --wait`: tells each change of state, and exits as the run ended."""

from contextlib import suppress
from pathlib import Path

from ..logs import start_of_tail
from ..run_lookup.follow import watch
from ..run_lookup.run_files import JOB_LOG, Submission
from ..status import describe
from ..terminal import INTERRUPTED, STOPPED, Refusal, command_for, remark, say

LINES_QUOTED = 15


def wait_for_run(root: Path, submission: Submission, patience_s: float) -> None:
    """Return only if the run finished and its job succeeded."""
    told = None
    try:
        for condition in watch(root, submission, patience_s):
            job = condition.job
            news = str(condition) if condition.detail or not job else f"{condition} {job}."
            if news != told and not condition.ended:
                remark(told := news)
    except KeyboardInterrupt:
        raise Refusal(
            f"No longer waiting. The job goes on, unless you run {command_for('cancel', root)}.",
            INTERRUPTED,
        ) from None
    for line in describe(condition):
        say(line)
    ours = [job for job in condition.jobs if job.is_submitted]
    last = next((job for job in ours if job.is_current), ours[-1] if ours else None)
    succeeded = not last or (last.is_current and last.state.name in ("COMPLETED", "COMPLETING"))
    if condition.state == "finished" and succeeded:
        return
    with suppress(OSError), (root / JOB_LOG).open("rb") as log:
        log.seek(start_of_tail(log, LINES_QUOTED))
        for line in log.read(2**16).decode(errors="replace").splitlines():
            say(f"  | {line}")
    cause = f"{last}, though the run finished" if condition.state == "finished" else None
    raise Refusal(
        f"{cause or 'The run did not finish'}. See {command_for('logs', root)}.",
        STOPPED if condition.state == "stopped" else 1,
    )
