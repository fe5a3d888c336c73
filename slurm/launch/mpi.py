"""Choosing how to start a gang: by srun, or by an MPI library's own mpiexec."""

import contextlib
import dataclasses
import os
import socket
from collections.abc import Mapping

from ..allocation import job_id_of
from ..errors import MpiNotFound, SlurmError, UnsupportedLayout
from .hosts import hosts_launch
from .launchers import identify, on_this_host, portless
from .library import SLURM_TYPE, MpiLibrary, find_library, slurm_types
from .steps import Launch, Layout, arbitrary_step, check_layout, describe, gang_step

__all__ = [
    "MpiLibrary",
    "find_library",
    "gang_launch",
    "hosts_launch",
    "local_launch",
    "rank_environment",
]


def gang_launch(
    layout: Layout,
    *,
    cpus_per_rank: int,
    heterogeneous: bool,
    mpi: str | None = None,
    needs_status: bool = False,
    library: MpiLibrary | None = None,
    env: Mapping[str, str] = os.environ,
) -> Launch:
    """Start one MPI world with consecutive ranks on each node of `layout`, in its order.

    Call this, and run the result, on the layout's first node. `mpi` is a Slurm --mpi type, or the
    name or path of an mpiexec; None stands for whatever suits `library`, by default the one that
    mpi4py loads. Set `needs_status` if success is judged by the exit status, which not every
    launcher passes on. `env` is the environment in which the result will run.
    """
    check_layout(layout)
    launch = _choose(layout, cpus_per_rank, heterogeneous, mpi, needs_status, library, env)
    added = rank_environment(False, env) | launch.env
    if "PMIX_MCA_psec" in env:
        added.pop("PMIX_MCA_psec", None)
    return dataclasses.replace(launch, env=added)


def local_launch(
    ranks: int, mpiexec: str | None = None, env: Mapping[str, str] = os.environ
) -> Launch:
    """Start unbound ranks on this host, however few its cores, at the cost of no Slurm step.

    With no `mpiexec` named, this prefers a launcher that opens no port to one whose exit status
    shows that a rank was killed.
    """
    if mpiexec is not None:
        return on_this_host(ranks, identify(mpiexec, env))
    library = find_library()
    if library.mpiexec is None:
        raise MpiNotFound(
            f"Found {library.name} {library.version} at {library.path}, but not its mpiexec. "
            "Put that on PATH, or run: pip install 'ranktide[mpich]'"
        )
    return on_this_host(ranks, portless(identify(library.mpiexec), ranks))


def rank_environment(oversubscribed: bool, env: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Give settings for ranks that pin themselves. Any that the user has set are left out."""
    settings = {"MV2_ENABLE_AFFINITY": "0", "MVP_ENABLE_AFFINITY": "0", "I_MPI_PIN": "0"}
    if oversubscribed:
        # A rank that spins while it waits holds the core that its peer needs.
        settings |= {"OMPI_MCA_mpi_yield_when_idle": "1", "I_MPI_WAIT_MODE": "1"}
    return {name: value for name, value in settings.items() if name not in env}


def _choose(
    layout: Layout,
    cpus_per_rank: int,
    heterogeneous: bool,
    mpi: str | None,
    needs_status: bool,
    library: MpiLibrary | None,
    env: Mapping[str, str],
) -> Launch:
    in_job = job_id_of(os.environ) is not None
    first, first_ranks = layout[0]
    local = len(layout) == 1 and (not in_job or first.name == _this_node())
    if not in_job and not local:
        raise SlurmError(f"Ranks on several hosts ({describe(layout)}) need a Slurm job.")

    if mpi is not None and not SLURM_TYPE.fullmatch(mpi):
        if local:
            return local_launch(first_ranks, mpi, env)
        return hosts_launch(layout, mpi, heterogeneous, env)

    mpiexec = None
    if mpi is None:
        library = library or find_library()
        mpiexec = library.mpiexec
        if local and (mpiexec or not in_job):
            return local_launch(first_ranks, mpiexec if needs_status else None, env)
        try:
            mpi = library.slurm_type()
        except SlurmError:
            if mpiexec is None:
                raise
            return hosts_launch(layout, mpiexec, heterogeneous, env)
    elif not in_job:
        raise SlurmError(f"mpi={mpi!r} needs a Slurm job. Here, name the program's mpiexec.")
    elif mpi not in slurm_types():
        raise SlurmError(f"This Slurm has no --mpi={mpi}. It offers {', '.join(slurm_types())}.")

    # A world that spans the components of one srun sometimes hangs as it starts, on 22.05.
    if mpiexec and len({node.group for node, _ in layout}) > 1:
        return hosts_launch(layout, mpiexec, heterogeneous, env)
    with contextlib.suppress(UnsupportedLayout):
        return gang_step(layout, cpus_per_rank=cpus_per_rank, mpi=mpi, heterogeneous=heterogeneous)
    if mpiexec:
        return hosts_launch(layout, mpiexec, heterogeneous, env)
    return arbitrary_step(layout, cpus_per_rank=cpus_per_rank, mpi=mpi, heterogeneous=heterogeneous)


def _this_node() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
