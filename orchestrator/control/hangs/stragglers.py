"""Finds the ranks that the others keep waiting for. It has no clock and does no I/O.

Ranks that meet in collectives share one pace, so the slow ones are those that wait least.
"""

from collections.abc import Mapping
from statistics import median
from typing import NamedTuple

from ranktide.workers.protocol.watchdog_messages import RankProgress

WINDOW_S = 5.0
WINDOWS = 4
"""In a row. Loading data, an evaluation or a checkpoint on one rank is over sooner."""
FEWEST_COLLECTIVES = 4
LEAST_LOSS = 0.25


class Slow(NamedTuple):
    ranks: frozenset[int]
    loss: float  # the share of the others' time that they cost
    seconds: float


class StragglerWatch:
    def __init__(self) -> None:
        self._start: tuple[float, dict[int, RankProgress]] | None = None
        self._streaks: dict[int, list[tuple[float, float]]] = {}  # loss and length, by rank

    def observe(self, now: float, reports: Mapping[int, RankProgress]) -> Slow | None:
        """`reports` holds the latest of every rank."""
        if self._start is None:
            self._start = now, dict(reports)
        began, earlier = self._start
        met = min(reports[rank].collectives - earlier[rank].collectives for rank in reports)
        if met < 0:  # those were an earlier call's totals
            self._start = None
        if (seconds := now - began) < WINDOW_S or met < FEWEST_COLLECTIVES:
            return None
        self._start = now, dict(reports)
        waits = {rank: reports[rank].waited_s - earlier[rank].waited_s for rank in reports}
        # With at most half of the ranks slow, this is the wait of one that is not.
        usual_s = sorted(waits.values())[len(waits) // 2]
        streaks = {}
        for rank, waited_s in waits.items():
            excused_s = reports[rank].excused_s - earlier[rank].excused_s
            if (loss := (usual_s - waited_s - excused_s) / seconds) >= LEAST_LOSS:
                streaks[rank] = [*self._streaks.get(rank, [])[1 - WINDOWS :], (loss, seconds)]
        self._streaks = streaks
        if not (slow := [rank for rank, streak in streaks.items() if len(streak) >= WINDOWS]):
            return None
        loss = median(loss for rank in slow for loss, _ in streaks[rank])
        return Slow(frozenset(slow), min(loss, 1), sum(length for _, length in streaks[slow[0]]))
