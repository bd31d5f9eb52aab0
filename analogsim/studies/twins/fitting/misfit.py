"""Whether a fit is poor. A fault must be both beyond chance and large enough to matter."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from analogsim.studies.statistics import variance_factors
from analogsim.studies.twins.findings import Findings
from analogsim.studies.twins.fitting.bins import Visits
from analogsim.studies.twins.fitting.estimates import Estimates
from analogsim.studies.twins.fitting.rows import Indices, Mask, means, starts
from analogsim.studies.twins.measurements import Values

FEWEST_CELLS = 10
_CHANCE = 0.002  # of a false alarm from each way of pooling the visits
_MEAN_TOLERANCE, _SPREAD_TOLERANCE = 0.25, 1.15  # in standard deviations, and as a ratio
_MISSED_SHARE = 0.05
_NEGLIGIBLE = 5e-4  # of full scale
_DISTANCE_TOLERANCE = 0.06  # from the normal distribution; a uniform one is at 0.057
_NOTABLE_KURTOSIS = 4.5


class Residuals(NamedTuple):
    visits: Visits
    scores: Values
    """Each visit's distance from the model's mean, in the model's standard deviations."""
    sigmas: Values

    @classmethod
    def of(cls, fit: Estimates, visits: Visits) -> "Residuals":
        sigmas = np.sqrt(fit.variance)[visits.bins]
        return cls(visits, (visits.errors - fit.mean[visits.bins]) / sigmas, sigmas)


def judged(fit: Estimates, residuals: Residuals, sources: Sequence[str], step: float) -> Findings:
    """`step` is that of the readings' own quantisation, or 0."""
    found, visits = Findings(), residuals.visits
    targets, ages_s = (each[visits.bins] for each in fit.bins.places[:2])
    across, along = (np.unique(each, return_inverse=True)[1] for each in fit.bins.places[:2])
    coarse = 4 * across // (across.max() + 1) * (along.max() + 1) + along
    for pools in across, along, coarse, np.arange(along.size):
        if miss := _worst_miss(residuals, pools[visits.bins]):
            members, words = miss
            where = f"targets {_span(targets[members])} of full scale"
            where += f" and ages {_span(ages_s[members])} s" * bool(ages_s.any())
            found.problems.append(f"No model has the readings' shape: at {where}, {words}.")
            break
    if len(sources) > 1 and (miss := _worst_miss(residuals, visits.sources)):
        source = sources[visits.sources[miss[0]][0]]
        found.problems.append(f"The sources disagree: in {source}, {miss[1]}. Fit them separately.")
    _judge_distribution(found, fit, residuals, step)
    return found


def _span(values: Values) -> str:
    least, most = f"{values.min():.3g}", f"{values.max():.3g}"
    return f"of {least}" if least == most else f"from {least} to {most}"


def _worst_miss(residuals: Residuals, pools: Indices) -> tuple[Mask, str] | None:
    """The visits of the pool that the model misses most, if it misses enough of them."""
    visits, scores, sigmas = residuals
    counts = np.bincount(pools)
    # A cell's visits may be all but the same, so each cell counts once.
    pairs = np.sort(visits.cells * counts.size + pools)
    cells = np.bincount(pairs[starts(pairs)] % counts.size, minlength=counts.size)
    tail, mean = _CHANCE / 4 / np.count_nonzero(counts), means(pools, scores)
    squares = (scores - mean[pools]) ** 2
    variance, sigma = means(pools, squares), means(pools, sigmas) + 1e-12
    kurtosis = np.maximum(means(pools, squares**2) / (variance**2 + 1e-30), 3)
    kurtosis = np.maximum(kurtosis, np.average(kurtosis, weights=counts))
    freedom = np.maximum(2 * (cells - 1) / (kurtosis - 1), 0.1)
    spread = np.sqrt(variance * cells / np.maximum(cells - 1, 1))
    least, most = spread * np.sqrt(variance_factors(freedom, tail))
    offset = np.abs(mean) + ndtri(tail) * np.maximum(spread, 1) / np.sqrt(np.maximum(cells, 1))
    slack = _NEGLIGIBLE / sigma
    excesses = np.array(
        [
            offset - _MEAN_TOLERANCE - slack,
            least - _SPREAD_TOLERANCE - slack,
            1 / _SPREAD_TOLERANCE - most - slack,
        ]
    )
    excesses[:, cells < FEWEST_CELLS] = -1
    if counts[excesses.max(0) > 0].sum() < _MISSED_SHARE * scores.size:
        return None
    kind, pool = np.unravel_index(excesses.argmax(), excesses.shape)
    words = f"their spread is {spread[pool]:.2g} times the model's"
    if kind == 0:
        words = f"their mean is {abs(mean[pool]):.2g} standard deviations from the model's"
    return pools == pool, words


def _samples(fit: Estimates, residuals: Residuals, step: float) -> Iterator[tuple[Values, int]]:
    """Scores that should be normal, and how many cells they are of: all, the newest, the oldest."""
    visits, scores, sigmas = residuals
    targets, ages_s = (each[visits.bins] for each in fit.bins.places[:2])
    usable = sigmas > _NEGLIGIBLE
    if (targets + visits.errors).min() > -_NEGLIGIBLE:  # conductances are skewed near zero
        usable &= targets + fit.mean[visits.bins] > 2 * sigmas
    dither = step / sigmas * np.random.default_rng(0).uniform(-0.5, 0.5, scores.size)
    smooth = (scores + dither) / np.sqrt(1 + (step / sigmas) ** 2 / 12)
    for chosen in usable, usable & (ages_s == ages_s.min()), usable & (ages_s == ages_s.max()):
        if (cells := int(starts(visits.cells[chosen]).sum())) >= FEWEST_CELLS:
            yield smooth[chosen], cells


def _judge_distribution(found: Findings, fit: Estimates, residuals: Residuals, step: float) -> None:
    kurtoses = []
    for scores, cells in _samples(fit, residuals, step):
        z = np.sort(scores - scores.mean()) / (scores.std() + 1e-12)
        distance = np.abs(ndtr(z) - (np.arange(z.size) + 0.5) / z.size).max()
        kurtoses.append(kurtosis := np.mean(z**4))
        if distance - 1.1 / np.sqrt(cells) > _DISTANCE_TOLERANCE:
            # Two values alone give 1, and a normal distribution 3.
            if kurtosis - np.mean(z**3) ** 2 < 3:
                what = "fall into two populations, or are very lopsided; fit each kind separately"
            else:
                share = np.sort(z**2)[-max(1, z.size // 20) :].sum() / z.size
                what = (
                    f"have heavy tails: the worst 5% hold {share:.0%} of the variance, against "
                    "28% in a normal distribution"
                )
            found.problems.append(f"A profile's errors are normal, and these {what}.")
            return
    if kurtoses and kurtoses[0] > _NOTABLE_KURTOSIS + 10 / np.sqrt(residuals.scores.size):
        found.notes.append(
            f"The errors have heavier tails than a profile's (a kurtosis of {kurtoses[0]:.2g}, "
            "against 3), so it gives their spread, but too few of the largest."
        )
