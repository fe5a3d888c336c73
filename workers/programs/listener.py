"""The socket at which a program's ranks reach their task."""

import secrets
import selectors
import socket
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum

from ranktide.common.net.sockets import Listener, bind_tcp
from ranktide.streams.errors import StreamError
from ranktide.streams.protocol import wire

_MOST_PAYLOAD_BYTES = 4096
_SEND_LIMIT_S = 10


class Kind(IntEnum):
    """streams/PROTOCOL.md specifies these."""

    CLAIM = 201
    WAITING = 202
    FAILED = 203
    CLOSED = 204
    TERMS = 301


class ProgramConnection:
    """The task's end of the connection to one of the program's ranks."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._inbox = bytearray()
        sock.settimeout(_SEND_LIMIT_S)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, kind: int, payload: bytes = b"") -> None:
        with suppress(OSError):  # the next read finds that the rank has gone
            self.socket.sendall(wire.frame(kind, payload=payload))

    def receive(self) -> list[tuple[int, int, int, bytes]]:
        """Return the kind, numbers and payload of each frame that is now whole."""
        if not (data := self.socket.recv(1 << 16)):
            raise ConnectionResetError
        self._inbox += data
        frames = []
        while len(self._inbox) >= wire.HEADER.size:
            kind, length, a, b = wire.HEADER.unpack_from(self._inbox)
            if length > _MOST_PAYLOAD_BYTES:
                raise ConnectionAbortedError
            if len(self._inbox) < (end := wire.HEADER.size + length):
                break
            frames.append((kind, a, b, bytes(self._inbox[wire.HEADER.size : end])))
            del self._inbox[:end]
        return frames


class ProgramListener:
    def __init__(
        self,
        host: str,
        on_frame: Callable[[ProgramConnection, int, int, int, bytes], None],
        on_hang_up: Callable[[ProgramConnection], None],
    ) -> None:
        self.secret = secrets.token_bytes(wire.SECRET_BYTES)
        self._on_frame, self._on_hang_up = on_frame, on_hang_up
        self._connections: set[ProgramConnection] = set()
        sock = bind_tcp(host)
        self.address = wire.Address(host, sock.getsockname()[1], "")
        self._listener = Listener([sock], self.secret)
        self._selector = selectors.DefaultSelector()
        self.wake_on(self._listener.fileno())

    def wake_on(self, fd: int) -> None:
        """Have `serve` return when `fd` is readable."""
        self._selector.register(fd, selectors.EVENT_READ)

    def serve(self, timeout_s: float) -> None:
        for key, _ in self._selector.select(min(timeout_s, self._listener.timeout_s)):
            if key.data in self._connections:
                self._read(key.data)
        for sock, _ in self._listener.serve():
            self._connections.add(connection := ProgramConnection(sock))
            self._selector.register(sock, selectors.EVENT_READ, connection)
        if self._listener.starved:
            raise StreamError(
                f"The task ran out of file descriptors with {len(self._connections)} of its "
                "program's ranks connected. Raise the limit with `ulimit -n`."
            )

    def hang_up(self, connection: ProgramConnection) -> None:
        if connection in self._connections:
            self._connections.remove(connection)
            self._selector.unregister(connection.socket)
            connection.socket.close()

    def close(self) -> None:
        for connection in list(self._connections):
            self.hang_up(connection)
        self._selector.close()
        self._listener.close()

    def _read(self, connection: ProgramConnection) -> None:
        try:
            frames = connection.receive()
        except OSError:
            self.hang_up(connection)
            self._on_hang_up(connection)
            return
        for frame in frames:
            self._on_frame(connection, *frame)
