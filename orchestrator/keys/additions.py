"""Key additions: the named parts of a key that keys of journal format 1 lack.

They are kept apart from the rest, so that a call's key of format 1 can still be computed, and what
was stored under it be found.
"""

from typing import NamedTuple

from msgspec.msgpack import encode
from xxhash import xxh3_128_digest


class KeyAddition(NamedTuple):
    digest: bytes
    alters_results: bool
    """Whether a call of format 1 ran without this setting, and so gave another result."""


KeyAdditions = dict[str, KeyAddition]
"""By a label that a user would know, such as "mpmath's precision"."""

SET_FIELDS = "which fields of a pydantic model were set"
READS_SET_FIELDS = "whether its code asks which fields were set"
"""Equal models may differ in `SET_FIELDS`, so that counts only together with this."""


def digest_additions(additions: KeyAdditions) -> bytes:
    """One digest of all additions. It is empty for none, which leaves format 1's key."""
    ignored = READS_SET_FIELDS if READS_SET_FIELDS in additions else SET_FIELDS
    digests = sorted(addition.digest for label, addition in additions.items() if label != ignored)
    return xxh3_128_digest(encode(digests)) if digests else b""


def merge_additions(*sources: KeyAdditions) -> KeyAdditions:
    """The additions of all sources. The digests under one label are combined, in order."""
    merged: KeyAdditions = {}
    for source in sources:
        for label, addition in source.items():
            earlier = merged.get(label, KeyAddition(label.encode(errors="surrogatepass"), False))
            merged[label] = KeyAddition(
                xxh3_128_digest(earlier.digest + addition.digest),
                earlier.alters_results or addition.alters_results,
            )
    return merged
