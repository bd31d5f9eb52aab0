"""The model of pulse ramps, and first guesses at its numbers.

A ramp is its cell's noiseless path, plus a walk of accumulated step noise, plus reading noise.
Cells differ by Gaussian offsets of their gain, asymmetry and bounds.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from analogsim.studies.twins.fitting.pulse_paths import Response, path, steps_at
from analogsim.studies.twins.fitting.pulse_ramps import SIGNS, Blocks
from analogsim.studies.twins.measurements import Values

# A cell's own numbers: where its two ramps start, and its offsets.
STARTS, GAIN, ASYMMETRY, BOUNDS, OWN = slice(0, 2), 2, 3, slice(4, 6), 6
NO_VARIANCE = 1e-10


@dataclass(frozen=True)
class Fit:
    response: Response
    shared: Values
    """The logarithms of the steps, up and then down; and the sizes of the top and bottom."""
    own: Values
    spreads: Values
    """Variances between cells, of the gain, the asymmetry and the bounds."""
    walk: float
    """The variance of a pulse, in steps squared."""
    reading: float
    """The variance of a reading, as the mean of a block feels it."""

    @property
    def steps(self) -> Values:
        return np.exp(self.shared[:-2]).reshape(2, -1)

    @property
    def bounds(self) -> Values:
        return self.shared[-2:]

    @property
    def step(self) -> float:
        """The mean of up and down at a level of 0."""
        return float(self.steps_at(np.zeros(1)).mean())

    def steps_at(self, levels: Values) -> Values:
        """Up and down, at the same true levels."""
        return steps_at(self.response, self.steps, self.bounds, SIGNS * levels)

    def leverage(self) -> Values:
        """How far a change of asymmetry changes each direction's step."""
        steps = self.steps_at(np.zeros(1))[:, 0]
        return np.asarray(SIGNS[:, 0] * steps.mean() / steps)


class Paths(NamedTuple):
    free: Values
    limits: Values
    log_steps: Values
    gains: Values

    @property
    def levels(self) -> Values:
        return np.minimum(self.free, self.limits)


def paths(fit: Fit, blocks: Blocks, pulses: Values | None = None) -> Paths:
    """At the blocks' middles, or after these pulses."""
    own = fit.own
    gains = 1 + own[:, [GAIN, GAIN]]
    if own[:, ASYMMETRY].any():
        gains *= 1 + own[:, ASYMMETRY, None] * fit.leverage()
    gains = np.maximum(gains, -0.01)[..., None]  # a floor above zero would let a dead cell drag all
    bounds = np.maximum(fit.bounds + own[:, BOUNDS], 0.02)[..., None]
    since = (blocks.pulses if pulses is None else pulses) - blocks.pulses[..., :1]
    starts = own[:, STARTS, None]
    free, log_steps = path(fit.response, fit.steps, starts, bounds, bounds[:, ::-1], since * gains)
    reach = np.array([[1], [1 if blocks.lowest is None else -blocks.lowest]])
    is_hard = blocks.bounded[:, None] & (~np.array(fit.response.is_soft) | (reach < 1))
    return Paths(
        free, np.where(is_hard, bounds * reach, np.inf), log_steps, np.maximum(gains, 0.01)
    )


def first_guess(response: Response, blocks: Blocks) -> Fit:
    """From the time that each ramp takes to go half of its way."""
    first, last = blocks.levels[..., 0], blocks.from_end(0)
    rises = np.maximum(last - first, 0.01)
    early = blocks.valid & (blocks.levels < (first + rises / 2)[..., None])
    paces = rises / 2 / (np.maximum(early.sum(2) - 0.5, 0.5) * blocks.gaps[..., 0])
    ends = np.where(blocks.levelled(), last, np.maximum(last + 0.05, 1))
    if response.is_soft:
        ends = np.maximum(ends, 0.1)
        paces *= ends / np.maximum(ends - first - rises / 4, 0.05)
    steps = np.nanmedian(np.where(blocks.present, paces, np.nan), 0)
    own, are_many = np.zeros((len(first), OWN)), len(first) > 1
    own[:, STARTS] = first
    if are_many:
        own[:, GAIN] = (paces / steps * blocks.present).sum(1) / blocks.present.sum(1) - 1
        own[:, BOUNDS] = (ends - 1) * (blocks.present & blocks.bounded)
        if blocks.lowest is not None:
            own[:, BOUNDS][:, 1] *= blocks.lowest < -0.5
    spreads = np.array([0.01, 1e-3, 0.01]) if are_many else np.full(3, NO_VARIANCE)
    shared = np.append(np.repeat(np.log(steps), response.points), [1, 1])
    return Fit(response, shared, own, spreads, 1.0, 1e-3)


def as_table(fit: Fit, points: int) -> Fit:
    """A first guess at a table, from a simpler fit."""
    shares = np.tile(np.linspace(-1, 1, points), (2, 1))
    levels = shares * np.where(shares > 0, fit.bounds[:, None], fit.bounds[::-1, None])
    steps = steps_at(fit.response, fit.steps, fit.bounds, levels)
    steps = np.maximum(steps, 0.03 * steps.max(1, keepdims=True))
    return replace(fit, response=Response(points), shared=np.append(np.log(steps), fit.bounds))
