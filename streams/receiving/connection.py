"""A reader rank's side of one authenticated connection."""

import select
import socket
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import NamedTuple, TypeAlias, TypeVar

from ranktide.common.sockets import hang_up

from ..errors import StreamError
from ..protocol import wire
from ..protocol.block_layout import MAX_TABLE_BYTES, BlockLayout
from ..protocol.wire import Kind
from ..schema import MAX_ENCODED_BYTES
from .credit import Account, Credit
from .member_session import Arrival, MemberSession
from .restored_ledger import RestoredMember
from .sample_buffer import SampleBuffer

T = TypeVar("T")
#: Yields each buffer that it wants filled from the connection.
Dialogue: TypeAlias = Generator[memoryview, None, T]

_READS_PER_TURN = 32
# Enough to share the cost of a turn among a few samples, and little enough to stay in the cache.
_LEAST_BYTES_PER_TURN = 512 << 10
_MAX_NUMBER = 1 << 62
_MAX_OPENING_BYTES = wire.OPENING.size + MAX_ENCODED_BYTES + MAX_TABLE_BYTES


class WriterId(NamedTuple):
    """Who opens a connection."""

    member: int
    attempt: int
    turn: int
    rank: int
    size: int


class ReaderConnection:
    """Hold the store's lock for every call but `receive`, which takes it between reads."""

    def __init__(
        self,
        connection: socket.socket,
        poller: select.epoll,
        store: SampleBuffer,
        credit: Credit,
        party_of: Callable[[WriterId], MemberSession],
    ) -> None:
        self.connection = connection
        self.account = Account(self.send)
        self.party: MemberSession | None = None
        self.rank = 0
        #: Whether the writer has said that the member is done.
        self.done = False
        self._poller = poller
        self._store = store
        self._credit = credit
        self._party_of = party_of
        self._unsent = b""
        self._dialogue = self._converse()
        self._unfilled = next(self._dialogue)

    def receive(self, enough: Callable[[], bool]) -> bool:
        """Read what has come, or until `enough()`. False means that the connection is finished."""
        taken = 0
        for _ in range(_READS_PER_TURN):
            try:
                size = self.connection.recv_into(self._unfilled)
            except BlockingIOError:
                break
            except OSError:
                return False
            if not size:
                return False
            taken += size
            self.account.active_at = time.monotonic()
            if size < len(self._unfilled):
                self._unfilled = self._unfilled[size:]
                continue
            with self._store.lock:
                try:
                    self._unfilled = next(self._dialogue)
                except StopIteration:
                    return False
                except StreamError as error:
                    self.refuse(str(error))
                    if self.party:
                        self.party.failure = str(error)
                    return False
                if taken >= _LEAST_BYTES_PER_TURN and enough():
                    break
        return True

    def send(self, data: bytes = b"") -> None:
        """Send without blocking, and leave the rest for when the connection is writable."""
        was_behind = bool(self._unsent)
        self._unsent += data
        # A broken connection shows up as readable, and is dropped there.
        with suppress(OSError):
            self._unsent = self._unsent[self.connection.send(self._unsent, socket.MSG_NOSIGNAL) :]
        if was_behind != bool(self._unsent):
            writable = select.EPOLLOUT if self._unsent else 0
            self._poller.modify(self.connection, select.EPOLLIN | writable)

    def past(self) -> bytes:
        """The frame that tells the writer what the reader restored of its member."""
        assert self.party
        past = self.party.entry.past or RestoredMember()
        hashed, digest = (0, 0) if self.rank else (past.hashed, past.digest)
        return wire.frame(Kind.LEDGER, hashed, digest, past.finished.encode())

    def refuse(self, reason: str) -> None:
        self.send(wire.frame(Kind.REFUSE, payload=reason.encode()))

    def close(self) -> None:
        self._dialogue.close()
        self._poller.unregister(self.connection)
        hang_up(self.connection)

    def _converse(self) -> Dialogue[None]:
        kind, length, a, b = wire.HEADER.unpack((yield from _read(wire.HEADER.size)))
        if kind != Kind.OPEN:
            raise StreamError("The first frame is not a valid OPEN.")
        caller, layout = yield from _read_opening(length, a, b)
        party = self._party_of(caller)
        party.join(self, caller.rank, caller.size)
        self.party, self.rank = party, caller.rank
        if layout:
            party.describe(self.rank, layout)
        self.send(party.welcome(self.rank) + (self.past() if self._store.settled else b""))
        yield from self._serve(party, caller)

    def _serve(self, party: MemberSession, caller: WriterId) -> Dialogue[None]:
        header, rank = memoryview(bytearray(wire.HEADER.size)), caller.rank
        while True:
            yield header
            kind, length, a, b = wire.HEADER.unpack(header)
            if a > _MAX_NUMBER:
                raise StreamError(f"A frame of kind {kind} is malformed.")
            if kind == Kind.DATA:
                yield from self._take_in(party, length, first=a, digest=b)
            elif kind == Kind.BLOCK:
                yield from party.take_block(rank, a, length, digest=b)
            elif kind == Kind.OPEN:
                again, layout = yield from _read_opening(length, a, b)
                if again != caller:
                    raise StreamError("A second OPEN has other numbers than the first.")
                if layout:
                    party.describe(rank, layout)
                self.send(party.welcome(rank))
            elif length:
                raise StreamError(f"A frame of kind {kind} is malformed.")
            elif kind == Kind.ASK:
                party.ask(rank, a)
            elif kind == Kind.RELEASE:
                self._credit.release(self.account)
            elif kind == Kind.OFFER:
                party.offer(rank, a)
            elif kind == Kind.END:
                if not b and rank == 0:
                    self._store.ledger.complete(party.entry, a)
                party.end(rank, a)
            elif kind == Kind.DONE and rank == 0:
                self._store.ledger.done(party.member, a)
                self.done = True
                return
            else:
                raise StreamError(f"A frame of kind {kind} is not expected here.")

    def _take_in(
        self, party: MemberSession, length: int, first: int, digest: int
    ) -> Dialogue[None]:
        if self._store.schema is None:
            raise StreamError("Samples came before any description of their fields.")
        record_bytes = self._store.schema.record_bytes
        count, rest = divmod(length, record_bytes)
        if rest or not 1 <= count <= wire.samples_per_frame(record_bytes):
            raise StreamError(f"A frame of {length} bytes does not hold whole samples.")
        party.check_new(self.account, first, count)
        arrival = Arrival(self._store, count)
        try:
            yield arrival.octets.data
            arrival.enter(party.member, first)
        finally:
            arrival.abandon()
        party.entry.record(first, first + count, digest)
        self._credit.spend(self.account, count)


def _read_opening(
    length: int, member: int, attempt: int
) -> Dialogue[tuple[WriterId, BlockLayout | None]]:
    if not wire.OPENING.size <= length <= _MAX_OPENING_BYTES or member > _MAX_NUMBER:
        raise StreamError(f"An OPEN of {length} bytes for member {member} is malformed.")
    payload = yield from _read(length)
    turn, rank, size, schema_bytes = wire.OPENING.unpack_from(payload)
    if not rank < size <= wire.MAX_RANKS:
        raise StreamError(
            f"A writer has 1 to {wire.MAX_RANKS:,} ranks, counted from 0, so it cannot be rank "
            f"{rank} of {size}."
        )
    rest = payload[wire.OPENING.size :]
    if schema_bytes > len(rest):
        raise StreamError("The description of the fields is longer than its frame.")
    layout = BlockLayout.decode(rest[:schema_bytes], rest[schema_bytes:]) if rest else None
    return WriterId(member, attempt, turn, rank, size), layout


def _read(size: int) -> Dialogue[bytes]:
    buffer = bytearray(size)
    yield memoryview(buffer)
    return bytes(buffer)
