"""Frees the checkpoint memory that ended jobs and processes have left on an agent's node."""

import threading
from pathlib import Path

from ranktide.checkpoints.memory.housekeeping import free_orphans
from ranktide.common.run_folder import RunFolder


def free_what_others_left(folder: RunFolder) -> None:
    """Work on a thread, since Slurm may be slow to answer."""

    def spare(directory: str, job: str | None) -> bool:
        """Keep this run's memory, and that of a program with no Run, which may start again."""
        path = Path(directory)
        of_a_run = (path.parent.parent.parent / "journal").exists()
        return path.is_relative_to(folder.root) or (job is None and path.exists() and not of_a_run)

    threading.Thread(target=free_orphans, kwargs={"spare": spare}, daemon=True).start()
