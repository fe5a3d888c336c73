"""Printing. Names and paths are users' text, so nothing in them may act on a terminal."""

import shlex
import sys
from pathlib import Path

from ranktide.common.text import plain

MISUSED = 2
STOPPED = 75  # EX_TEMPFAIL, as the workflow itself exits
UNDECIDED = 69  # EX_UNAVAILABLE
INTERRUPTED = 130


class CommandError(Exception):
    """The command cannot do what was asked. The message names the cause and the remedy."""

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__(message)
        self.exit_status = exit_status


def say(line: str) -> None:
    print(plain(line), flush=True)


def remark(line: str) -> None:
    print(f"ranktide: {plain(line)}", file=sys.stderr, flush=True)


def command_for(verb: str, root: Path) -> str:
    return f"`ranktide {verb} {shlex.quote(str(root))}`"
