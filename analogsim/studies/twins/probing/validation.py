"""Run a chip and its twin on products that the twin was not fitted to."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from analogsim.chips.address import connect
from analogsim.studies.twins.probing.fabrication import Fabrication
from analogsim.studies.twins.probing.meter import Effort, Meter
from analogsim.studies.twins.probing.patterns import random_products
from analogsim.studies.twins.probing.regions import Region
from analogsim.studies.twins.probing.response import Response
from analogsim.studies.twins.probing.verdict import TWIN_RUNS, HeldOut
from device_profiles import Profile

_READINGS, _FEWEST_VECTORS, _MOST_VECTORS = 8192, 16, 128
_MEAN_SIZE = 0.8  # of a normal error, in standard deviations


def _vector_count(regions: Sequence[Region]) -> int:
    wanted = _READINGS // sum(region.outputs for region in regions)
    return min(_MOST_VECTORS, max(_FEWEST_VECTORS, wanted))


def effort(regions: Sequence[Region]) -> Effort:
    return Effort(_vector_count(regions) * len(regions), sum(region.cells for region in regions))


def held_out(
    meter: Meter,
    twin: Profile,
    known: Fabrication,
    response: Response,
    regions: Sequence[Region],
    rng: Generator,
) -> list[HeldOut]:
    chip, count, parts = meter.declared, _vector_count(regions), []
    # The chip may be a simulation, and must not share its noise with the twin.
    twin_meter = Meter(connect(twin, int(rng.integers(2**32, 2**63))))
    for region in regions:
        sizes = rng.random((count, region.inputs))
        weights, vectors = random_products(chip, region.outputs, sizes, rng, aligned=False)
        readings = []
        for each in meter, *[twin_meter] * TWIN_RUNS:
            each.write(region, weights)
            readings.append(each.read(vectors))
        measured, *runs = readings
        predicted, sums, tile = np.mean(runs, 0), vectors @ weights.T, known.tile(region)
        slopes = response.slopes(predicted, tile.heights)
        doubt = known.doubt("mismatch") * np.square(vectors) @ np.square(weights).T
        doubt *= np.square(tile.output_gains)
        doubt = np.square(slopes) * (doubt + known.doubt("offset_mismatch"))
        variances = np.var(runs, 0, ddof=1) * (1 + 1 / TWIN_RUNS)
        if variances.mean() < chip.step**2 / 8:
            # With so little noise, the least error in the map moves some sums by a whole step.
            doubt += np.minimum(chip.step**2 / 6, _MEAN_SIZE * chip.step * np.sqrt(doubt))
        outputs = chip.output(sums), measured, np.array(runs), variances + doubt
        parts.append(HeldOut(region.tile, weights, vectors, slopes, *outputs))
    return parts
