"""What controllers and submissions have left in a run folder."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ranktide.common.files import stat_afresh
from ranktide.common.run_folder import RunFolder
from ranktide.orchestrator.resume import lease
from ranktide.orchestrator.status import FORMAT_VERSION, Status

from ..terminal import CommandError

SUBMISSION = Path("submission")
RECORD = SUBMISSION / "job.json"
SCRIPT = SUBMISSION / "job.sh"
JOB_LOG = Path("job.log")


class Submission(msgspec.Struct):
    """What `slurm.batch.queue.submit` records. `job_id` is None until sbatch has answered."""

    tag: str
    cluster: str | None = None
    job_id: str | None = None


class _StatusVersion(msgspec.Struct):
    version: int


@dataclass(frozen=True)
class RunFiles:
    root: Path
    submission: Submission | None
    owners: frozenset[int]  # the users whose jobs these may be
    awaits_controller: bool  # none has started since the submission
    folder: RunFolder | None = None  # this and the rest are the last controller's
    holder: lease.LeaseHolder | None = None
    released: bool = False
    renewed: float = 0
    status: Status | None = None
    status_error: str | None = None

    @property
    def last_seen(self) -> float:
        """By the file server's clock or the controller's, whichever is ahead."""
        return max(self.renewed, self.status.updated if self.status else 0)

    @property
    def silent_s(self) -> float:
        return max(0.0, time.time() - self.last_seen)

    @property
    def outcome(self) -> str | None:
        """How the last controller said that it ended, if it did."""
        state = self.status.state if self.status and self.released else None
        return None if state in ("running", "stopping") else state

    @property
    def involves_slurm(self) -> bool:
        return bool(self.submission or (self.holder and self.holder.job_id))


def find_run(typed: Path) -> Path:
    root = Path(os.path.expanduser(typed)).resolve()
    if _holds_run(root):
        return root
    likely = [path for path in (Path("runs", root.stem), *root.glob("*")) if _holds_run(path)]
    remedy = (
        f"Did you mean {likely[0]}?"
        if likely
        else "Give a run folder, such as runs/study. If you have just used sbatch or python, "
        "try again once the workflow has started."
    )
    raise CommandError(f"{root} {'holds no run' if root.exists() else 'does not exist'}. {remedy}")


def _holds_run(root: Path) -> bool:
    return os.path.isfile(root / RECORD) or (
        os.path.isdir(root / "journal") and lease.newest(root) is not None
    )


def read_run_files(root: Path, submission: Submission | None = None) -> RunFiles:
    """`submission` stands in for the folder's, which is missing while `--fresh` moves it."""
    submission = submission or _read_submission(root / RECORD)
    script = stat_afresh(root / SCRIPT)
    folder = lease.newest(root)
    renewal = folder and stat_afresh(folder.lease)
    owners = frozenset(found.st_uid for found in (script, renewal) if found)
    if not folder or not renewal:
        return RunFiles(root, submission, owners, awaits_controller=True)
    # One file server stamped both, so no two clocks are compared.
    awaits = bool(submission and script and script.st_mtime_ns > renewal.st_mtime_ns)
    released = folder.released.exists()  # first, since the last status is saved before it
    holder = lease.holder_of(folder)
    status, fault = _read_status(folder)
    return RunFiles(
        root, submission, owners, awaits, folder, holder, released, renewal.st_mtime, status, fault
    )


def _read_submission(record: Path) -> Submission | None:
    try:
        return msgspec.json.decode(record.read_bytes(), type=Submission)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError:
        raise CommandError(
            f"{record} is damaged. See with squeue that the run has no job, then delete that file."
        ) from None


def _read_status(folder: RunFolder) -> tuple[Status | None, str | None]:
    try:
        data = folder.status.read_bytes()
        if (version := msgspec.json.decode(data, type=_StatusVersion).version) != FORMAT_VERSION:
            return None, f"status.json has format {version}: use the Ranktide that wrote it."
        status = msgspec.json.decode(data, type=Status)
    except FileNotFoundError:
        return None, None
    except (OSError, msgspec.DecodeError) as error:
        return None, f"status.json cannot be read ({error}). Resuming the run rewrites it."
    return (status if status.start == folder.start else None), None
