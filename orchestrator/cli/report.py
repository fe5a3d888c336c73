"""`ranktide report`."""

import os
from pathlib import Path

from ranktide.common.text import counted

from ..report.page import render
from ..report.starts import read_starts
from ..report.tensorboard_export import MOST_RUNS, write_events
from .run_lookup.run_state import Pulse, observe
from .terminal import Refusal, remark, say

FILE_NAME = "report.html"
QUERY_S = 5


def write_report(root: Path, output: Path | None, tensorboard: Path | None) -> None:
    path = Path(os.path.expanduser(output)) if output else root / FILE_NAME
    if path.is_dir():
        path /= FILE_NAME
    if path.is_file() and path.suffix.lower() not in (".html", ".htm"):
        raise Refusal(f"{path} exists and is no web page. Give a name that ends in .html.")
    condition = observe(root, query_s=QUERY_S)
    traces, live = condition.traces, condition.pulse is not Pulse.NONE
    if traces.status_fault:
        remark(traces.status_fault)
    starts = read_starts(root, traces.folder.start if traces.folder else 0, live)
    page, verdict = render(root, condition.state, starts, traces.status)
    try:
        path.write_text(page, "utf-8")
    except OSError as error:
        raise Refusal(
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
