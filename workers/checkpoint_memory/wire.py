"""How a rank asks an agent for checkpoint memory.

Each side sends a nonce and proves that it knows the run's secret, the asker first. One request
follows, and its answer.
"""

import hmac
import socket
import struct

import msgspec

NONCE_BYTES = 16
PROOF_BYTES = 32
LENGTH = struct.Struct("<Q")
MOST_MESSAGE_BYTES = 64 << 20
SILENCE_LIMIT_S = 15.0


class Request(msgspec.Struct, array_like=True):
    """Answered by the bytes of each range, each after its length, and then by a listing."""

    folder: str
    ranges: list[tuple[str, int, int]] = []  # file, position and length
    remove: list[str] = []


def proof(secret: bytes, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret, b"ranktide chunks " + role + nonces, "sha256")


def receive_into(sock: socket.socket, buffer: memoryview) -> None:
    while buffer:
        if not (count := sock.recv_into(buffer)):
            raise ConnectionError("the connection was closed")
        buffer = buffer[count:]


def receive(sock: socket.socket, size: int) -> bytes:
    data = bytearray(size)
    receive_into(sock, memoryview(data))
    return bytes(data)


def receive_length(sock: socket.socket, most: int) -> int:
    length: int = LENGTH.unpack(receive(sock, LENGTH.size))[0]
    if length > most:
        raise ConnectionError(f"{length:,} bytes were announced, and at most {most:,} are allowed")
    return length


def send_message(sock: socket.socket, message: object) -> None:
    data = msgspec.msgpack.encode(message)
    sock.sendall(LENGTH.pack(len(data)) + data)


def receive_message(sock: socket.socket) -> bytes:
    return receive(sock, receive_length(sock, MOST_MESSAGE_BYTES))
