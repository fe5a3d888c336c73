"""Metrics as a pandas DataFrame."""

import os
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import RunError
from ..resume import lease
from .formats.metrics import read_rows

if TYPE_CHECKING:
    from pandas import DataFrame

_COLUMNS = {
    "task": str,
    "number": "int64",
    "start": "int64",
    "attempt": "int64",
    "rank": "int64",
    "time": "float64",
    "step": "int64",
}


def read_metrics(directory: str | os.PathLike[str]) -> "DataFrame":
    """A row for each `context().log` in the run folder, oldest first. The run may be going on.

    The columns are task, number, start, attempt, rank, time and step, and then one for each
    metric. A metric that has one of those names gets an underscore after it.
    """
    try:
        import pandas
    except ImportError as error:
        raise ImportError(
            "Metrics as a DataFrame need pandas. Install it, or Ranktide's `analysis` extra."
        ) from error
    root = Path(directory).expanduser()
    rows = list(read_rows(root))
    if not rows and lease.newest(root) is None:
        raise RunError(f"{root} holds no run. Give a run folder, such as runs/study.")
    frame = pandas.DataFrame(map(attrgetter(*_COLUMNS), rows), columns=list(_COLUMNS))
    frame = frame.astype(_COLUMNS)
    milliseconds = (frame["time"] * 1000).round().astype("int64")
    frame["time"] = pandas.to_datetime(milliseconds, unit="ms", utc=True)
    values = pandas.DataFrame([row.metrics for row in rows], dtype="float64")
    for name in _COLUMNS.keys() & set(values.columns):
        free = f"{name}_"
        while free in values.columns:
            free += "_"
        values = values.rename(columns={name: free})
    return pandas.concat([frame, values], axis="columns")
