"""Says when a task's metric first stops being finite."""

import math
from collections.abc import Callable

from ranktide.workers.protocol.messages import Metrics

from .latest_values import MOST_METRICS


class DivergenceNotices:
    """One notice for each metric of a task, however many members, ranks and attempts log it."""

    def __init__(self, notice: Callable[[str], None]) -> None:
        self._notice = notice
        self._told: dict[str, set[str]] = {}

    def on_report(self, logged: Metrics) -> None:
        if all(map(math.isfinite, logged.values.values())):
            return
        told = self._told.setdefault(logged.task, set())
        new = {k: x for k, x in logged.values.items() if not math.isfinite(x) and k not in told}
        if new and len(told) < MOST_METRICS:
            told.update(new)
            values = ", ".join(f"{name}={value}" for name, value in new.items())
            self._notice(
                f"{logged.task} logged {values} at step {logged.step}, which is not finite (call "
                f"{logged.number}, rank {logged.rank}). Look at its samples and its learning rate."
            )
