"""pass@k and 95% confidence intervals."""

from collections.abc import Sequence
from math import comb, sqrt
from statistics import NormalDist, fmean, pvariance

_Z = NormalDist().inv_cdf(0.975)
_T_FOR_FEW = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571}


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a pass (arXiv 2107.03374, equation 1)."""
    return 1 - comb(samples - passed, k) / comb(samples, k)


def share_interval(values: Sequence[float], effective: float | None = None) -> tuple[float, float]:
    """For the mean of values in [0, 1], after two values are added at each end of the range (Agresti and Coull).

    It keeps a width where all values are equal, and it narrows where they vary less than zeros and ones would.
    Student's quantile replaces the normal one, with which three values cover the truth as seldom as 86% of the time.
    `effective` is the effective sample size, where the values are not all independent.
    """
    weight = effective / len(values) if effective else 1
    added, count = 2, (effective or len(values)) + 4
    centre = (weight * sum(values) + added) / count
    squares = weight * sum((value - centre) ** 2 for value in values) + added * (centre**2 + (1 - centre) ** 2)
    half = _student(round(count) - 1) * sqrt(squares) / count
    return max(centre - half, 0.0), min(centre + half, 1.0)


def mean_interval(values: Sequence[float], effective: float | None = None) -> tuple[float, float] | None:
    """Student's, for values of unknown range. None where they do not vary, since nothing then tells their scale."""
    if len(set(values)) < 2:
        return None
    degrees = (effective or len(values)) - 1
    centre, half = fmean(values), _student(max(round(degrees), 1)) * sqrt(pvariance(values) / degrees)
    return centre - half, centre + half


def _student(degrees: int) -> float:
    """The 97.5% quantile. From 6 degrees of freedom, its series in 1 / degrees is right to 0.002."""
    z = _Z
    terms = z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    return _T_FOR_FEW.get(degrees) or sum(term / float(degrees**power) for power, term in enumerate(terms))
