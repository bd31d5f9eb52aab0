"""Readings summed by target, age and group of cells. Fits then cost the same for any number."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from analogsim.studies.twins.fitting.rows import Indices, Mask, Rows, age_slots, means, starts
from analogsim.studies.twins.fitting.selection import deal
from analogsim.studies.twins.measurements import Values

_NOMINAL = 24  # up to so many targets or ages keep a bin each
_EDGES = np.linspace(0, 1, 19)[1:-1]
_FEWEST_UNITS = 3


class Places(NamedTuple):
    targets: Values
    ages_s: Values
    written: Mask
    """False where the target is the cell's first reading, which leaves no write error."""


class Bins(NamedTuple):
    places: Places
    sums: Values
    """(group, 3, bin): the count, and the sums of the errors and of their squares."""
    read_variances: Values
    """How much of each bin's variance is read noise."""


class Visits(NamedTuple):
    """Each is the mean of a cell's repeats at one age."""

    cells: Indices
    sources: Indices
    bins: Indices
    errors: Values


def target_bins(targets: Values) -> tuple[Indices, Values]:
    """Each one's bin, and the bins' centres."""
    bins, samples = _binned(targets, targets, 0)
    return bins, samples + means(bins, targets - samples[bins])


def age_bins(ages_s: Values) -> tuple[Indices, Values]:
    """As for targets, but by the logarithm. Age 0 has a bin of its own, and repeats share one."""
    slots = age_slots(ages_s)
    first = slots[ages_s > 0].min(initial=slots.max())
    bins, samples = _binned(np.maximum(slots, first - 1), ages_s, first)
    ratios = np.divide(ages_s, samples[bins], out=np.ones_like(ages_s), where=ages_s > 0)
    return bins, samples * np.exp(means(bins, np.log(ratios)))


def _binned(keys: Values, values: Values, edge: float) -> tuple[Indices, Values]:
    """Bins that are narrow both in value and in rank, and one of the values in each.

    A centre that is worked out from that one is exact if they are all the same.
    """
    edges = np.unique(keys)
    if edges.size > _NOMINAL:
        ordered = np.sort(keys)
        places = np.linspace(0, 1, keys.size) + (ordered - ordered[0]) / np.ptp(ordered)
        edges = np.unique([*ordered[np.searchsorted(places, 2 * _EDGES)], edge])
    bins = _renumbered(np.searchsorted(edges, keys, "right"))
    samples = np.empty(bins.max() + 1)
    samples[bins] = values
    return bins, samples


def _renumbered(labels: Indices) -> Indices:
    return np.asarray((np.cumsum(np.bincount(labels) > 0) - 1)[labels])


class Binning:
    def __init__(self, rows: Rows, seed: int) -> None:
        self.rows = rows
        self.row_places = Places(rows.targets, rows.ages_s, rows.baselines == 0)
        (across, targets), (along, ages_s) = target_bins(rows.targets), age_bins(rows.ages_s)
        self.row_bins = _renumbered(2 * (across * ages_s.size + along) + self.row_places.written)
        one = np.empty(self.row_bins.max() + 1, np.int64)
        one[self.row_bins] = np.arange(self.row_bins.size)
        self.places = Places(targets[across[one]], ages_s[along[one]], rows.baselines[one] == 0)
        self.is_exact = all(
            np.array_equal(centres[self.row_bins], own)
            for centres, own in zip(self.places, self.row_places, strict=True)
        )
        """Whether every row lies at its bin's centre."""
        self._firsts = rows.visit_starts() | starts(self.row_bins)
        self._row_visits = np.cumsum(self._firsts) - 1
        self.repeats = np.bincount(self._row_visits)
        self.cells = int(rows.cells[-1]) + 1
        # So few cells are flagged as a poor fit; their visits still let a model be chosen.
        units = rows.cells[self._firsts]
        units = units if self.cells >= _FEWEST_UNITS else np.arange(units.size)
        self._groups = deal(int(units[-1]) + 1, seed)[units]
        self._counted = (rows.baselines == 0)[self._firsts] | (rows.ages_s > 0)[self._firsts]
        self.carry(0.0)

    def carry(self, changes: Values | float) -> None:
        """Move the rows to their bins' centres, where their mean errors differ by `changes`.

        Otherwise a slope across a bin would count as noise.
        """
        self.changes = changes
        errors = self.rows.values - self.rows.targets + changes
        self._errors = means(self._row_visits, errors)
        self._scatter = np.bincount(
            self._row_visits, np.square(errors - self._errors[self._row_visits])
        )

    def visits(self) -> Visits:
        """All but those that stand for targets."""
        columns = self.rows.cells, self.rows.sources, self.row_bins
        cells, sources, bins = (column[self._firsts][self._counted] for column in columns)
        return Visits(cells, sources, bins, self._errors[self._counted])

    def levels(self) -> Values:
        """The size of each bin's mean reading."""
        return np.abs(means(self.row_bins, self.rows.values))

    def of_repeats(self) -> Bins:
        """Each reading's distance from its visit's mean. A bin's level stands as its target."""
        levels = self.levels()
        places = Places(levels, np.zeros_like(levels), np.ones(levels.size, np.bool_))
        return self._summed(
            places, [self.repeats - 1.0, 0 * self._errors, self._scatter], levels * 0
        )

    def of_visits(self, read_variances: Values) -> Bins:
        """`read_variances` are those of one reading in each bin."""
        bins, repeats = self.row_bins[self._firsts], self.repeats
        baselines, modelled = self.rows.baselines[self._firsts], read_variances[bins]
        # Taking out a visit's own read noise, not the model's, puts its error in the intervals.
        own = np.where(repeats > 1, self._scatter / np.maximum(repeats - 1, 1), modelled)
        shares = 1 / repeats + (baselines > 0) / np.maximum(baselines, 1)
        columns = np.array([repeats > 0, self._errors, self._errors**2 + (modelled - own) * shares])
        return self._summed(self.places, [*columns * self._counted], means(bins, modelled * shares))

    def _summed(self, places: Places, columns: list[NDArray[Any]], read_variances: Values) -> Bins:
        count, groups = places.targets.size, int(self._groups.max()) + 1
        labels = self._groups * count + self.row_bins[self._firsts]
        totals = [np.bincount(labels, each, groups * count).reshape(groups, -1) for each in columns]
        sums = np.stack(totals, 1, dtype=np.float64)
        return Bins(places, sums[sums[:, 0].any(1)], read_variances)
