"""Stuck cells, which are counted and set aside so that they do not pass for noise."""

import numpy as np
import pandas as pd
from scipy.special import ndtri

from analogsim.studies.statistics import share_interval
from analogsim.studies.twins.findings import Finding, Findings
from analogsim.studies.twins.fitting.bins import age_bins, target_bins
from analogsim.studies.twins.fitting.rows import Rows, means, starts
from analogsim.studies.twins.measurements import Values

_KEYS = ("faults.stuck_off", "faults.stuck_on")
_OUTLYING = 4.5  # standard deviations
_PEERS = 50  # the fewest cells that say what is usual for a target
_NEAR = 1 / 3  # of the way from a stuck level to where the cell should be


def without_stuck(rows: Rows, step: float) -> tuple[Rows, Findings]:
    """`step` is that of the readings' own quantisation, or 0."""
    firsts, found = starts(rows.cells), Findings()
    known = rows.baselines[firsts] == 0
    if not known.any():
        return rows, found
    level, sizes = means(rows.cells, rows.values), np.abs(rows.targets[firsts][known])
    off = sizes.min() if sizes.min() < _NEAR * sizes.max() else 0  # a cell need not reach zero
    # For stuck off and stuck on. A cell that is due near a stuck level tells nothing either way.
    stuck, telling = np.zeros((2, 2, known.size), np.bool_)
    for ends in firsts, np.roll(firsts, -1):  # a stuck cell may stand out only once others age
        one = rows.where(ends)
        usual, sigma = _usual(one)
        limit = _OUTLYING * np.maximum(sigma, max(step, 1e-4))
        actual, due = (np.array([np.abs(each) - off, 1 - each]) for each in (level, usual))
        is_near = actual < np.where(due > limit, _NEAR * due, -limit)
        stuck |= known & is_near & (np.abs(one.values - usual) > limit)
        telling |= stuck | known & (due > limit)
    for key, hits, trials in zip(_KEYS, stuck.sum(1), telling.sum(1), strict=True):
        if hits:
            found.keys[key] = Finding(*share_interval(int(hits), int(trials), 0.95))
        elif trials:
            found.bounds[key] = share_interval(0, int(trials), 0.95).high
    healthy = ~stuck.any(0)
    if count := np.count_nonzero(~healthy):
        found.notes.append(f"Stuck cells, {count:,} in all, were left out of the other fits.")
    return rows.where(healthy[rows.cells]), found


def _usual(one: Rows) -> tuple[Values, Values]:
    """Where each cell's peers are, and their spread, by medians that outliers do not move."""
    peers = [one.baselines > 0, target_bins(one.targets)[0], age_bins(one.ages_s)[0]]
    errors = pd.Series(one.values - one.targets)
    while len(peers) > 1 and len(errors) < _PEERS * errors.groupby(peers).ngroups:
        if (peers[1] == 0).all():
            del peers[1]
        else:
            peers[1] = peers[1] // 2
    centres = errors.groupby(peers).transform("median")
    gaps = (errors - centres).abs()
    widths = np.maximum(gaps.groupby(peers).transform("median").to_numpy(), gaps.median())
    return one.targets + centres.to_numpy(), widths / ndtri(0.75)
