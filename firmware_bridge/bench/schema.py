"""The keys of a bench file, and what they must agree on. A description is the fix in a message."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from firmware_bridge.bench import keithley
from firmware_bridge.bench.instruments import MAX_SEQUENCE_S, Matrix, Sequence, SourceMeter

METER_GROUP, MATRIX_GROUP = "analogsim.source_meters", "analogsim.matrices"
MAX_LINES = 256

_METERS = {"2450": keithley.Keithley2450}
_MATRICES = {"707B": keithley.Keithley707B, "3706A": keithley.Keithley3706A}
_PLAIN_CHANNEL = re.compile(r"[0-9A-Za-z_.!]{1,16}")  # nothing that could end a quoted string

Line = Annotated[
    list[str],
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
    Field(min_length=1, max_length=8),
]
"""The relays that connect one line of the array."""


def _positive(description: str) -> Any:
    return Field(gt=0, description=description)


def _count(most: int, default: Any = ...) -> Any:
    return Field(default, ge=1, le=most, description=f"a whole number from 1 to {most:,}")


def _lines(default: Any = ...) -> Any:
    return Field(
        default,
        min_length=1,
        max_length=MAX_LINES,
        description=f"a list of 1 to {MAX_LINES} channels in quotes, or of lists of up to 8",
    )


def _driver(key: str, model: str, shipped: Mapping[str, Any], group: str) -> Any:
    if model in shipped:
        return shipped[model]
    others = entry_points(group=group)
    if model not in others.names:
        known = ", ".join(f'"{name}"' for name in [*shipped, *sorted(others.names)])
        raise ValueError(f"{key}.model is {model!r:.60}; use {known}, or install a driver")
    return others[model].load()


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Instrument(Section):
    model: str = Field(description='its model in quotes, as in "2450" or "707B"')
    resource: str = Field(
        pattern=r"^[!-~]{1,200}$",
        description='a VISA name, as in "TCPIP::192.168.0.9::5025::SOCKET"',
    )
    timeout_s: float = Field(3.0, ge=0.05, le=60, description="0.05 to 60 seconds")


class MeterSettings(Instrument):
    terminals: Literal["front", "rear"] = Field(description='"front" or "rear"')

    @property
    def driver(self) -> type[SourceMeter]:
        driver: type[SourceMeter] = _driver("source_meter", self.model, _METERS, METER_GROUP)
        return driver


class MatrixSettings(Instrument):
    inputs: list[Line] = _lines()
    outputs: list[Line] = _lines()
    guards: list[Line] | None = _lines(None)
    cells_isolated: bool = Field(False, description="true or false")
    always: list[str] = Field([], max_length=32, description="a list of up to 32 channels")

    @property
    def driver(self) -> type[Matrix]:
        driver: type[Matrix] = _driver("matrix", self.model, _MATRICES, MATRIX_GROUP)
        return driver

    @model_validator(mode="after")
    def _check_channels(self) -> Self:
        driver = self.driver
        lists = {"inputs": self.inputs, "outputs": self.outputs, "guards": self.guards or []}
        lists["always"] = [[name] for name in self.always]
        uses = Counter(name for lines in lists.values() for line in lines for name in line)
        for key, lines in lists.items():
            for line in lines:
                for name in line:
                    if not (
                        _PLAIN_CHANNEL.fullmatch(name)
                        and re.fullmatch(driver.channel_pattern, name)
                    ):
                        raise ValueError(
                            f"matrix.{key} has {name!r:.60}; a {self.model} names one channel "
                            f'as in "{driver.channel_example}"'
                        )
                if all(uses[name] > 1 for name in line):
                    raise ValueError(
                        f"matrix.{key} has {', '.join(line)}, which is named elsewhere too; "
                        "give each line a relay of its own"
                    )
        return self

    @model_validator(mode="after")
    def _check_sneak_paths(self) -> Self:
        if self.guards is not None and len(self.guards) != len(self.outputs):
            raise ValueError(
                f"matrix.guards has {len(self.guards)} entries; use one for each of the "
                f"{len(self.outputs)} outputs"
            )
        crossbar = len(self.inputs) > 1 and len(self.outputs) > 1
        if crossbar and not (self.guards or self.cells_isolated):
            raise ValueError(
                "matrix.guards is missing, so a reading would include the current through other "
                "cells; list the relays from each output to the source-meter's guard, or set "
                "cells_isolated = true if each cell has a transistor or selector"
            )
        return self


class Limits(Section):
    max_volts: float = _positive("the most volts that a cell may see, above 0")
    max_amps: float = _positive("the most amps that a cell may carry, above 0")
    max_pulse_width_s: float = _positive("the longest pulse in seconds, above 0")
    max_pulses: int = _count(1_000_000)


class Stimulus(Section):
    volts: float = Field(description="a number of volts")
    compliance_amps: float = _positive("a current limit in amps, above 0")


class Read(Stimulus):
    width_s: float = Field(0.005, gt=0, description="the seconds to settle, above 0")
    nplc: float = Field(1.0, gt=0, description="a number of power-line cycles, above 0")


class Pulse(Stimulus):
    width_s: float = _positive("the pulse's width in seconds, above 0")
    gap_s: float = Field(0.001, ge=1e-6, description="the seconds after a pulse, from 1e-6")


class Weights(Section):
    min_siemens: float = Field(ge=0, description="the conductance for a weight of -1, from 0")
    max_siemens: float = _positive("the conductance for a weight of +1, above 0")
    bits: int = Field(8, ge=2, le=16, description="2 to 16")


class Write(Section):
    tolerance: float = Field(
        gt=0, le=0.5, description="a share of a full weight, above 0 and up to 0.5, as in 0.05"
    )
    full_swing_pulses: int = _count(1_000_000)
    max_tries: int = _count(100, 12)


class Tiles(Section):
    inputs: int = _count(MAX_LINES)
    outputs: int = _count(MAX_LINES)


class Settings(Section):
    format: Literal[1] = Field(description="format = 1, the one this release reads")
    source_meter: MeterSettings
    matrix: MatrixSettings | None = None
    limits: Limits
    read: Read
    weights: Weights
    up: Pulse | None = None
    down: Pulse | None = None
    write: Write | None = None
    tiles: Tiles | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The array's inputs and outputs."""
        return (len(self.matrix.inputs), len(self.matrix.outputs)) if self.matrix else (1, 1)

    @property
    def tile_shape(self) -> tuple[int, int]:
        return (self.tiles.inputs, self.tiles.outputs) if self.tiles else self.shape

    @property
    def sequences(self) -> dict[str, Sequence]:
        """All that the source-meter is ever asked for, but for the number of pulses."""
        sections = {"read": self.read, "up": self.up, "down": self.down}
        return {key: Sequence(**dict(section)) for key, section in sections.items() if section}

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        spans, model = self.source_meter.driver.spans, self.source_meter.model
        for key, sequence in self.sequences.items():
            limits = {"volts": "max_volts", "compliance_amps": "max_amps"}
            if key != "read":
                limits["width_s"] = "max_pulse_width_s"
            for field, limit in limits.items():
                value, most = getattr(sequence, field), getattr(self.limits, limit)
                if abs(value) > most:
                    raise ValueError(
                        f"{key}.{field} is {value:g}, beyond limits.{limit} = {most:g}; lower it, "
                        "or raise the limit if the cells can take it"
                    )
            for field, (least, most) in spans.items():
                value = getattr(sequence, field)
                if value is not None and not least <= abs(value) <= most:
                    top = f"to {most:g}" if math.isfinite(most) else "or more"
                    raise ValueError(
                        f"{key}.{field} is {value:g}; for a {model}, use a size of {least:g} {top}"
                    )
            if sequence.duration_s > MAX_SEQUENCE_S:
                raise ValueError(
                    f"[{key}] takes {sequence.duration_s:g} s a time; shorten it to "
                    f"{MAX_SEQUENCE_S:g} s, the longest that the source-meter runs alone"
                )
        return self

    @model_validator(mode="after")
    def _check_reads(self) -> Self:
        read, weights = self.read, self.weights
        if weights.min_siemens >= weights.max_siemens:
            raise ValueError(
                f"weights.min_siemens is {weights.min_siemens:g}; use less than "
                f"weights.max_siemens = {weights.max_siemens:g}"
            )
        if not read.volts:
            raise ValueError("read.volts is 0; use a voltage that is too small to change a cell")
        if read.compliance_amps <= (amps := abs(read.volts) * weights.max_siemens):
            raise ValueError(
                f"read.compliance_amps is {read.compliance_amps:g}, and a cell at "
                f"weights.max_siemens draws {amps:g}; use more than that, or lower read.volts"
            )
        for key, pulse in ("up", self.up), ("down", self.down):
            if pulse and abs(pulse.volts) <= abs(read.volts):
                raise ValueError(
                    f"{key}.volts is {pulse.volts:g}, so a read at {read.volts:g} V would change "
                    "the cell too; use a larger size than read.volts"
                )
        return self

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        if (self.up or self.down or self.write) and not (self.up and self.down):
            missing = "down" if self.up else "up"
            raise ValueError(f"[{missing}] is missing; pulses and writes need [up] and [down]")
        if self.matrix and self.matrix.resource.upper() == self.source_meter.resource.upper():
            raise ValueError("matrix.resource is the source-meter's; use the matrix's own")
        for key, side, tile in zip(("inputs", "outputs"), self.shape, self.tile_shape, strict=True):
            if side % tile:
                raise ValueError(
                    f"tiles.{key} is {tile}; use a number that divides the bench's {side} {key}"
                )
        return self
