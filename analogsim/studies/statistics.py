"""Means with intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betaincinv, chdtri, stdtrit


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


def mean_interval(values: ArrayLike, confidence: float = 0.95) -> Estimate:
    """Student's interval for the mean of independent values. What too few cannot give is NaN."""
    sample = np.asarray(values, np.float64)
    if not sample.size:
        return Estimate(np.nan, np.nan, np.nan)
    # Working from the first value keeps the mean of equal values exact.
    offsets = sample - sample[0]
    mean = float(sample[0] + offsets.mean())
    if sample.size < 2:
        return Estimate(mean, np.nan, np.nan)
    quantile = stdtrit(sample.size - 1, (1 + confidence) / 2)
    margin = float(quantile * offsets.std(ddof=1) / np.sqrt(sample.size))
    return Estimate(mean, mean - margin, mean + margin)


def paired_difference(first: ArrayLike, second: ArrayLike, confidence: float) -> Estimate:
    """The mean of `first` minus that of `second`. With no NaN, this is the paired t interval."""
    return paired_contrast([first, second], [1, -1], confidence)


def paired_contrast(samples: Sequence[ArrayLike], signs: list[int], confidence: float) -> Estimate:
    """A signed sum of the samples' means, for runs that line up by seed.

    NaN marks a run with no value, which its own sample's mean leaves out. Each seed then counts by
    its influence on the means (the delta method).
    """
    sides = np.array(samples, np.float64)
    has_value = ~np.isnan(sides)
    if has_value.sum(1).min() < 2:
        return Estimate(np.nan, np.nan, np.nan)
    means = np.nanmean(sides, 1, keepdims=True)
    influences = means + np.nan_to_num(sides - means) / has_value.mean(1, keepdims=True)
    return mean_interval(np.array(signs) @ influences, confidence)


def variance_factors(
    freedom: float | NDArray[np.float64], tail: float = 0.025
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """What a normal sample's variance is multiplied by, for the two ends of its interval."""
    return freedom / chdtri(freedom, tail), freedom / chdtri(freedom, 1 - tail)


def share_interval(hits: int, trials: int, confidence: float) -> Estimate:
    """Clopper and Pearson's interval, which covers at least as often as it claims."""
    tail = (1 - confidence) / 2
    low = betaincinv(hits, trials - hits + 1, tail) if hits else 0
    high = betaincinv(hits + 1, trials - hits, 1 - tail) if hits < trials else 1
    return Estimate(hits / trials, float(low), float(high))
