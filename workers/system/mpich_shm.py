"""Frees the shared memory of MPICH ranks that were killed while they started.

Until all ranks have mapped their segment it must keep its name, and if a launcher or Slurm kills
them then, nobody is left who knows that name. MPICH hangs if a later world gets the same one.

A rank that is killed while UCX fills a new segment leaves a `ucx_shm_posix_*` file. Those stay:
their names are random, so they hinder nothing, and a job in a container, whose mappings we cannot
see, may need its own by name for as long as it runs.
"""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

FOLDER = Path("/dev/shm")
UNMAPPED_FOR_S = 2
"""Far longer than a rank takes between creating a segment and mapping it."""


def free_abandoned_segments() -> None:
    """Remove this user's segments that no process has mapped."""
    suspects = set()
    for path in (*FOLDER.glob("mpich_shm_*"), *FOLDER.glob("mpich_vci_*")):
        with suppress(OSError):
            status = path.lstat()
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > UNMAPPED_FOR_S:
                suspects.add(path)
    for pid in filter(str.isdigit, os.listdir("/proc")):
        if not suspects:
            return
        with suppress(OSError):  # it has ended, or is another user's
            maps = Path(f"/proc/{pid}/maps").read_bytes()
            suspects = {path for path in suspects if os.fsencode(f"{path}\n") not in maps}
    for path in suspects:
        with suppress(OSError):
            path.unlink()


class SegmentSweeper:
    """Sweeps when the agent starts and after gangs have ended, without holding the agent up."""

    def __init__(self) -> None:
        self._due_at = time.monotonic() + UNMAPPED_FOR_S
        self._again = False

    def note_ending(self, now: float) -> None:
        self._again = self._due_at < float("inf")
        self._due_at = min(self._due_at, now + UNMAPPED_FOR_S)

    def check(self, now: float) -> None:
        if now > self._due_at:
            self._due_at = now + UNMAPPED_FOR_S if self._again else float("inf")
            self._again = False
            threading.Thread(target=free_abandoned_segments, daemon=True).start()
