"""The Unix socket at which ranks find their agent. Others get nothing from it."""

import hmac
import os
import selectors
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ..ipc.framing import GREETING, agent_address, rank_token

MOST_UNGREETED = 1024


def peer_credentials(sock: socket.socket) -> tuple[int, ...]:
    """Its process, user and group."""
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return struct.unpack("iII", credentials)


def peer_is_this_user(sock: socket.socket) -> bool:
    return peer_credentials(sock)[1] == os.geteuid()


class RankListener:
    def __init__(
        self,
        marker: str,
        secret: bytes,
        selector: selectors.BaseSelector,
        on_rank: Callable[[int, socket.socket], None],
    ) -> None:
        self._token = rank_token(secret)
        self._selector = selector
        self._on_rank = on_rank
        self._ungreeted: dict[socket.socket, None] = {}
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(agent_address(marker))
        self._listener.listen(1024)
        self._listener.setblocking(False)
        selector.register(self._listener, selectors.EVENT_READ, self._accept)

    def _accept(self, _: int) -> None:
        with suppress(BlockingIOError, ConnectionError):
            sock = self._listener.accept()[0]
            if not peer_is_this_user(sock):
                sock.close()
                return
            sock.setblocking(False)
            if len(self._ungreeted) >= MOST_UNGREETED:
                self._forget(next(iter(self._ungreeted))).close()
            self._ungreeted[sock] = None
            self._selector.register(sock, selectors.EVENT_READ, partial(self._greet, sock))

    def _greet(self, sock: socket.socket, _: int) -> None:
        if sock not in self._ungreeted:
            return
        self._forget(sock)
        # A rank sends its greeting in one call, so on a Unix socket it arrives whole.
        with suppress(OSError, struct.error):
            token, gang = GREETING.unpack(sock.recv(GREETING.size))
            if hmac.compare_digest(token, self._token):
                self._on_rank(gang, sock)
                return
        sock.close()

    def _forget(self, sock: socket.socket) -> socket.socket:
        del self._ungreeted[sock]
        self._selector.unregister(sock)
        return sock
