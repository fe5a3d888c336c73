"""An agent's door to its node's checkpoint memory, for gangs that have no rank there.

It has threads of its own, so that no transfer delays a heartbeat.
"""

import hmac
import os
import re
import secrets
import selectors
import socket
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ranktide.checkpoints.memory.housekeeping import folders_under

from . import wire

MOST_UNGREETED = 256
_GREETING_BYTES = wire.NONCE_BYTES + wire.PROOF_BYTES
_SLOT_FILE = re.compile(r"\d+-\d+-\d+\.(data|parity|manifest)")


@dataclass
class _Caller:
    nonce: bytes
    deadline: float
    greeting: bytes = b""


class MemoryServer:
    def __init__(self, host: str, secret: bytes, checkpoints: Path) -> None:
        """It serves the slots of checkpoint directories under `checkpoints`, and nothing else."""
        self._secret, self._checkpoints = secret, checkpoints
        self._ungreeted: dict[socket.socket, _Caller] = {}
        self._listener = socket.create_server((host, 0), backlog=1024)
        self._listener.setblocking(False)
        self.address: tuple[str, int] = self._listener.getsockname()
        self._selector = selectors.EpollSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        threading.Thread(target=self._admit, name="ranktide-chunks", daemon=True).start()

    def _admit(self) -> None:
        while True:
            for key, _ in self._selector.select(1 if self._ungreeted else None):
                if key.fileobj is self._listener:
                    self._accept()
                elif isinstance(sock := key.fileobj, socket.socket) and sock in self._ungreeted:
                    self._hear(sock)
            for sock, caller in list(self._ungreeted.items()):
                if len(self._ungreeted) > MOST_UNGREETED or time.monotonic() > caller.deadline:
                    self._forget(sock).close()

    def _accept(self) -> None:
        try:
            sock = self._listener.accept()[0]
        except OSError:
            time.sleep(0.01)  # out of descriptors, it would otherwise spin
            return
        caller = _Caller(
            secrets.token_bytes(wire.NONCE_BYTES), time.monotonic() + wire.SILENCE_LIMIT_S
        )
        sock.setblocking(False)
        self._ungreeted[sock] = caller
        self._selector.register(sock, selectors.EVENT_READ)
        with suppress(OSError):
            sock.send(caller.nonce)

    def _hear(self, sock: socket.socket) -> None:
        caller, data = self._ungreeted[sock], b""
        with suppress(OSError):
            data = sock.recv(_GREETING_BYTES - len(caller.greeting))
        caller.greeting += data
        if data and len(caller.greeting) < _GREETING_BYTES:
            return
        self._forget(sock)
        nonces = caller.nonce + caller.greeting[: wire.NONCE_BYTES]
        expected = wire.proof(self._secret, b"rank", nonces)
        if hmac.compare_digest(caller.greeting[wire.NONCE_BYTES :], expected):
            threading.Thread(target=self._serve, args=(sock, nonces), daemon=True).start()
        else:
            sock.close()

    def _forget(self, sock: socket.socket) -> socket.socket:
        del self._ungreeted[sock]
        self._selector.unregister(sock)
        return sock

    def _serve(self, sock: socket.socket, nonces: bytes) -> None:
        with sock, suppress(OSError, msgspec.DecodeError):
            sock.settimeout(wire.SILENCE_LIMIT_S)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.sendall(wire.proof(self._secret, b"agent", nonces))
            request = msgspec.msgpack.decode(wire.receive_message(sock), type=wire.Request)
            files = self._slot_files(request.folder)
            for name, position, length in request.ranges:
                _send_range(sock, files.get(name), position, length)
            for name in files.keys() & request.remove:
                files.pop(name).unlink(missing_ok=True)
            sizes = {}
            for name, path in files.items():
                with suppress(FileNotFoundError):
                    sizes[name] = path.stat().st_size
            wire.send_message(sock, sizes)

    def _slot_files(self, name: str) -> dict[str, Path]:
        """A request only ever chooses among these, so no name in it becomes a path."""
        return {
            path.name: path
            for folder in folders_under(self._checkpoints)
            if folder.name == name
            for path in folder.iterdir()
            if _SLOT_FILE.fullmatch(path.name)
        }


def _send_range(sock: socket.socket, path: Path | None, position: int, length: int) -> None:
    with ExitStack() as stack:
        file = None
        with suppress(FileNotFoundError):
            file = stack.enter_context(path.open("rb")) if path else None
        if file and 0 <= position < position + length <= os.fstat(file.fileno()).st_size:
            sock.sendall(wire.LENGTH.pack(length))
            if sock.sendfile(file, position, length) < length:
                raise ConnectionError(f"{path} has shrunk")
        else:
            sock.sendall(wire.LENGTH.pack(0))
