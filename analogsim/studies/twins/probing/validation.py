"""Check a twin on products that it was not fitted to."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from analogsim.chips.address import connect
from analogsim.studies.statistics import mean_interval
from analogsim.studies.twins.findings import Finding, Findings
from analogsim.studies.twins.measurements import Values
from analogsim.studies.twins.probing.declared import Declared
from analogsim.studies.twins.probing.estimates import CHANCE, SMALLEST, Jackknife
from analogsim.studies.twins.probing.fabrication import Fabrication
from analogsim.studies.twins.probing.meter import Effort, Meter
from analogsim.studies.twins.probing.patterns import random_products
from analogsim.studies.twins.probing.regions import Region
from analogsim.studies.twins.probing.response import Response
from device_profiles import Profile

_READINGS, _FEWEST_VECTORS, _MOST_VECTORS = 8192, 16, 128
_TWIN_RUNS = 8
_MEAN_SIZE = 0.8  # of a normal error, in standard deviations
_RATIOS, _SHARED_RATIOS = (0.6, 1.25), (0.4, 2.5)
"""Between which the residuals' variance may lie, as a multiple of what the twin expects."""
_HARMLESS = 0.005
"""Of the products' RMS."""
_MOST_PATTERN, _MOST_SHARED = 0.1, 0.1
"""Of the residuals' variance."""


def _neighbours(values: Values) -> Values:
    padded = np.pad(values, ((0, 0), (1, 1)))
    return padded[:, :-2] + padded[:, 2:]


_PATTERNS: dict[str, Callable[[Values, Values], Values]] = {
    "the neighbouring outputs, as with crosstalk": lambda x, w: _neighbours(x @ w.T),
    "the neighbouring inputs, as with crosstalk or resistive wires": lambda x, w: (
        _neighbours(x) @ w.T
    ),
    "the vector before, as when outputs settle slowly": lambda x, w: np.roll(x @ w.T, 1, 0),
    "the inputs' size, as when their two signs differ": lambda x, w: np.abs(x) @ w.T,
    "the weights' size, as when their two signs differ": lambda x, w: x @ np.abs(w).T,
    "the sums themselves, as when a supply sags or the cells drift": lambda x, w: x @ w.T,
    "the square of the sums, as with an uneven output stage": lambda x, w: np.square(x @ w.T),
}


class Check(NamedTuple):
    """Each is (vectors, the outputs of all regions)."""

    nominal: Values
    measured: Values
    predicted: Values
    variances: Values
    """Of the difference between the last two, if the twin is right."""
    findings: Findings


def _vector_count(regions: Sequence[Region]) -> int:
    wanted = _READINGS // sum(region.outputs for region in regions)
    return min(_MOST_VECTORS, max(_FEWEST_VECTORS, wanted))


def check_effort(regions: Sequence[Region]) -> Effort:
    return Effort(_vector_count(regions) * len(regions), sum(region.cells for region in regions))


def check(
    meter: Meter,
    twin: Profile,
    known: Fabrication,
    response: Response,
    regions: Sequence[Region],
    rng: Generator,
) -> Check:
    chip, count, parts = meter.declared, _vector_count(regions), []
    # The chip may be a simulation, and must not share its noise with the twin.
    twin_meter = Meter(connect(twin, int(rng.integers(2**32, 2**63))))
    for region in regions:
        sizes = rng.random((count, region.inputs))
        weights, vectors = random_products(chip, region.outputs, sizes, rng, aligned=False)
        readings = []
        for each in meter, *[twin_meter] * _TWIN_RUNS:
            each.write(region, weights)
            readings.append(each.read(vectors))
        measured, *runs = readings
        predicted, sums, tile = np.mean(runs, 0), vectors @ weights.T, known.tile(region)
        slopes = response.slopes(predicted, tile.heights)
        doubt = known.doubt("mismatch") * np.square(vectors) @ np.square(weights).T
        doubt = np.square(slopes) * (doubt + known.doubt("offset_mismatch"))
        variances = np.var(runs, 0, ddof=1) * (1 + 1 / _TWIN_RUNS)
        if variances.mean() < chip.step**2 / 8:
            # With so little noise, the least error in the map moves some sums by a whole step.
            doubt += np.minimum(chip.step**2 / 6, _MEAN_SIZE * chip.step * np.sqrt(doubt))
        variances += doubt
        patterns = [slopes * pattern(vectors, weights) for pattern in _PATTERNS.values()]
        # Patterns are sought apart from what outputs share, which gives them no evidence each.
        centred = [each - each.mean(1, keepdims=True) for each in (measured - predicted, *patterns)]
        parts.append(np.array([chip.output(sums), measured, predicted, variances, *centred]))
    nominal, measured, predicted, variances, *centred = np.concatenate(parts, axis=2)
    result = Check(nominal, measured, predicted, variances, Findings())
    _judge(result, chip, centred, len(regions))
    return result


def _judge(result: Check, chip: Declared, centred: list[Values], regions: int) -> None:
    nominal, measured, predicted, variances, findings = result
    residuals, signal, (own, *patterns) = measured - predicted, float(nominal.std()), centred
    harmless = ((SMALLEST if chip.is_digital else _HARMLESS) * signal) ** 2
    shared = np.square(residuals).mean() - np.square(own).mean()
    shared_share = shared / (np.square(residuals).mean() or 1)
    is_shared = shared > harmless and shared_share > _MOST_SHARED + 2 * regions / len(own.T)
    # What outputs share is drawn few times, so that its size varies much from check to check.
    least, most = _SHARED_RATIOS if is_shared else _RATIOS
    powers = [np.square(residuals), variances, np.square(measured - nominal)]
    units = np.transpose([np.ones(len(nominal.T)), *(each.mean(0) for each in powers)])

    def statistics(totals: Values) -> Values:
        found, expected, error = np.moveaxis(totals[..., 1:] / totals[..., :1], -1, 0)
        ends = found - most * expected, least * expected - found
        return np.stack([*ends, found, expected, error], -1)

    found = Jackknife.of(statistics, units)
    missed, expected, error = map(found.spread, (2, 3, 4))
    sizes = f"by {missed.sigma / signal:.1%} of their RMS, where its noise accounts for"
    sizes = f"The twin misses held-out products {sizes} {expected.sigma / signal:.1%}."
    if any(found.values[end] - found.margin(end, CHANCE) > harmless for end in (0, 1)):
        findings.problems.append(sizes)
    else:
        findings.notes.append(sizes)
    shares = [_explained(own, pattern) for pattern in patterns]
    share, name = max(zip(shares, _PATTERNS, strict=True))
    if share > _MOST_PATTERN and share * missed.sigma**2 > harmless:
        findings.problems.append(f"{share:.0%} of the residuals' variance follows {name}.")
    if is_shared:
        findings.unresolved.append(
            f"A tile's outputs share {shared_share:.0%} of their noise, as with a reference "
            "column. The twin has as much noise, but each output has its own."
        )
    floor = signal * 2.0**-24
    bits, most, least = np.log2(signal / np.maximum(error[:3], floor)).tolist()
    findings.derived["effective bits of a product"] = Finding(bits, least, most, "measured")


def _explained(residuals: Values, pattern: Values) -> float:
    """The share of their variance, or zero if chance could give it."""
    pulls = (residuals * pattern).sum(0)
    _, low, high = mean_interval(pulls, 1 - CHANCE / len(_PATTERNS))
    if not (low > 0 or high < 0):
        return 0.0
    return float(pulls.sum() ** 2 / (np.square(pattern).sum() * np.square(residuals).sum()))
