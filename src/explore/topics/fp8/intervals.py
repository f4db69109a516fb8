"""Means with 95% intervals, by which both rankings tell a difference from a tie."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from explore.results import Metric, Result, Results

_STRETCHES = 16
_STUDENT_T = {8: 2.365, 16: 2.131}  # by the number of samples


def mean_of(samples: NDArray[np.float64], least: float = -math.inf, unit: str = "nats") -> Metric:
    """Neighbouring samples may be alike, so the interval is from the means of 16 stretches."""
    means = [part.mean() for part in np.array_split(samples, min(len(samples), _STRETCHES))]
    reach = _STUDENT_T[len(means)] * np.std(means, ddof=1) / math.sqrt(len(means))
    mean = float(samples.mean())
    return Metric(mean, unit, "lower", (max(mean - reach, least), mean + reach))


def includes_zero(metric: Metric | None) -> bool:
    return bool(metric and metric.interval and metric.interval[0] <= 0 <= metric.interval[1])


def ties_among(ranked: Iterable[Result], gap: str) -> Results:
    """Those whose metric `gap`, a paired difference from the best, may be zero."""
    return Results(result for result in ranked if includes_zero(result.metrics.get(gap)))
