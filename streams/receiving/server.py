"""Listening on a reader rank and filling its store, from a thread while the task is busy."""

import math
import os
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import cast

from ranktide.common.sockets import Listener, bind_tcp

from ..errors import StreamError
from ..protocol import wire
from .connection import ReaderConnection, WriterId
from .credit import Credit
from .member_session import MemberSession
from .sample_buffer import SampleBuffer

_TICK_S = 0.025
# A task that was receiving this recently will be back at once, so the thread leaves it to it.
_TASK_RETURNS_S = 0.001
_STAND_BY_S = 0.005


class Receiver:
    def __init__(self, store: SampleBuffer, secret: bytes, bind: str) -> None:
        self._store = store
        self._credit = Credit(store)
        store.on_room = self._credit.grant
        store.on_settled = self._send_pasts
        self._inlets: dict[int, ReaderConnection] = {}
        # A party of several ranks stays until its member is done, for ranks that come late.
        self._parties: dict[int, MemberSession] = {}
        self._refusal: str | None = None
        self._receiving = threading.Lock()
        self._closed = threading.Event()
        self._task_left_at = self._next_tick = 0.0
        with ExitStack() as resources:
            remote = resources.enter_context(bind_tcp(bind))
            local = resources.enter_context(socket.socket(socket.AF_UNIX))
            name = f"ranktide-{secrets.token_hex(12)}"
            local.bind(f"\0{name}")
            self._poller = resources.enter_context(select.epoll())
            self._listener = resources.enter_context(closing(Listener([remote, local], secret)))
            self._poller.register(self._listener, select.EPOLLIN)
            self._stop = os.eventfd(0)
            resources.callback(os.close, self._stop)
            self.address = wire.Address(bind, remote.getsockname()[1], name)
            self._thread = threading.Thread(target=self._run, name="stream-receiver", daemon=True)
            self._thread.start()
            self._resources = resources.pop_all()

    def stop_granting(self) -> None:
        with self._store.lock:
            self._credit.stop()

    def refuse_all(self, reason: str) -> None:
        """Fail every writer, now and from now on."""
        with self._receiving, self._store.lock:
            self._refusal = reason
            for party in self._connected():
                self._dismiss(party, reason)

    def close(self) -> None:
        self.stop_granting()
        self._closed.set()
        os.eventfd_write(self._stop, 1)
        self._thread.join()
        with self._receiving, self._resources, self._store.lock:
            self._store.close()
            while self._inlets:
                self._drop(next(iter(self._inlets.values())))

    def wait(self, enough: Callable[[], bool], timeout_s: float) -> bool:
        """Receive on the caller's thread until `enough()`, which is called under the store's lock.

        A task that has run out has nothing better to do, and handing it each large sample from
        another thread would cost as much as receiving it.
        """
        self._task_left_at = math.inf
        try:
            with self._receiving:
                deadline = time.monotonic() + timeout_s
                with self._store.lock:
                    self._store.check()
                    self._credit.grant(urgent=timeout_s > 0)
                    if enough():
                        return True
                while True:
                    self._turn(timeout_s, enough)
                    with self._store.lock:
                        self._store.check()
                        if enough():
                            return True
                    if (timeout_s := deadline - time.monotonic()) <= 0:
                        return False
        finally:
            self._task_left_at = time.monotonic()

    def _run(self) -> None:
        activity = select.poll()
        activity.register(self._poller, select.POLLIN)
        activity.register(self._stop, select.POLLIN)
        while not self._closed.is_set() and not self._store.failure:
            if time.monotonic() - self._task_left_at < _TASK_RETURNS_S:
                self._closed.wait(_STAND_BY_S)
            else:
                activity.poll(_TICK_S * 1000)
                with self._receiving:
                    self._turn(0, lambda: False)

    def _turn(self, timeout_s: float, enough: Callable[[], bool]) -> None:
        try:
            # Whoever has spoken by now is heard below, however long the wait for the GIL.
            now = time.monotonic()
            for descriptor, events in self._poller.poll(min(timeout_s, self._listener.timeout_s)):
                if inlet := self._inlets.get(descriptor):
                    self._attend(inlet, events, enough)
                elif descriptor == self._listener.fileno():
                    self._accept()
            if now >= self._next_tick:
                self._next_tick = now + _TICK_S
                self._accept()
                with self._store.lock:
                    self._tick(now)
        except BaseException as error:
            # Even an interrupt is final, as it may have come between a read and its bookkeeping.
            self._store.failure = error
            if not isinstance(error, OSError | MemoryError):
                raise

    def _attend(self, inlet: ReaderConnection, events: int, enough: Callable[[], bool]) -> None:
        if events & select.EPOLLOUT:
            with self._store.lock:
                inlet.send()
        if not inlet.receive(enough):
            with self._store.lock:
                self._drop(inlet)

    def _accept(self) -> None:
        for connection, _ in self._listener.serve():
            wire.tune(connection)
            self._poller.register(connection, select.EPOLLIN)
            inlet = ReaderConnection(
                connection, self._poller, self._store, self._credit, self._party_of
            )
            # The task goes through the inlets when it begins to read.
            with self._store.lock:
                self._inlets[connection.fileno()] = inlet
        if self._listener.starved:
            raise OSError(
                f"it ran out of file descriptors with {len(self._inlets)} writers connected; "
                "raise the limit with `ulimit -n`."
            )

    def _party_of(self, caller: WriterId) -> MemberSession:
        """The caller's party. A new turn fences off the one before."""
        member, attempt, turn = caller.member, caller.attempt, caller.turn
        if self._refusal:
            raise StreamError(self._refusal)
        party = self._parties.get(member)
        if party is None or (party.entry.attempt, party.entry.turn) != (attempt, turn):
            entry = self._store.ledger.admit(member, attempt, turn)
            if entry is None:
                raise StreamError(f"Attempt {attempt} of member {member} has been superseded.")
            if party:
                self._dismiss(party, f"A later attempt of member {member} has superseded this one.")
            party = MemberSession(self._store, self._credit, member, entry, caller.size)
            self._parties[member] = party
        return party

    def _dismiss(self, party: MemberSession, reason: str) -> None:
        party.failure = None
        for inlet in _inlets_of(party):
            inlet.refuse(reason)
            self._drop(inlet)
        party.failure = reason

    def _send_pasts(self) -> None:
        for inlet in self._inlets.values():
            if inlet.party:
                inlet.send(inlet.past())

    def _tick(self, now: float) -> None:
        for party in self._connected():
            party.tick(now)
            if party.failure:
                self._dismiss(party, party.failure)
        self._credit.grant(urgent=True)

    def _connected(self) -> set[MemberSession]:
        return {inlet.party for inlet in self._inlets.values() if inlet.party}

    def _drop(self, inlet: ReaderConnection) -> None:
        del self._inlets[inlet.connection.fileno()]
        inlet.close()
        self._credit.release(inlet.account)
        if party := inlet.party:
            party.leave(inlet.rank)
            if party.size == 1 or inlet.done:
                del self._parties[party.member]
            if party.failure:
                self._dismiss(party, party.failure)


def _inlets_of(party: MemberSession) -> list[ReaderConnection]:
    return cast("list[ReaderConnection]", list(party.seats.values()))
