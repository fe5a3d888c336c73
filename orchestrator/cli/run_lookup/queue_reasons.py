"""What Slurm's reasons for a pending job mean, and what the user can do about each."""

from fnmatch import fnmatchcase

_AGAIN = "Cancel it, and submit it again"
_TOO_MUCH = f"with a request above the limit for one job. {_AGAIN} with less"
_HELD = "on hold, after a requeue: scontrol release {job}"
_SHARED_LIMIT = "until other jobs end or the staff raise it"
# The first pattern that matches counts.
_PERMANENT = {
    "DependencyNeverSatisfied": f"for another job, in vain. {_AGAIN}",
    "JobHeldAdmin": "for the cluster's staff to lift a hold",
    "JobHoldMaxRequeue": _HELD,
    "*requeued*held*": _HELD,
    "PartitionTimeLimit": f"with more time than its partition allows. {_AGAIN} with less",
    "PartitionNodeLimit": "for a number of nodes that its partition does not allow, or has down",
    "PartitionConfig": f"for more than its partition has. {_AGAIN} with less",
    "BadConstraints": f"for nodes of a kind that Slurm cannot find. {_AGAIN}",
    "InvalidAccount": f"with an account that Slurm refuses. {_AGAIN}",
    "AccountNotAllowed": f"with an account that its partition refuses. {_AGAIN}",
    "InvalidQOS": f"with a QOS that Slurm refuses. {_AGAIN}",
    "QOSNotAllowed": f"with a QOS that its partition refuses. {_AGAIN}",
    "QOSMin*": f"with a request below the least that its QOS allows. {_AGAIN} with more",
    "*Max*PerJob*": _TOO_MUCH,
    "*Max*PerNode": _TOO_MUCH,
}
_TEMPORARY = {
    "Priority": "behind jobs of higher priority. A shorter --time may fit a gap sooner",
    "Resources": "for nodes to come free",
    "BeginTime": "for its earliest start time, which Slurm puts off after a requeue",
    "Cleaning": "for Slurm to clean up after its last start",
    "Dependency": "for another job",
    "JobHeldUser": "for you to lift a hold: scontrol release {job}",
    "Licenses": "for a licence to come free",
    "Reservation": "for its reservation to begin",
    "ReqNodeNotAvail*maintenance": "for maintenance to pass. A shorter --time may end before it",
    "ReqNodeNotAvail*": "for nodes that are down, drained or reserved",
    "Nodes*required*": "for nodes that are down, drained or kept for other partitions",
    "PartitionDown": "for its partition to open",
    "PartitionInactive": "for its partition to open",
    "Assoc*": f"at a limit of your account, {_SHARED_LIMIT}",
    "Max*PerAccount": f"at a limit of your account, {_SHARED_LIMIT}",
    "QOS*": f"at a limit of its QOS, {_SHARED_LIMIT}",
}


def why_pending(job_id: str, reason: str | None) -> str:
    """Words that follow "waiting"."""
    other = "for a reason that `man squeue` explains" if reason else "for Slurm to consider it"
    meaning = _meaning(reason, _PERMANENT) or _meaning(reason, _TEMPORARY) or other
    return f"in Slurm's queue, {meaning.format(job=job_id)}"


def is_permanent(reason: str | None) -> bool:
    """Whether a job that is pending for this reason stays so until somebody acts."""
    return _meaning(reason, _PERMANENT) is not None


def _meaning(reason: str | None, meanings: dict[str, str]) -> str | None:
    return next((text for code, text in meanings.items() if fnmatchcase(reason or "", code)), None)
