"""From a fit to a profile's numbers and their intervals, by repeating it on simulated cells.

The simulator runs the fitted profile through the same ramps many times, and each copy is fitted as
the data were. The copies' mean error is taken off, and their scatter gives the intervals.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import stdtrit

from analogsim.chips.address import connect
from analogsim.chips.array import Array
from analogsim.chips.profiles import load_profile
from analogsim.studies.statistics import variance_factors
from analogsim.studies.twins.findings import Finding, Findings
from analogsim.studies.twins.fitting.pulse_likelihood import refitted
from analogsim.studies.twins.fitting.pulse_model import Fit, paths
from analogsim.studies.twins.fitting.pulse_paths import Response
from analogsim.studies.twins.fitting.pulse_ramps import SIGNS, Blocks, Ramps
from analogsim.studies.twins.measurements import Values
from firmware_bridge.messages import PULSE_COUNTS

MIDDLE, HALF, STEP, ASYMMETRY = range(4)
VARIANCES, TABLES = slice(4, 8), slice(8, None)
"""Places in a vector of numbers. The first two say which levels are weights of -1 to 1."""
WALK = VARIANCES.stop - 1

VARIANCE_KEYS = "pulse.step_spread", "pulse.asymmetry_spread", "pulse.bound_spread", "pulse.noise"
MOST_NOISE, LEAST_STEP = 10.0, 1e-6
_LOWEST = np.array([-np.inf, 0.05, LEAST_STEP, -1, 0, 0, 0, 0])
_HIGHEST = np.array([np.inf, np.inf, 1, 1, 1, 1, 1, MOST_NOISE**2])
_MOST_ENTRY = 100.0
_COPIES, _CELLS_A_COPY, _READINGS_A_BLOCK = 24, 48, 4
_LEAST_SIZE = 2e-4  # under this, rounding in the simulator is as large


def numbers(fit: Fit) -> Values:
    top, bottom = fit.bounds
    middle, half = (top - bottom) / 2, (top + bottom) / 2
    up, down = usual = np.maximum(fit.steps_at(np.array([middle]))[:, 0], 1e-12)
    tables = np.empty(0)
    if (points := fit.response.points) > 1:
        tables = fit.steps_at(middle + half * np.linspace(-1, 1, points)) / usual[:, None]
    means = middle, half, (up + down) / 2 / half, (up - down) / (up + down)
    return np.concatenate([means, fit.spreads / [1, 1, half**2], [fit.walk], tables.ravel()])


def allowed(values: Values) -> Values:
    """Within the schema's limits."""
    plain = values[: TABLES.start].clip(_LOWEST, _HIGHEST)
    return np.append(plain, values[TABLES].clip(0, _MOST_ENTRY))


def response_key(response: Response, values: Values) -> Any:
    if response.points == 1:
        return response.name
    up, down = values[TABLES].reshape(2, -1).tolist()
    return {"up": up, "down": down}


