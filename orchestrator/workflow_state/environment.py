"""Follows the workflow's changes to its environment, which workers got when the run began."""

import os

from ranktide.workers.system.machine import THREAD_VARIABLES

_EACH_RANKS_OWN = {*THREAD_VARIABLES, "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"}
_EACH_RANKS_OWN |= {"MASTER_ADDR", "MASTER_PORT"}


class EnvironmentChanges:
    def __init__(self) -> None:
        # The mapping behind os.environ, since this compares it at each submit.
        self._live: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
        self._seen = dict(self._live)
        self.variables = dict(os.environ)
        self.changes: dict[bytes, bytes | None] = {}
        """A variable stays here once it has changed, since later workers may start with that."""

    def update(self) -> None:
        """Look for changes. `variables` and `changes` are replaced, never changed in place."""
        if self._live == self._seen:
            return
        earlier, self._seen = self._seen, dict(self._live)
        variables, changes = dict(self.variables), dict(self.changes)
        for raw, _ in earlier.items() ^ self._seen.items():
            name = os.fsdecode(raw)
            if name in _EACH_RANKS_OWN or name.endswith("_VISIBLE_DEVICES"):
                continue
            text = changes[raw] = self._seen.get(raw)
            if text is None:
                del variables[name]
            else:
                variables[name] = os.fsdecode(text)
        self.variables, self.changes = variables, changes
