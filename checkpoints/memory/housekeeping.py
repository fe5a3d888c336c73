"""Where a node keeps checkpoints in memory, and how they are freed. It needs no MPI or numpy."""

import errno
import json
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from ranktide.common import slurm_queue
from ranktide.common.files import write_file
from ranktide.common.procfs import start_time

ROOT_VARIABLE = "RANKTIDE_MEMORY_DIR"
OWNER_VARIABLE = "RANKTIDE_OWNER_PID"
"""Outside Slurm, the memory is kept for as long as this process lives."""
_OWNER_FILE = "owner.json"


def memory_root() -> Path:
    return Path(os.environ.get(ROOT_VARIABLE) or "/dev/shm", f"ranktide-checkpoints-{os.getuid()}")


def is_private(folder: Path) -> bool:
    """Whether the folder exists, and no other user can have put anything in it."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    mode = status.st_mode
    return stat.S_ISDIR(mode) and status.st_uid == os.getuid() and not mode & 0o077


def claim(folder: Path, directory: str) -> None:
    """Create a checkpoint directory's folder in memory, and record who owns it."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not is_private(folder.parent):
        raise PermissionError(
            errno.EACCES, f"{folder.parent} is not private to you (set {ROOT_VARIABLE})"
        )
    folder.mkdir(mode=0o700, exist_ok=True)
    pid = int(os.environ.get(OWNER_VARIABLE) or os.getsid(0))
    if start_time(pid) is None:
        pid = os.getpid()
    job = os.environ.get("SLURM_JOB_ID")
    owner = {"directory": directory, "job": job, "pid": pid, "born": start_time(pid)}
    write_file(folder / _OWNER_FILE, json.dumps(owner).encode(), durable=False)


def free_memory(directory: str | os.PathLike[str]) -> int:
    """Free this node's memory of every checkpoint directory at or under a path.

    Returns the bytes freed.
    """
    return sum(map(_remove, folders_under(directory)))


def folders_under(directory: str | os.PathLike[str]) -> list[Path]:
    """This node's folders of memory, for every checkpoint directory at or under a path."""
    top = os.path.realpath(directory)
    return [folder for folder, owner in _owned() if Path(owner["directory"]).is_relative_to(top)]


def _other_job_has_ended(job: str) -> bool:
    """Slurm is asked only from inside a job, where it is known to be within reach."""
    return os.environ.get("SLURM_JOB_ID", job) != job and slurm_queue.job_has_ended(job)


def free_orphans(
    job_has_ended: Callable[[str], bool] = _other_job_has_ended,
    spare: Callable[[str, str | None], bool] = lambda directory, job: False,
) -> int:
    """Free this user's memory whose Slurm job or local owner has ended, and return its bytes.

    `spare` is given each checkpoint directory and its job, and can exempt it.
    """
    job_has_ended = cache(job_has_ended)
    freed = 0
    for folder, owner in _owned():
        if spare(owner["directory"], owner["job"]):
            continue
        if job := owner["job"]:
            ended = job_has_ended(job)
        else:
            ended = start_time(owner["pid"]) != owner["born"]
        # Asking Slurm takes time, in which a new job may have claimed the folder.
        if ended and _owner_of(folder) == owner:
            freed += _remove(folder)
    return freed


def _owned() -> Iterator[tuple[Path, dict[str, Any]]]:
    if is_private(root := memory_root()):
        for folder in list(root.iterdir()):
            if owner := _owner_of(folder):
                yield folder, owner


def _owner_of(folder: Path) -> dict[str, Any] | None:
    try:
        owner = json.loads((folder / _OWNER_FILE).read_bytes())
        return {key: owner[key] for key in ("directory", "job", "pid", "born")}
    except (OSError, ValueError, KeyError):
        return None


def _remove(folder: Path) -> int:
    size = 0
    with suppress(OSError):
        size = sum(path.stat().st_size for path in folder.iterdir())
    shutil.rmtree(folder, ignore_errors=True)
    return size
