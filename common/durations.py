"""Durations as people write them, in the options of checkpoints and of tasks alike."""

import datetime
import math
import numbers
import re

Duration = float | str | datetime.timedelta
_UNITS = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_UNITS |= {"h": 3600, "hr": 3600, "hour": 3600, "d": 86400, "day": 86400}
_PART = r"(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*"


def seconds(name: str, value: Duration) -> float:
    total = math.nan
    if isinstance(value, datetime.timedelta):
        total = value.total_seconds()
    elif isinstance(value, str):
        total = _seconds_in(value.strip().lower())
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        total = float(value)
    if not 0 < total < math.inf:
        raise ValueError(
            f"{name}={value!r} is not a duration. Give a time above zero with its unit, such as "
            '"90s", "10m", "1h30m" or "2d".'
        )
    return total


def _seconds_in(text: str) -> float:
    if clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    # A bare number or M:S is refused: Slurm would read "10" as minutes, and Python as seconds.
    if not re.fullmatch(f"({_PART})+", text):
        return math.nan
    return sum(
        float(number) * _UNITS.get(unit, _UNITS.get(unit.removesuffix("s"), math.nan))
        for number, unit in re.findall(_PART, text)
    )
