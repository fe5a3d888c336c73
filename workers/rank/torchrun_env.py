"""The variables that torchrun gives its workers, so that a script written for it runs unchanged."""

import socket
from collections.abc import Collection, Mapping

from ..protocol.messages import GangPlan

Master = tuple[str, int]


def choose_master(address: str) -> Master:
    """Choose a free port for torch's rendezvous. This must run on rank 0's node."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
        probe.bind((address, 0))
        return address, probe.getsockname()[1]


def torchrun_variables(
    plan: GangPlan, master: Master, *, rank: int, position: int, local_rank: int
) -> dict[str, str]:
    """`position` is that of the rank's node in the plan."""
    variables = {
        "RANK": rank,
        "WORLD_SIZE": plan.ranks,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": len(plan.placements[position].cores),
        "GROUP_RANK": position,
        "GROUP_WORLD_SIZE": len(plan.placements),
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": plan.ranks,
        "MASTER_ADDR": master[0],
        "MASTER_PORT": master[1],
        # Without it Lightning goes by SLURM_PROCID, which under an mpiexec numbers its helpers.
        "TORCHELASTIC_RUN_ID": f"ranktide-{plan.gang}",
    }
    return {name: str(value) for name, value in variables.items()}


class Rendezvous:
    """Gives torchrun's variables for each rank of one program that a task starts."""

    def __init__(self, plan: GangPlan | None, address: str, given: Collection[str]) -> None:
        """The variables that are `given` by the task are left alone."""
        # Lightning takes them to mean that its other processes have been started for it.
        wanted = plan and (plan.ranks > 1 or len(plan.placements[0].gpus[0]) <= 1)
        self._plan = plan if wanted else None
        sizes = enumerate(len(placement.cores) for placement in plan.placements) if plan else ()
        self._places = [(position, local) for position, size in sizes for local in range(size)]
        self._master, self._given = choose_master(address), given

    def of_rank(self, rank: int) -> dict[str, str]:
        if self._plan is None:
            return {}
        position, local_rank = self._places[rank]
        variables = torchrun_variables(
            self._plan, self._master, rank=rank, position=position, local_rank=local_rank
        )
        return {name: value for name, value in variables.items() if name not in self._given}

    def for_script(self, rank: int, env: Mapping[str, str]) -> dict[str, str]:
        """A rank's variables, less those that `setup`, which saw rank 0's, changed or unset."""
        first, own = self.of_rank(0), self.of_rank(rank)
        return {name: own[name] for name in own if env.get(name) == first[name]}
