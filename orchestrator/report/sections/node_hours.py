"""Where the node-hours went."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..starts import StartHistory


@dataclass
class NodeHours:
    """In node-seconds. The parts from `useful` to `idle` add up to `held`."""

    held: float = 0.0
    useful: float = 0.0
    waited: float = 0.0
    lost: float = 0.0
    repeated: float = 0.0
    launching: float = 0.0
    down: float = 0.0
    idle: float = 0.0
    by_task: Counter[str] = field(default_factory=Counter)
    cpu_held_s: float = 0.0
    cpu_busy_s: float = 0.0
    gpu_held_s: float = 0.0
    gpu_busy_s: float = 0.0


def add_up(starts: Sequence[StartHistory]) -> NodeHours:
    total = NodeHours()
    for start in starts:
        nodes = start.opening.nodes
        total.held += len(nodes) * start.seconds
        total.cpu_held_s += sum(node.cpus for node in nodes) * start.seconds
        total.gpu_held_s += sum(node.gpus for node in nodes) * start.seconds
        total.lost += start.abandoned
        for sample in start.samples:
            for task, row in sample.busy.items():
                share = sum(s / node.cpus for s, node in zip(row, nodes, strict=True) if s)
                total.by_task.update({task: share + sample.for_gpus.get(task, 0.0)})
                total.cpu_busy_s += sum(row)
            total.waited += sample.waited
            total.lost += sample.lost
            total.repeated += sample.repeated
            total.launching += sample.launching
            total.down += sum(sample.down.values())
            total.gpu_busy_s += sample.gpu_s
    # Ranks and the controller measure apart, so a part can come out a little over its whole.
    left = busy = min(total.held, total.by_task.total())
    for part in ("repeated", "waited", "lost"):
        setattr(total, part, amount := min(left, getattr(total, part)))
        left -= amount
    total.useful = left
    total.launching = min(total.launching, total.held - busy)
    total.down = min(total.down, total.held - busy - total.launching)
    total.idle = total.held - busy - total.launching - total.down
    return total
