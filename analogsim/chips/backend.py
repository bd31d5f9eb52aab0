"""The seam between a chip and whatever does its arithmetic.

Above it, once for every back end: checks, ranges, signs, the choice of tiles, and the counters
that address noise. Below it: physical tiles that take codes. A call covers a whole grid of tiles,
so that the simulator can run a thousand small ones as one product.

Matrices have a row for each input and a column for each output.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from analogsim.checks import Floats
from analogsim.kernels.converters import InputRanging
from firmware_bridge.board import Board
from firmware_bridge.device import CodeFormat, Feature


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


class Block(Protocol):
    """The cells that one matrix occupies."""

    def write(self, codes: Floats, write_index: int) -> None: ...

    def multiply(
        self,
        x: Floats,
        ranging: InputRanging,
        output_steps: NDArray[np.float64],
        first_sample: int,
        turn_stride: int,
        out: NDArray[Any],
        clipped: NDArray[np.int32],
    ) -> tuple[int, int]:
        """Set `out` to the summed output codes, times each vector's range and `output_steps`.

        Row r, on a place whose turn is t, is sample `first_sample + r + t * turn_stride`. Each
        row's number of clipped outputs is added to `clipped`. Returns how many inputs clipped
        (`NOT_FINITE` if one is NaN or infinite) and how many outputs did.
        """

    def set_removed(self, removed: NDArray[np.bool_] | None) -> None:
        """Silence these cells and no others, through later writes and pulses too."""

    def read(self) -> Floats:
        """The weights as shares of full scale, in a new array. Needs `Feature.READ`."""

    def pulse(self, counts: NDArray[np.int64]) -> None:
        """Needs `Feature.PULSE`."""


class Backend(Protocol):
    @property
    def spec(self) -> ChipSpec: ...

    @property
    def board(self) -> Board | None:
        """What takes the codes, if it is not the simulator."""

    def block(self, grid: Grid) -> Block: ...

    def close(self) -> None:
        """Leave every output off."""
