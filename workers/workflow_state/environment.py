"""Gives a call the changes that the workflow has made to its environment since the run began."""

import os


class EnvironmentOverrides:
    def __init__(self) -> None:
        self._at_start = dict(os.environb)
        self.wanted: dict[bytes, bytes | None] = {}

    def choose(self, changes: dict[bytes, bytes | None]) -> None:
        for name in self.wanted:
            _set(name, self._at_start.get(name))
        self.wanted = changes
        self.enforce()

    def enforce(self) -> None:
        for name, text in self.wanted.items():
            if os.environb.get(name) != text:
                _set(name, text)


def _set(name: bytes, text: bytes | None) -> None:
    if text is None:
        os.environb.pop(name, None)
    else:
        os.environb[name] = text
