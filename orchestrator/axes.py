"""One parameter of a `Space`: what turns a fraction between 0 and 1 into its value."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranktide.streams.datasets.parameters import LATTICE_STEP

Fractions = NDArray[np.float64]


@dataclass(frozen=True)
class Range:
    low: float
    high: float

    def at(self, fractions: Fractions) -> list[Any]:
        return list(self._scaled(fractions).tolist())

    def packed(self, fractions: Fractions) -> bytes | dict[str, Any]:
        """The values in few bytes, since encryption is most of what sending a point costs."""
        steps = (fractions / LATTICE_STEP).astype(np.uint32)
        if np.array_equal(steps * LATTICE_STEP, fractions):
            return {"low": self.low, "span": self.high - self.low, "steps": steps.tobytes()}
        return self._scaled(fractions).tobytes()

    def _scaled(self, fractions: Fractions) -> Fractions:
        return self.low + fractions * (self.high - self.low)

    def levels(self, n: int) -> Sequence[Any]:
        if n == 1:
            return self.at(np.array([0.5]))
        return list(np.linspace(self.low, self.high, n).tolist())


@dataclass(frozen=True)
class Choices:
    values: Sequence[Any]

    def at(self, fractions: Fractions) -> list[Any]:
        return [self.values[index] for index in (fractions * len(self.values)).astype(int).tolist()]

    def levels(self, n: int) -> Sequence[Any]:
        return self.values


@dataclass(frozen=True)
class _Distribution:
    distribution: Any

    def at(self, fractions: Fractions) -> list[Any]:
        from scipy.stats import rv_discrete

        given = self.distribution
        values = given.ppf(fractions) if hasattr(given, "ppf") else given.icdf(fractions)
        # scipy gives floats even for counts, which a solver's input file may not accept.
        discrete = isinstance(getattr(given, "dist", given), rv_discrete) or any(
            kind.__name__ == "DiscreteDistribution" for kind in type(given).__mro__
        )
        return [int(v) if discrete and v.is_integer() else v for v in map(float, values)]

    def levels(self, n: int) -> Sequence[Any]:
        """The medians of `n` equally likely intervals, without a discrete one's repeats."""
        return list(dict.fromkeys(self.at((np.arange(n) + 0.5) / n)))


Axis = Range | Choices | _Distribution


def axis_of(name: str, given: Any) -> Axis:
    if isinstance(given, tuple):
        return _range(name, given)
    if hasattr(given, "ppf") or hasattr(given, "icdf"):
        return _distribution(name, given)
    if isinstance(given, np.ndarray):
        given = given.tolist()
    if isinstance(given, list):
        given = [value.item() if isinstance(value, np.generic) else value for value in given]
    elif not isinstance(given, range):
        raise TypeError(
            f"{name}={given!r} must be a (low, high) tuple, a scipy.stats distribution or a list "
            "of choices. A fixed value is a list of one."
        )
    if not given:
        raise ValueError(f"{name} has no choices; give it at least one.")
    return Choices(given)


def _range(name: str, ends: tuple[Any, ...]) -> Range:
    if len(ends) != 2 or not all(
        isinstance(end, numbers.Real) and not isinstance(end, bool) for end in ends
    ):
        raise TypeError(
            f"{name}={ends!r} is not a (low, high) pair of numbers. "
            f"For choices, use a list: {name}={list(ends)!r}."
        )
    low, high = map(float, ends)
    if not math.isfinite(high - low):
        raise ValueError(f"{name}={ends!r} needs finite ends; or use a scipy.stats distribution.")
    if low >= high:
        remedy = f"For a fixed value, write [{ends[0]!r}]." if low == high else "Swap them."
        raise ValueError(f"{name}={ends!r} needs low below high. {remedy}")
    return Range(low, high)


def _distribution(name: str, given: Any) -> _Distribution:
    axis = _Distribution(given)
    advice = (
        f"{name}'s distribution must give one finite number at a time. "
        "Check its parameters, as in scipy.stats.loguniform(0.001, 1)."
    )
    try:
        (median,) = axis.at(np.array([0.5]))
    except (TypeError, ValueError) as error:
        raise ValueError(advice) from error
    if not math.isfinite(median):
        raise ValueError(advice)
    return axis
