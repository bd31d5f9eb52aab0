"""What a chip says of itself: as a profile's keys, and as the ranges that probes must keep to."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from analogsim.chips.backend import ChipSpec
from analogsim.chips.ranging import is_unsigned
from analogsim.errors import AnalogsimError
from analogsim.studies.twins.measurements import Values
from device_profiles.schema import MAX_FIXED_POINT_OPERAND_BITS
from firmware_bridge.device import CodeFormat, Coding, Feature, Neuron

USABLE = 0.6
"""The share of the room that a probe's nominal sum may take. Errors get the rest."""

_IDEAL_BITS = 24  # a stand-in declares so many for a converter that its profile leaves ideal
_FEWEST_OUTPUT_CODES = 3
_NEURON_ROOM = {Neuron.TANH: 1.1, Neuron.SIGMOID: 2.2}  # to 80% of the swing
_LOWEST_VISIBLE = 0.25


@dataclass(frozen=True)
class Declared:
    spec: ChipSpec

    def check(self) -> None:
        name, inputs, adc = self.spec.name, self.spec.inputs, self.adc
        if inputs is not None and inputs.is_sign_only:
            raise AnalogsimError(
                f"{name}'s inputs are -1 or +1, and probes need to turn inputs off; measure its "
                "cells directly, and use fit"
            )
        if adc is not None and adc.high < _FEWEST_OUTPUT_CODES:
            raise AnalogsimError(
                f"{name}'s outputs have too few levels to read a sum from; with under 3 bits, "
                "measure the cells directly, and use fit"
            )

    @property
    def neuron(self) -> Neuron:
        return Neuron.named(self.spec.neuron)

    @property
    def is_digital(self) -> bool:
        operands = self.spec.weights, self.spec.inputs
        fits = all(form and form.bits <= MAX_FIXED_POINT_OPERAND_BITS for form in operands)
        return Feature.EXACT in self.spec.features and fits

    @property
    def is_serial(self) -> bool:
        return self.spec.input_passes > 1

    @property
    def step(self) -> float:
        """Of one conversion, or 0. Slices and input bits are added, which makes a finer grid."""
        spec = self.spec
        if spec.outputs is None:
            return 0.0
        shifted = (spec.weights, spec.slices > 1), (spec.inputs, self.is_serial)
        step = spec.output_step * math.prod(form.full_scale for form, on in shifted if form and on)
        limit = spec.output_limit or spec.outputs.high * step
        return step if self.is_digital or limit / step < 2 ** (_IDEAL_BITS - 1.5) else 0.0

    @property
    def limit(self) -> float:
        """The largest output."""
        spec = self.spec
        codes_limit = spec.outputs.high * self.step if spec.outputs and self.step else math.inf
        return spec.output_limit or codes_limit

    @property
    def adc(self) -> CodeFormat | None:
        return self.adc_with(self.step) if self.step else None

    def adc_with(self, step: float) -> CodeFormat:
        form = self.spec.outputs or CodeFormat(_IDEAL_BITS)
        bits = round(math.log2(self.limit / step + 1)) + (not is_unsigned(form))
        return CodeFormat(bits, form.coding, form.rounding)

    @property
    def rails(self) -> tuple[float, float]:
        """Outputs clip here."""
        return 0.0 if is_unsigned(self.spec.outputs) else -self.limit, self.limit

    @property
    def room(self) -> float:
        """The largest sum that can be read well."""
        return _NEURON_ROOM[self.neuron] / self.spec.neuron_gain if self.neuron else self.limit

    @property
    def sums_are_signed(self) -> bool:
        return self.neuron is Neuron.SIGMOID or not is_unsigned(self.spec.outputs)

    @property
    def inputs_are_signed(self) -> bool:
        return self.sums_are_signed and not is_unsigned(self.spec.inputs)

    @property
    def weights_are_signed(self) -> bool:
        return self.sums_are_signed and not is_unsigned(self.spec.weights)

    @property
    def lowest_weight(self) -> float:
        """That can be read: an ADC that stops at zero hides half the noise of a zero sum."""
        if self.weights_are_signed:
            return -self.top_weight
        return float(self.weights(np.array(0.0 if self.sums_are_signed else _LOWEST_VISIBLE)))

    @property
    def top_weight(self) -> float:
        return float(self.weights(np.array(1.0)))

    @property
    def amplitude(self) -> float:
        """Of a probe's inputs: the largest at which one full weight leaves room."""
        form = self.spec.inputs
        wanted = 1.0 if self.is_serial else min(1.0, USABLE * self.room)
        if form is None:
            return wanted
        return min(form.high, max(1, math.floor(wanted * form.full_scale))) / form.full_scale

    @property
    def averaging(self) -> float:
        """The share of a conversion's noise power that is left once its input bits are added."""
        worths = 2.0 ** np.arange(self.spec.input_passes)
        return float(np.square(worths).sum() / worths.sum() ** 2)

    def output(self, sums: Values, heights: Values | float = 1.0) -> Values:
        """Through any neuron."""
        drive = sums * (self.spec.neuron_gain if self.neuron else 1)
        return np.asarray(heights * self.neuron.output(drive))

    def weights(self, values: Values) -> Values:
        return on_codes(values, self.spec.weights)

    def inputs(self, values: Values) -> Values:
        return on_codes(values, self.spec.inputs)

    def keys(self) -> dict[str, Any]:
        spec = self.spec
        one_way = Feature.TRANSPOSE not in spec.features and not (self.is_digital or spec.neuron)
        keys: dict[str, Any] = {
            "array.inputs": spec.tile_inputs,
            "array.outputs": spec.tile_outputs,
            "array.tiles": spec.tiles,
            "array.writes_wear": Feature.WRITES_WEAR in spec.features or None,
            "array.transposes": False if one_way else None,
            **_converter_keys("weights", spec.weights),
            **_converter_keys("dac", spec.inputs),
            "dac.serial": self.is_serial or None,
            "neurons.curve": spec.neuron,
            "neurons.gain": spec.neuron_gain if spec.neuron else None,
            "neurons.chained": Feature.CHAINED in spec.features or None,
            **(self._fixed_point_keys() if self.is_digital else self.adc_keys(self.adc)),
        }
        return {key: value for key, value in keys.items() if value is not None}

    def adc_keys(self, form: CodeFormat | None) -> dict[str, Any]:
        keys = _converter_keys("adc", form)
        if not self.neuron and self.limit < math.inf:
            keys["adc.full_scale"] = self.limit * (form.full_scale / form.high if form else 1)
        return keys

    def _fixed_point_keys(self) -> dict[str, Any]:
        weights, inputs, outputs = self.spec.weights, self.spec.inputs, self.spec.outputs
        assert weights and inputs and outputs  # a digital chip has them
        products = weights.full_scale * inputs.full_scale
        shift, largest = round(math.log2(self.step * products)), round(self.limit * products)
        if shift <= 0 and outputs.coding is Coding.TWOS_COMPLEMENT:
            return {"fixed_point.accumulator_bits": min(48, outputs.bits)}
        narrower = largest < outputs.high << max(0, shift)
        return _converter_keys("adc", outputs) | {
            "fixed_point.accumulator_bits": largest.bit_length() + 1 if narrower else 48,
            "fixed_point.output_shift": max(0, shift),
        }


def on_codes(values: Values, form: CodeFormat | None) -> Values:
    if form is None:
        return values
    if form.is_sign_only:
        return np.where(values < 0, -1.0, 1.0)
    # Two's complement has one more code below zero, which would break a probe's symmetry.
    codes = np.rint(values * form.full_scale).clip(max(form.low, -form.high), form.high)
    return np.asarray(codes / form.full_scale)


def _converter_keys(section: str, form: CodeFormat | None) -> dict[str, Any]:
    if form is None or form.bits >= _IDEAL_BITS:
        return {}
    names = {"coding": form.coding, "rounding": form.rounding}
    keys = {key: each.name.lower().replace("_", "-") for key, each in names.items() if each}
    return {f"{section}.{key}": value for key, value in ({"bits": form.bits} | keys).items()}
