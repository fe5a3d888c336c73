"""An agent's care of its node's checkpoint memory."""

import threading
from contextlib import suppress
from pathlib import Path

from ranktide.checkpoints.memory.housekeeping import free_orphans
from ranktide.common.run_folder import RunFolder
from ranktide.slurm.batch import queue
from ranktide.slurm.errors import SlurmError


def free_what_others_left(folder: RunFolder, in_job: bool) -> None:
    """In the background, since it may have to ask Slurm."""

    def job_has_ended(job: str) -> bool:
        with suppress(SlurmError):
            return in_job and queue.job_state(job).ended
        return False

    def spare(directory: str, job: str | None) -> bool:
        """This run may restore from it; and a program with no Run may be started again."""
        path = Path(directory)
        of_a_run = (path.parent.parent.parent / "journal").exists()
        return path.is_relative_to(folder.root) or (job is None and path.exists() and not of_a_run)

    threading.Thread(target=free_orphans, args=(job_has_ended, spare), daemon=True).start()
