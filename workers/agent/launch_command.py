"""The command and environment that start a gang's ranks."""

import os
import pickle
import sys

from ranktide.slurm.allocation import Node
from ranktide.slurm.launch.mpi import gang_launch, rank_environment
from ranktide.slurm.launch.steps import Launch, step_environment

from ..protocol.messages import GangPlan, LaunchSettings
from ..system.processes import MARKER_VARIABLE, gang_marker


def slurm_layout(site: LaunchSettings, plan: GangPlan) -> tuple[list[tuple[Node, int]], bool]:
    """The gang's ranks by node, and whether the job is heterogeneous."""
    if site.allocation is None:
        return [(Node(plan.berths[0].node, plan.ranks, None, 0, 0), plan.ranks)], False
    allocation = pickle.loads(site.allocation)
    nodes = {node.name: node for node in allocation.nodes}
    return [(nodes[b.node], len(b.cores)) for b in plan.berths], allocation.heterogeneous


def rank_launch(site: LaunchSettings, plan: GangPlan, run_marker: str) -> Launch:
    """The whole command, with its whole environment."""
    launch = Launch([])
    if plan.processes > 1:
        layout, heterogeneous = slurm_layout(site, plan)
        launch = gang_launch(
            layout, cpus_per_rank=plan.cpus_per_rank, heterogeneous=heterogeneous, mpi=site.launcher
        )
    env = step_environment(os.environ) | launch.env
    env |= rank_environment(any(berth.oversubscribed for berth in plan.berths))
    env[MARKER_VARIABLE] = gang_marker(run_marker, plan.gang)
    # -P: a file in the user's folder must not stand in for a module that the runtime imports.
    program = [sys.executable, "-P", "-m", "ranktide.workers.rank.main"]
    if plan.standby:
        program[-1:] = ["ranktide.workers.standby.stub", str(plan.standby)]
    arguments = [os.fsdecode(site.directory), str(site.start), run_marker, str(plan.gang)]
    return Launch([*launch.argv, *program, *arguments], env, launch.steps)
