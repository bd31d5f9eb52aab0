"""A profile, restated as the specification that chips see and the records that kernels take."""

import json
import zlib
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from analogsim.chips.backend import ChipSpec
from analogsim.kernels.converters import converter
from analogsim.kernels.fixed import DATAPATH
from analogsim.kernels.jit import Values
from device_profiles import Profile
from device_profiles.periphery import Converter, Dac
from firmware_bridge.device import CodeFormat, Coding, Feature, Rounding

_EXACT_IN_FLOAT32 = 2**24
_CELL_KEYS = (
    "array.inputs",
    "array.outputs",
    "weights.",
    "cells.",
    "noise.write",
    "pulse.",
    "fixed_point.",
)


def _code_format(section: Converter) -> CodeFormat | None:
    if section.bits is None:
        return None
    coding = Coding[section.coding.upper().replace("-", "_")]
    return CodeFormat(section.bits, coding, Rounding[section.rounding.upper()])


def specification(profile: Profile) -> ChipSpec:
    weights, inputs = _code_format(profile.weights), _code_format(profile.dac)
    passes = inputs.full_scale.bit_length() if inputs and profile.dac.serial else 1
    pulse_step = profile.pulse.step
    if profile.fixed_point is not None and weights is not None:
        integers = IntegerPath(profile)
        outputs: CodeFormat | None = integers.outputs
        step, limit = integers.output_step, integers.output_limit
        pulse_step = (1 + weights.is_sign_only) / weights.full_scale
    else:
        outputs, limit = _code_format(profile.adc), profile.adc.full_scale
        step = limit or 1.0
        if outputs is not None and profile.neurons.curve:
            step = 1 / outputs.full_scale
        elif outputs is not None:
            step = (limit or profile.array.inputs or 1) / outputs.full_scale
            limit = outputs.high * step
    if profile.cells.slices > 1 or profile.dac.serial:
        shares = [part.share for part in slices(profile)]
        step /= sum(shares) * (inputs.full_scale if inputs and profile.dac.serial else 1)
        more_bits = sum(shares).bit_length() + passes
        outputs = outputs and replace(outputs, bits=max(2, outputs.bits) + more_bits)
        pulse_step = pulse_step and pulse_step * shares[-1] / sum(shares)
    return ChipSpec(
        name=profile.name,
        tiles=profile.array.tiles,
        tile_inputs=profile.array.inputs,
        tile_outputs=profile.array.outputs,
        weights=weights,
        inputs=inputs,
        outputs=outputs,
        output_step=step,
        output_limit=limit,
        features=_features(profile),
        removal="disconnected",
        neuron=profile.neurons.curve,
        neuron_gain=profile.neurons.gain,
        pulse_step=pulse_step,
        slices=profile.cells.slices,
    )


def _features(profile: Profile) -> Feature:
    digital, cells = profile.fixed_point is not None, profile.cells
    # Backwards, a reference column would have to be driven past full scale.
    unsolvable = cells.mapping == "offset" and cells.nonlinearity and profile.wires.resistance
    one_way = digital or profile.neurons.curve or unsolvable
    held = {
        Feature.READ: not profile.neurons.chained,
        Feature.PULSE: digital or profile.pulse.step,
        Feature.EXACT: digital,
        Feature.WRITES_WEAR: profile.array.writes_wear,
        Feature.TRANSPOSE: profile.array.transposes and not one_way,
        Feature.AGES: profile.ageing.given(),
        Feature.CHAINED: profile.neurons.chained,
        Feature.SERIAL_INPUTS: profile.dac.serial,
    }
    return Feature.EMULATED | Feature(sum(feature for feature, holds in held.items() if holds))


def is_stored(profile: Profile) -> bool:
    """Whether its cells' levels are worked out from a `Storage`."""
    return bool(profile.cells.mapping or profile.cells.write_shift or profile.ageing.given())


