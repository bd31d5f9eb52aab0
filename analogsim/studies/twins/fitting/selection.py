"""Choosing among models, and intervals, for any fit.

A unit is whatever is independent of the others, such as a cell or a ramp. Its readings are never
split. Units are dealt into groups, and groups into folds.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from analogsim.studies.statistics import mean_interval
from analogsim.studies.tables import Table, interval_text
from analogsim.studies.twins.measurements import Values

GROUPS, FOLDS = 40, 5
_CLEARLY = 0.9  # two-sided, so a model that is as good is called worse at most once in 20 times


def deal(units: int, seed: int) -> NDArray[np.int64]:
    """Each unit's group, from 0. With up to `GROUPS` units, each has its own."""
    return np.random.default_rng(seed).permutation(units) % GROUPS


def held_out(groups: int) -> NDArray[np.bool_]:
    """A row for each fold, true at the groups that it leaves out of its fit."""
    folds = min(FOLDS, groups)
    return np.asarray(np.arange(groups) % folds == np.arange(folds)[:, None])


class Candidate(NamedTuple):
    name: str
    parameters: int
    losses: Values
    """For each group, under the fit that left it out. Less is better."""


def simplest(candidates: Sequence[Candidate], negligible: float = 0) -> Candidate:
    """The one with the fewest parameters, of those that are not clearly worse than another.

    A mean loss that is greater by no more than `negligible` is not worse, however sure.
    """

    def is_beaten(one: Candidate) -> bool:
        excesses = (one.losses - other.losses for other in candidates)
        return any(e.mean() > negligible and mean_interval(e, _CLEARLY).low > 0 for e in excesses)

    ranked = sorted(candidates, key=lambda each: (each.parameters, each.losses.sum()))
    return next(each for each in ranked if not is_beaten(each))


def score_rows(candidates: Iterable[Candidate], chosen: Candidate) -> Table:
    rows = [["model", "parameters", "held-out loss, less the chosen model's (90% interval)"]]
    for each in sorted(candidates, key=lambda each: each.parameters):
        excess = interval_text(*mean_interval(each.losses - chosen.losses, _CLEARLY))
        rows.append([each.name, str(each.parameters), "chosen" if each is chosen else excess])
    return rows


def jackknife_margin(replicates: Values) -> Values:
    """Half the width of each number's 95% interval, from a row for each group left out in turn."""
    groups = len(replicates)
    return np.asarray(stdtrit(groups - 1, 0.975) * np.sqrt((groups - 1) * replicates.var(0)))
