"""Starts new agents on a job's nodes that have lost theirs.

An agent may be killed on a healthy node. And when a dead node boots before Slurm has marked it
down, srun aborts the whole step, and with it the agents of all other nodes.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ranktide.common.launch.layout import Node
from ranktide.orchestrator.errors import RunError
from ranktide.orchestrator.platforms.agent_launch import AgentProcess

MOST_TRIES = 8
MOST_LONE_STEPS = 16
"""How many steps of one node may start in a tick. Each is a process on the controller's node."""


@dataclass
class _Retries:
    tries: int = 0
    wait_s: float = 0


class AgentRespawner:
    """A node that was only cut off still has its agent, and a second one there leaves at once."""

    def __init__(
        self, start: Callable[[Sequence[Node]], AgentProcess], first_pause_s: float
    ) -> None:
        self.steps: list[AgentProcess] = []
        self._start, self._first_pause_s = start, first_pause_s
        self._retries: dict[str, _Retries] = {}

    def reap(self) -> list[AgentProcess]:
        """The steps that have ended since the last call."""
        ended = [step for step in self.steps if step.has_exited()]
        for step in ended:
            self.steps.remove(step)
            step.close()
        return ended

    def respawn(self, absent: Sequence[Node], elapsed_s: float) -> None:
        """Nodes lost together share one step. A dead node aborts it, so retries are separate."""
        self._retries = {n.name: self._retries.get(n.name) or _Retries() for n in absent}
        together, alone = [], []
        for node in absent:
            retries = self._retries[node.name]
            retries.wait_s -= elapsed_s
            if not retries.tries:
                together.append(node)
            elif retries.wait_s <= 0 and retries.tries < MOST_TRIES:
                alone.append([node])
        for nodes in filter(None, [together, *alone[:MOST_LONE_STEPS]]):
            for node in nodes:
                retries = self._retries[node.name]
                retries.wait_s = self._first_pause_s * 2**retries.tries
                retries.tries += 1
            with suppress(RunError):  # the run goes on without them
                self.steps.append(self._start(nodes))
