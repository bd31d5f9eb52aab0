"""Estimates of variances, and how they become findings."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc, stdtrit

from analogsim.studies.statistics import Estimate, variance_factors
from analogsim.studies.twins.findings import Finding, Findings
from analogsim.studies.twins.measurements import Values

CHANCE = 0.002
"""Of taking an effect that is not there for one that is. A dozen are looked for."""
SMALLEST = 1e-5
"""Of full scale. Below it are the errors of float32 itself."""
WANTED_PRECISION = 0.04
"""Half of a standard deviation's interval, as a share of it, at which probing stops."""

_OF_OUTPUTS = "noise.output", "neurons.offset_mismatch"


class Spread(NamedTuple):
    """A standard deviation."""

    sigma: float
    low: float
    high: float
    is_seen: bool

    @classmethod
    def of(cls, variance: float, low: float, high: float, *, is_seen: bool) -> "Spread":
        sigma, low, high = np.sqrt(np.maximum(np.nan_to_num([variance, low, high]), 0)).tolist()
        return cls(sigma, low, high, bool(is_seen) and sigma > SMALLEST)

    @property
    def used(self) -> float:
        return self.sigma if self.is_seen else 0.0

    def is_settled(self, negligible: float) -> bool:
        """Whether it is known well enough, or known to be too small to matter."""
        precise = self.high - self.low <= 2 * WANTED_PRECISION * self.sigma
        return (precise and self.is_seen) or self.high <= max(negligible, SMALLEST)

    def record(self, findings: Findings, key: str) -> None:
        if self.is_seen:
            sigma, low, high = (within_limit(key, end) for end in self[:3])
            findings.keys[key] = Finding(sigma, low, high, "measured")
        else:
            findings.bounds[key] = max(self.high, SMALLEST)


def within_limit(key: str, sigma: float) -> float:
    """Of the schema. A chip that is past it fails the check on held-out products."""
    return min(sigma, 100.0 if key in _OF_OUTPUTS else 1.0)


def record_mean(findings: Findings, key: str, estimate: Estimate, *, is_seen: bool) -> float:
    """Returns the value that the profile has."""
    if is_seen and abs(estimate.mean) > SMALLEST:
        findings.keys[key] = Finding(*estimate, "measured")
        return estimate.mean
    findings.bounds[key] = max(abs(estimate.low), abs(estimate.high), SMALLEST)
    return 0.0


def excess_spread(total: float, total_df: float, error: float, error_df: float) -> Spread:
    """What one variance has over another, with Graybill and Wang's large-sample interval."""
    if min(total_df, error_df) < 1:
        return Spread(0, 0, 1, is_seen=False)
    dfs, variances = np.array([total_df, error_df]), np.array([total, error])
    least, most = variance_factors(dfs)
    down, up = variances * (1 - least), variances * (most - 1)
    excess, chance = total - error, fdtrc(total_df, error_df, total / (error or 1e-300))
    ends = excess - np.hypot(down[0], up[1]), excess + np.hypot(up[0], down[1])
    return Spread.of(excess, *ends, is_seen=chance < CHANCE)


class Jackknife(NamedTuple):
    """Several statistics, each with its standard error and degrees of freedom."""

    values: Values
    errors: Values
    dfs: Values

    @classmethod
    def of(cls, statistic: Callable[[Values], Values], units: Values) -> "Jackknife":
        """`statistic` takes totals over independent units, with any number of leading axes."""
        count, totals = len(units), units.sum(0)
        with np.errstate(all="ignore"):
            values, others = statistic(totals), statistic(totals - units)
            squares = np.square(others - others.mean(0))
            # Units that count unequally give fewer degrees of freedom than their number.
            dfs = 3 * np.square(squares.sum(0)) / np.square(squares).sum(0)
        errors = np.sqrt(squares.sum(0) * (count - 1) / count)
        most = max(1, count - 1)
        return cls(values, errors, np.nan_to_num(dfs, nan=most).clip(1, most))

    def margin(self, index: int, chance: float = 0.025) -> float:
        """That the estimate is further than this to one side has that chance."""
        margin = stdtrit(self.dfs[index], 1 - chance) * self.errors[index]
        return float(np.nan_to_num(margin, nan=np.inf, posinf=np.inf))

    def spread(self, index: int) -> Spread:
        """Of a statistic that is a variance."""
        variance, margin = float(np.nan_to_num(self.values[index])), min(self.margin(index), 1e4)
        is_seen = variance > self.margin(index, CHANCE)
        return Spread.of(variance, variance - margin, max(variance, 0) + margin, is_seen=is_seen)
