"""What a check has found."""

import enum
from collections.abc import Iterable

from msgspec import Struct

IF_SLOW = "If the machine is only slow, raise --timeout."


class Check(enum.Enum):
    """The checks, in the order in which they are shown. `--json` has their names in lower case."""

    PROFILE = "Profile"
    SLURM = "Slurm"
    PYTHON = "Python"
    FOLDER = "Folder"
    CLOCKS = "Clocks"
    NETWORK = "Network"
    MPI_LIBRARY = "MPI library"
    MPI_LAUNCHER = "MPI launcher"
    SHARED_MEMORY = "Shared memory"
    LIMITS = "Limits"
    CPUS = "CPUs"
    GPUS = "GPUs"
    NATIVE_CODE = "Native code"
    ERASURE_CODE = "Erasure code"


class Verdict(enum.Enum):
    """The worst comes first."""

    FAILED = "failed"
    WARNING = "warning"
    PASSED = "passed"
    SKIPPED = "skipped"


class Finding(Struct):
    check: Check
    verdict: Verdict
    text: str
    remedy: str = ""
    node: str = ""  # empty if it is about the job as a whole
    facts: dict[str, str] = {}
    """Values by which nodes are compared, or that go into the site profile."""


def passed(check: Check, text: str, **facts: str) -> Finding:
    return Finding(check, Verdict.PASSED, text, facts=facts)


def skipped(check: Check, text: str, remedy: str = "") -> Finding:
    return Finding(check, Verdict.SKIPPED, text, remedy)


def warning(check: Check, text: str, remedy: str) -> Finding:
    return Finding(check, Verdict.WARNING, text, remedy)


def failed(check: Check, text: str, remedy: str, node: str = "", **facts: str) -> Finding:
    return Finding(check, Verdict.FAILED, text, remedy, node, facts)


def from_error(check: Check, error: Exception, otherwise: str) -> Finding:
    """Our errors end with their remedy. `otherwise` is for one that has none."""
    cause, _, remedy = " ".join(str(error).split()).rpartition(". ")
    return failed(check, cause, remedy) if cause else failed(check, remedy, otherwise)


def worst(findings: Iterable[Finding]) -> Verdict:
    return min((finding.verdict for finding in findings), key=list(Verdict).index)


def failing_nodes(findings: Iterable[Finding], *checks: Check) -> set[str]:
    return {f.node for f in findings if f.check in checks and f.verdict is Verdict.FAILED}


def size_text(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"
