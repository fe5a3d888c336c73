"""Finds nodes that keep failing calls which then succeed elsewhere."""

from collections import Counter
from collections.abc import Collection

CONFIRMATIONS = 3
CHANCE_LIMIT = 1e-8
"""A run of failures counts only if chance would give it less often than this."""


class NodeHealth:
    """Counts by node and task: a node with a broken GPU may still run other tasks well."""

    def __init__(self) -> None:
        self.streaks: Counter[tuple[str, str]] = Counter()
        """By node and task, the failures since the last success."""
        self._confirmed: Counter[tuple[str, str]] = Counter()
        self._failures: Counter[str] = Counter()

    def failed(self, task: str, on: Collection[str]) -> None:
        self._failures[task] += 1
        self.streaks.update((node, task) for node in on)

    def succeeded(
        self, task: str, on: Collection[str], failed_on: Collection[str], successes: int
    ) -> list[str]:
        """Give the nodes that should now be set aside. `successes` counts all of the task's."""
        for node in on:
            self.streaks.pop((node, task), None)
            self._confirmed.pop((node, task), None)
        suspects = [node for node in failed_on if (node, task) in self.streaks]
        self._confirmed.update((node, task) for node in suspects)
        return [node for node in suspects if self._is_faulty(node, task, successes)]

    def _is_faulty(self, node: str, task: str, successes: int) -> bool:
        streak = self.streaks[node, task]
        others = self._failures[task] - streak
        usual_rate = (others + 1) / (others + successes + 2)
        return self._confirmed[node, task] >= CONFIRMATIONS and usual_rate**streak < CHANCE_LIMIT
