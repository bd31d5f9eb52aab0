"""A chip's curves, as far as they are known. The simulator is asked what each key does."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from analogsim.chips.address import connect
from analogsim.chips.profiles import load_profile
from analogsim.studies.twins.measurements import Values
from analogsim.studies.twins.probing.declared import Declared, on_codes
from firmware_bridge.device import CodeFormat

INPUT_CURVES = "dac.nonlinearity", "multiplier.input_compression", "cells.nonlinearity"
WEIGHT_CURVE, OUTPUT_CURVE = "multiplier.weight_compression", "adc.nonlinearity"

_GRID = np.linspace(-1, 1, 1025)
_NUDGE, _ALIKE = 1e-2, 3e-3


@dataclass(frozen=True)
class Response:
    declared: Declared
    keys: Mapping[str, Any] = field(default_factory=dict)

    def inputs(self, x: Values) -> Values:
        """What drives the cells."""
        rounded = self._rounded(x, "dac.bits", self.declared.spec.inputs)
        return _bent(rounded, self._bend(*INPUT_CURVES))

    @cached_property
    def amplitude(self) -> float:
        return float(self.inputs(np.array(self.declared.amplitude)))

    def weights(self, w: Values) -> Values:
        """What a cell with no error gives."""
        rounded = self._rounded(w, "weights.bits", self.declared.spec.weights)
        return _bent(rounded, self._bend(WEIGHT_CURVE))

    def levels(self, weights: Values) -> Values:
        """The reverse of `weights`, without rounding."""
        return _straightened(weights, self._bend(WEIGHT_CURVE))

    def weight_slopes(self, w: Values) -> Values:
        bend = self._bend(WEIGHT_CURVE)
        return (
            np.ones_like(w) if bend is None else 1 + np.interp(w, _GRID, np.gradient(bend, _GRID))
        )

    def bowed(self, sums: Values) -> Values:
        """Through the ADC's curve."""
        return _bent(sums, self._bend(OUTPUT_CURVE), self.declared.limit)

    def sums(self, outputs: Values, heights: Values) -> Values:
        """What went into the neurons or the ADC, for these outputs of (..., neurons)."""
        chip = self.declared
        if chip.neuron:
            return np.asarray(chip.neuron.drive(outputs / heights) / chip.spec.neuron_gain)
        return _straightened(outputs, self._bend(OUTPUT_CURVE), chip.limit)

    def slopes(self, outputs: Values, heights: Values) -> Values:
        """Of the outputs against the sums. Zero where an output says little of its sum."""
        above, below = (self.sums(outputs + nudge, heights) for nudge in (_NUDGE, -_NUDGE))
        readable = np.abs(self.sums(outputs, heights)) < 1.3 * self.declared.room
        return np.divide(2 * _NUDGE, above - below, np.zeros_like(outputs), where=readable)

    def resembles(self, other: "Response") -> bool:
        """Whether it has the same curves, within a few thousandths of full scale."""
        return self.keys.keys() == other.keys.keys() and all(
            np.abs(_bend_of(key, value) - _bend_of(key, other.keys[key])).max() < _ALIKE
            for key, value in self.keys.items()
            if not key.endswith(".bits")
        )

    def _bend(self, *keys: str) -> Values | None:
        """Of whichever of these curves it has."""
        return next((_bend_of(key, self.keys[key]) for key in keys if key in self.keys), None)

    def _rounded(self, values: Values, key: str, form: CodeFormat | None) -> Values:
        if key not in self.keys:
            return values
        return on_codes(values, replace(form or CodeFormat(1), bits=self.keys[key]))


@lru_cache(64)
def _bend_of(key: str, value: float) -> Values:
    """How far a simulated chip with this key alone is from a straight line, along the grid."""
    chip = connect(load_profile("ideal", {key: value, "adc.full_scale": 1.0}))
    weights, inputs = _GRID[:, None], np.ones((1, 1))
    if key != WEIGHT_CURVE:
        weights, inputs = inputs, weights
    return np.asarray(chip.program(weights, weight_range=1, input_range=1)(inputs).ravel() - _GRID)


def _bent(values: Values, bend: Values | None, scale: float = 1) -> Values:
    if bend is None:
        return values
    # On an even grid, this is several times as quick as np.interp's search.
    places = ((values / scale + 1) * (_GRID.size // 2)).clip(0, _GRID.size - 1.000001)
    below = places.astype(np.intp)
    return np.asarray(values + scale * (bend[below] + (places - below) * np.diff(bend)[below]))


def _straightened(values: Values, bend: Values | None, scale: float = 1) -> Values:
    if bend is None:
        return values
    return values - scale * np.interp(values / scale, _GRID + bend, bend)
