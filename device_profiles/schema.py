"""What a profile may say.

Weights and inputs are on a scale where 1 is full scale; an output of 1 is one full weight times
one full input. Whatever is left out is ideal. A key that would do nothing is refused.

Each field's `description` completes the sentence "use ...", and becomes its error message.
"""

from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    Tag,
    model_validator,
)

FORMAT = 1
MAX_FIXED_POINT_OPERAND_BITS = 16
MAX_CURVE_POINTS = 64
UNION_TAGS = ("a number", "a curve")


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Curve(Section):
    """A standard deviation that depends on the weight's size, |w|, from 0 to 1."""

    points: tuple[tuple[StrictFloat, StrictFloat], ...] | None = Field(
        default=None,
        min_length=2,
        max_length=MAX_CURVE_POINTS,
        description=f"2 to {MAX_CURVE_POINTS} pairs [size, sigma], as in [[0, 0.01], [1, 0.03]]",
    )
    polynomial: tuple[StrictFloat, ...] | None = Field(
        default=None,
        min_length=1,
        max_length=12,
        description="1 to 12 coefficients, the constant first, as in [0.01, 0.02]",
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.points is None) == (self.polynomial is None):
            raise ValueError("needs either points or polynomial, and not both")
        if self.points is not None:
            sizes, sigmas = zip(*self.points, strict=True)
            if sizes[0] != 0 or sizes[-1] != 1 or any(b - a < 1e-3 for a, b in pairwise(sizes)):
                raise ValueError(
                    f"has sizes {list(sizes)}; they must rise from 0 to 1, at least 0.001 apart"
                )
            if min(sigmas) < 0:
                raise ValueError(f"has a standard deviation of {min(sigmas)}; use 0 or more")
        elif self.largest() <= 0:
            raise ValueError("is never above zero, so it adds no noise; correct it or omit it")
        return self

    def largest(self) -> float:
        if self.points is not None:
            return max(sigma for _, sigma in self.points)
        terms = list(enumerate(self.polynomial or ()))
        return max(sum(c * (step / 100) ** power for power, c in terms) for step in range(101))


def largest_sigma(sigma: float | Curve) -> float:
    return sigma.largest() if isinstance(sigma, Curve) else sigma


def _number_or_curve(value: object) -> str:
    return UNION_TAGS[isinstance(value, dict | Curve)]


def _share(what: str) -> Any:
    return Field(default=0.0, ge=0, le=1, description=f"{what} from 0 to 1")


Sigma = Annotated[
    Annotated[StrictFloat, Field(ge=0), Tag(UNION_TAGS[0])] | Annotated[Curve, Tag(UNION_TAGS[1])],
    Discriminator(_number_or_curve),
]
_TILE_SIDE = Field(default=None, ge=1, le=65535, description="1 to 65535, or omit it for no limit")


class Array(Section):
    inputs: StrictInt | None = _TILE_SIDE
    outputs: StrictInt | None = _TILE_SIDE
    tiles: StrictInt | None = _TILE_SIDE
    writes_wear: StrictBool = Field(default=False, description="true or false")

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


class Adc(Converter):
    full_scale: StrictFloat | None = Field(
        default=None,
        ge=1e-3,
        le=1e6,
        description="0.001 to 1e6, or omit it for an ADC that never clips",
    )


_SIGMA = Field(default=0.0, description="a standard deviation of 0 or more, or a curve")


class Noise(Section):
    mismatch: Sigma = _SIGMA
    write: Sigma = _SIGMA
    read: Sigma = _SIGMA
    output: Sigma = _SIGMA

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, sigma in self:
            largest = largest_sigma(sigma)
            limit = 100 if key == "output" else 1
            if largest > limit:
                raise ValueError(
                    f".{key} reaches {largest:g}; use at most {limit}{percent_hint(largest)}"
                )
        return self


class Neurons(Section):
    gain_mismatch: StrictFloat = _share("a relative standard deviation")
    offset_mismatch: StrictFloat = Field(
        default=0.0, ge=0, le=100, description="a standard deviation from 0 to 100"
    )


_COMPRESSION = Field(
    default=None, ge=0.01, le=4, description="0.01 to 4, or omit it for a linear one"
)


class Multiplier(Section):
    input_compression: StrictFloat | None = _COMPRESSION
    weight_compression: StrictFloat | None = _COMPRESSION


class Faults(Section):
    stuck_off: StrictFloat = _share("a share of the synapses")
    stuck_on: StrictFloat = _share("a share of the synapses")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.stuck_off + self.stuck_on > 1:
            raise ValueError("has stuck_off and stuck_on that add up to more than 1; lower one")
        return self


class Pulse(Section):
    step: StrictFloat | None = Field(
        default=None,
        ge=1e-6,
        le=1,
        description="1e-6 to 1, or omit it for cells that take no pulses",
    )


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


class Provenance(Section):
    kind: Literal["published", "measured", "fitted", "derived", "assumed"] = Field(
        description='"published", "measured", "fitted", "derived" or "assumed"'
    )
    source: str | None = Field(
        default=None, description="text that names the paper, file or reasoning"
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.kind != "assumed" and not self.source:
            raise ValueError(f'is {self.kind}, so it needs source = "..." to say from what')
        return self


class Profile(Section):
    """One chip design. A seed picks one chip made to that design."""

    format: Literal[1] = Field(description=f"format = {FORMAT}, the one this release reads")
    name: str = Field(min_length=1, max_length=64, description="text of 1 to 64 characters")
    description: str = Field(default="", description="text")
    array: Array = Array()
    weights: Converter = Converter()
    dac: Converter = Converter()
    adc: Adc = Adc()
    noise: Noise = Noise()
    neurons: Neurons = Neurons()
    multiplier: Multiplier = Multiplier()
    faults: Faults = Faults()
    pulse: Pulse = Pulse()
    fixed_point: FixedPoint | None = None
    provenance: dict[str, Provenance] = Field(default_factory=dict)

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
        elif self.adc.bits is not None and (self.adc.full_scale or self.array.inputs) is None:
            raise ValueError("adc.bits needs adc.full_scale, the largest output that it converts")
        return self

    def _check_fixed_point(self, fixed: FixedPoint) -> None:
        for key, value in self.stated().items():
            if value and key.startswith(("noise", "neurons", "multiplier", "pulse", "adc.full")):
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


def percent_hint(value: float) -> str:
    return f" (for {value:g}%, write {value / 100:g})" if 1 < value <= 100 else ""
