"""Metrics as TensorBoard events."""

from collections import Counter, defaultdict
from pathlib import Path

from ranktide.common.run_folder import folder_name

from ..errors import RunError
from .formats.metrics import Row, read_rows

MOST_RUNS = 200
"""For each task. TensorBoard wants a folder for each, and an ensemble may have a million."""
# Always the same, so that a later export extends the earlier one and does not double it.
FILE_NAME = "events.out.tfevents.ranktide"

_Run = tuple[str, int, int, int]  # task, start, call and rank


def write_events(root: Path, destination: Path) -> tuple[int, list[str]]:
    """Make a TensorBoard run of each call and rank. Give their number, and the tasks cut short."""
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ImportError as error:
        raise RunError(
            "--tensorboard needs TensorBoard. Install it, or Ranktide's `tensorboard` extra."
        ) from error
    runs, cut_short = _by_run(root)
    for (task, start, number, rank), rows in runs.items():
        folder = destination / folder_name(task) / f"start{start}-call{number}-rank{rank}"
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / FILE_NAME).open("wb") as file:
            write = RecordWriter(file).write
            write(Event(wall_time=rows[0].time, file_version="brain.Event:2").SerializeToString())
            for row in rows:
                values = [Summary.Value(tag=tag, simple_value=x) for tag, x in row.metrics.items()]
                event = Event(wall_time=row.time, step=row.step, summary=Summary(value=values))
                write(event.SerializeToString())
    return len(runs), cut_short


def _by_run(root: Path) -> tuple[dict[_Run, list[Row]], list[str]]:
    runs: defaultdict[_Run, list[Row]] = defaultdict(list)
    of_task: Counter[str] = Counter()
    for row in read_rows(root):
        if (run := (row.task, row.start, row.number, row.rank)) not in runs:
            of_task[row.task] += 1
            if of_task[row.task] > MOST_RUNS:
                continue
        runs[run].append(row)
    return runs, [task for task, count in of_task.items() if count > MOST_RUNS]
