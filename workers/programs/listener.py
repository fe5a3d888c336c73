"""The socket at which a program's ranks reach their task. Others get nothing from it."""

import hmac
import secrets
import selectors
import socket
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum

from ranktide.streams.protocol import wire

MOST_UNPROVED = 128
_MOST_PAYLOAD_BYTES = 4096


class Kind(IntEnum):
    """streams/PROTOCOL.md specifies these."""

    CLAIM = 201
    WAITING = 202
    FAILED = 203
    CLOSED = 204
    TERMS = 301


class Caller:
    """One connection. It does the stream handshake, with the task in the reader's role."""

    def __init__(self, connection: socket.socket, secret: bytes) -> None:
        self.connection = connection
        self.proved = False
        self._secret = secret
        self._expected = b""
        self._inbox = bytearray()

    def send(self, kind: int, payload: bytes = b"") -> None:
        with suppress(OSError):  # the next read finds that it has gone
            self.connection.sendall(wire.HEADER.pack(kind, len(payload), 0, 0) + payload)

    def receive(self) -> list[tuple[int, int, int, bytes]]:
        """The kind, numbers and payload of each frame that is now whole, or an OSError."""
        if not (data := self.connection.recv(1 << 16)):
            raise ConnectionResetError
        self._inbox += data
        frames = []
        while self._is_proved() and len(self._inbox) >= wire.HEADER.size:
            kind, length, a, b = wire.HEADER.unpack_from(self._inbox)
            if length > _MOST_PAYLOAD_BYTES:
                raise ConnectionAbortedError
            if not (frame := self._take(wire.HEADER.size + length)):
                break
            frames.append((kind, a, b, frame[wire.HEADER.size :]))
        return frames

    def _is_proved(self) -> bool:
        if not self._expected and (greeting := self._take(wire.GREETING.size)):
            magic, version, theirs = wire.GREETING.unpack(greeting)
            if (magic, version) != (wire.MAGIC, wire.VERSION):
                raise ConnectionAbortedError
            ours = secrets.token_bytes(wire.NONCE_BYTES)
            self.connection.sendall(ours + wire.proof(self._secret, b"reader", theirs, ours))
            self._expected = wire.proof(self._secret, b"writer", theirs, ours)
        if self._expected and not self.proved and (proof := self._take(wire.PROOF_BYTES)):
            if not hmac.compare_digest(proof, self._expected):
                raise ConnectionAbortedError
            self.proved = True
        return self.proved

    def _take(self, size: int) -> bytes:
        if len(self._inbox) < size:
            return b""
        taken = bytes(self._inbox[:size])
        del self._inbox[:size]
        return taken


class ProgramListener:
    def __init__(
        self,
        host: str,
        on_frame: Callable[[Caller, int, int, int, bytes], None],
        on_hang_up: Callable[[Caller], None],
    ) -> None:
        self.secret = secrets.token_bytes(wire.SECRET_BYTES)
        self._on_frame, self._on_hang_up = on_frame, on_hang_up
        self._callers: dict[socket.socket, Caller] = {}
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=4096)
        self._listener.setblocking(False)
        self.address = wire.Address(host, self._listener.getsockname()[1], "")
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)

    def wake_on(self, fd: int) -> None:
        self._selector.register(fd, selectors.EVENT_READ)

    def serve(self, timeout_s: float | None) -> None:
        for key, _ in self._selector.select(timeout_s):
            if key.fileobj is self._listener:
                self._accept()
            elif key.data and key.fileobj in self._callers:
                self._hear(key.data)

    def hang_up(self, caller: Caller) -> None:
        if self._callers.pop(caller.connection, None):
            self._selector.unregister(caller.connection)
            caller.connection.close()

    def close(self) -> None:
        for caller in list(self._callers.values()):
            self.hang_up(caller)
        self._selector.close()
        self._listener.close()

    def _accept(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            connection = self._listener.accept()[0]
            connection.settimeout(10)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            unproved = [caller for caller in self._callers.values() if not caller.proved]
            if len(unproved) >= MOST_UNPROVED:
                self.hang_up(unproved[0])
            caller = self._callers[connection] = Caller(connection, self.secret)
            self._selector.register(connection, selectors.EVENT_READ, caller)

    def _hear(self, caller: Caller) -> None:
        try:
            frames = caller.receive()
        except OSError:
            self.hang_up(caller)
            self._on_hang_up(caller)
            return
        for frame in frames:
            self._on_frame(caller, *frame)
