"""What a profile may say, and which keys go together.

Weights and inputs are on a scale where 1 is full scale; an output of 1 is one full weight times
one full input. Whatever is left out is ideal. A key that would do nothing is refused.
"""

import math
from typing import Any, Literal, Self

from pydantic import Field, JsonValue, PrivateAttr, ValidationInfo, model_validator

from device_profiles.chip_map import ChipMap
from device_profiles.periphery import Adc, Array, Converter, Costs, Dac, FixedPoint, Neurons, Wires
from device_profiles.section import Section
from device_profiles.synapses import (
    Ageing,
    Cells,
    Faults,
    Multiplier,
    Noise,
    Pulse,
    Temperature,
    Transistors,
)

FORMAT = 1
MAX_FIXED_POINT_OPERAND_BITS = 16
MAX_SUMMED_BITS = 46
"""Of weights, inputs and ADC together, where slices or bits are shifted and added."""

_DIGITAL = ("array.", "weights.", "faults.", "fixed_point.", "costs.")
_DIGITAL_ENDINGS = (".bits", ".coding", ".rounding")
_INTERVAL_END = "one end of a 95% interval, in the same form as the key's value"


class Provenance(Section):
    kind: Literal["published", "measured", "fitted", "derived", "assumed"] = Field(
        description='"published", "measured", "fitted", "derived" or "assumed"'
    )
    source: str | None = Field(
        default=None, description="text that names the paper, file or reasoning"
    )
    low: JsonValue = Field(default=None, description=_INTERVAL_END)
    high: JsonValue = Field(default=None, description=_INTERVAL_END)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.low is None) != (self.high is None):
            raise ValueError("has one end of an interval; give both low and high, or neither")
        if self.kind != "assumed" and not self.source:
            raise ValueError(f'is {self.kind}, so it needs source = "..." to say from what')
        return self


