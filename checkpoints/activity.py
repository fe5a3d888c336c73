"""Tells the hang watchdog that this process is moving a checkpoint's bytes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_deadlines: dict[int, float] = {}  # by thread
_transfers = 0


@contextmanager
def on_the_disk(limit_s: float) -> Iterator[None]:
    """Count disk work as progress for up to `limit_s`, since an fsync shows none by itself."""
    _deadlines[threading.get_ident()] = time.monotonic() + limit_s
    try:
        yield
    finally:
        del _deadlines[threading.get_ident()]


def note_transfer() -> None:
    global _transfers
    _transfers += 1


def sign() -> tuple[int, float]:
    """A value that keeps changing for as long as a checkpoint makes progress."""
    now = time.monotonic()
    return _transfers, now if now < max(_deadlines.copy().values(), default=0) else 0
