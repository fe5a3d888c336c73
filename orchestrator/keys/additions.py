"""The parts of a key that keys of journal format 1 lack.

They are kept apart from the rest, so that a call's key of format 1 can still be computed, and what
was stored under it be found.
"""

from typing import NamedTuple

from msgspec.msgpack import encode
from xxhash import xxh3_128_digest


class KeyAddition(NamedTuple):
    digest: bytes
    alters_results: bool
    """Whether a call that was recorded in format 1 ran without it, and so gave another result."""


KeyAdditions = dict[str, KeyAddition]
"""By a name that a person would know, such as "mpmath's precision"."""


def digest_additions(additions: KeyAdditions) -> bytes:
    """Empty if there are none, which leaves a key as format 1 made it."""
    if not additions:
        return b""
    return xxh3_128_digest(encode(sorted(addition.digest for addition in additions.values())))


def merge_additions(*sources: KeyAdditions) -> KeyAdditions:
    """Those of one name are combined, in order."""
    merged: KeyAdditions = {}
    for source in sources:
        for label, addition in source.items():
            earlier = merged.get(label, KeyAddition(label.encode(errors="surrogatepass"), False))
            merged[label] = KeyAddition(
                xxh3_128_digest(earlier.digest + addition.digest),
                earlier.alters_results or addition.alters_results,
            )
    return merged
