"""A search along one direction for a point that meets the strong Wolfe conditions."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

_DECREASE, _CURVATURE = 1e-4, 0.9
_MOST_TRIALS = 30
_SHORTEST_GUESS = 1e-3


class Trial(NamedTuple):
    length: float
    loss: float
    slope: float
    point: Any = None

    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.slope)


class SearchResult(NamedTuple):
    best: Trial  # The start, if no trial was lower.
    rejected: list[Trial]


def search(
    evaluate: Callable[[float], Trial], start: Trial, fall: float, shortest: Callable[[], float]
) -> SearchResult:
    """The first trial is the minimum of a parabola that falls by `fall`, and at most 1.

    Lengths closer together than `shortest()` give the same weights.
    """
    if not -math.inf < start.slope < 0:
        return SearchResult(start, [])
    low, high, length = start, None, min(1.0, max(2 * fall / -start.slope, _SHORTEST_GUESS))
    rejected: list[Trial] = []
    for _ in range(_MOST_TRIALS):
        trial = evaluate(length)
        enough = trial.loss <= start.loss + _DECREASE * length * start.slope
        if not (trial.is_finite() and enough and trial.loss < low.loss):
            high = trial
            rejected.append(trial._replace(point=None))
        elif abs(trial.slope) <= -_CURVATURE * start.slope:
            return SearchResult(trial, rejected)
        else:
            if trial.slope * (length - low.length) > 0:
                high = low
            low = trial
        if high is None:
            length *= 4
        elif abs(high.length - low.length) <= shortest():
            break
        else:
            length = low.length + _fraction(low, high) * (high.length - low.length)
    return SearchResult(low, rejected)


def _fraction(low: Trial, high: Trial) -> float:
    """How far from `low` to `high` the cubic through both has its minimum, away from the ends."""
    if not high.is_finite():
        return 0.1
    width, rise = high.length - low.length, high.loss - low.loss
    first, last = low.slope * width, high.slope * width
    square, cube = 3 * rise - 2 * first - last, first + last - 2 * rise
    discriminant = square * square - 3 * cube * first
    if not (discriminant >= 0 and (divisor := square + math.sqrt(discriminant)) > 0):
        return 0.5
    return min(max(-first / divisor, 0.05), 0.9)
