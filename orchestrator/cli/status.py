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

from ..status import Status, Wait, at_rest, details, headline, waiting
from .run_lookup.follow import watch
from .run_lookup.queue_reasons import why_pending
from .run_lookup.run_files import read_run_files
from .run_lookup.run_state import BRIEF_QUERY_S, Liveness, RunState, observe
from .terminal import INTERRUPTED, say

JSON_VERSION = 1
STALE_S = 10
REDRAW_S = 1
REPRINT_S = 10
_LISTS = ("waits", "holders", "nodes", "streams", "metrics", "checkpoints", "failures")


def show_status(root: Path, as_json: bool, watching: bool = False) -> None:
    if not watching:
        return _print(observe(root, query_s=BRIEF_QUERY_S), as_json, indent=2)
    try:
        if sys.stdout.isatty() and not as_json:
            return _redraw(root)
        for run in _updates(root, REDRAW_S if as_json else REPRINT_S):
            _print(run, as_json, indent=None)
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None


def describe(run: RunState) -> list[str]:
    files, progress = run.files, _progress(run)
    if progress and progress.state == run.state:
        lines = [f"{files.root}: {headline(progress)}. {run.detail}".strip()]
    else:
        lines = [f"{files.root}: {run}"]
    lines += [f"  {waiting(wait)}" for wait in _in_the_queue(run)]
    if run.liveness is not Liveness.GONE and (holder := files.holder):
        job = f", job {holder.job_id}" if holder.job_id else ""
        lines.append(f"  controller: process {holder.pid} on {holder.host}{job}")
    if progress:
        if run.liveness is not Liveness.ALIVE or time.time() - progress.updated > STALE_S:
            lines.append(f"  as of {time.strftime('%F %T', time.localtime(progress.updated))}")
        lines += details(progress)
    if files.status_error:
        lines.append(f"  {files.status_error}")
    if run.slurm_error and run.state != "unknown":
        lines.append(f"  Slurm cannot be asked: {run.slurm_error}")
    return lines


def _print(run: RunState, as_json: bool, indent: int | None) -> None:
    if as_json:
        print(json.dumps(_document(run), indent=indent), flush=True)
    else:
        for line in describe(run):
            say(line)


def _redraw(root: Path) -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:
        for run in _updates(root, REDRAW_S):
            first, *rest = map(plain, describe(run))
            live.update(Text("\n").join([Text(first, "bold"), *map(Text, rest)]), refresh=True)


def _updates(root: Path, every_s: float) -> Iterator[RunState]:
    """Yield every `every_s`, and at each change of state, with counts that are read anew."""
    state, due = None, 0.0
    for run in watch(root):
        if run.state != state or time.monotonic() >= due:
            state, due = run.state, time.monotonic() + every_s
            if run.liveness is Liveness.ALIVE and not (files := read_run_files(root)).released:
                run = replace(run, files=files)
            yield run


def _in_the_queue(run: RunState) -> list[Wait]:
    job = run.job
    if job is None or job.state.name != "PENDING":
        return []
    return [Wait("", 0, "queue", why_pending(job.id, job.state.reason))]


def _progress(run: RunState) -> Status | None:
    """The last controller's counts, unless a newer submission has outdated them."""
    status = run.files.status
    if status is None or run.liveness is not Liveness.GONE:
        return status
    return None if run.files.awaits_controller else at_rest(status)


def _document(run: RunState) -> dict[str, Any]:
    files, job, progress = run.files, run.job, _progress(run)
    holder, folder = files.holder, files.folder
    fields = msgspec.to_builtins(progress) if progress else {}
    fields["waits"] = [*msgspec.to_builtins(_in_the_queue(run)), *fields.get("waits", ())]
    return {
        "version": JSON_VERSION,
        "directory": str(files.root),
        "state": run.state,
        "ended": run.ended,
        "detail": " ".join(filter(None, [run.detail, files.status_error])),
        "slurm_error": run.slurm_error,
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
