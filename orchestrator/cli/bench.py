"""`ranktide bench`: the collectives beside the MPI library's, and a table of which to use."""

import os
import subprocess
import sys

import msgspec

from ranktide.collectives.tuning import measure, selection
from ranktide.common.launch.environment import rank_environment, step_environment
from ranktide.common.launch.launcher import local_launch
from ranktide.workers.system.mpich_pmi2_workaround import gaps_filled

from .terminal import MISUSED, CommandError, remark, say

_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
_DONE = "Done."
_COLUMNS = "{:<15}{:>11}{:>14}{:>10}{:>14}{:>10}{:>8}  {}"


def bench(ranks: int | None, largest_mib: int, save: bool) -> None:
    """Under mpiexec or srun, measure those ranks. Otherwise start some on this machine."""
    if any(name in os.environ for name in _RANK_VARIABLES):
        if ranks is not None:
            raise CommandError(
                "The launcher has already chosen the ranks. Leave out --ranks.", MISUSED
            )
        return _measure(largest_mib, save)
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise CommandError(
            "srun started these ranks without MPI. Give it --mpi=pmix or --mpi=pmi2."
        )
    cores = len(os.sched_getaffinity(0))
    ranks = ranks or max(cores, 2)
    launch = local_launch(ranks)
    command = [*launch.argv, sys.executable, "-P", "-m", "mpi4py", "-m", __name__]
    command += [str(largest_mib), str(int(save))]
    env = step_environment(os.environ) | rank_environment(ranks > cores) | launch.env
    finished = False
    with subprocess.Popen(
        command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
    ) as process:
        for line in process.stdout or ():
            finished |= line.strip() == _DONE
            say(line.rstrip())
    # A launcher can exit with 0 after a rank died.
    if not finished:
        raise CommandError(
            "The ranks did not finish. If no cause is shown, try a smaller --largest."
        )


def _measure(largest_mib: int, save: bool) -> None:
    with gaps_filled():
        from mpi4py import MPI

    world = MPI.COMM_WORLD
    if world.size < 2:
        raise CommandError("MPI sees one rank. Start at least two, with a launcher that suits it.")

    def show(line: str) -> None:
        if world.rank == 0:
            say(line)

    tuner = measure.Tuner(world, largest_mib * 2**20)
    show(f"{tuner.key}; float32; chunks of {tuner.chunk_bytes // 1024} KiB")
    show("Latency is the mean over calls and ranks. Bus bandwidth is as in NCCL's tests.")
    show(
        _COLUMNS.format(
            "", "Bytes", "Ranktide, us", "Bus GB/s", "MPI, us", "Bus GB/s", "Gain", "Uses"
        )
    )
    rows = []
    for row in tuner.rows():
        rows.append(row)
        cells = []
        for seconds in (row.chosen_s, row.library_s):
            bandwidth = measure.bus_bandwidth(row.collective, row.nbytes, seconds, world.size)
            cells += [f"{seconds * 1e6:.2f}", f"{bandwidth / 1e9:.3f}"]
        gain, uses = f"{row.library_s / row.chosen_s:.2f}", "MPI" if row.library_wins else "own"
        show(_COLUMNS.format(row.collective, row.nbytes, *cells, gain, uses))
    if save and world.rank == 0:
        try:
            say(f"Saved the choices in {selection.save(tuner.key, tuner.selection(rows))}")
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise CommandError(
                f"Cannot save in {selection.table_path()} ({error}). Mend or delete that file, "
                "or set RANKTIDE_SELECTION to another."
            ) from None
    show(_DONE)


if __name__ == "__main__":
    try:
        _measure(int(sys.argv[1]), sys.argv[2] == "1")
    except CommandError as refusal:
        remark(str(refusal))
