"""Another node's checkpoint memory, as its agent serves it to a rank."""

import hmac
import secrets
import socket
from collections.abc import Sequence

import msgspec

from ranktide.checkpoints.memory.remote import Range

from . import wire


class AgentHolder:
    def __init__(self, node: str, address: tuple[str, int], secret: bytes) -> None:
        self._node, self._address, self._secret = node, address, secret

    def files(self, folder: str) -> dict[str, int]:
        return self._ask(wire.Request(folder))

    def read(self, folder: str, ranges: Sequence[Range]) -> None:
        asked = [(file, position, len(out)) for file, position, out in ranges]
        self._ask(wire.Request(folder, asked), [out.data for _, _, out in ranges])

    def remove(self, folder: str, files: Sequence[str]) -> None:
        self._ask(wire.Request(folder, remove=list(files)))

    def _ask(self, request: wire.Request, buffers: Sequence[memoryview] = ()) -> dict[str, int]:
        try:
            with socket.create_connection(self._address, wire.SILENCE_LIMIT_S) as sock:
                self._greet(sock)
                wire.send_message(sock, request)
                for buffer in buffers:
                    wire.receive_into(sock, buffer[: wire.receive_length(sock, len(buffer))])
                return msgspec.msgpack.decode(wire.receive_message(sock), type=dict[str, int])
        except (OSError, msgspec.DecodeError) as error:
            raise OSError(f"the agent on {self._node} did not give its memory: {error}") from error

    def _greet(self, sock: socket.socket) -> None:
        own = secrets.token_bytes(wire.NONCE_BYTES)
        nonces = wire.receive(sock, wire.NONCE_BYTES) + own
        sock.sendall(own + wire.proof(self._secret, b"rank", nonces))
        theirs = wire.receive(sock, wire.PROOF_BYTES)
        if not hmac.compare_digest(theirs, wire.proof(self._secret, b"agent", nonces)):
            raise ConnectionError("what listens there does not know the run's secret")
