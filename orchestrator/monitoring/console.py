"""Progress and notices on stderr: live on a terminal, and plain lines in a log."""

import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from ranktide.common.text import plain

from ..status import Status, Wait, headline, progress, waiting

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

FIRST_LINE_AFTER_S = 4.5
LONGEST_PAUSE_S = 60
MOST_NOTICES_REMEMBERED = 1000
MOST_REASONS = 3


class ProgressDisplay:
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._live: Live | None = None
        self._pause_s = FIRST_LINE_AFTER_S
        self._next_line_at = time.monotonic() + self._pause_s
        self._said: set[str] = set()
        # At an interactive prompt, a live display would overwrite what is being typed.
        self._wants_live = not quiet and sys.stderr.isatty() and not hasattr(sys, "ps1")

    def notice(self, text: str) -> None:
        """The same words are said once."""
        if text not in self._said:
            if len(self._said) >= MOST_NOTICES_REMEMBERED:
                self._said.clear()
            self._said.add(text)
            self._print(f"ranktide: {text}")

    def show(self, status: Status) -> None:
        if self._wants_live:
            self._show_live(status)
        elif not self._quiet and time.monotonic() >= self._next_line_at:
            self._pause_s = min(2 * self._pause_s, LONGEST_PAUSE_S)
            self._next_line_at = time.monotonic() + self._pause_s
            if status.all_tasks.ended < status.all_tasks.total:
                self._print(_line(status))

    def close(self, status: Status) -> None:
        self._wants_live = False
        if self._live:
            self._live.stop()
            self._live = None
        if not self._quiet:
            self._print(_line(status))

    def _print(self, text: str) -> None:
        text = "\n".join(map(plain, text.expandtabs().split("\n")))
        with suppress(OSError, ValueError):  # a closed terminal must not end the run
            if self._live:
                self._live.console.out(text, highlight=False)
            else:
                print(text, file=sys.stderr, flush=True)

    def _show_live(self, status: Status) -> None:
        from rich.console import Console
        from rich.live import Live

        with suppress(OSError, ValueError):
            if self._live is None:
                self._live = Live(
                    console=Console(stderr=True),
                    auto_refresh=False,
                    transient=True,
                    redirect_stdout=sys.stdout.isatty(),
                )
                self._live.start()
            self._live.update(_table(status), refresh=True)


def _line(status: Status) -> str:
    tasks = "".join(f"; {name} {tally}" for name, tally in status.tasks.items())
    why = "".join(f"; {waiting(wait)}" for wait in _standstill(status))
    return plain(f"ranktide: {headline(status)}{tasks}{why}")


def _standstill(status: Status) -> list[Wait]:
    """The first few reasons, if no call is computing."""
    stuck = sum(wait.count for wait in status.waits if wait.started)
    return status.waits[:MOST_REASONS] if stuck >= status.all_tasks.running else []


def _table(status: Status) -> "RenderableType":
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for name, tally in status.tasks.items():
        bar = ProgressBar(total=tally.total or 1, completed=tally.ended, width=24)
        counts = Text(progress(status, name), "red" if tally.failed else "")
        table.add_row(Text(plain(name)), bar, counts)
    reasons = (Text(plain(waiting(wait)), "dim") for wait in _standstill(status))
    return Group(Text(plain(headline(status)), "bold"), table, *reasons)
