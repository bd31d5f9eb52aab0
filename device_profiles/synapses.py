"""A profile's tables for the cells: how they hold a weight, err, age and take pulses."""

from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import Discriminator, Field, StrictFloat, StrictInt, Tag, model_validator

from device_profiles.curves import (
    MAX_CURVE_POINTS,
    SIGMA,
    SIGNED,
    UNION_TAGS,
    Sigma,
    Signed,
    check_largest,
)
from device_profiles.section import Section, optional, share

MAX_AGE_S = 1e10
ROOM_KELVIN = 300.0
"""At which a profile's other numbers hold."""

_CURVATURE = optional(0.01, 4, "a linear one")


class Cells(Section):
    mapping: Literal["pair", "offset"] | None = Field(
        default=None, description='"pair" or "offset", or omit it for one signed cell a weight'
    )
    on_off_ratio: StrictFloat | None = optional(1.1, 1e9, "cells that turn fully off")
    slices: StrictInt = Field(default=1, ge=1, le=8, description="1 to 8")
    nonlinearity: StrictFloat | None = _CURVATURE
    write_shift: Signed = SIGNED
    verify_tolerance: StrictFloat | None = optional(1e-6, 1, "writes that are not verified")
    verify_tries: StrictInt = Field(default=20, ge=1, le=200, description="1 to 200")

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_largest(self, 1, "write_shift")
        self.check_needs("mapping", "on_off_ratio")
        self.check_needs("verify_tolerance", "verify_tries")
        return self


class Noise(Section):
    mismatch: Sigma = SIGMA
    write: Sigma = SIGMA
    read: Sigma = SIGMA
    output: Sigma = SIGMA

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_largest(self, 1, "mismatch", "write", "read")
        check_largest(self, 100, "output")
        return self


class Multiplier(Section):
    input_compression: StrictFloat | None = _CURVATURE
    weight_compression: StrictFloat | None = _CURVATURE


class Faults(Section):
    stuck_off: StrictFloat = share("a share of the synapses")
    stuck_on: StrictFloat = share("a share of the synapses")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.stuck_off + self.stuck_on > 1:
            raise ValueError("has stuck_off and stuck_on that add up to more than 1; lower one")
        return self


class Relaxed(Section):
    """How far cells have moved by one age."""

    age_s: StrictFloat = Field(ge=1e-9, le=MAX_AGE_S, description="1e-9 to 1e10 seconds")
    shift: Signed = SIGNED
    spread: Sigma = SIGMA

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_largest(self, 1, "shift", "spread")
        return self


class Ageing(Section):
    drift: Sigma = Field(default=0.0, description="an exponent of 0 or more, or a curve")
    drift_spread: Sigma = SIGMA
    start_s: StrictFloat = Field(default=1.0, ge=1e-9, le=1e6, description="1e-9 to 1e6")
    relaxation: tuple[Relaxed, ...] | None = Field(
        default=None,
        min_length=1,
        max_length=32,
        description="1 to 32 rows, as in [{ age_s = 1, shift = -0.01, spread = 0.02 }]",
    )
    leak_s: StrictFloat | None = optional(1e-9, 1e12, "cells that do not leak")
    refresh_s: StrictFloat | None = optional(1e-9, 1e6, "cells that are never refreshed")
    flicker: Sigma = SIGMA
    read_s: StrictFloat = Field(default=1e-6, ge=1e-12, le=1, description="1e-12 to 1")
    longest_s: StrictFloat | None = optional(1e-9, MAX_AGE_S, "a model that holds at any age")

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_largest(self, 1, "drift", "drift_spread", "flicker")
        self.check_needs("leak_s", "refresh_s")
        self.check_needs("flicker", "read_s")
        if not (self.flicker or self.drift_spread):
            self.check_needs("drift", "start_s")
        if self.given() == ["longest_s"]:
            raise ValueError(".longest_s limits a model of ageing, and there is none; omit it")
        if self.flicker and self.read_s > self.start_s:
            raise ValueError(f".read_s is longer than start_s, {self.start_s:g}; shorten it")
        ages = [row.age_s for row in self.relaxation or ()]
        if any(later < 1.001 * earlier for earlier, later in pairwise(ages)):
            raise ValueError(f".relaxation has ages {ages}; they must rise")
        if ages and (self.longest_s or 0) > ages[-1]:
            raise ValueError(f".longest_s is past the last row of relaxation, {ages[-1]:g} s")
        if ages and not any(row.shift or row.spread for row in self.relaxation or ()):
            raise ValueError(".relaxation has no shift or spread; give one, or omit it")
        if self.refresh_s and (lasting := self.given("drift", "drift_spread", "relaxation")):
            raise ValueError(f".refresh_s would undo {lasting[0]}; omit one of them")
        return self

    @property
    def limit_s(self) -> float | None:
        """The oldest that the model is known to hold for."""
        return self.longest_s or (self.relaxation[-1].age_s if self.relaxation else None)


class Transistors(Section):
    pelgrom_mv_um: StrictFloat | None = optional(0.1, 100, "matched transistors")
    area_um2: StrictFloat | None = optional(1e-3, 1e6, "matched transistors")
    overdrive_v: StrictFloat = Field(
        default=0.0, ge=0, le=5, description="0 (weak inversion) to 5 volts"
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.check_needs("area_um2", "pelgrom_mv_um")
        self.check_needs("pelgrom_mv_um", "area_um2", "overdrive_v")
        return self


class Temperature(Section):
    kelvin: StrictFloat = Field(
        default=ROOM_KELVIN, ge=200, le=500, description="200 to 500 (for 85 C, write 358.15)"
    )
    coefficient_per_k: Signed = SIGNED
    activation_ev: StrictFloat | None = Field(default=None, ge=0, le=3, description="0 to 3")

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_largest(self, 0.05, "coefficient_per_k")
        if "kelvin" not in self.model_fields_set:
            self.check_needs("kelvin", "coefficient_per_k", "activation_ev")
        return self


_Steps = tuple[Annotated[StrictFloat, Field(ge=-100, le=100)], ...]
_STEPS = Field(
    min_length=2,
    max_length=MAX_CURVE_POINTS,
    description=f"2 to {MAX_CURVE_POINTS} multiples of pulse.step, at even steps from -1 to 1",
)


class StepTable(Section):
    """The size of a step in each direction, at evenly spaced weights from -1 to 1."""

    up: _Steps = _STEPS
    down: _Steps = _STEPS


def _name_or_table(value: object) -> str:
    return UNION_TAGS[2 + isinstance(value, dict | StepTable)]


class Pulse(Section):
    step: StrictFloat | None = optional(1e-6, 1, "cells that take no pulses")
    response: Annotated[
        Annotated[Literal["constant", "soft-bounds"], Tag(UNION_TAGS[2])]
        | Annotated[StepTable, Tag(UNION_TAGS[3])],
        Discriminator(_name_or_table),
    ] = Field(
        default="constant",
        description='"constant", "soft-bounds", or a table as in { up = [2, 0], down = [0, 2] }',
    )
    asymmetry: StrictFloat = Field(default=0.0, ge=-1, le=1, description="-1 to 1")
    step_spread: StrictFloat = share("a relative standard deviation")
    asymmetry_spread: StrictFloat = share("a standard deviation")
    bound_spread: StrictFloat = share("a relative standard deviation")
    noise: StrictFloat = Field(
        default=0.0, ge=0, le=10, description="a standard deviation of 0 to 10 steps"
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.check_needs("step", *type(self).model_fields)
        return self
