"""What a start does when it is in doubt whether earlier work still holds."""

from dataclasses import dataclass

from ..errors import RunError


@dataclass(frozen=True)
class Answers:
    accepts_changes: bool = False
    """Those that were there when the job was submitted."""
    may_be_requeued: bool = False
    requeued: bool = False
    """Whether an earlier start of the same submission has used the folder."""
    accepted_before: bool = False
    """Whether such a start has accepted the changes, so that those it has seen since are new."""

    def accepts(self, confirmed: bool) -> bool:
        """`confirmed` says that the last submission has seen the thing as it was."""
        return self.accepts_changes and not (self.accepted_before and confirmed)

    def doubts(self, confirmed: bool) -> bool:
        """A change that was there when the job was submitted is one that the user has meant."""
        return self.requeued and confirmed


def question(task: str, doubt: str) -> RunError:
    """An error and never a prompt, since nobody sits at a batch job."""
    return RunError(
        f"The earlier work of {task} may be out of date: {doubt}. To compute it again, start the "
        f"run with --rerun {task}. To keep it, start once with --accept-changes, or with "
        "Run(accept_changes=True)."
    )


def at_requeue(change: str) -> str:
    return f"{change} since this job was submitted"
