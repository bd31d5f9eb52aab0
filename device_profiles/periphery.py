"""A profile's tables for what surrounds the cells: tiles, converters, neurons and wires."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, StrictBool, StrictFloat, StrictInt, model_validator

from device_profiles.section import Section, optional, share

Counted = Literal[
    "vectors",
    "multiplies",
    "dac_conversions",
    "adc_conversions",
    "writes",
    "row_writes",
    "pulses",
    "pulse_rounds",
]
UnitCosts = dict[Counted, Annotated[StrictFloat, Field(gt=0, le=1e3)]]

_TILE_SIDE = Field(default=None, ge=1, le=65535, description="1 to 65535, or omit it for no limit")
_BOW = Field(default=0.0, ge=-0.15, le=0.15, description="a share of full scale, -0.15 to 0.15")


class Array(Section):
    inputs: StrictInt | None = _TILE_SIDE
    outputs: StrictInt | None = _TILE_SIDE
    tiles: StrictInt | None = _TILE_SIDE
    writes_wear: StrictBool = Field(default=False, description="true or false")
    transposes: StrictBool = Field(default=True, description="true or false")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.writes_wear and self.tiles is None:
            raise ValueError("sets writes_wear, which needs array.tiles too")
        return self


class Converter(Section):
    bits: StrictInt | None = Field(
        default=None, ge=1, le=24, description="1 to 24, or omit it for an ideal converter"
    )
    coding: Literal["symmetric", "unsigned", "twos-complement"] = Field(
        default="symmetric", description='"symmetric", "unsigned" or "twos-complement"'
    )
    rounding: Literal["nearest", "truncate", "stochastic"] = Field(
        default="nearest", description='"nearest", "truncate" or "stochastic"'
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.bits is None and (self.coding, self.rounding) != ("symmetric", "nearest"):
            raise ValueError("sets a coding or rounding, which needs bits too")
        if self.bits == 1 and self.coding == "twos-complement":
            raise ValueError("has one bit, too few for twos-complement; use 2 or more")
        return self

    @property
    def size_bits(self) -> int:
        """Those that the largest code takes, beside its sign."""
        bits = self.bits or 0
        return bits - (self.coding == "symmetric" and bits > 1)


class Dac(Converter):
    serial: StrictBool = Field(default=False, description="true or false")
    nonlinearity: StrictFloat = _BOW

    @model_validator(mode="after")
    def _check_serial(self) -> Self:
        self.check_needs("bits", "serial")
        return self


class Adc(Converter):
    full_scale: StrictFloat | None = Field(
        default=None,
        ge=1e-3,
        le=1e6,
        description="0.001 to 1e6, or omit it for an ADC that never clips",
    )
    nonlinearity: StrictFloat = _BOW


class Neurons(Section):
    gain_error: StrictFloat = Field(
        default=0.0, gt=-1, le=10, description="a relative error above -1 and up to 10"
    )
    offset: StrictFloat = Field(default=0.0, ge=-100, le=100, description="-100 to 100")
    gain_mismatch: StrictFloat = share("a relative standard deviation")
    offset_mismatch: StrictFloat = Field(
        default=0.0, ge=0, le=100, description="a standard deviation from 0 to 100"
    )
    curve: Literal["sigmoid", "tanh"] | None = Field(
        default=None, description='"sigmoid" or "tanh", or omit it for a chip that shows sums'
    )
    gain: StrictFloat = Field(default=1.0, ge=1e-3, le=1e3, description="0.001 to 1000")
    height_mismatch: StrictFloat = share("a relative standard deviation")
    chained: StrictBool = Field(default=False, description="true or false")

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.check_needs("curve", "gain", "height_mismatch", "chained")
        return self


class Wires(Section):
    segment_ohms: StrictFloat | None = optional(1e-6, 1e6, "ideal wires")
    cell_ohms: StrictFloat | None = optional(1, 1e12, "ideal wires")

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.check_needs("cell_ohms", "segment_ohms")
        self.check_needs("segment_ohms", "cell_ohms")
        if self.resistance > 0.1:
            raise ValueError(
                f"has segments of {self.resistance:.3g} times a cell's resistance; use at most "
                "0.1, with both in ohms"
            )
        return self

    @property
    def resistance(self) -> float:
        """A segment's, as a share of the most conductive cell's."""
        return (self.segment_ohms or 0) / (self.cell_ohms or 1)


class FixedPoint(Section):
    accumulator_bits: StrictInt = Field(ge=2, le=48, description="2 to 48")
    output_shift: StrictInt | None = Field(
        default=None,
        ge=0,
        le=47,
        description="0 to 47, or omit it to fit the largest sum",
    )
    overflow: Literal["saturate", "wrap"] = Field(
        default="saturate", description='"saturate" or "wrap"'
    )


def _unit_costs(unit: str) -> Any:
    names = ", ".join(get_args(Counted))
    return Field(default=None, min_length=1, description=f"{unit} above 0 for any of {names}")


class Costs(Section):
    energy_j: UnitCosts | None = _unit_costs("joules")
    time_s: UnitCosts | None = _unit_costs("seconds")
