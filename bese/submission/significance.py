"""Test whether one set of runs beats another by a margin, with a one-sided t-test."""

import math
from statistics import fmean, variance

import numpy as np


def t_upper_tail(t: float, degrees: float) -> float:
    """Return P(T > t) for Student's t distribution.

    With t = sqrt(degrees) * tan(x), the density is proportional to cos(x) ** (degrees - 1) on a finite range.
    """
    nodes, weights = np.polynomial.legendre.leggauss(200)
    half_span = (math.pi / 2 - math.atan(t / math.sqrt(degrees))) / 2
    area = half_span * weights @ np.cos(math.pi / 2 - half_span * (1 - nodes)) ** (degrees - 1)
    return float(
        area * math.exp(math.lgamma((degrees + 1) / 2) - math.lgamma(degrees / 2)) / math.sqrt(math.pi)
    )


def p_value_of_win(scores: list[float], rival: list[float], margin: float) -> float:
    """Return the p-value for "`scores` is lower than `rival` by more than `margin`".

    This is Welch's test, or the one-sample test if the rival is one figure. It needs two scores or more.
    """
    samples = [sample for sample in (scores, rival) if len(sample) > 1]
    squared_errors = [variance(sample) / len(sample) for sample in samples]
    lead = fmean(rival) - fmean(scores) - margin
    if not any(squared_errors):
        return 0.0 if lead > 0 else 1.0
    shares = [error / sum(squared_errors) for error in squared_errors]
    degrees = 1 / sum(share**2 / (len(sample) - 1) for share, sample in zip(shares, samples, strict=True))
    return t_upper_tail(lead / math.sqrt(sum(squared_errors)), degrees)
