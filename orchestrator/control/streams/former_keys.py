"""The keys that a stream's members may have had when a reader saved under journal format 1.

A member that was still running then left no work by which to find its old key, so it has a new one.
The reader's checkpoint has learnt from it all the same.
"""

from collections.abc import Container, Iterator, Sequence

from ranktide.orchestrator.keys.call_key import Format1Keys

from ..calls.call import Call


def possible_keys(calls: Sequence[Call], claimed: Container[bytes]) -> Iterator[list[bytes]]:
    """A key for each call: first as they are, then for each way that the options may have been."""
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
