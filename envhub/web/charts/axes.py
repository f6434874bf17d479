"""Axes with round ticks."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

_LARGEST = 1e100
"""An imported result may claim any float, and a range must not overflow."""


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: dict[float, str]
    logarithmic: bool = False

    def share(self, value: float) -> float:
        """Where a value lies, from 0 at `low` to 1 at `high`."""
        low, high, value = self.low, self.high, min(max(value, self.low), self.high)
        if self.logarithmic:
            return math.log(value / low) / math.log(high / low)
        return (value - low) / (high - low)


def linear(
    values: Iterable[float], intervals: int = 4, whole: bool = False, label: Callable[[float], str] | None = None
) -> Axis:
    """It holds the values, and ends on ticks. `whole` keeps the ticks to whole numbers."""
    held = [min(max(value, -_LARGEST), _LARGEST) for value in values] or [0.0]
    low, high = min(held), max(held)
    if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-30):
        low, high = (0.0, 1.0) if abs(high) < 1e-20 else (min(0.0, low), max(0.0, high))
    rough = max((high - low) / intervals, 1 if whole else 0)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough * (1 - 1e-9))
    marks = range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)
    return Axis(marks[0] * step, marks[-1] * step, {mark * step: (label or _short)(mark * step) for mark in marks})


def logarithmic(values: Iterable[float], floor: float, label: Callable[[float], str], intervals: int = 3) -> Axis:
    """Ticks at powers of ten. Values under `floor` lie at it."""
    powers = [math.log10(min(max(value, floor), _LARGEST)) for value in values]
    first = math.floor(min(powers) + 1e-9)
    decades = max(math.ceil(max(powers)) - first, 1)
    stride = math.ceil(decades / intervals)
    marks = [10.0**power for power in range(first, first + decades + stride, stride)]
    return Axis(marks[0], marks[-1], {mark: label(mark) for mark in marks}, logarithmic=True)


def _short(value: float) -> str:
    if 1e4 <= abs(value) < 1e9:
        return f"{value / 1e6:g}M" if abs(value) >= 1e6 else f"{value / 1e3:g}k"
    return f"{value:zg}".replace("e-0", "e-")
