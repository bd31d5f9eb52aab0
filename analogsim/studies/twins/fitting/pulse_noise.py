"""What successive readings say of noise: a step's stays, and a reading's is undone by the next."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from analogsim.studies.statistics import mean_interval
from analogsim.studies.twins.fitting.pulse_estimates import HALF, MOST_NOISE, STEP, WALK, numbers
from analogsim.studies.twins.fitting.pulse_model import Fit, paths
from analogsim.studies.twins.fitting.pulse_ramps import Ramps
from analogsim.studies.twins.measurements import Values

_BATCHES = 20
_CLEAR_OF_BOUND = 0.1


class StepNoise(NamedTuple):
    """Variances. An array is an estimate and the ends of its interval."""

    measured: float
    """Of the change in level from one reading to the next."""
    accumulating: float
    """The part of that which is the steps' own."""
    walk: Values
    """Of a pulse, in steps."""
    reading: Values


def step_noise(fit: Fit, ramps: Ramps, estimates: Values) -> StepNoise:
    changes, a_step = _changes(fit, ramps)
    steps = estimates[:, STEP] * estimates[0, HALF]
    a_step *= (steps[0] / numbers(fit)[[STEP, HALF]].prod()) ** 2
    squares = np.concatenate([each**2 for each in changes])
    undone = np.concatenate([-each[1:] * each[:-1] for each in changes])
    lasting = np.concatenate([each[1:] * (each[1:] + 2 * each[:-1]) for each in changes])

    # Blocks are the safer guide to the walk. Single readings replace them if they agree with them,
    # and are the more precise even with the step's own error counted.
    walk = estimates[:, WALK]
    if (near := _variance(lasting) / a_step)[1] > 0:
        reach = np.hypot(np.log(near[2] / near[0]), np.log(steps[2] / steps[1]))
        near = near[0] * np.exp([0, -reach, reach])
        if walk[1] <= near[0] <= walk[2] and near[2] * walk[1] < 0.7 * walk[2] * near[1]:
            walk = np.minimum(near, MOST_NOISE**2)

    added = walk * a_step
    if added[0] < squares.mean() / 2:
        reading = _wider(_variance((squares - added[0]) / 2), (added[[2, 1]] - added[0]) / 2)
    else:  # too little would be left of the subtraction
        reading = _variance(undone)
    # As a weight, it has the range's error too.
    reading = _wider(
        reading, reading[0] * ((estimates[0, HALF] / estimates[[2, 1], HALF]) ** 2 - 1)
    )
    return StepNoise(float(squares.mean()), float(added[0]), walk, np.maximum(reading, 0))


def _changes(fit: Fit, ramps: Ramps) -> tuple[list[Values], float]:
    """Each ramp's, less its path's, away from bounds; and their variance for a step noise of 1."""
    changes, variances = [], []
    usual = fit.steps_at(np.zeros(1))[:, 0]
    for cell, pair in enumerate(ramps.cells):
        one, blocks = replace(fit, own=fit.own[[cell]]), ramps.blocks.of(np.array([cell]))
        places = np.arange(1, max(len(ramp.readings) for ramp in pair))
        at = paths(one, blocks, places * blocks.gaps / blocks.samples)
        width = 1 if ramps.widths is None else ramps.widths[cell]  # mismatch scales no read noise
        for way, ramp in enumerate(pair):
            if ramp.readings.size:
                levels = at.levels[0, way, : len(ramp.readings) - 1]
                clear = levels[-1] - _CLEAR_OF_BOUND * blocks.bounded[way]
                count = max(int(np.searchsorted(levels, clear, "right")), 5)
                changes.append(width * np.diff(ramp.readings[1 : count + 1] - levels[:count]))
                variances.append((width * at.gains[0, way, 0] * usual[way]) ** 2 * ramp.pulses)
    return changes, float(np.average(variances, weights=list(map(len, changes))))


def _variance(terms: Values) -> Values:
    """Their mean. Neighbours are not independent, so the interval comes from batches of them."""
    batches = np.array_split(terms, min(_BATCHES, max(len(terms) // 4, 2)))
    mean, low, high = mean_interval([batch.mean() for batch in batches])
    if mean <= 0 or low < 0.3 * mean:
        return np.array([mean, low, max(high, high - mean)])
    # A variance's interval is lopsided, as its logarithm's is not.
    return np.asarray(mean * np.exp(np.array([0, low - mean, high - mean]) / mean))


def _wider(estimate: Values, errors: Values) -> Values:
    """With an independent error below and above."""
    return np.append(
        estimate[0], estimate[0] + np.hypot(estimate[1:] - estimate[0], errors) * [-1, 1]
    )
