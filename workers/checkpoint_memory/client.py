"""Another node's checkpoint memory, as its agent serves it to a rank."""

import socket
from collections.abc import Sequence

import msgspec

from ranktide.checkpoints.memory.remote import Range
from ranktide.common.net.handshake import secret_for
from ranktide.common.net.sockets import authenticate, receive_into

from ..ipc.framing import frame
from . import wire


class AgentHolder:
    def __init__(self, node: str, address: tuple[str, int], secret: bytes) -> None:
        self._node, self._address = node, address
        self._secret = secret_for(wire.PURPOSE, secret)

    def files(self, folder: str) -> dict[str, int]:
        return self._ask(wire.MemoryRequest(folder))

    def read(self, folder: str, ranges: Sequence[Range]) -> None:
        asked = [(file, position, len(out)) for file, position, out in ranges]
        self._ask(wire.MemoryRequest(folder, asked), [out.data for _, _, out in ranges])

    def remove(self, folder: str, files: Sequence[str]) -> None:
        self._ask(wire.MemoryRequest(folder, remove=list(files)))

    def _ask(
        self, request: wire.MemoryRequest, buffers: Sequence[memoryview] = ()
    ) -> dict[str, int]:
        try:
            with socket.create_connection(self._address, wire.SILENCE_LIMIT_S) as sock:
                authenticate(sock, self._secret)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sock.sendall(frame(request))
                for buffer in buffers:
                    receive_into(sock, buffer[: wire.receive_length(sock, len(buffer))])
                return msgspec.msgpack.decode(wire.receive_message(sock), type=dict[str, int])
        except (OSError, msgspec.DecodeError) as error:
            raise OSError(f"the agent on {self._node} did not give its memory: {error}") from error
