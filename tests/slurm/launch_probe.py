"""Plays controller, agent and rank inside a job, and reports what each of them saw.

`launch_probe.py controller FOLDER` starts the agents. Each agent then serves the files
`FOLDER/<node>.<n>.request` in turn, by launching a gang, and answers in `<node>.<n>.reply`.
"""

import dataclasses
import itertools
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from ranktide.common.launch.environment import rank_environment, step_environment
from ranktide.common.launch.errors import PlatformError
from ranktide.common.launch.layout import Node
from ranktide.slurm.allocation import discover
from ranktide.slurm.launch.launcher import SlurmLauncher
from ranktide.slurm.launch.steps import agent_step


def publish(path, value):
    path.with_suffix(".new").write_text(json.dumps(value, default=str))
    path.with_suffix(".new").rename(path)


def surroundings():
    return {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "cpus": os.environ.get("SLURM_CPUS_ON_NODE"),
        "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "step": os.environ.get("SLURM_STEP_ID"),
        "affinity": sorted(os.sched_getaffinity(0)),
        "mark": os.environ.get("PROBE_MARK"),
    }


def start(launch, *args, **options):
    return subprocess.run(
        [*launch.argv, sys.executable, __file__, *args],
        env=step_environment(os.environ) | launch.env | rank_environment(True),
        stdin=subprocess.DEVNULL,
        **options,
    )


def controller(folder):
    if os.environ.get("SLURM_PROCID", "0") == "0":
        allocation = discover(os.environ)
        publish(Path(folder, "allocation.json"), dataclasses.asdict(allocation))
        start(agent_step(allocation.nodes, allocation.heterogeneous), "agent", folder)


def agent(folder):
    allocation = json.loads(Path(folder, "allocation.json").read_text())
    nodes = {node["name"]: Node(**node) for node in allocation["nodes"]}
    launcher = SlurmLauncher(tuple(nodes.values()), allocation["heterogeneous"])
    host = socket.gethostname()
    publish(Path(folder, f"{host}.agent"), surroundings())
    os.environ["PROBE_MARK"] = "from the agent"
    for number in itertools.count():
        path = Path(folder, f"{host}.{number}.request")
        while not path.exists():
            time.sleep(0.02)
        request = json.loads(path.read_text())
        layout = [(nodes[name], ranks) for name, ranks in request["layout"]]
        try:
            launch = launcher.gang_launch(
                layout,
                cpus_per_rank=request["cpus_per_rank"],
                mpi=request["mpi"],
            )
            done = start(launch, request["role"], capture_output=True, text=True, timeout=45)
            reply = {"launch": dataclasses.asdict(launch), "status": done.returncode}
            reply |= {"stdout": done.stdout, "stderr": done.stderr}
        except (PlatformError, subprocess.TimeoutExpired) as error:
            reply = {"error": repr(error), "stderr": str(getattr(error, "stderr", ""))}
        publish(path.with_suffix(".reply"), reply)


def rank():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    neighbours = world.Split_type(MPI.COMM_TYPE_SHARED).size
    seen = world.gather(surroundings() | {"neighbours": neighbours})
    if world.rank == 0:
        print("RANKS", json.dumps(seen))


def dying_rank():
    from mpi4py import MPI

    MPI.COMM_WORLD.barrier()
    if MPI.COMM_WORLD.rank == MPI.COMM_WORLD.size - 1:
        print("DYING", flush=True)
        time.sleep(0.1)  # for the launcher to pass that on
        os.kill(os.getpid(), 9)
    time.sleep(600)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