def profile_crc(profile: Profile) -> int:
    """Of what decides the state that cells are left in, but not how they are then read or age."""
    keys = {key: value for key, value in profile.stated().items() if key.startswith(_CELL_KEYS)}
    kinds = is_stored(profile), profile.dac.serial
    return zlib.crc32(json.dumps([keys, kinds], sort_keys=True).encode())


class Slice(NamedTuple):
    """A digit of a weight's size, which uses the whole of its cells' range."""

    shift: int
    bits: int | None
    """None if the weight is not cut."""
    share: int
    """What a full cell is worth, beside the other slices'."""


def slices(profile: Profile) -> list[Slice]:
    """The least significant first. Spare bits go to the most significant ones."""
    count = profile.cells.slices
    if count == 1:
        return [Slice(0, None, 1)]
    widths = [(profile.weights.size_bits + index) // count for index in range(count)]
    shifts = accumulate(widths, initial=0)
    return [Slice(at, n, (1 << n) - 1 << at) for at, n in zip(shifts, widths, strict=False)]


def one_slice(profile: Profile, bits: int | None) -> Profile:
    """The chip that one slice of the weights and one pass of rounded inputs meet."""
    weights, dac = profile.weights, profile.dac.model_copy(update={"rounding": "nearest"})
    if bits is not None:
        weights = Converter(bits=bits + (weights.coding == "symmetric"), coding=weights.coding)
    cells = profile.cells.model_copy(update={"slices": 1})
    parts = {"weights": weights, "dac": Dac() if dac.serial else dac, "cells": cells}
    return profile.model_copy(update=parts)


class IntegerPath:
    """The widths of a fixed-point profile, and what follows from them."""

    def __init__(self, profile: Profile) -> None:
        fixed = profile.fixed_point
        weights, inputs = _code_format(profile.weights), _code_format(profile.dac)
        assert fixed and weights and inputs  # the schema requires them together
        self._inputs, self._wraps = inputs, fixed.overflow == "wrap"
        self._accumulator = CodeFormat(fixed.accumulator_bits, Coding.TWOS_COMPLEMENT)
        self.outputs = _code_format(profile.adc) or self._accumulator
        self._largest_product = weights.full_scale * inputs.full_scale
        rows = profile.array.inputs
        largest_sum = min(self._accumulator.high, (rows or 2**48) * self._largest_product)
        spare_bits = max(0, largest_sum.bit_length() - self.outputs.high.bit_length())
        self._shift = spare_bits if fixed.output_shift is None else fixed.output_shift
        self.output_step = 2**self._shift / self._largest_product
        self._largest_kept = min(self._accumulator.high, self.outputs.high << self._shift)
        never_clips = rows is not None and self._keeps(rows)
        self.output_limit = None if never_clips else self._largest_kept / self._largest_product

    def _keeps(self, rows: int) -> bool:
        """Whether every sum of that many products reaches the output without overflow."""
        return self.outputs.low < 0 and rows * self._largest_product <= self._largest_kept

    def record(self, seed: int, inputs: int, tile_shape: tuple[int, int]) -> Values:
        """For a matrix with that many inputs."""
        depth, rounding = tile_shape[0], self.outputs.rounding
        rows = min(inputs, depth)
        exact = rows * self._largest_product <= min(self._accumulator.high, _EXACT_IN_FLOAT32)
        passes_through = exact and self._shift == 0 and self._keeps(rows)
        if passes_through and inputs > depth:
            depth *= _EXACT_IN_FLOAT32 // (depth * self._largest_product)
        record = np.zeros(1, DATAPATH)
        record["dac"], record["seed"] = converter(self._inputs), seed
        record["depth"], record["tile_outputs"] = depth, tile_shape[1]
        record["accumulator_low"] = self._accumulator.low
        record["accumulator_high"] = self._accumulator.high
        record["output_low"], record["output_high"] = self.outputs.low, self.outputs.high
        record["shift"], record["wraps"] = self._shift, self._wraps
        record["addend"] = 2**self._shift // 2 if rounding is Rounding.NEAREST else 0
        record["stochastic"] = rounding is Rounding.STOCHASTIC
        record["exact_in_float"], record["sums_pass_through"] = exact, passes_through
        return record
