"""Where a run has been started: plain Python, under mpirun or srun, or in a Slurm job."""

import dataclasses
import os
import signal
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from ranktide.slurm.allocation import Allocation, Node, discover
from ranktide.slurm.errors import SlurmError
from ranktide.slurm.launch.steps import step_environment
from ranktide.slurm.text import expand_counts, expand_hostlist
from ranktide.workers.system.machine import visible_gpus
from ranktide.workers.system.processes import MARKER_VARIABLE

from ..errors import RunError

FEWEST_DEFAULT_CPUS = 4
_MPIRUN_VARIABLES = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
]


@dataclass(frozen=True)
class Launched:
    """This process is one of several copies of the workflow."""

    rank: int
    size: int
    on_one_host: bool = True
    cpus_by_node: dict[str, int | None] | None = None  # under srun; None takes the whole node


@dataclass(frozen=True)
class Venue:
    nodes: list[Node]
    own_node: str  # the controller's, which under salloc may be none of `nodes`
    allocation: Allocation | None
    pools: dict[int, str]
    launcher: str | None
    interface: str | None
    warning_signal: signal.Signals
    pid: int


def find_venue(cpus: int | None) -> Venue:
    env = os.environ
    launched = step_aside()
    try:
        allocation = discover(env)
    except SlurmError as error:
        raise RunError(str(error)) from error
    own_node = env.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    if cpus is None and launched and not launched.cpus_by_node:
        cpus = launched.size
    if allocation is None:
        slots = cpus or max(FEWEST_DEFAULT_CPUS, len(os.sched_getaffinity(0)))
        nodes = [Node(own_node, slots, None, len(visible_gpus()), 0)]
    else:
        nodes = _limit(_distinct(allocation), launched.cpus_by_node if launched else None, cpus)
    name = env.get("RANKTIDE_WARNING_SIGNAL", "USR1").upper().removeprefix("SIG")
    if f"SIG{name}" not in signal.Signals.__members__ or name in ("INT", "KILL", "STOP"):
        raise RunError(f"RANKTIDE_WARNING_SIGNAL={name} cannot be a warning. Try USR1 or USR2.")
    return Venue(
        nodes=nodes,
        own_node=own_node,
        allocation=allocation,
        pools=_pools(allocation),
        launcher=env.get("RANKTIDE_LAUNCHER") or None,
        interface=env.get("RANKTIDE_INTERFACE") or None,
        warning_signal=signal.Signals[f"SIG{name}"],
        pid=os.getpid(),
    )


@cache
def step_aside() -> Launched | None:
    """Under mpirun or srun, the first process becomes the controller, and the others exit."""
    if MARKER_VARIABLE in os.environ:
        raise RunError(
            "A task, or a module that workers import, tried to start a run of its own. Start "
            'runs only in the workflow, under `if __name__ == "__main__":`.'
        )
    launched = _launched()
    if launched is None:
        return None
    mpi = sys.modules.get("mpi4py.MPI")
    if launched.size > 1 and mpi and mpi.Is_initialized() and not mpi.Is_finalized():
        mpi.Finalize()  # at exit, the others would spin in it until the run was over
    if launched.rank:
        if not (mpi and mpi.Is_finalized()):
            _take_leave_of_hydra()
        raise SystemExit(0)
    if not launched.on_one_host and "SLURM_JOB_ID" not in os.environ:
        raise RunError(
            "mpirun has started this workflow on several hosts, which needs Slurm. Run it on one "
            "host, or submit it with sbatch."
        )
    # What this process imports or starts must not take itself for a rank of the world that left.
    for name in os.environ.keys() - step_environment(os.environ).keys():
        del os.environ[name]
    with suppress(OSError):  # the launcher may have bound this process to one core
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
    return launched


def _take_leave_of_hydra() -> None:
    """MPICH's launcher would spin on a core all through the run, if a rank left without a word."""
    if {"HYDI_CONTROL_FD", "PMI_FD"} <= os.environ.keys():
        with suppress(OSError), socket.socket(fileno=int(os.environ["PMI_FD"])) as launcher:
            launcher.settimeout(5)
            launcher.sendall(b"cmd=finalize\n")
            launcher.recv(1024)


def find_spooled_scripts_neighbours() -> None:
    """`sbatch study.py` runs a copy, beside which the study's own modules are not."""
    path = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    if os.path.basename(path) == "slurm_script":
        with suppress(SlurmError):
            if (allocation := discover(os.environ)) and allocation.script:
                sys.path.insert(0, str(allocation.script.resolve().parent))


def _launched() -> Launched | None:
    env = os.environ
    # The batch script and salloc's shell are steps too, with very high numbers or none.
    in_step = int(env.get("SLURM_STEP_ID", -1)) in range(2**31) and "SLURM_STEP_NUM_TASKS" in env
    under_mpirun = "OMPI_COMM_WORLD_RANK" in env or "MPI_LOCALNRANKS" in env
    if (
        in_step
        and not under_mpirun
        and not ("PMI_RANK" in env and env["PMI_SIZE"] != env["SLURM_STEP_NUM_TASKS"])
    ):
        return _srun_step()
    for rank, size, local_size in _MPIRUN_VARIABLES:
        if rank in env and size in env:
            return Launched(
                int(env[rank]), int(env[size]), env.get(local_size, env[size]) == env[size]
            )
    return None


def _srun_step() -> Launched:
    env = os.environ
    names = expand_hostlist(env["SLURM_STEP_NODELIST"])
    counts = expand_counts(env["SLURM_STEP_TASKS_PER_NODE"])
    each = int(env.get("SLURM_CPUS_PER_TASK", 1))
    # One task on a node is what a bare srun gives, and stands for all that the job has there.
    cpus = {
        name: n * each if max(counts) > 1 else None for name, n in zip(names, counts, strict=True)
    }
    return Launched(int(env["SLURM_PROCID"]), sum(counts), cpus_by_node=cpus)


def _distinct(allocation: Allocation) -> list[Node]:
    names = [node.name for node in allocation.nodes]
    if len(set(names)) < len(names):
        shared = next(name for name in names if names.count(name) > 1)
        raise RunError(f"Two pools of this job share the node {shared}. Ask for --exclusive.")
    return list(allocation.nodes)


def _limit(
    nodes: list[Node], by_node: dict[str, int | None] | None, cpus: int | None
) -> list[Node]:
    # A bare srun in a heterogeneous job starts on the first component only, but means the job.
    if by_node and len({node.group for node in nodes}) == 1:
        nodes = [
            dataclasses.replace(node, cpus=min(node.cpus, by_node[node.name] or node.cpus))
            for node in nodes
            if node.name in by_node
        ]
    if cpus is None:
        return nodes
    kept = []
    for node in nodes:
        if cpus > 0:
            kept.append(dataclasses.replace(node, cpus=min(node.cpus, cpus)))
            cpus -= node.cpus
    return kept


def _pools(allocation: Allocation | None) -> dict[int, str]:
    """Without pools, a task's `pool` is ignored, so that the same workflow runs on a laptop."""
    if allocation is None:
        return {}
    groups = sorted({node.group for node in allocation.nodes})
    names = [
        name.strip() for name in os.environ.get("RANKTIDE_POOLS", "").split(",") if name.strip()
    ]
    if names and len(names) != len(groups):
        raise RunError(
            f"RANKTIDE_POOLS names {len(names)} pools, and the job has {len(groups)} components. "
            "Give one name for each, in order."
        )
    return dict(zip(groups, names or map(str, groups), strict=True)) if names or groups[1:] else {}
