"""Rows that are not their cells': dropouts, an instrument's codes, and slips of the hand.

One of them can outweigh a thousand good ones in a fit. Real tails and stuck cells must stay, so a
row goes only if it is far beyond the tail that the others have.
"""

import warnings
from typing import Literal

import numpy as np
import pandas as pd

from analogsim.studies.twins.fitting.bins import age_bins
from analogsim.studies.twins.fitting.rows import (
    SHORTEST_S,
    Indices,
    Mask,
    Rows,
    first_of,
    grid_step,
    ordered,
    starts,
)
from analogsim.studies.twins.fitting.stuck import against_peers, find_stuck
from analogsim.studies.twins.measurements import Readings, Values

_FEWEST_ROWS = 20  # that can say what is usual
_FEW = 0.02  # of the cells: more are a population of their own
# Distances are in units of what is outlying among a reading's peers.
_NEAR, _FAR, _ABSURD = 0.5, 2, 10
_STEEPEST = 0.2  # a drift exponent, by which peers of slightly other ages may differ
_GAP = 2  # the ratio of distances that parts strays from the tail
_TIMES = 5  # larger or smaller than its peers, at which a reading need not be so far out
_SUDDEN = 6  # times the upper quartile of the readings' distances from their own cells' paths
_LOW = 0.05  # of full scale; under it, noise alone may be so many times the level


def screened(readings: Readings, notes: list[str]) -> Readings:
    """Without the wild rows, which are named in `notes`."""
    rows = ordered(readings)
    if rows.values.size < _FEWEST_ROWS:
        return readings
    kept = np.ones(rows.values.size, np.bool_)

    def name(chosen: Mask, text: str, *, leave_out: bool = True) -> Rows:
        if (places := rows.places[chosen]).size:
            count = f"{places.size:,} row{'s' * (places.size > 1)}"
            notes.append(
                f"{readings.source}: {'left out' if leave_out else 'kept'} {count} {text}, the "
                f"first at {first_of(readings, places)}."
            )
            if leave_out:
                warnings.warn(notes[-1], stacklevel=2)
                kept[places] = False
                return rows.where(~chosen)
        return rows

    if readings.targets is None:
        rows = rows._replace(targets=_of_cell(rows.values, rows.cells, "median"))
    sizes = np.sort(np.abs(rows.targets[starts(rows.cells)]))
    top = sizes[-min(sizes.size, 2 + int(_FEW * sizes.size))] or sizes[-1] or 1
    rows = rows._replace(values=rows.values / top, targets=rows.targets / top)
    if readings.targets is not None:
        rows = name(_stray_targets(rows), "whose target is far above its readings and all others")
        far_above = "whose target is over twice the others', and by default sets full scale"
        name(np.abs(rows.targets) > 2, far_above, leave_out=False)
    step = grid_step(rows.values)
    _, usual, limit = against_peers(rows, step)
    bins, centres = age_bins(rows.ages_s)
    ratios = (rows.ages_s + SHORTEST_S) / (centres[bins] + SHORTEST_S)
    limit = limit + _STEEPEST * np.abs(usual * np.log(ratios))
    distances = np.zeros(kept.size)
    distances[rows.places] = np.abs(rows.values - usual) / limit
    if distances.max() > _NEAR:
        rows = name(_glitches(rows, usual, limit), "far from the same cell's other readings")
    if readings.targets is not None and distances[rows.places].max() > _FAR:
        rows = rows.where(~find_stuck(rows, step)[0])
        rows = name(_strays(rows, distances[rows.places]), "far from those of like cells")
    return readings.where(kept)


def _of_cell(values: Values, cells: Indices, what: Literal["min", "median", "max"]) -> Values:
    return np.asarray(pd.Series(values).groupby(cells).transform(what))


def _stray_targets(rows: Rows) -> Mask:
    """Above all but a few, and not borne out by the cell's readings."""
    sizes = np.abs(rows.targets)
    if sizes.max() <= 1.1:
        return np.zeros(sizes.size, np.bool_)
    gains = _of_cell(np.abs(rows.values), rows.cells, "max") / np.maximum(sizes, 1e-9)
    return np.asarray((sizes > 1.1) & (gains < 0.75 * np.median(gains[sizes >= 0.5])))


def _glitches(rows: Rows, usual: Values, limit: Values) -> Mask:
    """Far from their peers, and from their cell, whether that ages with those or is stuck."""
    errors = rows.values - usual
    own = [each - _of_cell(each, rows.cells, "median") for each in (errors, rows.values)]
    distances = np.abs([errors, *own]).min(0) / limit
    ratios = np.divide(rows.values, usual, np.ones_like(usual), where=np.abs(usual) > _LOW)
    # Cells keep to their own paths more closely than to their peers, so a low one's dropout shows.
    is_sudden = np.abs(own).min(0) > _SUDDEN * np.quantile(np.abs(own[0]), 0.75)
    is_low = ratios < 1 / _TIMES
    needed = np.select([is_low & is_sudden, is_low | (ratios > _TIMES)], [_NEAR, _FAR], _ABSURD)
    wild = (distances > needed) | _beyond_tail(distances)
    # A cell that goes to another level in its range, and stays there, has really failed.
    is_last, visits = np.roll(starts(rows.cells), -1), np.cumsum(rows.visit_starts())
    since = _of_cell(np.where(wild, 0, visits), rows.cells, "max")
    has_lasted = (visits[is_last][rows.cells] - since > 1) & (visits > since)
    is_possible = np.abs(rows.values - rows.targets) <= np.maximum(np.abs(rows.targets) + limit, 1)
    return np.asarray(wild & ~(has_lasted & is_possible))


def _strays(rows: Rows, distances: Values) -> Mask:
    """Whole cells, which may be of one reading, that are nowhere near their peers."""
    least = _of_cell(distances, rows.cells, "min")
    return _beyond_tail(least[starts(rows.cells)])[rows.cells]


def _beyond_tail(distances: Values) -> Mask:
    """The few that are far out, and have an empty stretch between them and the rest."""
    largest = np.sort(distances)[::-1][: 2 + int(_FEW * distances.size)]
    parted = largest[:-1][(largest[:-1] > _GAP * largest[1:]) & (largest[:-1] > _FAR)]
    return np.asarray(distances >= parted.min(initial=np.inf))
