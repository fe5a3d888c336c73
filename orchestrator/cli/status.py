"""`ranktide status`."""

import json
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from ranktide.common.text import plain

from ..monitoring.status_text import details, headline, waiting
from ..status import Status, Wait, at_rest
from .run_lookup.follow import watch
from .run_lookup.queue_reasons import why_pending
from .run_lookup.run_files import read_traces
from .run_lookup.run_state import Pulse, RunState, observe
from .terminal import INTERRUPTED, say

JSON_VERSION = 1
QUERY_S = 5
STALE_S = 10
REDRAW_S = 1
REPRINT_S = 10
_LISTS = ("waits", "holders", "nodes", "streams", "metrics", "checkpoints", "failures")


def show_status(root: Path, as_json: bool, watching: bool = False) -> None:
    if not watching:
        return _print(observe(root, query_s=QUERY_S), as_json, indent=2)
    try:
        if sys.stdout.isatty() and not as_json:
            return _redraw(root)
        for condition in _updates(root, REDRAW_S if as_json else REPRINT_S):
            _print(condition, as_json, indent=None)
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None


def describe(condition: RunState) -> list[str]:
    traces, progress = condition.traces, _progress(condition)
    if progress and progress.state == condition.state:
        lines = [f"{traces.root}: {headline(progress)}. {condition.detail}".strip()]
    else:
        lines = [f"{traces.root}: {condition}"]
    lines += [f"  {waiting(wait)}" for wait in _in_the_queue(condition)]
    if condition.pulse is not Pulse.NONE and (holder := traces.holder):
        job = f", job {holder.job_id}" if holder.job_id else ""
        lines.append(f"  controller: process {holder.pid} on {holder.host}{job}")
    if progress:
        if condition.pulse is not Pulse.BEATING or time.time() - progress.updated > STALE_S:
            lines.append(f"  as of {time.strftime('%F %T', time.localtime(progress.updated))}")
        lines += details(progress)
    if traces.status_fault:
        lines.append(f"  {traces.status_fault}")
    if condition.slurm_error and condition.state != "unknown":
        lines.append(f"  Slurm cannot be asked: {condition.slurm_error}")
    return lines


def _print(condition: RunState, as_json: bool, indent: int | None) -> None:
    if as_json:
        print(json.dumps(_document(condition), indent=indent), flush=True)
    else:
        for line in describe(condition):
            say(line)


def _redraw(root: Path) -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:
        for condition in _updates(root, REDRAW_S):
            first, *rest = map(plain, describe(condition))
            live.update(Text("\n").join([Text(first, "bold"), *map(Text, rest)]), refresh=True)


def _updates(root: Path, every_s: float) -> Iterator[RunState]:
    """So often, and at each change of state. The counts are fresh, though Slurm is seldom asked."""
    state, due = None, 0.0
    for condition in watch(root):
        if condition.state != state or time.monotonic() >= due:
            state, due = condition.state, time.monotonic() + every_s
            if condition.pulse is Pulse.BEATING and not (traces := read_traces(root)).released:
                condition = replace(condition, traces=traces)
            yield condition


def _in_the_queue(condition: RunState) -> list[Wait]:
    job = condition.job
    if job is None or job.state.name != "PENDING":
        return []
    return [Wait("", 0, "queue", why_pending(job.id, job.state.reason))]


def _progress(condition: RunState) -> Status | None:
    """The last controller's counts, unless a newer submission has made them history."""
    status = condition.traces.status
    if status is None or condition.pulse is not Pulse.NONE:
        return status
    return None if condition.traces.awaits_controller else at_rest(status)


def _document(condition: RunState) -> dict[str, Any]:
    traces, job, progress = condition.traces, condition.job, _progress(condition)
    holder, folder = traces.holder, traces.folder
    fields = msgspec.to_builtins(progress) if progress else {}
    fields["waits"] = [*msgspec.to_builtins(_in_the_queue(condition)), *fields.get("waits", ())]
    return {
        "version": JSON_VERSION,
        "directory": str(traces.root),
        "state": condition.state,
        "ended": condition.ended,
        "detail": " ".join(filter(None, [condition.detail, traces.status_fault])),
        "slurm_error": condition.slurm_error,
        "job": job
        and {
            "id": job.id,
            "state": job.state.name,
            "reason": job.state.reason,
            "restarts": job.restarts,
        },
        "controller": holder
        and folder
        and {
            "host": holder.host,
            "pid": holder.pid,
            "job_id": holder.job_id,
            "start": folder.start,
        },
        "reason": fields.get("reason", ""),
        **{key: fields.get(key) for key in ("began", "updated", "deadline")},
        **{key: fields.get(key, {}) for key in ("tasks", "paces")},
        **{key: fields.get(key, []) for key in _LISTS},
    }
