"""Find the curves of inputs, weights and outputs, and converters with fewer bits than they claim.

Random weights meet inputs of every size, and the schema's curves are fitted to the sums together.
Each output's readings share its cells' errors, so intervals treat outputs as the independent units.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import stdtrit

from analogsim.studies.statistics import mean_interval
from analogsim.studies.twins.findings import Finding, Findings
from analogsim.studies.twins.measurements import Values
from analogsim.studies.twins.probing.declared import Declared
from analogsim.studies.twins.probing.estimates import CHANCE
from analogsim.studies.twins.probing.fabrication import Fabrication, Tile
from analogsim.studies.twins.probing.meter import Effort, Meter
from analogsim.studies.twins.probing.patterns import random_products
from analogsim.studies.twins.probing.regions import Region
from analogsim.studies.twins.probing.response import (
    INPUT_CURVES,
    OUTPUT_CURVE,
    WEIGHT_CURVE,
    Response,
)

GAIN = "gain"
MOST_SWEEPS = 12

_BOW, _COMPRESSION, _EXPANSION = INPUT_CURVES
_READINGS, _FEWEST_VECTORS, _MOST_VECTORS = 16384, 64, 256
_STEPS = 12
_USED_ROOM, _LEAST_REACH, _MOST_CLIPPED = 0.85, 0.5, 0.1
_LEAST_GAIN_FROM_BITS = 0.02
_MOST_HIDDEN_BITS = 8
_READINGS_A_CODE, _FEW_CODES = 8, 8


class _Parameter(NamedTuple):
    """A compression enters as its square, in which its curve starts straight."""

    low: float
    high: float
    nudge: float
    least: float
    """Smaller ones bend a curve by under a thousandth of full scale."""
    is_squared: bool = False

    def wanted_margin(self, value: float) -> float:
        return 5 * self.least * (1 + abs(value))

    def stated(self, value: float) -> float:
        value = min(self.high, max(self.low, value))
        return float(np.sqrt(value)) if self.is_squared else value


_SQUARED, _PLAIN = _Parameter(1e-4, 16, 0.02, 0.01, True), _Parameter(-0.15, 0.15, 2e-3, 1e-3)
_PARAMETERS = {
    GAIN: _Parameter(-0.9, 9, 1e-2, 1e-3),
    **dict.fromkeys((_BOW, OUTPUT_CURVE), _PLAIN),
    **dict.fromkeys((_COMPRESSION, _EXPANSION, WEIGHT_CURVE), _SQUARED),
}


class Sweep(NamedTuple):
    region: Region
    weights: Values
    sizes: Values
    """Of each vector's inputs, as a column."""
    signs: Values
    outputs: Values


class Trial(NamedTuple):
    """A sweep's sums, with what each counts for in a fit."""

    sweep: Sweep
    tile: Tile
    sums: Values
    worth: Values

    def modelled(self, response: Response, gain: float = 1.0) -> Values:
        cells = self.tile.conductances(response.weights(self.sweep.weights))
        sums = gain * response.inputs(self.sweep.sizes) * (self.sweep.signs @ cells.T)
        return response.bowed(sums + self.tile.offsets)


class _Fit(NamedTuple):
    values: dict[str, float]
    errors: dict[str, float]
    misses: Values
    """Squared, and summed for each output."""

    def margin(self, key: str, chance: float = 0.025) -> float:
        return float(stdtrit(max(1, self.misses.size - 1), 1 - chance) * self.errors[key])

    def shows(self, key: str) -> bool:
        return abs(self.values[key]) > max(self.margin(key, CHANCE / 2), _PARAMETERS[key].least)

    def beats(self, other: "_Fit") -> bool:
        return mean_interval(other.misses - self.misses, 1 - CHANCE).low > 0


def _vector_count(sample: Sequence[Region]) -> int:
    wanted = _READINGS // sum(region.outputs for region in sample)
    return min(_MOST_VECTORS, max(_FEWEST_VECTORS, wanted))


def sweep_effort(sample: Sequence[Region]) -> Effort:
    return Effort(_vector_count(sample) * len(sample), sum(region.cells for region in sample))


def sweep(meter: Meter, sample: Sequence[Region], rounds: int, rng: Generator) -> list[Sweep]:
    """Each vector has inputs of one size."""
    sweeps, chip = [], meter.declared
    for region in [*sample] * rounds:
        sizes = rng.uniform(0.02, 1, (_vector_count(sample), 1)).repeat(region.inputs, 1)
        weights, vectors = random_products(chip, region.outputs, sizes, rng, aligned=True)
        meter.write(region, weights)
        sizes = np.abs(vectors).max(1, keepdims=True)
        sweeps.append(Sweep(region, weights, sizes, np.sign(vectors), meter.read(vectors)))
    return sweeps


