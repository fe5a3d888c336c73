"""Listening on a reader rank and filling its store, from a thread while the task is busy."""

import errno
import math
import os
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import cast

from ..errors import StreamError
from ..protocol import wire
from .connection import ReaderConnection, WriterId
from .credit import Credit
from .member_session import MemberSession
from .sample_buffer import SampleBuffer

#: Connections that have not proved the secret: how many are kept, and for how long.
MAX_STRANGERS = 128
STRANGER_PATIENCE_S = 10.0

_TICK_S = 0.025
_HANDSHAKE_S = 1.0
# A task that was receiving this recently will be back at once, so the thread leaves it to it.
_TASK_RETURNS_S = 0.001
_STAND_BY_S = 0.005
_ACCEPTS_PER_TURN = 16


class Receiver:
    def __init__(self, store: SampleBuffer, secret: bytes, bind: str) -> None:
        self._store = store
        self._secret = secret
        self._credit = Credit(store)
        store.on_room = self._credit.grant
        store.on_settled = self._send_pasts
        self._inlets: dict[int, ReaderConnection] = {}
        self._strangers: dict[ReaderConnection, None] = {}
        # A party of several ranks stays until its member is done, for ranks that come late.
        self._parties: dict[int, MemberSession] = {}
        self._refusal: str | None = None
        self._receiving = threading.Lock()
        self._closed = threading.Event()
        self._task_left_at = self._next_tick = 0.0
        with ExitStack() as resources:
            family = socket.AF_INET6 if ":" in bind else socket.AF_INET
            remote = resources.enter_context(socket.socket(family))
            remote.bind((bind, 0))
            local = resources.enter_context(socket.socket(socket.AF_UNIX))
            name = f"ranktide-{secrets.token_hex(12)}"
            local.bind(f"\0{name}")
            self._poller = resources.enter_context(select.epoll())
            self._listeners = {listener.fileno(): listener for listener in (remote, local)}
            for listener in self._listeners.values():
                listener.listen(socket.SOMAXCONN)
                listener.setblocking(False)
                self._poller.register(listener, select.EPOLLIN)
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
            for listener in self._listeners.values():
                listener.shutdown(socket.SHUT_RDWR)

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
            for descriptor, events in self._poller.poll(timeout_s):
                if inlet := self._inlets.get(descriptor):
                    self._attend(inlet, events, enough)
                elif listener := self._listeners.get(descriptor):
                    self._accept(listener)
            if now >= self._next_tick:
                self._next_tick = now + _TICK_S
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
        elif inlet.trusted:
            self._strangers.pop(inlet, None)

    def _accept(self, listener: socket.socket) -> None:
        for accepted in range(_ACCEPTS_PER_TURN):
            try:
                connection, _ = listener.accept()
            except OSError as error:
                # These come even with nobody waiting, which only the first try rules out.
                if error.errno in (errno.EMFILE, errno.ENFILE) and not accepted:
                    self._free_a_descriptor()
                return
            connection.setblocking(False)
            wire.tune(connection)
            self._poller.register(connection, select.EPOLLIN)
            inlet = ReaderConnection(
                connection, self._poller, self._store, self._credit, self._secret, self._party_of
            )
            # The task goes through the inlets when it begins to read.
            with self._store.lock:
                self._inlets[connection.fileno()] = inlet
            self._strangers[inlet] = None
            if len(self._strangers) > MAX_STRANGERS:
                self._drop_oldest_stranger()

    def _free_a_descriptor(self) -> None:
        if not self._strangers:
            raise OSError(
                f"it ran out of file descriptors with {len(self._inlets)} writers connected; "
                "raise the limit with `ulimit -n`."
            )
        # Writers that took each other's place at once would never get through the handshake.
        if time.monotonic() - next(iter(self._strangers)).accepted_at > _HANDSHAKE_S:
            self._drop_oldest_stranger()
        else:
            time.sleep(0.001)

    def _drop_oldest_stranger(self) -> None:
        # If it was a slow writer, it dials again.
        with self._store.lock:
            self._drop(next(iter(self._strangers)))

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
        for inlet in list(self._strangers):
            if now - inlet.accepted_at > STRANGER_PATIENCE_S:
                self._drop(inlet)
        for party in self._connected():
            party.tick(now)
            if party.failure:
                self._dismiss(party, party.failure)
        self._credit.grant(urgent=True)

    def _connected(self) -> set[MemberSession]:
        return {inlet.party for inlet in self._inlets.values() if inlet.party}

    def _drop(self, inlet: ReaderConnection) -> None:
        del self._inlets[inlet.connection.fileno()]
        self._strangers.pop(inlet, None)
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
