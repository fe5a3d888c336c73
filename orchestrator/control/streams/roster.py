"""Which members a reader's checkpoint may have learnt from, and whether they are still the same."""

from bisect import bisect_left, bisect_right
from collections.abc import Container, Iterator, Sequence
from functools import reduce
from operator import xor

import msgspec
from xxhash import xxh3_128_intdigest

from ranktide.orchestrator.keys.call_key import Format1Keys
from ranktide.orchestrator.resume.records import Fate
from ranktide.workers.protocol.stream_messages import RosterToken

from .members import Member, MemberSet, StreamCall


class Roster:
    """The members that have been sent to a reader in this start, or to a checkpoint's reader."""

    def __init__(self, this_start: bytes, bounds: Sequence[int] = ()) -> None:
        self._token = RosterToken(list(bounds), bytes(16))
        self._digest = 0
        self._this_start = this_start

    def token(self) -> bytes:
        self._token.digest = self._digest.to_bytes(16)
        return msgspec.msgpack.encode(self._token)

    def add(self, member: Member) -> None:
        number, bounds = member.number, self._token.bounds
        assert number is not None
        if not self._token.covers(number):
            stop = number + member.call.count
            low, high = bisect_left(bounds, number), bisect_right(bounds, stop)
            bounds[low:high] = [number] * (1 - low % 2) + [stop] * (1 - high % 2)
            self._digest ^= self._digest_of(member, member.call.key)

    def check(
        self, stream: MemberSet, tokens: list[bytes], claimed: Container[bytes]
    ) -> Iterator[str | None]:
        """Yields None while members are not known yet, and then "" or why a token is outdated.

        `claimed` has the keys of journal format 1 that some call has taken.
        """
        members = []
        for token in (msgspec.msgpack.decode(data, type=RosterToken) for data in set(tokens)):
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
            digests = (reduce(xor, map(self._digest_of, covered, keys), 0) for keys in choices)
            if int.from_bytes(token.digest) not in digests:
                yield f"members of the stream {stream.name!r} have changed"
                return
            members += covered
        for member in members:
            self.add(member)
        yield ""

    def _digest_of(self, member: Member, key: bytes) -> int:
        # What a member makes of another stream depends on more than its own key.
        upstream = self._this_start if member.call.plan.reads else b""
        return xxh3_128_intdigest(key + upstream, member.number or 0)


def _is_known(member: Member | None) -> bool:
    return member is not None and (member.call.keyed or member.fate is not None)


def possible_keys(calls: Sequence[StreamCall], claimed: Container[bytes]) -> Iterator[list[bytes]]:
    """A key for each call: first as they are, then for each way that the options may have been.

    A member that was running when a reader saved under journal format 1 left no work by which to
    find its old key, so it has a new one. The reader's checkpoint has learnt from it all the same.
    """
    yield [call.key for call in calls]
    formers = [(call, call.former) for call in calls if call.former]
    # Work that other settings made is taken over only once the user has accepted it.
    accepted = any(call.key in former.keys and _alters_results(former) for call, former in formers)
    new = {
        call: former.keys
        for call, former in formers
        if call.key == former.current[0] and (accepted or not _alters_results(former))
    }
    for choice in range(max(map(len, new.values()), default=0)):
        old = {call: keys[min(choice, len(keys) - 1)] for call, keys in new.items()}
        yield [
            old[call] if call in old and old[call] not in claimed else call.key for call in calls
        ]


def _alters_results(former: Format1Keys) -> bool:
    return any(addition.alters_results for addition in former.additions.values())