def estimated(fit: Fit, ramps: Ramps, seed: int) -> Values:
    """Three rows of numbers: the estimates, and the low and high ends of their intervals."""
    found, cells = allowed(numbers(fit)), len(fit.own)
    if ramps.widths is not None:
        found[VARIANCES][2] = 0  # what is left of it is the error in each cell's ends
    roomy = _widened(found, fit.response, ramps.blocks)
    keys = {"pulse.step": float(roomy[STEP]), "pulse.asymmetry": float(roomy[ASYMMETRY])}
    keys |= dict(zip(VARIANCE_KEYS, np.sqrt(roomy[VARIANCES]).tolist(), strict=True))
    keys["pulse.response"] = response_key(fit.response, roomy)
    size = _COPIES, _CELLS_A_COPY
    copies = list(map(ramps.alike, simulated(keys, roomy, fit, ramps, size, seed)))
    refits = np.array([numbers(refitted(fit, each, ramps.are_paired)) for each in copies])

    means = refits.mean(0)
    errors = refits.std(0, ddof=1) * np.sqrt(len(copies[0].levels) / cells + 1 / _COPIES)
    if not fit.response.is_soft:
        errors[[HALF, STEP]] = np.hypot(
            errors[[HALF, STEP]], found[[HALF, STEP]] * ramps.range_error
        )
    values = 2 * found - means

    # A variance is off by a factor, and its error is that of a chi-square with an offset.
    factors = np.minimum(found[VARIANCES] / np.maximum(means[VARIANCES], 1e-30), 4)
    values[VARIANCES] = sizes = found[VARIANCES] * factors
    spreads = errors[VARIANCES] * np.maximum(factors, 1) ** 2 + 1e-30
    if cells > _CELLS_A_COPY:  # zero cuts a small copy's scatter short, and not a large sample's
        spreads *= np.where(means < 2.5 * refits.std(0), 2, 1)[VARIANCES]
    of_walk = max(2 * (sizes[-1] / spreads[-1]) ** 2, 2 * ramps.blocks.present.sum())
    counts = np.array([max(cells - 1, 1)] * 3 + [of_walk])
    wholes = spreads * np.sqrt(counts / 2) * stdtrit(_COPIES - 1, 0.975) / 1.96

    # The other errors come from the spreads or, for a lone cell, the walk, which are estimates too.
    freedom = 1 / (1 / (_COPIES - 1) + 1 / (cells - 1 or of_walk))
    margins = stdtrit(freedom, 0.975) * errors * np.sqrt(max(factors[-1] if cells == 1 else 1, 1))
    lows, highs = values - margins, values + margins
    lows[VARIANCES], highs[VARIANCES] = (sizes + wholes * (f - 1) for f in variance_factors(counts))
    if fit.response != Response():
        # Seen from a misplaced middle, cells with different bounds seem to differ in asymmetry.
        lows[VARIANCES][1] -= (margins[MIDDLE] / found[HALF]) ** 2 * sizes[2] / 2
    return np.array([allowed(row) for row in (values, lows, highs)])


def _widened(values: Values, response: Response, blocks: Blocks) -> Values:
    """The same cells, with a range more beyond each end where the measured ramps met no bound."""
    above, below = (~blocks.bounded & (not response.is_soft)).astype(int)
    wider, widths = values.copy(), 1 + above + below
    wider[MIDDLE] += (above - below) * values[HALF]
    wider[HALF] *= widths
    wider[STEP] /= widths
    wider[VARIANCES][2] /= widths**2
    if response.points == 1:
        return allowed(wider)
    more = (response.points - 1) * np.array([[0, 0], [below, above]])
    tables = np.pad(values[TABLES].reshape(2, -1), more, "edge")
    return allowed(np.append(wider[: TABLES.start], tables))


def simulated(
    keys: dict[str, Any], scale: Values, fit: Fit, ramps: Ramps, size: tuple[int, int], seed: int
) -> list[Blocks]:
    """So many copies of the first so many cells' ramps, from the profile with these keys."""
    copies, cells = size
    blocks, (middle, half) = ramps.blocks.of(slice(cells)), scale[[MIDDLE, HALF]]
    # A few readings stand for each block, with the noise of all of its own.
    samples = np.minimum(blocks.samples, _READINGS_A_BLOCK)
    inside = np.minimum(np.arange(samples.max()) + 0.5, samples - 0.5) / samples - 0.5
    times = np.rint(blocks.pulses[..., None] + (inside * blocks.gaps)[:, :, None] + 1e-6)
    times = np.maximum.accumulate(
        (times * blocks.valid[..., None]).reshape(*samples.shape[:2], -1), 2
    )
    starts, continues = _starts(fit, ramps, cells)
    weights = np.clip((SIGNS.T * starts - middle) / half, -1, 1)
    if blocks.lowest is not None and blocks.lowest > -0.5:
        keys = keys | {"weights.bits": 24, "weights.coding": "unsigned"}
    read = np.empty((copies, *times.shape))
    with connect(load_profile("ideal", keys), seed) as chip:
        array = chip.program(np.tile(weights[:, :1], copies), weight_range=1, input_range=1)
        for turn, way in enumerate([0, 1, 0] if continues[0] else [0, 1]):
            if turn and not continues[way]:
                array.write(np.tile(weights[:, way, None], copies))
            for place, counts in enumerate(np.diff(times[:, way], prepend=0).T):
                _give(array, SIGNS[way] * counts[:, None])
                read[:, :, way, place] = array.read().T
    counted = (np.arange(samples.max()) < samples)[:, :, None]
    means = (read.reshape(copies, *blocks.levels.shape, -1) * counted).sum(-1) / samples
    noise = np.random.default_rng(seed).normal(
        0, np.sqrt(fit.reading / blocks.samples), means.shape
    )
    levels = (SIGNS * (middle + half * means) + noise) * blocks.valid
    return [replace(blocks, levels=each) for each in levels]


