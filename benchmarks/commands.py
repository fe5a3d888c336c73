"""Serial /bin/true by @command, against one srun step for each task, in the same allocation.

Inside a Slurm job, it measures there. Elsewhere it starts the testbed, which needs root.
"""

import argparse
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ranktide.common.launch.environment import step_environment
from ranktide.orchestrator import Run, command
from ranktide.slurm.allocation import discover
from ranktide.workers import context

TARGET = 3


@command
def true(_: int) -> int:
    return context().execute(["/bin/true"]).returncode


def by_command(tasks: int) -> float:
    """Tasks a second, counting the start and the end of the run and its workers."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        start = time.perf_counter()
        with Run(folder, quiet=True) as run:
            assert list(run.map(true, range(tasks))) == [0] * tasks
        return tasks / (time.perf_counter() - start)


def by_srun(tasks: int, slots: list[str]) -> float:
    """Tasks a second. Steps overlap, so that none waits for Slurm to free the CPU of the last."""
    env = step_environment(os.environ)

    def serve(node: str) -> None:
        step = ["srun", "--overlap", "--mem=0", "--mpi=none", "-N1", "-n1", "-w", node]
        for _ in range(tasks // len(slots)):
            subprocess.run([*step, "/bin/true"], env=env, stdin=subprocess.DEVNULL, check=True)

    start = time.perf_counter()
    with ThreadPoolExecutor(len(slots)) as pool:
        list(pool.map(serve, slots))
    return tasks // len(slots) * len(slots) / (time.perf_counter() - start)


def on_the_testbed() -> None:
    tests = Path(__file__).resolve().parent.parent / "tests"
    sys.path += [str(tests), str(tests / "testbed")]
    from slurm_testbed import Cluster

    cluster = Cluster(nodes=2, cpus=2)
    try:
        with tempfile.TemporaryDirectory() as folder:
            line = shlex.join([sys.executable, os.path.abspath(__file__), *sys.argv[1:]])
            job = cluster.sbatch("-N2", "--exclusive", "-o", "log", f"--wrap={line}", cwd=folder)
            while cluster.live_jobs():
                time.sleep(2)  # asking more often would load the Slurm that is being measured
            print(Path(folder, "log").read_text(), end="")
            sys.exit(cluster.job_state(job) != "COMPLETED")
    finally:
        cluster.down()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tasks", type=int, default=5000, help="in each round, by @command")
    parser.add_argument("--steps", type=int, default=300, help="in each round, by srun")
    options = parser.parse_args()
    allocation = discover(os.environ)
    if allocation is None:
        return on_the_testbed()

    slots = [node.name for node in allocation.nodes for _ in range(node.cpus)]
    rounds = [
        (by_command(options.tasks), by_srun(options.steps, slots)) for _ in range(options.rounds)
    ]
    print(f"{len(slots)} at a time on {len(allocation.nodes)} nodes, {options.rounds} rounds")
    for name, values in (
        (f"@command, {options.tasks} tasks, a second", [ours for ours, _ in rounds]),
        (f"srun, {options.steps} tasks, a second", [theirs for _, theirs in rounds]),
        (f"Ratio, with a target of {TARGET}", [ours / theirs for ours, theirs in rounds]),
    ):
        low, median, high = min(values), statistics.median(values), max(values)
        print(f"{name}: median {median:.1f}, from {low:.1f} to {high:.1f}")


if __name__ == "__main__":
    main()
