"""Small pieces of the messages that users read."""

import os
from collections.abc import Iterable, Sequence

MOST_LISTED = 5
LONGEST_LINE = 400


def plain(text: str) -> str:
    """Escape every character that could act on a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def escaped(text: str) -> str:
    """Escape the lone surrogates, which UTF-8 cannot hold."""
    return text.encode(errors="backslashreplace").decode()


def encodable(path: str | bytes | os.PathLike[str]) -> str:
    """Return a file's name, which may hold any bytes, as text that UTF-8 can hold."""
    return os.fsencode(path).decode(errors="backslashreplace")


def first_line(text: str) -> str:
    line = text[: LONGEST_LINE + 1].strip().partition("\n")[0]
    return escaped(line if len(line) <= LONGEST_LINE else f"{line[:LONGEST_LINE]}...")


def listed(names: Iterable[str]) -> str:
    shown = list(names)
    if len(shown) > MOST_LISTED:
        shown[MOST_LISTED - 1 :] = [f"{len(shown) - MOST_LISTED + 1:,} more"]
    return joined(shown)


def joined(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
