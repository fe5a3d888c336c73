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
"""In one tick. Each is a process on the controller's node."""


@dataclass
class _Absence:
    tries: int = 0
    wait_s: float = 0


class AgentRespawner:
    """A node that was only cut off still has its agent, and a second one there leaves at once."""

    def __init__(
        self, start: Callable[[Sequence[Node]], AgentProcess], first_pause_s: float
    ) -> None:
        self.steps: list[AgentProcess] = []
        self._start, self._first_pause_s = start, first_pause_s
        self._absences: dict[str, _Absence] = {}

    def reap(self) -> list[AgentProcess]:
        """The steps that have ended since the last call."""
        ended = [step for step in self.steps if step.has_exited()]
        for step in ended:
            self.steps.remove(step)
            step.close()
        return ended

    def tend(self, absent: Sequence[Node], elapsed_s: float) -> None:
        """Nodes lost together share their first step. A dead one spoils it, so they then part."""
        self._absences = {n.name: self._absences.get(n.name) or _Absence() for n in absent}
        together, alone = [], []
        for node in absent:
            absence = self._absences[node.name]
            absence.wait_s -= elapsed_s
            if not absence.tries:
                together.append(node)
            elif absence.wait_s <= 0 and absence.tries < MOST_TRIES:
                alone.append([node])
        for nodes in filter(None, [together, *alone[:MOST_LONE_STEPS]]):
            for node in nodes:
                absence = self._absences[node.name]
                absence.wait_s = self._first_pause_s * 2**absence.tries
                absence.tries += 1
            with suppress(RunError):  # the run goes on without them
                self.steps.append(self._start(nodes))
