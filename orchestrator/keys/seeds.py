"""Gives each call a seed that follows from its arguments, and that no similar call has."""

import threading

from xxhash import xxh3_64_intdigest

_MASK = 2**31 - 1  # it fits every generator's seed, and a Fortran integer


class Seeds:
    """The seeds of the calls of one task with the same shared arguments.

    A repeated call takes the next seed of its own sequence. So a seed also tells which occurrence
    of the call this is, and the key holds it for that reason too.
    """

    def __init__(self) -> None:
        self._taken: set[int] = set()
        self._draws: dict[bytes, int] = {}
        self._lock = threading.Lock()

    def draw(self, identity: bytes) -> int:
        seed = xxh3_64_intdigest(identity) & _MASK
        with self._lock:
            while seed in self._taken:
                draws = self._draws[identity] = self._draws.get(identity, 0) + 1
                seed = xxh3_64_intdigest(identity, draws) & _MASK
            self._taken.add(seed)
        return seed
