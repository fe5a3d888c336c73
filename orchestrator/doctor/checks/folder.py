"""The folder that holds runs: each node must read what others write, and the reverse."""

import os
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ranktide.common.files import write_file

from ..findings import Check, Finding, failed, passed, size_text, warning
from ..probe_messages import ProbeRequest

MEND_MOUNT = "See that the file system is mounted and answers there, or choose another folder."
_SHARE = (
    "Work in a folder that every node mounts at the same path, such as the site's scratch, and "
    "keep --run-dir in one."
)
_MAKE_WRITABLE = "Check its owner, its mount and your quota, or choose another folder."
LITTLE_SPACE_BYTES = 2**30
_MARKER_FILE = "greeting"


def prepare(trial: Path, request: ProbeRequest) -> Iterator[Finding]:
    """Runs in the doctor's process, and writes a file for the nodes to find."""
    try:
        trial.mkdir(mode=0o700)
        write_file(trial / _MARKER_FILE, request.marker.encode(), durable=True)
    except (FileNotFoundError, NotADirectoryError):
        yield failed(
            Check.FOLDER, f"there is no folder {trial.parent}", "Make it, or name another."
        )
        return
    except OSError as error:
        yield _unwritable(trial, error)
        return
    if (free := shutil.disk_usage(trial).free) < LITTLE_SPACE_BYTES:
        remedy = "Make room for results, datasets and checkpoints, or choose another folder."
        yield warning(Check.FOLDER, f"{trial.parent} has only {size_text(free)} free", remedy)


def probe_working_directory(request: ProbeRequest) -> Iterator[Finding]:
    """Tasks start in the workflow's current folder, so each node needs it."""
    if not os.path.isdir(request.cwd):
        yield failed(Check.FOLDER, f"the current folder, {request.cwd}, is missing", _SHARE)


def probe(request: ProbeRequest) -> Iterator[Finding]:
    if request.trial_folder is None:
        return
    trial = Path(request.trial_folder)
    if not _appears(trial / _MARKER_FILE, request, time.monotonic() + request.patience_s):
        text = f"a new file in {trial.parent} was not seen within {request.patience_s:g} s"
        yield failed(Check.FOLDER, text, _SHARE)
        return
    answer = _answer(trial, request.own_name)
    try:
        write_file(answer, request.marker.encode(), durable=True)  # as shards and checkpoints are
        before = time.time()
        os.utime(answer)  # as a lease is renewed
        with answer.open("rb") as file:
            stamped = os.fstat(file.fileno()).st_mtime
    except OSError as error:
        yield _unwritable(trial, error)
        return
    ahead_s = max(0, before - stamped) + min(0, time.time() - stamped)
    text = f"{trial.parent} can be read and written"
    yield passed(Check.FOLDER, text, ahead_of_file_server_s=str(ahead_s))


def read_answers(trial: Path, request: ProbeRequest, writers: Sequence[str]) -> Iterator[Finding]:
    """Runs in the doctor's process. A container's overlay keeps a node's writes to itself."""
    deadline = time.monotonic() + request.patience_s
    for name in writers:
        if not _appears(_answer(trial, name), request, deadline):
            text = f"what it writes in {trial.parent} was not seen within {request.patience_s:g} s"
            yield failed(Check.FOLDER, text, _SHARE, name)


def remove(trial: Path) -> Iterator[Finding]:
    shutil.rmtree(trial, ignore_errors=True)
    if os.path.exists(trial):
        yield failed(Check.FOLDER, f"{trial} could not be removed", _MAKE_WRITABLE)


def _answer(trial: Path, node: str) -> Path:
    return trial / f"{node}.answer"


def _appears(path: Path, request: ProbeRequest, deadline: float) -> bool:
    """NFS may show a file late."""
    while not (os.path.exists(path) and path.read_text() == request.marker):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def _unwritable(trial: Path, error: OSError) -> Finding:
    text = f"{trial.parent} cannot be written: {error.strerror}"
    return failed(Check.FOLDER, text, _MAKE_WRITABLE)
