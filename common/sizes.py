"""Sizes, as people write them in task options."""

import math
import re

_NUMBER = r"(\d+\.?\d*|\.\d+)\s*"


def megabytes(name: str, value: float | str) -> int:
    """Units are binary, and a bare number is in MB, as in Slurm."""
    size = re.fullmatch(rf"{_NUMBER}(?:([kmgt])(?:i?b)?)?", str(value).strip().lower())
    if not size or not float(size[1]):
        raise ValueError(
            f'{name}={value!r} is not a size. Give MB, or text such as "500M" or "4G".'
        )
    return math.ceil(float(size[1]) * 1024.0 ** ("kmgt".index(size[2] or "m") - 1))
