"""Length-prefixed messages on the Unix socket between an agent and a rank."""

import hashlib
import struct

import msgspec

_LENGTH = struct.Struct("<I")
_encode = msgspec.msgpack.Encoder().encode

GREETING = struct.Struct("<32sQ")
"""A rank's first bytes: `rank_token`, and its gang."""


def agent_address(marker: str) -> str:
    """In Linux's abstract namespace: it has no path to be too long, and leaves no file."""
    return f"\0ranktide-{marker}"


def rank_token(secret: bytes) -> bytes:
    return hashlib.sha256(b"rank" + secret).digest()


def frame(message: object) -> bytes:
    body = _encode(message)
    return _LENGTH.pack(len(body)) + body


class Unframer:
    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes) -> list[bytearray]:
        """Take the bytes that arrived, and return the messages that they complete."""
        pending = self._pending
        pending += data
        bodies = []
        start, size = 0, len(pending)
        while start + 4 <= size:
            end = start + 4 + _LENGTH.unpack_from(pending, start)[0]
            if end > size:
                break
            bodies.append(pending[start + 4 : end])
            start = end
        del pending[:start]
        return bodies
