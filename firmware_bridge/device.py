"""A board as its host sees it: tiles that take and give integer codes."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, IntFlag
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

type Codes = NDArray[np.int64]


class Coding(IntEnum):
    SYMMETRIC = 0
    UNSIGNED = 1
    TWOS_COMPLEMENT = 2


class Rounding(IntEnum):
    NEAREST = 0
    TRUNCATE = 1
    STOCHASTIC = 2


class Neuron(IntEnum):
    """The nominal curve between a column's sum and its output."""

    NONE = 0
    SIGMOID = 1
    TANH = 2

    def output(self, drive: NDArray[Any]) -> NDArray[Any]:
        if self is Neuron.SIGMOID:
            drive = (1 + np.tanh(drive / 2)) / 2
        return np.tanh(drive) if self is Neuron.TANH else drive

    def drive(self, output: NDArray[Any]) -> NDArray[Any]:
        """What gives that output. Where the curve is all but flat, the start of the flat."""
        if self is Neuron.SIGMOID:
            output = 2 * Neuron.TANH.drive(2 * output - 1)
        return np.arctanh(output.clip(-0.99, 0.99)) if self is Neuron.TANH else output

    @classmethod
    def named(cls, name: str | None) -> "Neuron":
        return cls[(name or "none").upper()]


class Feature(IntFlag):
    READ = 1
    PULSE = 2
    EXACT = 4
    """Outputs are integer arithmetic on the codes, with no noise."""
    WRITES_WEAR = 8
    EMULATED = 16
    """No physical array is behind the link."""
    HOST_SUMS = 32
    """Cells are read one by one, and the host adds up the products."""
    TRANSPOSE = 64
    """The columns can be driven, and the rows converted."""
    AGES = 128
    """An emulated array that ages when it is told to, at once."""
    CHAINED = 256
    """Each layer drives the next, and only a whole network's output is shown."""
    SERIAL_INPUTS = 512
    """Inputs are applied a bit at a time, and each bit's sums are converted."""
    VOLATILE = 1024
    """The weights are lost when the outputs go off."""


@dataclass(frozen=True)
class CodeFormat:
    """A set of integer codes. For weights and inputs, `rounding` is how the host picks one."""

    bits: int
    coding: Coding = Coding.SYMMETRIC
    rounding: Rounding = Rounding.NEAREST

    @cached_property
    def is_sign_only(self) -> bool:
        """Whether the codes are -1 and +1, with no zero."""
        return self.bits == 1 and self.coding is Coding.SYMMETRIC

    @cached_property
    def high(self) -> int:
        if self.coding is Coding.UNSIGNED:
            return (1 << self.bits) - 1
        return max(1, (1 << self.bits - 1) - 1)

    @cached_property
    def low(self) -> int:
        if self.coding is Coding.UNSIGNED:
            return 0
        return -self.full_scale

    @cached_property
    def full_scale(self) -> int:
        """The code that stands for 1. Two's complement stops one short of it."""
        return self.high + (self.coding is Coding.TWOS_COMPLEMENT)


@dataclass(frozen=True)
class Description:
    """What a board says of itself in its greeting. Scales are in units of full scale."""

    name: str
    tiles: int
    tile_inputs: int
    tile_outputs: int
    weights: CodeFormat
    inputs: CodeFormat
    outputs: CodeFormat
    output_step: float
    """The value of one output code, where 1 is a full weight times a full input."""
    output_limit: float | None
    """The largest sum that does not clip or overflow; None if no sum can."""
    readings: CodeFormat
    reading_step: float
    """The weight that one code of a read-back stands for."""
    features: Feature
    pulse_step: float | None = None
    """About how far one pulse moves a weight; None if that is not known."""
    neuron: Neuron = Neuron.NONE
    neuron_gain: float = 1.0
    """With a neuron, an output is its curve at the sum times this."""
    slices: int = 1
    """How many cells share each weight's bits."""

    def tile_sides(self, transposed: bool) -> tuple[int, int]:
        """How many lines of a tile a product can drive, and how many it can convert."""
        sides = self.tile_inputs, self.tile_outputs
        return sides[::-1] if transposed else sides


def fixed8(tiles: int, *, emulated: bool) -> Description:
    """The reference firmware and gateware, which compute as the profile of that name does."""
    byte = CodeFormat(8)
    features = Feature.READ | Feature.PULSE | Feature.EXACT
    return Description(
        name="fixed8",
        tiles=tiles,
        tile_inputs=16,
        tile_outputs=16,
        weights=byte,
        inputs=byte,
        outputs=CodeFormat(24, Coding.TWOS_COMPLEMENT),
        output_step=1 / byte.full_scale**2,
        output_limit=None,
        readings=byte,
        reading_step=1 / byte.full_scale,
        features=features | Feature.EMULATED if emulated else features,
        pulse_step=1 / byte.full_scale,
    )


class Patch(NamedTuple):
    """Weight codes or pulse counts for some cells of a tile, from its first column."""

    tile: int
    first_row: int
    values: Codes
    chosen: NDArray[np.bool_]
    """Which of the values count. The other cells are to stay as they are."""

    @property
    def is_whole(self) -> bool:
        return bool(np.count_nonzero(self.chosen) == self.chosen.size)


class Layer(NamedTuple):
    """Of a chain. After the first, its inputs are the last layer's outputs, then a full one."""

    tile: int
    outputs: int


class Device(Protocol):
    """One tile at a time: what a new kind of hardware implements.

    A matrix has a row for each input and a column for each output, from the tile's first column.
    Real hardware ignores `write_index` and `first_sample`. An emulator draws its noise from them,
    so that a repeated or differently divided request gets the same answer. Failures are raised as
    `BridgeError`. A feature may call for a method of one of the protocols below, too.
    """

    @property
    def description(self) -> Description: ...

    def write(self, patch: Patch, write_index: int) -> None: ...

    def multiply(
        self, tile: int, codes: Codes, outputs: int, first_sample: int
    ) -> tuple[Codes, Codes]:
        """Output codes for each row of input codes, and how many of that row's outputs clipped.

        Inputs beyond those given are not driven.
        """

    def read(self, tile: int, first_row: int, rows: int, columns: int) -> Codes: ...

    def pulse(self, patch: Patch) -> None:
        """Give each chosen cell that many pulses: upward if positive, downward if negative."""

    def close(self) -> None:
        """Turn every output off. Behind a server, it may be used again afterwards."""


class TransposingDevice(Protocol):
    """With `Feature.TRANSPOSE`."""

    def transposed(
        self, tile: int, codes: Codes, outputs: int, first_sample: int
    ) -> tuple[Codes, Codes]:
        """As `multiply`, but the codes drive columns, and `outputs` rows are converted."""


class AgeingDevice(Protocol):
    """With `Feature.AGES`."""

    def wait(self, seconds: float, write_index: int) -> None:
        """Age every cell by that much, at once."""


class ChainedDevice(Protocol):
    """With `Feature.CHAINED`, in place of `multiply` and `read`."""

    def chain(self, layers: Sequence[Layer], codes: Codes, first_sample: int) -> Codes:
        """The last layer's output codes, for each row of the first layer's input codes."""
