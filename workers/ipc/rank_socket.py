"""The Unix socket at which ranks, and the stubs that stand for them, reach their agent."""

import os
import selectors
import socket
import struct
from collections.abc import Callable

from ranktide.common.net.handshake import secret_for
from ranktide.common.net.sockets import Listener, authenticate

_NUMBER = struct.Struct("<Q")
_CREDENTIALS = struct.Struct("iII")
_MOST_PENDING = 1024  # all of a node's ranks connect at once, and none tries twice


class RankListener:
    """The agent's side. `on_client` is given each connection, and the number that it sent."""

    def __init__(
        self,
        marker: str,
        secret: bytes,
        selector: selectors.BaseSelector,
        on_client: Callable[[int, socket.socket], None],
    ) -> None:
        sock = socket.socket(socket.AF_UNIX)
        sock.bind(_address(marker))
        self._on_client = on_client
        self._listener = Listener(
            [sock],
            secret_for("ranks", secret),
            label_bytes=_NUMBER.size,
            most_pending=_MOST_PENDING,
            admits=_peer_is_this_user,
        )
        selector.register(self._listener, selectors.EVENT_READ, lambda events: self.serve())

    def serve(self) -> None:
        """The selector calls this. The agent does so too now and then, for the deadlines."""
        for sock, label in self._listener.serve():
            self._on_client(_NUMBER.unpack(label)[0], sock)


def connect_to_agent(sock: socket.socket, marker: str, secret: bytes, number: int) -> None:
    """`number` names a rank's gang, or a stub's standby process."""
    sock.connect(_address(marker))
    if not _peer_is_this_user(sock):
        raise PermissionError("Another user's process holds the address of this node's agent.")
    authenticate(sock, secret_for("ranks", secret), _NUMBER.pack(number))


def peer_credentials(sock: socket.socket) -> tuple[int, ...]:
    """The process, user and group at the other end."""
    return _CREDENTIALS.unpack(
        sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )


def _peer_is_this_user(sock: socket.socket) -> bool:
    return peer_credentials(sock)[1] == os.geteuid()


def _address(marker: str) -> str:
    """In Linux's abstract namespace, which has no path to be too long, and leaves no file."""
    return f"\0ranktide-{marker}"
