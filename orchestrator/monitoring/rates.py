"""Rates, and the time that a task has left. It has no clock."""

from collections import deque
from collections.abc import Sequence

from ..status import Pace, Tally

TASK_WINDOW_S = 60
FEWEST_WAVES = 5
"""Calls end in waves, so a rate over fewer than this many says little."""
WARM_UP_S = 60
"""A worker's first call, if it is shorter than this, may be mostly imports and compiling."""
_SAMPLE_EVERY_S = 0.5


class Meter:
    """How fast a total has grown of late. One that falls has started again."""

    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        self._samples: deque[tuple[float, int]] = deque()

    def read(self, now: float, total: int) -> tuple[int, float]:
        """Give its growth within the window, and that by the second."""
        samples = self._samples
        if samples and total < samples[-1][1]:
            samples.clear()
        if not samples or now - samples[-1][0] >= _SAMPLE_EVERY_S:
            samples.append((now, total))
        while len(samples) > 1 and samples[1][0] <= now - self._window_s:
            samples.popleft()
        since, earlier = samples[0]
        return total - earlier, (total - earlier) / max(now - since, _SAMPLE_EVERY_S)


class Timing:
    """Of one task's calls."""

    def __init__(self) -> None:
        self._seconds, self._calls = 0.0, 0
        self._cold_seconds, self._cold_calls = 0.0, 0
        self._meter = Meter(TASK_WINDOW_S)

    def add(self, calls: int, seconds: float, cold: bool = False) -> None:
        """`cold` is for the first that a gang reports of this task."""
        if cold and seconds < WARM_UP_S:
            self._cold_calls += calls
            self._cold_seconds += seconds
        else:
            self._calls += calls
            self._seconds += seconds

    def pace(self, now: float, tally: Tally, running: Sequence[tuple[int, float]]) -> Pace:
        """`running` has the items in each running call, and the call's age in seconds."""
        if self._calls:
            each_s = self._seconds / self._calls
        elif self._cold_calls > tally.running > 0:  # each of its calls may get new processes
            each_s = self._cold_seconds / self._cold_calls
        else:  # launching, warming up and waiting for a reader are no part of its pace
            return Pace(0, None)
        recent, per_s = self._meter.read(now, tally.done + tally.failed)
        if recent >= FEWEST_WAVES * max(1, tally.running):
            return Pace(per_s, (tally.total - tally.ended) / per_s)
        if not running:
            return Pace(per_s, None)
        rests_s = [max(0.0, calls * each_s - age_s) for calls, age_s in running]
        if not any(rests_s):  # all are overdue, so the earlier calls are no guide
            return Pace(per_s, None)
        shared_s = (sum(rests_s) + tally.waiting * each_s) / len(running)
        return Pace(per_s, max(shared_s, *rests_s, each_s if tally.waiting else 0))
