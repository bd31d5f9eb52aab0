"""Readings from any number of sources as one table, on a profile's scale."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from analogsim import checks
from analogsim.errors import AnalogsimError
from analogsim.studies.twins.measurements import Readings, Values
from device_profiles.synapses import MAX_AGE_S

type Indices = NDArray[np.int64]
type Mask = NDArray[np.bool_]

_REPEAT_RATIO = 1.1  # a cell's readings are repeats if their ages lie between two powers of it
SHORTEST_S = 1e-9
_LARGEST_VALUE = 1e3


class Rows(NamedTuple):
    """In order of cell, and then of age. A visit is a cell's repeats at one age."""

    cells: Indices
    sources: Indices
    values: Values
    targets: Values
    ages_s: Values
    baselines: Indices
    """0 if the target is known. If not, it is the mean of this many readings, the cell's first."""
    places: Indices
    """Each one's number among its source's rows."""

    def where(self, kept: Mask) -> "Rows":
        rows = Rows._make(column[kept] for column in self)
        return rows._replace(cells=np.cumsum(starts(rows.cells)) - 1)

    def visit_starts(self) -> Mask:
        return starts(self.cells, age_slots(self.ages_s))


def age_slots(ages_s: Values) -> Values:
    """Whole numbers that rise with the logarithm of the age. Age 0 has the lowest to itself."""
    return np.asarray(np.floor(np.log(np.maximum(ages_s, SHORTEST_S / 2)) / np.log(_REPEAT_RATIO)))


def starts(*columns: NDArray[np.generic]) -> Mask:
    """True at the first row, and wherever any column changes."""
    changed = np.ones(len(columns[0]), np.bool_)
    changed[1:] = np.any([column[1:] != column[:-1] for column in columns], 0)
    return changed


def grid_step(values: Values) -> float:
    """That of the grid that the readings lie on, or 0 if it is too fine to matter."""
    gaps = np.diff(distinct := np.unique(values))
    if not 2 < distinct.size < values.size / 2 or gaps.min() < 1e-4:
        return 0.0
    steps = gaps / gaps.min()
    is_grid = np.abs(steps - steps.round()).max() < 0.05 and np.median(steps) < 1.5
    return float(gaps.min()) if is_grid else 0.0


def first_of(readings: Readings, places: Indices) -> str:
    place = places.min()
    return f"row {place + 1}" if readings.lines is None else f"line {readings.lines[place]}"


def means(labels: Indices, values: Values) -> Values:
    return np.asarray(np.bincount(labels, values) / np.maximum(np.bincount(labels), 1))


def gathered(readings: Sequence[Readings], full_scale: float | None) -> tuple[Rows, float]:
    """The rows of sources that have one unit, and the full scale that they are shares of."""
    parts, cells = [], 0
    for number, each in enumerate(readings):
        part = ordered(each)
        if each.targets is None:
            part = _from_first_readings(part, each.source)
        parts.append(part._replace(cells=part.cells + cells, sources=part.sources + number))
        cells += int(part.cells[-1]) + 1
    rows = Rows(*map(np.concatenate, zip(*parts, strict=True)))
    scale = _full_scale(rows, full_scale, readings[0].unit)
    rows = rows._replace(values=rows.values / scale, targets=rows.targets / scale)
    if abs(rows.values[worst := np.abs(rows.values).argmax()]) > _LARGEST_VALUE:
        raise AnalogsimError(
            f"{readings[rows.sources[worst]].source} has a reading of "
            f"{rows.values[worst] * scale:g}, over {_LARGEST_VALUE:g} times the full scale of "
            f"{scale:g}; remove it, or check the units"
        )
    return rows, scale


def ordered(readings: Readings) -> Rows:
    """Of one source, on its own scale. With no targets, the readings stand in for them."""
    source, count = readings.source, len(readings.values)
    if count < 2:
        raise AnalogsimError(f"{source} has too few readings to fit, {count}; give at least 2")
    ages_s = np.zeros(count) if readings.ages_s is None else readings.ages_s
    for age_s in ages_s.min(), ages_s.max():
        checks.number(f"an age in {source}, in seconds,", age_s, 0, MAX_AGE_S)
    order = np.lexsort((ages_s, readings.cells))
    values, ages_s = readings.values[order], np.where(ages_s < SHORTEST_S, 0, ages_s)[order]
    cells = np.cumsum(starts(readings.cells[order])) - 1
    targets = values if readings.targets is None else readings.targets[order]
    none = np.zeros_like(cells)
    return Rows(cells, none, values, targets, ages_s, none, order)


def _from_first_readings(rows: Rows, source: str) -> Rows:
    """With no targets, each cell's first visit stands for its target, and for age 0."""
    cells, firsts = rows.cells, starts(rows.cells)
    if firsts.all():
        raise AnalogsimError(
            f"{source} has no targets, and one reading of each cell, so it shows no error; name "
            "the column of targets, or the one that tells which readings are of the same cell"
        )
    visits = np.cumsum(rows.visit_starts()) - 1
    baseline = visits[firsts][cells]
    ages_s = rows.ages_s - rows.ages_s[firsts][cells]
    return rows._replace(
        targets=means(visits, rows.values)[baseline],
        ages_s=np.where((visits == baseline) | (ages_s < SHORTEST_S), 0, ages_s),
        baselines=np.bincount(visits)[baseline],
    )


def _full_scale(rows: Rows, given: float | None, unit: str) -> float:
    known = rows.targets[rows.baselines == 0]
    largest = float(np.abs(known if known.size else rows.targets).max())
    if given is None:
        if not largest:
            raise AnalogsimError("every target is 0; give full_scale, a cell's largest value")
        return largest
    scale = checks.number("full_scale", given, 1e-30, 1e30)
    # Without targets, noise takes some first readings past full scale.
    if largest > scale * (1 + 1e-6 if known.size else 2) or 0 < largest < scale / 1e3:
        raise AnalogsimError(
            f"full_scale is {scale:g}, and the cells reach {f'{largest:g} {unit}'.strip()}; "
            "give a cell's largest value in that unit, or omit it"
        )
    return scale
