"""Puts the timeline's uneven samples on an even grid, whose size does not depend on the run."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..starts import StartHistory

COLUMNS = 600
MOST_LANES = 200

Floats = NDArray[np.float64]


@dataclass
class Occupancy:
    """Each array's last axis is time. Amounts are in CPU-seconds, or in GPU-seconds."""

    edges: Floats
    lanes: list[str]  # the first node of each
    lane_of: dict[str, int]
    held: Floats  # by lane
    down: Floats  # by lane
    busy: Floats  # by layer and lane
    gpus_held: Floats
    gpus_busy: Floats


def occupancy(starts: Sequence[StartHistory], layer_of: dict[str, int]) -> Occupancy:
    """Tasks may share a layer, and beyond `MOST_LANES` neighbouring nodes share a lane."""
    names = list(dict.fromkeys(node.name for start in starts for node in start.opening.nodes))
    width = -(-len(names) // MOST_LANES)
    lanes, layers = names[::width], max(layer_of.values(), default=0) + 1
    grid = Occupancy(
        edges=np.linspace(0, starts[-1].offset_s + starts[-1].seconds, COLUMNS + 1),
        lanes=lanes,
        lane_of={name: place // width for place, name in enumerate(names)},
        held=np.zeros((len(lanes), COLUMNS)),
        down=np.zeros((len(lanes), COLUMNS)),
        busy=np.zeros((layers, len(lanes), COLUMNS)),
        gpus_held=np.zeros(COLUMNS),
        gpus_busy=np.zeros(COLUMNS),
    )
    for start in starts:
        _add_start(grid, start, layer_of)
    return grid


def sample_edges(start: StartHistory) -> Floats:
    return np.array([start.offset_s + at for at in (0, *(sample.at for sample in start.samples))])


def _add_start(grid: Occupancy, start: StartHistory, layer_of: dict[str, int]) -> None:
    nodes, samples, lanes = start.opening.nodes, start.samples, len(grid.lanes)
    lane_of_node = [grid.lane_of[node.name] for node in nodes]
    cpus = {node.name: node.cpus for node in nodes}
    busy = np.zeros((len(grid.busy), lanes, len(samples)))
    down = np.zeros((lanes, len(samples)))
    for index, sample in enumerate(samples):
        for task, row in sample.busy.items():
            busy[layer_of[task], :, index] += np.bincount(lane_of_node, row, lanes)
        for name, seconds in sample.down.items():
            down[grid.lane_of[name], index] += seconds * cpus[name]
    ends = sample_edges(start)[:, None]
    overlap_s = np.minimum(ends[1:], grid.edges[1:]) - np.maximum(ends[:-1], grid.edges[:-1])
    overlap_s = overlap_s.clip(0)
    spread = overlap_s / np.diff(ends, axis=0).clip(1e-9)
    covered_s = overlap_s.sum(axis=0)
    grid.busy += busy @ spread
    grid.down += down @ spread
    grid.held += np.outer(np.bincount(lane_of_node, list(cpus.values()), lanes), covered_s)
    grid.gpus_held += sum(node.gpus for node in nodes) * covered_s
    grid.gpus_busy += np.array([sample.gpu_s for sample in samples]) @ spread
