"""How a rank asks an agent for checkpoint memory: the handshake, one request, and its answer."""

import socket

import msgspec

from ranktide.common.net.sockets import receive

from ..ipc.framing import LENGTH

PURPOSE = "checkpoint memory"
MOST_MESSAGE_BYTES = 64 << 20
SILENCE_LIMIT_S = 15.0


class MemoryRequest(msgspec.Struct, array_like=True):
    """Answered by the bytes of each range, each after its length, and then by a listing."""

    folder: str
    ranges: list[tuple[str, int, int]] = []  # file, position and length
    remove: list[str] = []


def receive_length(sock: socket.socket, most: int) -> int:
    length: int = LENGTH.unpack(receive(sock, LENGTH.size))[0]
    if length > most:
        raise ConnectionError(f"{length:,} bytes were announced, and at most {most:,} are allowed")
    return length


def receive_message(sock: socket.socket) -> bytes:
    return receive(sock, receive_length(sock, MOST_MESSAGE_BYTES))
