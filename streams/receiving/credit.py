"""Sharing a reader rank's room among its writers. Hold the store's lock for every call."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from ..protocol import wire
from .sample_buffer import SampleBuffer


@dataclass(eq=False, slots=True)
class Account:
    """One connection's standing."""

    send: Callable[[bytes], None]
    #: Asked for, and not yet granted.
    wanted: int = 0
    #: Granted, and not yet used or released.
    credit: int = 0
    #: The part of `credit` for which room is still set aside.
    reserved: int = 0
    #: Grants carry this count, so that a writer can ignore one that crossed its release.
    releases: int = 0
    active_at: float = 0.0


class Credit:
    def __init__(self, store: SampleBuffer) -> None:
        self._store = store
        self._queue: dict[Account, None] = {}
        self._reserved = 0
        self._stopped = False

    def ask(self, account: Account, count: int) -> None:
        account.wanted += count
        self._enqueue(account)
        before = account.credit
        self.grant(urgent=True)
        if account.credit == before:
            # An answer, even of nothing, lets the writer turn to another rank at once.
            account.send(wire.frame(wire.Kind.GRANT, 0, account.releases))

    def spend(self, account: Account, count: int) -> None:
        account.credit -= count
        self._unreserve(account, min(count, account.reserved))
        self._enqueue(account)

    def transfer(self, source: Account, target: Account) -> None:
        """Move the credit for one sample, and its room if that is still set aside."""
        source.credit -= 1
        target.credit += 1
        if source.reserved:
            source.reserved -= 1
            target.reserved += 1

    def release(self, account: Account) -> None:
        account.wanted = account.credit = 0
        account.releases += 1
        self._set_aside(account)
        self.grant(urgent=True)

    def lapse_if_idle(self, account: Account, now: float) -> None:
        """Offer a silent writer's room to others, and grant it no more until it speaks again.

        Its credit stays good, since samples may be on their way; the store finds them a place.
        """
        if account.reserved and now - account.active_at > wire.READER_LEASE_S:
            self._set_aside(account)

    def grant(self, urgent: bool = False) -> None:
        """Serve writers in turn. Unless `urgent`, wait for room that is worth a frame."""
        if not self._queue or not self._store.started or self._stopped:
            return
        room = self._store.room() - self._reserved
        # In a crowd, scraps of room would each wake another process. More comes of what is out.
        urgent = urgent and not (self._reserved and len(self._queue) > 1)
        while self._queue and room > 0:
            account = next(iter(self._queue))
            if not urgent and room < min(account.wanted, self._store.policy.capacity // 4):
                return
            count = min(account.wanted, room)
            room -= count
            self._reserved += count
            account.wanted -= count
            account.credit += count
            if not account.reserved:
                account.active_at = time.monotonic()
            account.reserved += count
            del self._queue[account]
            self._enqueue(account)
            account.send(wire.frame(wire.Kind.GRANT, count, account.releases))

    def stop(self) -> None:
        self._stopped = True

    def _enqueue(self, account: Account) -> None:
        if account.wanted:
            self._queue.setdefault(account)

    def _set_aside(self, account: Account) -> None:
        self._unreserve(account, account.reserved)
        self._queue.pop(account, None)

    def _unreserve(self, account: Account, count: int) -> None:
        account.reserved -= count
        self._reserved -= count
