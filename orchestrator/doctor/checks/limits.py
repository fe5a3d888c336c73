"""The limits that a node's agent and ranks live under, and the CPUs that they may use."""

import os
import resource
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from ..findings import Check, Finding, failed, passed, size_text, warning
from ..probe_messages import ProbeRequest

RAISE_LIMITS = "Compare `ulimit -a` in a job with what the site documents."
FREE_CPUS = (
    "Ranks will share cores, unpinned. Ask for whole nodes (--exclusive), and start this without "
    "taskset or --cpu-bind."
)
_WHERE = (
    "in the shell from which you start or submit runs. If that is refused or changes nothing, ask "
    "the site."
)
FILES_FOR_ANY_PROCESS = 256
FILES_PER_SLOT = 8  # an agent's, for a worker of one rank
THREADS_FOR_ANY_NODE = 64
THREADS_PER_SLOT = 8  # a rank's own, and those of MPI and of its launcher
RDMA_LOCKED_BYTES = 2**30


def probe_limits(request: ProbeRequest) -> Iterator[Finding]:
    cpus = request.own_node.cpus
    # A reader holds a connection for each rank that writes, anywhere in the job.
    files = FILES_FOR_ANY_PROCESS + max(FILES_PER_SLOT * cpus, sum(n.cpus for n in request.nodes))
    threads = THREADS_FOR_ANY_NODE + THREADS_PER_SLOT * cpus
    faults = [*_try_files(files), *_try_threads(threads), *_locked_memory(), *_sizes()]
    yield from faults or [
        passed(Check.LIMITS, f"opened {files} files and started {threads} threads")
    ]


def probe_cpus(request: ProbeRequest) -> Iterator[Finding]:
    cores, slots = len(os.sched_getaffinity(0)), request.own_node.cpus
    if not request.is_remote:
        yield passed(Check.CPUS, f"{slots} slots on {cores} usable")
    elif cores < slots:
        yield warning(Check.CPUS, f"Slurm grants {slots}, but a step may use {cores}", FREE_CPUS)
    else:
        yield passed(Check.CPUS, f"Slurm grants {slots}, and a step may use them")


def _try_files(count: int) -> Iterator[Finding]:
    try:
        with ExitStack() as files:
            for _ in range(count):
                files.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        text = f"this job needs {count} open files, and the limit is {limit} ({error.strerror})"
        yield failed(Check.LIMITS, text, f"Run `ulimit -n {max(count, 4096)}` {_WHERE}")


def _try_threads(count: int) -> Iterator[Finding]:
    """A cgroup's limit shows only by trying, and root's ulimit only by asking."""
    release, started = threading.Event(), 0
    with suppress(RuntimeError):
        while started < count:
            threading.Thread(target=release.wait, daemon=True).start()
            started += 1
    release.set()
    if (allowed := min(started, _limit(resource.RLIMIT_NPROC))) < count:
        text = f"this job needs {count} processes and threads on a node, and may start {allowed}"
        yield failed(Check.LIMITS, text, f"Run `ulimit -u {max(count, 4096)}` {_WHERE}")


def _locked_memory() -> Iterator[Finding]:
    """Only RDMA locks memory."""
    devices = sorted(path.name for path in Path("/sys/class/infiniband").glob("*"))
    if devices and (limit := _limit(resource.RLIMIT_MEMLOCK)) < RDMA_LOCKED_BYTES:
        text = f"MPI may lock only {size_text(limit)} for the RDMA device {devices[0]}"
        yield failed(Check.LIMITS, text, f"Run `ulimit -l unlimited` {_WHERE}")


def _sizes() -> Iterator[Finding]:
    capped = (
        (resource.RLIMIT_AS, "v", "address space, of which MPI and PyTorch reserve much,"),
        (resource.RLIMIT_FSIZE, "f", "a file, and so a rank's checkpoint,"),
    )
    for kind, flag, what in capped:
        if (limit := _limit(kind)) < 2**40:
            text = f"{what} is limited to {size_text(limit)}"
            yield warning(Check.LIMITS, text, f"Run `ulimit -{flag} unlimited` {_WHERE}")


def _limit(kind: int) -> int:
    soft = resource.getrlimit(kind)[0]
    return 2**63 if soft == resource.RLIM_INFINITY else soft