def _give(array: Array, counts: Values) -> None:
    while counts.any():
        part = counts.clip(-PULSE_COUNTS.high, PULSE_COUNTS.high)
        array.pulse(np.broadcast_to(part, array.shape))
        counts = counts - part


def _starts(fit: Fit, ramps: Ramps, cells: int) -> tuple[Values, list[bool]]:
    """Where each ramp is written to, and whether each direction goes on from the other instead.

    Where bounds differ, a start that suits a measured cell may lie outside a simulated one.
    """
    blocks = ramps.blocks
    starts = paths(fit, blocks, np.zeros_like(blocks.gaps)).free[:cells, :, 0]
    continues = [False, False]
    if fit.spreads[2] > 0.01**2:
        for way in range(2):
            firsts = np.array(
                [pair[way].readings[0] for pair in ramps.cells if pair[way].readings.size]
            )
            ends = -blocks.from_end(0)[blocks.present[:, 1 - way], 1 - way]
            is_near = abs(firsts.mean() - ends.mean()) < 0.1 + ends.std() / 2
            continues[way] = bool(is_near and firsts.var() - fit.reading > ends.var() / 4)
            starts[:, way] = firsts.mean()
    return starts, continues


def findings(fit: Fit, ramps: Ramps, table: Values) -> Findings:
    """An asymmetry, a spread or a noise is stated only if its interval leaves out zero."""
    found, response = Findings(), fit.response
    found.keys["pulse.step"] = Finding(*table[:, STEP].tolist())
    if response.points > 1:
        found.keys["pulse.response"] = Finding(*(response_key(response, row) for row in table))
    else:
        found.keys["pulse.response"] = Finding(response.name)
    value, low, high = table[:, ASYMMETRY].tolist()
    if response.points > 1 or (low * high > 0 and abs(value) > 1e-4):
        found.keys["pulse.asymmetry"] = Finding(value, low, high)
    else:
        found.bounds["pulse.asymmetry"] = max(-low, high)
    are_many = len(fit.own) > 1
    has_bounds = ramps.blocks.bounded.any() and ramps.widths is None
    sought = are_many, are_many and ramps.are_paired, are_many and has_bounds, True
    for key, variances, is_sought in zip(VARIANCE_KEYS, table[:, VARIANCES].T, sought, strict=True):
        if is_sought:
            add_size(found, key, variances)
    return found


def less_gain_errors(table: Values, variance: float, margin: float) -> Values:
    """An error in the gain that a cell is read with scales its steps and its bounds."""
    less = table.copy()
    for place in VARIANCES.start, VARIANCES.start + 2:
        value, *ends = table[:, place] - variance
        less[:, place] = value, *(value + np.hypot(ends - value, margin) * [-1, 1])
    return np.array([allowed(row) for row in less])


def capped(found: Findings) -> list[str]:
    caps = dict.fromkeys(found.keys.keys() - {"pulse.response"}, 1.0) | {"pulse.noise": MOST_NOISE}
    return [
        f"{key} would be {each.value:g} or beyond, where its fit stops."
        for key, each in found.keys.items()
        if key in caps and abs(each.value) >= caps[key]
    ]


def add_size(found: Findings, key: str, variances: Values) -> None:
    value, low, high = np.sqrt(variances).tolist()
    if low > 0 and value > _LEAST_SIZE:
        found.keys[key] = Finding(value, low, high)
    else:
        found.bounds[key] = max(high, _LEAST_SIZE)
