"""The seam between a chip and whatever does its arithmetic.

Above it, once for every back end: checks, ranges, signs, the choice of tiles, and the counters
that address noise. Below it: physical tiles that take codes. A call covers a whole grid of tiles,
so that the simulator can run a thousand small ones as one product.

Matrices have a row for each input and a column for each output.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from analogsim.checks import Floats
from analogsim.kernels.converters import InputRanging
from firmware_bridge.board import Board
from firmware_bridge.device import CodeFormat, Feature

Snapshot = dict[str, NDArray[Any]]
PulseCounts = NDArray[np.int16]
"""(rows, rounds, columns): for some of a matrix's rows, pulses that come a round at a time."""


def prefixed(prefix: str, arrays: Snapshot) -> Snapshot:
    return {prefix + name: values for name, values in arrays.items()}


def part_of(prefix: str, arrays: Snapshot) -> Snapshot:
    """Undoes `prefixed`, and leaves out all others."""
    return {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}


@dataclass(frozen=True)
class ChipSpec:
    """What may be known of a chip without knowing what it is. None means ideal, or no limit."""

    name: str
    tiles: int | None
    tile_inputs: int | None
    tile_outputs: int | None
    weights: CodeFormat | None
    inputs: CodeFormat | None
    outputs: CodeFormat | None
    output_step: float
    """The value of one output code, where 1 is a full weight times a full input."""
    output_limit: float | None
    """The largest sum that one tile converts without clipping."""
    features: Feature
    removal: str
    """What becomes of a removed synapse."""
    neuron: str | None = None
    """Sigmoid or tanh, by name, on a chip that shows its outputs only after that curve."""
    neuron_gain: float = 1.0
    """What the neuron's input is, for a full weight times a full input."""
    pulse_step: float | None = None
    """The share of full scale that a pulse is meant to move a weight by."""
    slices: int = 1
    """Parts of a weight, each with its own cells and conversions."""

    def cover(self, shape: tuple[int, ...]) -> tuple[tuple[int, int], tuple[int, int]]:
        """The shape of a tile, and of the grid of them that covers cells of `shape`."""
        rows, columns = self.tile_inputs or shape[0], self.tile_outputs or shape[1]
        return (rows, columns), (-(-shape[0] // rows), -(-shape[1] // columns))

    @property
    def input_passes(self) -> int:
        serial = Feature.SERIAL_INPUTS in self.features
        return self.inputs.full_scale.bit_length() if self.inputs and serial else 1

    @property
    def ages(self) -> bool:
        """Whether time may change its weights, as it may in any physical analog array."""
        return Feature.AGES in self.features or not self.features & (
            Feature.EMULATED | Feature.EXACT
        )


@dataclass(frozen=True)
class Grid:
    """Where a matrix lies on a chip."""

    shape: tuple[int, int]
    tile_shape: tuple[int, int]
    places: NDArray[np.int64]
    """(2, tile rows, tile columns): each place's tile, and how many earlier places use it."""
    turns: int
    """The most places that use one tile. Turn t is written as write number `write_index + t`."""

    def parts(self) -> Iterator[tuple[int, int, tuple[slice, slice]]]:
        """Each place's tile, its turn, and its part of the matrix."""
        rows, columns = self.tile_shape
        for row, column in np.ndindex(self.places.shape[1:]):
            tile, turn = self.places[:, row, column].tolist()
            top, left = row * rows, column * columns
            yield tile, turn, (slice(top, top + rows), slice(left, left + columns))

    def corners(self) -> Iterator[tuple[int, tuple[int, int]]]:
        """Each place's tile, and how many of its outputs and inputs are used."""
        for tile, _, (rows, columns) in self.parts():
            yield tile, (len(range(self.shape[1])[columns]), len(range(self.shape[0])[rows]))

    def transposed(self) -> "Grid":
        places = np.ascontiguousarray(self.places.transpose(0, 2, 1))
        return Grid(self.shape[::-1], self.tile_shape[::-1], places, self.turns)


class Block(Protocol):
    """The cells that one matrix occupies."""

    def write(self, codes: Floats, write_index: int) -> None:
        """The block may keep `codes`, so change them only in order to write them again."""

    def multiply(
        self,
        x: Floats,
        ranging: InputRanging,
        output_steps: NDArray[np.float64],
        first_sample: int,
        turn_stride: int,
        out: NDArray[Any],
        clipped: NDArray[np.int32],
        transposed: bool = False,
    ) -> tuple[int, int]:
        """Set `out` to the summed output codes, times each vector's range and `output_steps`.

        Row r, on a place whose turn is t, is sample `first_sample + r + t * turn_stride`. Each
        row's number of clipped outputs is added to `clipped`. Returns how many inputs clipped
        (`NOT_FINITE` if one is NaN or infinite) and how many outputs did.

        A transposed product drives the columns and converts the rows. It needs `Feature.TRANSPOSE`.
        """

    def set_removed(self, removed: NDArray[np.bool_] | None) -> None:
        """Silence these cells and no others, through later writes and pulses too."""

    def read(self) -> Floats:
        """The weights as shares of full scale, in a new array. Needs `Feature.READ`."""

    def pulse_rows(self, rows: NDArray[np.int64], counts: PulseCounts) -> None:
        """No row is listed twice. Needs `Feature.PULSE`."""


@runtime_checkable
class Inspectable(Protocol):
    """What only a simulated block can tell, or do."""

    def check_wait(self, seconds: float) -> None:
        """Refuse an age that the profile does not cover."""

    def profile_crc(self) -> int:
        """Tells a snapshot of one design from another's."""

    def unverified(self) -> NDArray[np.bool_] | None:
        """The cells that the last write left out of tolerance. None if writes are not verified."""

    def approximation_error(self) -> float | None:
        """The relative error of the quick model of the wires. None if they are ideal."""

    def snapshot(self) -> Snapshot: ...

    def restore(self, snapshot: Snapshot) -> None: ...


class Backend(Protocol):
    @property
    def spec(self) -> ChipSpec: ...

    @property
    def board(self) -> Board | None:
        """What takes the codes, if it is not the simulator."""

    @property
    def cells_written(self) -> int:
        """So far. A board writes some for removals and for tiles in turn, outside any `write`."""

    def block(self, grid: Grid) -> Block: ...

    def wait(self, seconds: float, write_index: int) -> None:
        """Let time pass. A wait is numbered among the writes, to address its noise."""

    def chain(
        self,
        blocks: Sequence[Block],
        x: Floats,
        ranging: InputRanging,
        output_steps: NDArray[np.float64],
        first_sample: int,
        out: NDArray[Any],
    ) -> int:
        """As `Block.multiply`, through blocks of one tile each. Needs `Feature.CHAINED`.

        Each block's outputs drive the next one's inputs, and full scale drives its last. The range
        is a fixed one. Returns how many inputs clipped, or `NOT_FINITE`.
        """

    def close(self) -> None:
        """Leave every output off."""
