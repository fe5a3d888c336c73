"""Notices when a metric stops being finite, so that the checkpoint before that can be kept."""

import math
from collections.abc import Mapping
from enum import IntEnum


class Onset(IntEnum):
    """How a metric has diverged since the last save. Of several ranks, the highest counts."""

    NONE = 0
    FROM_THE_START = 1
    """A metric was never finite, as after a restore of a state that had already diverged."""
    NEW = 2


class MetricWatch:
    """Follows the metrics. Each counts once, so one early overflow hides no later divergence."""

    def __init__(self) -> None:
        self._finite: set[str] = set()
        self._counted: set[tuple[str, Onset]] = set()
        self.onset = Onset.NONE

    def note(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if math.isfinite(value):
                self._finite.add(name)
            else:
                onset = Onset.NEW if name in self._finite else Onset.FROM_THE_START
                if (name, onset) not in self._counted:
                    self._counted.add((name, onset))
                    self.onset = max(self.onset, onset)
