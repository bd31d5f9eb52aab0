"""A chip's curves, as far as they are known. The simulator is asked what each key does."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from analogsim.chips.address import connect
from analogsim.chips.array import Array
from analogsim.studies.twins.findings import nested
from analogsim.studies.twins.measurements import Values
from analogsim.studies.twins.probing.declared import Declared
from device_profiles import parse_profile

INPUT_CURVES = "dac.nonlinearity", "multiplier.input_compression", "cells.nonlinearity"
WEIGHT_CURVE, OUTPUT_CURVE = "multiplier.weight_compression", "adc.nonlinearity"

_GRID = np.linspace(-1, 1, 2001)
_NUDGE = 1e-2


@dataclass(frozen=True)
class Response:
    declared: Declared
    keys: Mapping[str, Any] = field(default_factory=dict)

    def inputs(self, x: Values) -> Values:
        """What drives the cells."""
        if not (keys := self._own("dac", *INPUT_CURVES)):
            return x
        sizes, places = np.unique(x, return_inverse=True)
        return np.asarray(_array(keys, np.ones((1, 1)))(sizes[:, None])[places, 0], np.float64)

    @cached_property
    def amplitude(self) -> float:
        return float(self.inputs(np.array([self.declared.amplitude]))[0])

    def weights(self, w: Values) -> Values:
        """What a cell with no error gives."""
        keys = self._own("weights", WEIGHT_CURVE)
        return _array(keys, np.atleast_2d(w)).read().reshape(w.shape).astype(float) if keys else w

    def levels(self, weights: Values) -> Values:
        """The reverse of `weights`, without rounding, and straight beyond full scale."""
        return _reversed(weights, self._smooth_weights)

    def weight_slopes(self, w: Values) -> Values:
        return np.interp(w, _GRID, np.gradient(self._smooth_weights, _GRID))

    def bowed(self, sums: Values) -> Values:
        """Through the ADC's curve."""
        if OUTPUT_CURVE not in self.keys:
            return sums
        shares = sums / self.declared.limit
        return sums + np.interp(shares, _GRID, self._output_curve - _GRID) * self.declared.limit

    def sums(self, outputs: Values, heights: Values) -> Values:
        """What went into the neurons or the ADC, for these outputs of (..., neurons)."""
        chip = self.declared
        if chip.neuron:
            return np.asarray(chip.neuron.drive(outputs / heights) / chip.spec.neuron_gain)
        if OUTPUT_CURVE not in self.keys:
            return outputs
        return _reversed(outputs / chip.limit, self._output_curve) * chip.limit

    def slopes(self, outputs: Values, heights: Values) -> Values:
        """Of the outputs against the sums. Zero where an output says little of its sum."""
        above, below = (self.sums(outputs + nudge, heights) for nudge in (_NUDGE, -_NUDGE))
        readable = np.abs(self.sums(outputs, heights)) < 1.3 * self.declared.room
        return np.divide(2 * _NUDGE, above - below, np.zeros_like(outputs), where=readable)

    @cached_property
    def _smooth_weights(self) -> Values:
        return Response(self.declared, self._own(None, WEIGHT_CURVE)).weights(_GRID)

    @cached_property
    def _output_curve(self) -> Values:
        keys = {OUTPUT_CURVE: self.keys[OUTPUT_CURVE], "adc.full_scale": 1.0}
        return _array(keys, np.ones((1, 1)))(_GRID[:, None])[:, 0].astype(np.float64)

    def _own(self, converter: str | None, *curves: str) -> dict[str, Any]:
        keys = {key: self.keys[key] for key in curves if key in self.keys}
        if (bits := f"{converter}.bits") in self.keys:
            stated = self.declared.keys().items()
            keys |= {key: value for key, value in stated if key.startswith(f"{converter}.")}
            keys |= {bits: self.keys[bits], f"{converter}.rounding": "nearest"}
        return keys


def _array(keys: dict[str, Any], weights: Values) -> Array:
    profile = parse_profile({"format": 1, "name": "a curve"} | nested(keys), "a curve")
    return connect(profile).program(weights, weight_range=1, input_range=1)


def _reversed(values: Values, curve: Values) -> Values:
    return values + np.interp(values, curve, _GRID - curve)
