"""Checks the numbers, durations and sizes that users give as options."""

import datetime
import math
import numbers
import operator
import re

Duration = float | str | datetime.timedelta
_UNITS = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_UNITS |= {"h": 3600, "hr": 3600, "hour": 3600, "d": 86400, "day": 86400}
_NUMBER = r"(\d+\.?\d*|\.\d+)\s*"
_PART = rf"{_NUMBER}([a-z]+)\s*"


def whole_number(what: str, value: int, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {value!r}.")
    if value < least:
        raise ValueError(f"{what} must be at least {least}, not {value}.")
    return operator.index(value)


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


def megabytes(name: str, value: float | str) -> int:
    """Units are binary, and a bare number is in MB, as in Slurm."""
    size = re.fullmatch(rf"{_NUMBER}(?:([kmgt])(?:i?b)?)?", str(value).strip().lower())
    if not size or not float(size[1]):
        raise ValueError(
            f'{name}={value!r} is not a size. Give MB, or text such as "500M" or "4G".'
        )
    return math.ceil(float(size[1]) * 1024.0 ** ("kmgt".index(size[2] or "m") - 1))
