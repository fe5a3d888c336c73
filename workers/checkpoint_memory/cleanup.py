"""An agent's care of its node's checkpoint memory."""

import threading
from pathlib import Path

from ranktide.checkpoints.memory.housekeeping import free_orphans
from ranktide.common.run_folder import RunFolder


def free_what_others_left(folder: RunFolder) -> None:
    """In the background, since it may have to ask Slurm."""

    def spare(directory: str, job: str | None) -> bool:
        """This run may restore from it; and a program with no Run may be started again."""
        path = Path(directory)
        of_a_run = (path.parent.parent.parent / "journal").exists()
        return path.is_relative_to(folder.root) or (job is None and path.exists() and not of_a_run)

    threading.Thread(target=free_orphans, kwargs={"spare": spare}, daemon=True).start()
