"""The listener behind every socket that Ranktide opens to its own processes, and its client."""

import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from .handshake import CHALLENGE_BYTES, GREETING, PROOF_BYTES, ClientHandshake, ServerHandshake

MOST_PENDING = 128
"""How many clients may be in the handshake at once. One more displaces the oldest."""
HANDSHAKE_LIMIT_S = 10.0
STARVED_AFTER_S = 5.0
# Clients that displaced each other at once would never get through the handshake.
_DISPLACE_AFTER_S = 1.0
_TICK_S = 1.0
_RETRY_S = 0.02
_ACCEPTS_PER_TURN = 16


@dataclass
class _Pending:
    sock: socket.socket
    accepted_at: float
    received: bytes = b""
    handshake: ServerHandshake | None = None


class Listener:
    """Accepts connections, and hands over those whose client proves the secret. It never blocks.

    Call `serve` when `fileno()` is readable, and otherwise after `timeout_s`. While the process has
    no descriptor to spare, new clients wait in the kernel's backlog.
    """

    def __init__(
        self,
        sockets: Sequence[socket.socket],
        secret: bytes,
        *,
        label_bytes: int = 0,
        most_pending: int | None = None,
        admits: Callable[[socket.socket], bool] = lambda sock: True,
    ) -> None:
        """`sockets` are bound. Each client follows its proof with a label of `label_bytes`."""
        self._secret, self._label_bytes, self._admits = secret, label_bytes, admits
        self._most_pending = most_pending or MOST_PENDING
        self._listening = {sock.fileno(): sock for sock in sockets}
        self._pending: dict[int, _Pending] = {}  # the oldest first
        self._paused: list[socket.socket] = []
        self._clock = self._accepting_at = 0.0
        self._served_at = time.monotonic()
        self.timeout_s = _TICK_S
        self._poller = select.epoll()
        for sock in sockets:
            sock.listen(socket.SOMAXCONN)
            sock.setblocking(False)
            self._poller.register(sock, select.EPOLLIN)

    @property
    def starved(self) -> bool:
        """Whether clients have waited for a free descriptor so long that none may ever come."""
        return self._clock - self._accepting_at > STARVED_AFTER_S

    def fileno(self) -> int:
        return self._poller.fileno()

    def serve(self) -> list[tuple[socket.socket, bytes]]:
        """Return the connections that are now authenticated, non-blocking and with their labels."""
        # A long gap is this process's own suspension or want of the GIL, and no client's fault.
        now = time.monotonic()
        self._clock += min(now - self._served_at, 2 * _TICK_S)
        self._served_at = now
        while self._paused:
            self._poller.modify(self._paused.pop(), select.EPOLLIN)
        authenticated = []
        for descriptor, _ in self._poller.poll(0):
            if listening := self._listening.get(descriptor):
                self._accept(listening)
            elif (client := self._pending.get(descriptor)) and self._advance(client):
                authenticated.append((self._forget(client), client.received[PROOF_BYTES:]))
        while self._drop_oldest(older_than_s=HANDSHAKE_LIMIT_S):
            pass
        if not self._paused:
            self._accepting_at = self._clock
        self.timeout_s = _RETRY_S if self._paused else _TICK_S
        return authenticated

    def serve_in_threads(self, name: str, handle: Callable[[socket.socket], None]) -> None:
        """Call `handle` on a new thread for each client, for as long as the process lives."""

        def run() -> None:
            while True:
                self._poller.poll(self.timeout_s)
                for sock, _ in self.serve():
                    try:
                        threading.Thread(target=handle, args=[sock], daemon=True).start()
                    except RuntimeError:  # no more threads are allowed for now
                        hang_up(sock)

        threading.Thread(target=run, name=name, daemon=True).start()

    def close(self) -> None:
        for sock in [*self._listening.values(), *(c.sock for c in self._pending.values())]:
            hang_up(sock)
        self._poller.close()

    def _accept(self, listening: socket.socket) -> None:
        for accepted in range(_ACCEPTS_PER_TURN):
            try:
                sock = listening.accept()[0]
            except (BlockingIOError, ConnectionError):
                return
            except OSError:
                # EMFILE and its kin come even with nobody waiting, which the first try rules out.
                if not accepted and not self._drop_oldest(older_than_s=_DISPLACE_AFTER_S):
                    self._poller.modify(listening, 0)  # it stays readable, and the owner would spin
                    self._paused.append(listening)
                return
            self._accepting_at = self._clock
            if not self._admits(sock):
                hang_up(sock)
                continue
            sock.setblocking(False)
            self._poller.register(sock, select.EPOLLIN)
            self._pending[sock.fileno()] = _Pending(sock, self._clock)
            if len(self._pending) > self._most_pending:
                self._drop_oldest(older_than_s=0)

    def _advance(self, client: _Pending) -> bool:
        """Read no further than the handshake goes, and return whether it has succeeded."""
        wanted = PROOF_BYTES + self._label_bytes if client.handshake else GREETING.size
        try:
            if not (data := client.sock.recv(wanted - len(client.received))):
                raise ConnectionResetError
            client.received += data
            if len(client.received) < wanted:
                return False
            if client.handshake:
                client.handshake.check(client.received[:PROOF_BYTES])
                return True
            client.handshake, client.received = ServerHandshake(self._secret, client.received), b""
            client.sock.sendall(client.handshake.challenge, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            pass
        except OSError:
            hang_up(self._forget(client))
        return False

    def _drop_oldest(self, older_than_s: float) -> bool:
        oldest = next(iter(self._pending.values()), None)
        if oldest is None or self._clock - oldest.accepted_at < older_than_s:
            return False
        hang_up(self._forget(oldest))
        return True

    def _forget(self, client: _Pending) -> socket.socket:
        del self._pending[client.sock.fileno()]
        self._poller.unregister(client.sock)
        return client.sock


def bind_tcp(host: str) -> socket.socket:
    """A socket for a `Listener`, at a port that the kernel chooses."""
    sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        sock.bind((host, 0))
    except OSError:
        sock.close()
        raise
    return sock


def hang_up(sock: socket.socket) -> None:
    # Without a shutdown, a process that a task has forked would keep the connection open.
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
    sock.close()


def authenticate(sock: socket.socket, secret: bytes, label: bytes = b"") -> None:
    """Do the client's side of the handshake, on a blocking socket to a `Listener`."""
    handshake = ClientHandshake(secret)
    sock.sendall(handshake.greeting)
    sock.sendall(handshake.proof(receive(sock, CHALLENGE_BYTES)) + label)


def receive(sock: socket.socket, size: int) -> bytes:
    data = bytearray(size)
    receive_into(sock, memoryview(data))
    return bytes(data)


def receive_into(sock: socket.socket, buffer: memoryview) -> None:
    while buffer:
        if not (count := sock.recv_into(buffer)):
            raise ConnectionError("the connection was closed")
        buffer = buffer[count:]
