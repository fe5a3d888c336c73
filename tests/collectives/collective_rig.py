"""Starts the ranks of a test under whichever MPI mpi4py loads, here or on the testbed."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from ranktide.common.launch.environment import rank_environment
from ranktide.common.launch.launcher import local_launch
from ranktide.common.launch.library import find_library

HERE = Path(__file__).parent
SETTINGS = {"OMP_NUM_THREADS": "1", "RANKTIDE_SELECTION": str(HERE / "no-such-table.json")}
# The longest scenarios take 150 s where the cores are shared with other work.
HUNG_AFTER_S = 400
MPI4PY_UNDER_SRUN = """
from ranktide.workers.system.mpich_pmi2_workaround import gaps_filled
with gaps_filled():
    from mpi4py import MPI, run
run.main()
"""


def launch(ranks, script, *args, env=None, timeout_s=HUNG_AFTER_S):
    start = local_launch(ranks)
    with subprocess.Popen(
        [*start.argv, sys.executable, "-m", "mpi4py", HERE / script, *args],
        env={**os.environ, **rank_environment(True), **start.env, **SETTINGS, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            output = process.communicate(timeout=timeout_s)
        except BaseException:
            process.send_signal(signal.SIGTERM)  # The launcher passes it on to the ranks.
            raise
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


def output_of_success(done):
    # A launcher can exit with 0 after a rank died of a signal.
    assert done.returncode == 0 and done.stdout.endswith("passed\n"), done.stdout + done.stderr
    return done.stdout.removesuffix("passed\n")


def passes(script, scenario, layout, *more_pairs, **options):
    """`layout` gives each rank a pretended host, as `rank_support.py` explains."""
    ranks = sum(map(str.isalpha, layout))
    return output_of_success(launch(ranks, script, scenario, layout, *more_pairs, **options))


def passes_on_nodes(cluster, folder, hosts, script, scenario):
    (folder / "hosts").write_text("\n".join(hosts))
    kind = "pmix" if find_library().name == "Open MPI" else "pmi2"
    done = cluster.exec(
        *("srun", f"--mpi={kind}", f"--ntasks={len(hosts)}", "--distribution=arbitrary", "-K"),
        *(sys.executable, "-c", MPI4PY_UNDER_SRUN, HERE / script, scenario),
        env={"SLURM_HOSTFILE": str(folder / "hosts"), **rank_environment(True), **SETTINGS},
        timeout_s=HUNG_AFTER_S,
    )
    return output_of_success(done)
