"""`ranktide report`."""

import os
from pathlib import Path

from ranktide.common.text import counted

from ..report.page import render
from ..report.starts import read_starts
from ..report.tensorboard_export import MOST_RUNS, write_events
from .run_lookup.run_state import BRIEF_QUERY_S, Liveness, observe
from .terminal import CommandError, remark, say

FILE_NAME = "report.html"


def write_report(root: Path, output: Path | None, tensorboard: Path | None) -> None:
    path = Path(os.path.expanduser(output)) if output else root / FILE_NAME
    if path.is_dir():
        path /= FILE_NAME
    if path.is_file() and path.suffix.lower() not in (".html", ".htm"):
        raise CommandError(f"{path} exists and is no web page. Give a name that ends in .html.")
    run = observe(root, query_s=BRIEF_QUERY_S)
    files, live = run.files, run.liveness is not Liveness.GONE
    if files.status_error:
        remark(files.status_error)
    starts = read_starts(root, files.folder.start if files.folder else 0, live)
    page, verdict = render(root, run.state, starts, files.status)
    try:
        path.write_text(page, "utf-8")
    except OSError as error:
        raise CommandError(
            f"{path} cannot be written: {error.strerror}. Name another place with --output."
        ) from None
    say(verdict.sentence)
    say(f"The report is in {path}")
    if tensorboard:
        _export(root, Path(os.path.expanduser(tensorboard)))


def _export(root: Path, destination: Path) -> None:
    runs, cut_short = write_events(root, destination)
    for task in cut_short:
        remark(f"Of {task}, only the first {MOST_RUNS} calls and ranks to log are exported.")
    if runs:
        say(f"The metrics are in {destination}, as {counted(runs, 'TensorBoard run')}.")
    else:
        remark("No task has called context().log, so there are no events for TensorBoard.")