class Profile(Section):
    """One chip design. A seed picks one chip made to that design."""

    format: Literal[1] = Field(description=f"format = {FORMAT}, the one this release reads")
    name: str = Field(min_length=1, max_length=64, description="text of 1 to 64 characters")
    description: str = Field(default="", description="text")
    caution: str | None = Field(default=None, description="text, to be shown at every use")
    map: str | None = Field(
        default=None, min_length=1, description="the name of a chip's map, beside this file"
    )
    array: Array = Array()
    weights: Converter = Converter()
    dac: Dac = Dac()
    adc: Adc = Adc()
    cells: Cells = Cells()
    noise: Noise = Noise()
    ageing: Ageing = Ageing()
    neurons: Neurons = Neurons()
    multiplier: Multiplier = Multiplier()
    transistors: Transistors = Transistors()
    temperature: Temperature = Temperature()
    wires: Wires = Wires()
    faults: Faults = Faults()
    pulse: Pulse = Pulse()
    costs: Costs = Costs()
    fixed_point: FixedPoint | None = None
    provenance: dict[str, Provenance] = Field(default_factory=dict)
    _chip_map: ChipMap | None = PrivateAttr(None)

    @property
    def chip_map(self) -> ChipMap | None:
        """What `map` names. With it, the profile is one chip, whatever the seed."""
        return self._chip_map

    def stated(self) -> dict[str, Any]:
        """The physical keys that the profile sets, by dotted name, such as `adc.bits`."""
        return {
            f"{name}.{key}": value
            for name, section in self.as_table().items()
            if isinstance(section, dict) and name != "provenance"
            for key, value in section.items()
        }

    def as_table(self) -> dict[str, Any]:
        """What its file would hold."""
        return self.model_dump(mode="json", exclude_unset=True, exclude_none=True)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if strays := self.provenance.keys() - self.stated().keys():
            raise ValueError(f'provenance names "{min(strays)}", which the profile does not set')
        if self.fixed_point is not None:
            self._check_fixed_point(self.fixed_point)
        else:
            self._check_outputs()
            self._check_cells()
            self._check_temperature()
        if self.pulse.step is None and self.fixed_point is None:
            for key in self.costs.given():
                if any(name.startswith("pulse") for name in getattr(self.costs, key)):
                    raise ValueError(f"costs.{key} prices pulses, which needs pulse.step")
        return self

    @model_validator(mode="after")
    def _take_map(self, info: ValidationInfo) -> Self:
        if self.map is None or self._chip_map is not None:
            return self
        if not isinstance(info.context, ChipMap):
            raise ValueError("map names a file that was not read; load the profile from its file")
        self._chip_map, others = info.context, 'put "process:" before the profile\'s file name'
        if self.cells.slices > 1:
            raise ValueError(f"map has one cell a weight, and cells.slices has more; {others}")
        for kind, found in info.context.stuck_shares.items():
            if (share := getattr(self.faults, kind)) and not math.isclose(
                share, found, rel_tol=0.01
            ):
                raise ValueError(
                    f"faults.{kind} is {share:g}, and the chip in the map has {found:.3g}; "
                    f"to simulate other chips, {others}"
                )
        return self

    def _check_outputs(self) -> None:
        shifted = self.cells.slices > 1 or self.dac.serial
        if self.neurons.curve is not None:
            if self.adc.full_scale is not None:
                raise ValueError("adc.full_scale is 1 after a neuron's curve; omit it")
            if shifted:
                raise ValueError(
                    "neurons.curve leaves no sums for cells.slices or dac.serial to shift and add; "
                    "omit one or the other"
                )
            if "array.transposes" in self.stated() and self.array.transposes:
                raise ValueError("array.transposes needs sums, which neurons.curve hides; omit it")
        elif self.adc.bits is not None and (self.adc.full_scale or self.array.inputs) is None:
            raise ValueError("adc.bits needs adc.full_scale, the largest output that it converts")
        elif self.adc.nonlinearity and (self.adc.full_scale or self.adc.bits) is None:
            raise ValueError("adc.nonlinearity is a share of adc.full_scale; set that too")
        bits = sum(part.bits or 0 for part in (self.weights, self.dac, self.adc))
        if shifted and bits > MAX_SUMMED_BITS:
            raise ValueError(
                f"weights, dac and adc have {bits} bits in all; use at most {MAX_SUMMED_BITS} "
                "with cells.slices or dac.serial"
            )

    def _check_cells(self) -> None:
        cells, size_bits = self.cells, self.weights.size_bits
        if cells.slices > max(1, size_bits):
            raise ValueError(
                f"cells.slices is {cells.slices}, and weights.bits leaves {size_bits} bits beside "
                "the sign, too few to give each slice one; use more bits or fewer slices"
            )
        if cells.slices > 1 and self.weights.coding == "twos-complement":
            raise ValueError(
                'cells.slices cuts a sign and a size; omit weights.coding, or use "unsigned"'
            )
        curves = {
            "dac.nonlinearity": self.dac.nonlinearity,
            "multiplier.input_compression": self.multiplier.input_compression,
            "cells.nonlinearity": cells.nonlinearity and not self.wires.resistance,
        }
        if self.dac.serial and (idle := [key for key, is_set in curves.items() if is_set]):
            raise ValueError(
                f"{idle[0]} does nothing beside dac.serial, whose inputs are off or full; omit it"
            )
        if self.wires.resistance and cells.mapping is None:
            raise ValueError('[wires] needs conductances; set cells.mapping to "pair" or "offset"')
        if cells.on_off_ratio and not (
            self.noise.write or cells.write_shift or self.ageing.given() or self.wires.given()
        ):
            raise ValueError(
                "cells.on_off_ratio cancels out without noise.write, [ageing] or [wires]; "
                "add one, or omit it"
            )
        if self.ageing.refresh_s and self.array.inputs is None:
            raise ValueError("ageing.refresh_s takes a tile's rows in turn; set array.inputs too")

    def _check_temperature(self) -> None:
        heat, noise = self.temperature, self.noise
        if heat.activation_ev is not None and not self.ageing.given():
            raise ValueError("temperature.activation_ev speeds up [ageing], and there is none")
        if not heat.given("kelvin"):
            return
        if self.ageing.given() and heat.activation_ev is None:
            raise ValueError(
                f"temperature.kelvin is {heat.kelvin:g}, and [ageing] holds at 300 K; give "
                "temperature.activation_ev to say how much faster the cells age"
            )
        circuit = noise.read or noise.output or self.multiplier.given() or self.transistors.given()
        if not (circuit or heat.coefficient_per_k or heat.activation_ev):
            raise ValueError(
                "temperature.kelvin changes nothing in this profile; add "
                "temperature.coefficient_per_k, or omit it"
            )

    def _check_fixed_point(self, fixed: FixedPoint) -> None:
        for key, value in self.stated().items():
            digital = key.startswith(_DIGITAL) or key.endswith(_DIGITAL_ENDINGS)
            if value and (key == "array.transposes" or not digital):
                raise ValueError(f"{key} is analog, and does nothing beside [fixed_point]; omit it")
        for name, operand in ("weights", self.weights), ("dac", self.dac):
            if operand.bits is None or operand.bits > MAX_FIXED_POINT_OPERAND_BITS:
                raise ValueError(
                    f"[fixed_point] needs {name}.bits, from 1 to {MAX_FIXED_POINT_OPERAND_BITS}"
                )
        if self.adc.bits is None:
            if fixed.output_shift is not None:
                raise ValueError("fixed_point.output_shift needs adc.bits, the output's width")
        elif self.adc.bits == 1:
            raise ValueError("adc.bits is 1; use 2 or more beside [fixed_point]")
        elif fixed.overflow == "wrap" and self.adc.coding == "symmetric":
            raise ValueError('fixed_point.overflow = "wrap" needs adc.coding = "twos-complement"')
        if (fixed.output_shift or 0) >= fixed.accumulator_bits:
            raise ValueError("fixed_point.output_shift drops every bit; use fewer than it holds")