def real_step(chip: Declared, sweeps: Sequence[Sweep]) -> float:
    """Of the ADC, which may skip codes."""
    outputs = np.concatenate([each.outputs.ravel() for each in sweeps])
    low, high = np.quantile(outputs, [0.1, 0.9])
    middle = outputs[(outputs >= low) & (outputs <= high)]
    seen = np.unique(middle)
    if not 2 < seen.size <= middle.size / _READINGS_A_CODE:
        return chip.step
    gap = float(np.diff(seen).mean())
    # Few cells and codes with no noise also leave gaps, but never the same ones.
    is_regular = np.ptp(np.diff(seen)) <= max(chip.step * 1.01, gap / 20)
    return gap if is_regular and gap > 1.5 * chip.step and chip.limit < np.inf else chip.step


class CurveFit:
    def __init__(
        self, sweeps: Sequence[Sweep], known: Fabrication, before: Response, noise: float
    ) -> None:
        """The map is `known` through the curves that were taken to hold `before`.

        `noise` is an output's, roughly.
        """
        self._noise = noise
        self._chip, self._before, self.findings = before.declared, before, Findings()
        self.trials = [self._trial(each, known.tile(each.region)) for each in sweeps]
        self._bits: dict[str, Any] = {}
        fit = self._select()
        self._find_hidden_bits(fit.values)
        fit = self._select() if self._bits else fit
        self.gain = 1 if OUTPUT_CURVE in fit.values else 1 + fit.values.get(GAIN, 0)
        """What the map's gains must be multiplied by, once they allow for the curves."""
        self.response = self._response(fit.values)
        for key, bits in self._bits.items():
            self.findings.keys[key] = Finding(bits, kind="measured")
            self.findings.notes.append(f"{key} is {bits}, which is fewer than the chip says.")
        for key, value in fit.values.items():
            if key != GAIN:
                ends = value, value - fit.margin(key), value + fit.margin(key)
                middle, low, high = map(_PARAMETERS[key].stated, ends)
                self.findings.keys[key] = Finding(middle, low, high, "measured")

    def _trial(self, sweep: Sweep, tile: Tile) -> Trial:
        straight = Response(self._chip)
        sums = straight.sums(sweep.outputs, tile.heights)
        trial = Trial(sweep, tile, sums, np.ones_like(sums))
        # By what was expected, since a choice by the reading would bend the ends of the curve.
        expected, room = trial.modelled(self._before), self._chip.room
        margin = min(2 * self._noise, 0.4 * room)
        top = _USED_ROOM * room - margin
        bottom = -top if self._chip.sums_are_signed else 0.05 * room + margin
        usable = (expected > bottom) & (expected < top)
        # A curve that is not yet known may take a whole vector's sums far past what was expected.
        if not self._chip.neuron and room > _FEW_CODES * self._chip.step:
            usable &= np.mean(np.abs(sums) > room - self._chip.step / 2, 1)[:, None] < _MOST_CLIPPED
        slopes = straight.slopes(self._chip.output(expected, tile.heights), tile.heights)
        return trial._replace(worth=slopes * usable)

    def _select(self) -> _Fit:
        chip, inputs, weights = self._chip, self._chip.spec.inputs, self._chip.spec.weights
        self.findings = Findings()
        reach = max(np.abs(t.modelled(self._before) * (t.worth > 0)).max() for t in self.trials)
        possible = {
            GAIN: True,
            _BOW: not chip.is_serial
            and self._bits.get("dac.bits", inputs.bits if inputs else 3) > 2,
            WEIGHT_CURVE: self._bits.get("weights.bits", weights.bits if weights else 3) > 2,
            # Over a small part of its range, the ADC's curve is a gain.
            OUTPUT_CURVE: not chip.neuron and reach > _LEAST_REACH * chip.limit,
        }
        fit = self._fit({key: 0.0 for key, can in possible.items() if can})
        if _BOW in fit.values and fit.shows(_BOW):
            fit = self._choose_input_curve(fit)
        margins = [
            fit.margin(k) / _PARAMETERS[k].wanted_margin(v)
            for k, v in fit.values.items()
            if k != GAIN
        ]
        self.shortfall = max(margins, default=0.0) ** 2
        """How many times as many sweeps would show a bend of half a percent."""
        unseen = [key for key in fit.values if not fit.shows(key)]
        for key in [key for key in unseen if key != GAIN]:
            most = abs(fit.values[key]) + fit.margin(key)
            self.findings.bounds[key] = _PARAMETERS[key].stated(most)
        kept = {key: value for key, value in fit.values.items() if key not in unseen}
        if OUTPUT_CURVE in kept:  # a fixed gain would only confirm the bow that the map assumed
            kept[GAIN] = fit.values[GAIN]
        return self._fit(kept) if len(kept) < len(fit.values) else fit

    def _choose_input_curve(self, bowed: _Fit) -> _Fit:
        """A converter's bow has almost the shape of the cells' own curves, which are likelier."""
        key = _COMPRESSION if bowed.values[_BOW] > 0 else _EXPANSION
        start = {name: value for name, value in bowed.values.items() if name != _BOW}
        curved = self._fit(start | {key: 8 * abs(bowed.values[_BOW])})
        if not (bowed.beats(curved) or curved.beats(bowed)):
            self.findings.unresolved.append(
                f"{key} and {_BOW} bend the inputs alike: the first stands for both."
            )
        return bowed if bowed.beats(curved) else curved

    def _find_hidden_bits(self, curves: dict[str, float]) -> None:
        spec = self._chip.spec
        for key, form in ("weights.bits", spec.weights), ("dac.bits", spec.inputs):
            if key == "dac.bits" and self._chip.is_serial:
                continue
            before, fits = self._score(curves), {}
            for bits in range(2, min(form.bits if form else 99, _MOST_HIDDEN_BITS + 1)):
                self._bits[key] = bits
                fits[bits] = self._score(curves)
            self._bits.pop(key, None)
            best = min(fits, key=lambda bits: fits[bits].misses.sum(), default=None)
            enough = (1 - _LEAST_GAIN_FROM_BITS) * before.misses.sum()
            if best and fits[best].misses.sum() < enough and fits[best].beats(before):
                self._bits[key] = best

    def _score(self, values: dict[str, float]) -> _Fit:
        return _Fit(values, {}, np.square(self._misses(values)).sum(0))

    def _response(self, values: dict[str, float]) -> Response:
        curves = {key: _PARAMETERS[key].stated(v) for key, v in values.items() if key != GAIN}
        return Response(self._chip, self._bits | curves)

    def _misses(self, values: dict[str, float]) -> Values:
        """(vectors, outputs of all sweeps)"""
        response = self._response(values)
        # The map was measured at one size of input, where the sums are known already.
        gain = (1 + values.get(GAIN, 0)) * self._before.amplitude / (response.amplitude or np.inf)
        return np.hstack([t.worth * (t.sums - t.modelled(response, gain)) for t in self.trials])

    def _fit(self, start: dict[str, float]) -> _Fit:
        """By Gauss and Newton, with nudges that float32 can see."""
        keys, limits = list(start), np.array([_PARAMETERS[key][:3] for key in start]).reshape(-1, 3)
        low, high, nudges = limits.T
        values, errors = np.array(list(start.values())).clip(low, high - nudges), nudges

        def misses_at(at: Values) -> Values:
            return self._misses(dict(zip(keys, at.tolist(), strict=True)))

        misses = misses_at(values)
        for _ in range(_STEPS if keys else 0):
            slopes = np.array([misses - misses_at(values + step) for step in np.diag(nudges)])
            steps, errors = regress(slopes / nudges[:, None, None], misses)
            ends = (values + steps).clip(low, high - nudges)
            if (free := ends == values + steps).any() and not free.all():
                # The others must not count on a step that a limit forbids.
                rest = misses - np.tensordot((ends - values) / nudges * ~free, slopes, 1)
                steps[free] = regress(slopes[free] / nudges[free, None, None], rest)[0]
            moved, before = values, np.square(misses).sum()
            for share in 1, 0.5, 0.1:
                values = (moved + share * steps).clip(low, high - nudges)
                if np.square(misses := misses_at(values)).sum() <= before:
                    break
            else:
                values, misses = moved, misses_at(moved)
            if (np.abs(values - moved) < np.maximum(errors, nudges / 20)).all():
                break
        found, doubts = (dict(zip(keys, each.tolist(), strict=True)) for each in (values, errors))
        return _Fit(found, doubts, np.square(misses).sum(0))


def regress(effects: Values, misses: Values) -> tuple[Values, Values]:
    """Least squares of (vectors, outputs), with standard errors from how the outputs differ."""
    inverse = np.linalg.pinv(np.tensordot(effects, effects, ((1, 2), (1, 2))), 1e-10)
    amounts = inverse @ np.tensordot(effects, misses)
    pulls = inverse @ np.einsum("kvo,vo->ko", effects, misses - np.tensordot(amounts, effects, 1))
    outputs = misses.shape[1]
    return amounts, np.sqrt(np.square(pulls).sum(1) * outputs / max(1, outputs - len(effects)))
