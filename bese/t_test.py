"""Student's t distribution, and the paired t-test."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95
NODES, WEIGHTS = np.polynomial.legendre.leggauss(200)


class PairedTest(NamedTuple):
    difference: float
    interval: tuple[float, float] | None  # One pair gives neither this nor a p-value.
    p_value: float | None


def paired_t_test(differences: Sequence[float]) -> PairedTest:
    """Return the mean of the pairs' differences, its 95% interval, and the two-sided p-value against zero."""
    mean, degrees = fmean(differences), len(differences) - 1
    if not degrees:
        return PairedTest(mean, None, None)
    error = stdev(differences) / math.sqrt(len(differences))
    if not error:
        return PairedTest(mean, (mean, mean), float(mean == 0))
    margin = error * _t_with_upper_tail((1 - CONFIDENCE) / 2, degrees)
    p_value = min(2 * t_upper_tail(abs(mean) / error, degrees), 1.0)
    return PairedTest(mean, (mean - margin, mean + margin), p_value)


def t_upper_tail(t: float, degrees: float) -> float:
    """Return P(T > t).

    With t = sqrt(degrees) * tan(x), the density is proportional to cos(x) ** (degrees - 1) on a finite range.
    """
    half_span = (math.pi / 2 - math.atan(t / math.sqrt(degrees))) / 2
    area = half_span * WEIGHTS @ np.cos(math.pi / 2 - half_span * (1 - NODES)) ** (degrees - 1)
    return float(
        area * math.exp(math.lgamma((degrees + 1) / 2) - math.lgamma(degrees / 2)) / math.sqrt(math.pi)
    )


def _t_with_upper_tail(tail: float, degrees: float) -> float:
    low, high = 0.0, 1 / tail  # Even with one degree of freedom, t lies below this.
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if t_upper_tail(middle, degrees) > tail else (low, middle)
    return low
