"""The messages between an agent and a rank: each is msgpack, after its length."""

import struct

import msgspec

LENGTH = struct.Struct("<Q")
_encode = msgspec.msgpack.Encoder().encode


def frame(message: object) -> bytes:
    body = _encode(message)
    return LENGTH.pack(len(body)) + body


class Unframer:
    """Splits a stream of bytes into the messages that `frame` made."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes) -> list[bytearray]:
        """Take the bytes that arrived, and return the messages that they complete."""
        pending = self._pending
        pending += data
        bodies = []
        start, size = 0, len(pending)
        while start + 8 <= size:
            end = start + 8 + LENGTH.unpack_from(pending, start)[0]
            if end > size:
                break
            bodies.append(pending[start + 8 : end])
            start = end
        del pending[:start]
        return bodies
