"""The program that the doctor starts on a node, where a run would start its agent."""

import time
from functools import partial

from ranktide.workers.system.machine import raise_open_files_limit
from ranktide.workers.system.mpich_shm import UNMAPPED_FOR_S, free_abandoned_segments
from ranktide.workers.system.processes import kill_marked

from .checks import folder, gpus, limits, memory, mpi_launch, network, software
from .findings import Check
from .isolation import bounded
from .probe_messages import ProbeRequest, report, take_request

_PROBES = (
    (Check.PYTHON, software.describe_python, software.SAME_PYTHON),
    (Check.FOLDER, folder.probe_working_directory, folder.MEND_MOUNT),
    (Check.FOLDER, folder.probe, folder.MEND_MOUNT),
    (Check.MPI_LIBRARY, software.probe_mpi_library, software.LOAD_MPI),
    (Check.SHARED_MEMORY, memory.probe_collectives, memory.MAKE_ROOM),
    (Check.SHARED_MEMORY, memory.probe_checkpoints, memory.CHOOSE_FOLDER),
    (Check.LIMITS, limits.probe_limits, limits.RAISE_LIMITS),
    (Check.CPUS, limits.probe_cpus, limits.FREE_CPUS),
    (Check.GPUS, gpus.probe, gpus.CHECK_DRIVER),
    (Check.NATIVE_CODE, software.probe_native_code, software.REBUILD),
    (Check.ERASURE_CODE, software.probe_erasure_code, software.INSTALL_ISAL),
)


def _inspect(request: ProbeRequest) -> None:
    # In turn, since one that uses up memory or processes would make the others fail.
    for check, probe, remedy in _PROBES:
        report(request, bounded(check, partial(probe, request), request.timeout_s, remedy))


def _sweep(request: ProbeRequest) -> None:
    """Remove what the ranks of a failed launch have left."""
    kill_marked(mpi_launch.rank_marker(request))
    time.sleep(UNMAPPED_FOR_S + 0.1)
    free_abandoned_segments()


def main() -> None:
    request = take_request()
    report(request)
    raise_open_files_limit()
    actions = {
        "inspect": _inspect,
        "connect": network.connect,
        "launch": mpi_launch.try_launchers,
        "sweep": _sweep,
    }
    actions[request.action](request)
    report(request, last=True)


if __name__ == "__main__":
    main()
