"""Stuck cells, which are counted and set aside so that they do not pass for noise."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import ndtri

from analogsim.studies.statistics import share_interval
from analogsim.studies.twins.findings import Finding, Findings
from analogsim.studies.twins.fitting.bins import age_bins, target_bins
from analogsim.studies.twins.fitting.rows import Indices, Mask, Rows, means, starts
from analogsim.studies.twins.measurements import Values

_OUTLYING = 4.5  # standard deviations
_TAIL_SHARE = 0.001  # so few that are only just outlying may be the tail of the healthy cells
_PEERS, _FEWEST_PEERS = 50, 3  # cells that say what is usual for a target: on average, and at least
_NEAR = 1 / 3  # of the way from a stuck level to where the cell should be


def find_stuck(rows: Rows, step: float) -> tuple[Mask, Findings]:
    """Their rows, and their shares. `step` is that of the readings' own quantisation, or 0."""
    firsts, found = starts(rows.cells), Findings()
    known = rows.baselines[firsts] == 0
    if not known.any():
        return known[rows.cells], found
    # At each cell's first and last readings: a stuck one may stand out only once others age.
    ends = [against_peers(rows.where(each), step) for each in (firsts, np.roll(firsts, -1))]
    value, usual, limit = map(np.array, zip(*ends, strict=True))
    level, sizes = means(rows.cells, rows.values), np.abs(rows.targets[firsts][known])
    lowest = sizes.min() if sizes.min() < _NEAR * sizes.max() else 0
    # Each as a height above where it sticks. Off may be zero or the lowest target, and on may be
    # full scale or a short.
    kinds = {
        "faults.stuck_off": (np.maximum(np.abs(level), np.abs(value)), np.abs(usual), (0, lowest)),
        "faults.stuck_on": (1 - np.minimum(level, value), 1 - usual, (0, -1)),
    }
    healthy, is_still = np.ones_like(known), np.ptp(value, axis=0) < limit.min(0)
    for key, (actual, due, floors) in kinds.items():
        near = [(due - at > limit) & (actual - at < _NEAR * (due - at)) for at in floors]
        stuck = known & is_still & (np.any(near, 0) & (np.abs(value - usual) > limit)).any(0)
        is_sure = (np.abs(value - usual) > 2 * limit)[:, stuck].any()
        stuck &= is_sure or stuck.sum() > 2 + _TAIL_SHARE * known.sum()
        healthy &= ~stuck
        # A cell that is due near the stuck level tells nothing either way.
        floor = np.median(actual[:, stuck]) if stuck.any() else 0
        trials = int(np.count_nonzero(stuck | known & (due - floor > limit).any(0)))
        if stuck.any():
            found.keys[key] = Finding(*share_interval(int(stuck.sum()), trials, 0.95))
        elif trials:
            found.bounds[key] = share_interval(0, trials, 0.95).high
    return ~healthy[rows.cells], found


def against_peers(one: Rows, step: float) -> tuple[Values, Values, Values]:
    """Each cell's reading, the median of its peers', and how far from that is outlying."""
    ages = age_bins(one.ages_s)[0]
    peers: list[NDArray[Any]] = [one.baselines > 0, target_bins(one.targets)[0], ages]
    aims = one.targets + _slopes(one, ages) * one.targets
    # Each age's own change, as ages may be pooled below.
    aims += pd.Series(one.values - aims).groupby(ages).transform("median").to_numpy()
    errors = pd.Series(one.values - aims)
    while len(peers) > 1 and len(errors) < _PEERS * errors.groupby(peers).ngroups:
        if (peers[1] == 0).all():
            del peers[1]
        else:
            peers[1] = peers[1] // 2
    centres = _medians(errors, peers)
    gaps = (errors - centres).abs()
    widths = np.maximum(_medians(gaps, peers), gaps.median())
    limits = _OUTLYING * np.maximum(widths / ndtri(0.75), max(step, 1e-4))
    return one.values, aims + centres, limits


def _medians(values: "pd.Series[float]", peers: list[NDArray[Any]]) -> Values:
    """That of all, for a row with so few peers that it would be its own."""
    groups = values.groupby(peers)
    has_peers = groups.transform("size") >= _FEWEST_PEERS
    return np.asarray(groups.transform("median").where(has_peers, values.median()))


def _slopes(one: Rows, ages: Indices) -> Values:
    """Of the error against the target, at each cell's age, through the medians of two halves.

    Few cells need peers of other targets, whose common decay would hide an outlier.
    """
    table = pd.DataFrame({"target": one.targets, "error": one.values - one.targets})
    is_high = table.target > table.target.mean()
    low, high = (
        table.where(half).groupby(ages).transform("median") for half in (~is_high, is_high)
    )
    rise = high - low
    return np.asarray((rise.error / rise.target).where(rise.target > 0.1, 0))
