"""Which members a reader's checkpoint may have learnt from, and whether they are still the same."""

import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Container, Iterator, Sequence
from functools import reduce
from operator import xor
from typing import TYPE_CHECKING

import msgspec
from xxhash import xxh3_128_intdigest

from ranktide.orchestrator.resume.records import Fate

from .former_keys import possible_keys

if TYPE_CHECKING:
    from .state import Member, StreamState


class Token(msgspec.Struct, array_like=True):
    """Stored in checkpoints, so its fields never change."""

    bounds: list[int] = []  # the starts and stops of runs of member numbers
    digest: bytes = bytes(16)

    def covers(self, number: int) -> bool:
        return bisect_right(self.bounds, number) % 2 == 1


class Roster:
    """The members that have been sent to a reader in this start, or to a checkpoint's reader."""

    def __init__(self) -> None:
        self._token = Token()
        self._digest = 0
        self._this_start = secrets.token_bytes(16)

    def token(self) -> bytes:
        self._token.digest = self._digest.to_bytes(16)
        return msgspec.msgpack.encode(self._token)

    def add(self, member: "Member") -> None:
        number, bounds = member.number, self._token.bounds
        assert number is not None
        if not self._token.covers(number):
            stop = number + member.call.count
            low, high = bisect_left(bounds, number), bisect_right(bounds, stop)
            bounds[low:high] = [number] * (1 - low % 2) + [stop] * (1 - high % 2)
            self._digest ^= self._digest_of(member, member.call.key)

    def inquire(
        self, stream: "StreamState", tokens: list[bytes], claimed: Container[bytes]
    ) -> Iterator[str | None]:
        """Yields None while members are yet to be known. It ends by yielding "", or a reason.

        `claimed` has the keys of journal format 1 that some call has taken.
        """
        members = []
        for token in (msgspec.msgpack.decode(data, type=Token) for data in set(tokens)):
            covered = []
            for number, stop in zip(token.bounds[::2], token.bounds[1::2], strict=True):
                while number < stop:
                    while not _is_known(member := stream.member(number)) and stream.may_get(number):
                        yield None
                    if member is None or member.fate is Fate.DROPPED:
                        yield f"member {number} of the stream {stream.name!r} has been dropped"
                        return
                    covered.append(member)
                    number += member.call.count
            choices = possible_keys([member.call for member in covered], claimed)
            if token.digest not in (self._digest_of_all(covered, keys) for keys in choices):
                yield f"members of the stream {stream.name!r} have changed"
                return
            members += covered
        for member in members:
            self.add(member)
        yield ""

    def _digest_of_all(self, members: Sequence["Member"], keys: Sequence[bytes]) -> bytes:
        return reduce(xor, map(self._digest_of, members, keys), 0).to_bytes(16)

    def _digest_of(self, member: "Member", key: bytes) -> int:
        # What a member makes of another stream depends on more than its own key.
        upstream = self._this_start if member.call.plan.reads else b""
        return xxh3_128_intdigest(key + upstream, member.number or 0)


class FixedRoster(Roster):
    """For members that the reader's key stands for, so that no checkpoint can have had others."""

    def __init__(self, stop: int) -> None:
        super().__init__()
        self._token.bounds = [0, stop]

    def inquire(
        self, stream: "StreamState", tokens: list[bytes], claimed: Container[bytes]
    ) -> Iterator[str | None]:
        yield ""


def _is_known(member: "Member | None") -> bool:
    return member is not None and (member.call.keyed or member.fate is not None)
