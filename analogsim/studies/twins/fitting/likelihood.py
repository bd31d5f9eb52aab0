"""Fitting a model to bins, for every fold at once.

The loss is the Gaussian one of each visit alone. It gives the right mean and variance whatever the
errors' distribution, and however a cell's visits are correlated.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from analogsim.studies.twins.fitting.bins import Bins
from analogsim.studies.twins.fitting.model import LOGARITHMS, POSITIVE, SIGMAS, TINY, Model
from analogsim.studies.twins.fitting.selection import held_out
from analogsim.studies.twins.measurements import Values

LEAST_VARIANCE = 1e-8
"""Added to the readings' and the model's alike, so that noiseless cells have a finite loss."""
_MOST_STEPS = 60
# What is left to gain of the summed loss, in which one standard error costs 0.5.
_SETTLED, _ROUGHLY_SETTLED = 0.001, 0.03
_LOGARITHM_LIMITS = {"start_s": (1e-9, 1e6), "leak_s": (1e-9, 1e12)}


class Replicates(NamedTuple):
    around: Values
    """The fitted numbers, with any standard deviation that is near zero raised a little."""
    steps: Values
    """How they move as each group is left out."""


class Likelihood:
    def __init__(self, model: Model, bins: Bins) -> None:
        self.model, self.bins = model, bins
        self._bases = {name: model.basis(name, *bins.places[:2]) for name in model.parts}
        names = np.repeat([*model.parts], [each.shape[1] for each in self._bases.values()])
        self._positive, self._sigmas = np.isin(names, POSITIVE), np.isin(names, SIGMAS)
        self._logarithms = np.isin(names, LOGARITHMS)
        self.limits = np.array([np.where(self._positive, TINY, -1), np.ones(model.count)])
        for name, limits in _LOGARITHM_LIMITS.items():
            self.limits[:, names == name] = np.log(limits)[:, None]
        guesses = {name: self._guess(name) for name in model.parts}
        self._start = np.clip([guesses[name] for name in names], *self.limits)

    def fitted(self) -> Values:
        sums = self.bins.sums.sum(0, keepdims=True)
        return np.asarray(self._solve(sums, self._start[None].copy(), _SETTLED)[0])

    def held_out(self, hints: Mapping[str, Values]) -> tuple[Values, Values]:
        """Each group's loss under a fit to the other folds, and each fold's numbers.

        The losses' mean is that of one visit. `hints` give some terms a start, fold by fold.
        """
        sums = self.bins.sums
        left_out = held_out(len(sums))
        start = np.tile(self._start, (len(left_out), 1))
        for name, hint in hints.items():
            start[:, self.model.parts[name]] = hint
        training = np.tensordot(~left_out, sums, 1)
        numbers = self._solve(training, self._lifted(start), _ROUGHLY_SETTLED)
        (mean, variance), folds = self.moments(numbers), left_out.argmax(0)
        return self._loss(sums, mean[folds], variance[folds]) / sums[:, 0].sum(1).mean(), numbers

    def replicates(self, numbers: Values) -> Replicates:
        around = self._lifted(numbers)
        others = self.bins.sums.sum(0) - self.bins.sums
        # A few groups at a time, to bound the memory.
        parts = [self._slopes(around[None], sums) for sums in np.array_split(others, 8)]
        pull, curvature = map(np.concatenate, zip(*parts, strict=True))
        return Replicates(around, _step(pull, curvature, 1e-9))

    def moments(self, numbers: Values) -> tuple[Values, Values]:
        """Of a visit in each bin, for each row of `numbers`."""
        return self._moments(self._values(numbers), (len(numbers),))

    def _lifted(self, numbers: Values) -> Values:
        """With no standard deviation so small that it has no slope."""
        return np.where(self._sigmas, np.maximum(numbers, 0.05 * self._start), numbers)

    def _guess(self, name: str) -> float:
        count, total, squares = self.bins.sums.sum(0)
        scatter = (squares - total**2 / np.maximum(count, 2)).sum() / count.sum()
        sigma, ages_s = float(np.sqrt(max(scatter, LEAST_VARIANCE))), self.model.domain.ages_s
        if name in LOGARITHMS:
            return float(np.log(ages_s[0] if name == "start_s" else 3 * ages_s[-1]))
        return {"write": sigma, "spread": sigma / 2, "drift": 0.02, "drift_spread": 0.01}.get(
            name, 0.0
        )

    def _values(self, numbers: Values) -> dict[str, Values]:
        parts = self.model.parts
        return {name: numbers[:, parts[name]] @ basis.T for name, basis in self._bases.items()}

    def _moments(self, values: dict[str, Values], shape: tuple[int, ...]) -> tuple[Values, Values]:
        mean, variance = self.model.moments(values, self.bins.places)
        zero = np.zeros((*shape, 1))
        return mean + zero, variance + self.bins.read_variances + LEAST_VARIANCE + zero

    @staticmethod
    def _squares(sums: Values, mean: Values) -> Values:
        count, total, squares = sums.swapaxes(0, 1)
        about_mean = squares - 2 * mean * total + count * mean**2
        return np.asarray(about_mean + count * LEAST_VARIANCE)

    def _loss(self, sums: Values, mean: Values, variance: Values) -> Values:
        terms = sums[:, 0] * np.log(variance) + self._squares(sums, mean) / variance
        return np.asarray(terms.sum(1) / 2)

    def _slopes(self, numbers: Values, sums: Values) -> tuple[Values, Values]:
        """The loss's downhill slope and its expected curvature."""
        nudges = TINY * np.eye(len(self._bases) + 1)[1:, :, None, None]
        values = self._values(numbers)
        nudged = {name: values[name] + nudge for name, nudge in zip(values, nudges, strict=True)}
        means, variances = self._moments(nudged, (len(nudges) + 1, len(numbers)))
        mean, variance, count = means[0], variances[0], sums[:, 0]
        sigma = np.sqrt(variance)
        # Scaled so that each has a variance of 1 in one visit.
        changes = [(means[1:] - mean) / sigma, (variances[1:] - variance) / variance / np.sqrt(2)]
        misses = [
            (sums[:, 1] - count * mean) / sigma,
            (self._squares(sums, mean) / variance - count) / np.sqrt(2),
        ]
        pull = np.zeros((len(sums), self.model.count))
        curvature = np.zeros((*pull.shape, self.model.count))
        for change, miss in zip(changes, misses, strict=True):
            pairs = zip(change / TINY, self._bases.values(), strict=True)
            jacobian = np.concatenate([each[..., None] * basis for each, basis in pairs], -1)
            pull += (miss[:, None] @ jacobian)[:, 0]
            curvature += (jacobian * count[..., None]).swapaxes(1, 2) @ jacobian
        return pull, curvature

    def _solve(self, sums: Values, numbers: Values, settled: float) -> Values:
        """Fisher scoring with Levenberg and Marquardt's damping. A row of numbers for each sum."""
        damping = np.full(len(sums), 1e-3)
        losses = self._loss(sums, *self.moments(numbers))
        active, diagonal = np.arange(len(sums) if self.model.count else 0), np.eye(self.model.count)
        for _ in range(_MOST_STEPS):
            if not active.size:
                break
            now = numbers[active]
            pull, curvature = self._slopes(now, sums[active])
            # Coleman and Li's term slows a number as it nears the limit that it is pulled toward.
            room = np.where(pull < 0, now - self.limits[0], self.limits[1] - now)
            room = np.where(self._logarithms, np.minimum(room, 3), room)
            brakes = (np.abs(pull) / (room + 1e-12))[:, None] * diagonal
            step = _step(pull, curvature + brakes, damping[active, None, None])
            lowest = np.maximum(self.limits[0], np.where(self._positive, now / 20, -np.inf))
            tried = np.clip(now + step, lowest, self.limits[1])
            new = self._loss(sums[active], *self.moments(tried))
            better = new < losses[active]
            numbers[active[better]], losses[active[better]] = tried[better], new[better]
            damping[active] = np.where(better, damping[active] / 5, damping[active] * 10 + 0.01)
            active = active[(pull * step).sum(1) > settled]
        return numbers


def _step(pull: Values, curvature: Values, damping: Values | float) -> Values:
    scales = 1 / np.sqrt(np.diagonal(curvature, axis1=1, axis2=2) + 1e-6)
    scaled = curvature * scales[:, None] * scales[..., None]
    scaled += (damping + 1e-9) * np.eye(pull.shape[1])
    return np.asarray(scales * np.linalg.solve(scaled, (scales * pull)[..., None])[..., 0])
