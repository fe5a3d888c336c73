"""How two ends of a connection prove to each other that they hold one secret. It does no I/O.

The client sends a greeting, the server a challenge, and the client its proof. C programs speak this
too, so the bytes are fixed: streams/PROTOCOL.md specifies them.
"""

import hmac
import os
import struct

MAGIC = b"RTSTREAM"
VERSION = 1
NONCE_BYTES = 16
PROOF_BYTES = 32
GREETING = struct.Struct(f"<8sI{NONCE_BYTES}s")
"""Magic, version and the client's nonce."""
CHALLENGE_BYTES = NONCE_BYTES + PROOF_BYTES
"""The server's nonce, and its proof."""
_CLIENT, _SERVER = b"writer", b"reader"


class HandshakeError(ConnectionError):
    """The other end speaks another protocol, or lacks the secret."""


def secret_for(purpose: str, secret: bytes) -> bytes:
    """Derive a secret, so that a proof which one listener accepts is worthless at another."""
    return hmac.digest(secret, f"ranktide {purpose}".encode(), "sha256")


class ClientHandshake:
    def __init__(self, secret: bytes) -> None:
        self._secret, self._nonce = secret, os.urandom(NONCE_BYTES)
        self.greeting = GREETING.pack(MAGIC, VERSION, self._nonce)

    def proof(self, challenge: bytes) -> bytes:
        """Check the server's challenge, and return the answer to it."""
        nonces = self._nonce + challenge[:NONCE_BYTES]
        if not hmac.compare_digest(challenge[NONCE_BYTES:], _proof(self._secret, _SERVER, nonces)):
            raise HandshakeError("what listens there does not know the run's secret")
        return _proof(self._secret, _CLIENT, nonces)


class ServerHandshake:
    def __init__(self, secret: bytes, greeting: bytes) -> None:
        magic, version, client_nonce = GREETING.unpack(greeting)
        if (magic, version) != (MAGIC, VERSION):
            raise HandshakeError("the client speaks another protocol")
        nonce = os.urandom(NONCE_BYTES)
        self.challenge = nonce + _proof(secret, _SERVER, client_nonce + nonce)
        self._expected = _proof(secret, _CLIENT, client_nonce + nonce)

    def check(self, proof: bytes) -> None:
        if not hmac.compare_digest(proof, self._expected):
            raise HandshakeError("the client does not know the secret")


def _proof(secret: bytes, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret, role + nonces, "sha256")
