"""The mean and variance that a profile's keys give a cell, as smooth functions to fit.

A model is a set of terms. Each is a table of numbers over the target's size and, for relaxation,
the age, joined as the schema joins them. The tests hold the moments to the simulator's.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from scipy.ndimage import map_coordinates
from scipy.special import log_ndtr, ndtr

from analogsim.chips.simulator.ageing import relaxation_rows
from analogsim.studies.twins.fitting.bins import Places
from analogsim.studies.twins.measurements import Values

SIGMAS = ("write", "spread", "drift_spread")
POSITIVE = (*SIGMAS, "drift")
LOGARITHMS = ("start_s", "leak_s")
RELAXATION = ("shift", "spread")
TINY = 1e-7


class Size(NamedTuple):
    """How many points a term's curve has, and at how many ages."""

    points: int = 1
    rows: int = 1


type Terms = Mapping[str, Size]


@dataclass(frozen=True)
class Domain:
    """What the readings cover."""

    sizes: Values
    """Where a curve may have its points."""
    ages_s: Values
    """Where relaxation may have its rows."""
    is_anchored: bool = False
    """Whether new cells are as at the first of those ages, there being no age 0."""
    has_floor: bool = False
    """Whether cells are conductances, which stop at zero."""


class Model:
    def __init__(self, terms: Terms, domain: Domain) -> None:
        self.domain = domain
        # Relaxation can wait for the first reading. Drift and a leak start with a profile's age 0.
        starts_late = domain.is_anchored and terms.keys() & {"drift", "leak_s"}
        self.origin_s = float(domain.ages_s[0]) if starts_late else 0.0
        """The time since the write at which the profile's age is 0."""
        # Points crowd toward zero, where real cells' curves bend most.
        self.points = {name: _spaced(domain.sizes, n.points, 1.3) for name, n in terms.items()}
        self.rows = {
            name: _spaced(domain.ages_s, size.rows)
            for name, size in terms.items()
            if name in RELAXATION
        }
        ends = [0, *accumulate(self.basis(name, *np.ones((2, 1))).size for name in terms)]
        self.parts = {name: slice(*span) for name, span in zip(terms, pairwise(ends), strict=True)}
        self.count = ends[-1]

    def basis(self, name: str, targets: Values, ages_s: Values) -> Values:
        """The weight of each of a term's numbers, in a row for each place."""
        across = _hats(self._across(name, targets), self.points[name].size)
        if name not in self.rows:
            return across
        along = _hats(self._along(name, ages_s), self.rows[name].size + 1)[:, self._fixed_rows :]
        return (along[:, :, None] * across[:, None]).reshape(len(targets), -1)

    def predict(self, numbers: Values, places: Places) -> tuple[Values, Values]:
        """The moments at any number of places, without a basis's memory."""
        values = {}
        for name, part in self.parts.items():
            table, across = numbers[part], self._across(name, places.targets)
            at = [across]
            if name in self.rows:
                table = table.reshape(-1, self.points[name].size)
                table = np.pad(table, [(self._fixed_rows, 0), (0, 0)])
                at = [self._along(name, places.ages_s), across]
            values[name] = map_coordinates(table, at, order=1, mode="nearest")
        return self.moments(values, places)

    def moments(self, values: Mapping[str, Values], places: Places) -> tuple[Values, Values]:
        """The mean error and its variance, given each term's value at each place."""
        size, zero = np.abs(places.targets), np.zeros(places.targets.size)
        shifts = [places.written * values.get("write_shift", zero), values.get("shift", zero)]
        variance = places.written * values.get("write", zero) ** 2 + values.get("spread", zero) ** 2
        if self.domain.has_floor:
            mean, variance = _floored(size + sum(shifts), variance)
        else:
            mean = size + sum(np.maximum(shift, -size) for shift in shifts)
        ages_s = self._ages_s(places.ages_s)
        if "drift" in values:
            term = np.log1p(ages_s / np.exp(values.get("start_s", zero)))
            exponent = values["drift"], values.get("drift_spread")
            kept, square = _decay(*exponent, term), _decay(*exponent, 2 * term)
            mean, variance = mean * kept, variance * square + mean**2 * (square - kept**2)
        if "leak_s" in values:
            kept = np.exp(-ages_s / np.exp(values["leak_s"]))
            mean, variance = mean * kept, variance * kept**2
        return np.where(places.targets < 0, size - mean, mean - size), np.maximum(variance, 0)

    @property
    def _fixed_rows(self) -> int:
        """Those that hold zero: one for age 0, and an anchor."""
        return 1 + self.domain.is_anchored

    def _across(self, name: str, targets: Values) -> Values:
        points = self.points[name]
        return np.asarray(np.interp(np.abs(targets), points, np.arange(points.size)))

    def _along(self, name: str, ages_s: Values) -> Values:
        return relaxation_rows(self._ages_s(ages_s), self.rows[name])

    def _ages_s(self, times_s: Values) -> Values:
        return np.maximum(times_s - self.origin_s, 0)


def _spaced(places: Values, count: int, crowding: float = 1) -> Values:
    """So many of the places, with the first and the last."""
    skipped = (places.size - count) * np.linspace(0, 1, count) ** crowding
    return np.asarray(places[np.arange(count) + skipped.round().astype(int)])


def _hats(places: Values, count: int) -> Values:
    return np.asarray(np.maximum(1 - np.abs(places[:, None] - np.arange(count)), 0))


def _floored(mean: Values, variance: Values) -> tuple[Values, Values]:
    """The moments of a normal variable whose negative values become zero."""
    sigma = np.sqrt(variance) + TINY
    z = mean / sigma
    above, density = ndtr(z), np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
    floored = mean * above + sigma * density
    return floored, (mean**2 + sigma**2) * above + mean * sigma * density - floored**2


def _decay(mean: Values, sigma: Values | None, term: Values) -> Values:
    """The mean of exp(-|y| term), for a normal y."""
    if sigma is None:
        return np.exp(-mean * term)
    z, width = mean / sigma, sigma * term
    sides = (width**2 / 2 - side * mean * term + log_ndtr(side * z - width) for side in (1, -1))
    return np.asarray(sum(map(np.exp, sides)))
