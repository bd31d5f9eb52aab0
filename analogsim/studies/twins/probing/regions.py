"""Which cells to measure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from analogsim import checks
from analogsim.chips import ranging
from analogsim.chips.array import Array
from analogsim.chips.backend import ChipSpec
from analogsim.chips.chip import Chip
from analogsim.chips.tiles import MAX_TILES, TilePool
from analogsim.errors import AnalogsimError
from analogsim.learning.network import Network
from analogsim.learning.placement import tiles_for

MAX_CELLS, MAX_SIDE = 2**24, 8192
DEFAULT_CELLS = 2**15

_DEFAULT_SIDE = 128
_FEWEST_INPUTS = 16  # with fewer, an output's gain cannot be told from its cells' mismatch
_SAMPLE_CELLS, _SAMPLE_REGIONS = 4096, 16


@dataclass(frozen=True)
class Footprint:
    """Each matrix's cells, as (inputs, outputs), and its tiles or None for the lowest free ones."""

    shapes: Sequence[tuple[int, int]]
    tiles: Sequence[list[int] | None]

    @classmethod
    def of(cls, arrays: Sequence[Array]) -> Self:
        return cls([array.holding.shape for array in arrays], [array.tiles for array in arrays])


type Layers = Sequence[int] | Network | Footprint


class Region(NamedTuple):
    """The top left corner of a tile."""

    tile: int
    outputs: int
    inputs: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs, self.inputs

    @property
    def cells(self) -> int:
        return self.outputs * self.inputs


def first_tiles(spec: ChipSpec, cells: int) -> list[Region]:
    """About so many cells, where a small network goes. A chip not much larger is taken whole."""
    outputs, inputs, tiles = spec.tile_outputs, spec.tile_inputs, spec.tiles
    if outputs and inputs and tiles and outputs * inputs * tiles <= 2 * cells:
        return [Region(tile, outputs, inputs) for tile in range(tiles)]
    side = min(_DEFAULT_SIDE, int(np.sqrt(cells / 2)))
    outputs, inputs = min(outputs or side, side), min(inputs or side, side)
    count = min(tiles or MAX_TILES, max(1, cells // (outputs * inputs)), _DEFAULT_SIDE)
    return [Region(tile, outputs, inputs) for tile in range(count)]


def whole_tiles(spec: ChipSpec, tiles: Sequence[int]) -> list[Region]:
    last, listed = (spec.tiles or MAX_TILES) - 1, checks.numbers("tiles", tiles).ravel().tolist()
    numbers = sorted({checks.whole_number("a tile", tile, 0, last) for tile in listed})
    if not numbers:
        raise AnalogsimError("tiles is empty; name at least one, or leave it out")
    shape = spec.tile_outputs or _DEFAULT_SIDE, spec.tile_inputs or _DEFAULT_SIDE
    _check_size(len(numbers) * shape[0] * shape[1], max(shape))
    return [Region(tile, *shape) for tile in numbers]


def under_layers(chip: Chip, layers: Layers) -> list[Region]:
    """The cells that a network takes, or one of these sizes would on an empty chip."""
    spec, pool = chip.spec, TilePool(chip.spec)
    taken = layers if isinstance(layers, Footprint) else _footprint(chip, layers)
    _check_size(sum(inputs * outputs for inputs, outputs in taken.shapes), 0)
    leases = [pool.lease(*each) for each in zip(taken.shapes, taken.tiles, strict=True)]
    least, corners = (1, min(spec.tile_inputs or MAX_SIDE, _FEWEST_INPUTS)), dict[int, list[int]]()
    for lease in leases:
        for tile, shape in lease.grid.corners():
            corners[tile] = np.maximum(corners.get(tile, least), shape).tolist()
    _check_size(0, max(map(max, corners.values())))
    return [Region(tile, *shape) for tile, shape in sorted(corners.items())]


def _footprint(chip: Chip, layers: Sequence[int] | Network) -> Footprint:
    wanted: Sequence[list[int] | None]
    if isinstance(layers, Network):
        shapes = [layer.shape for layer in layers.layers]
        wanted = tiles_for(layers, chip, [chip.tiles_needed(shape[::-1]) for shape in shapes])
        if (resident := chip.residents.get(layers)) is not None:
            wanted = [array.tiles for array in resident.arrays]
    else:
        listed = checks.numbers("layers", layers).ravel().tolist()
        sizes = [checks.whole_number("a layer's size", size, 1, MAX_CELLS) for size in listed]
        if len(sizes) < 2:
            raise AnalogsimError(
                f"layers is {sizes}; give the inputs and each layer, as in 64,64,10"
            )
        shapes = [(inputs + 1, outputs) for inputs, outputs in pairwise(sizes)]
        wanted = [None] * len(shapes)
    paired = ranging.cells_per_weight(chip.spec)
    return Footprint([(inputs, outputs * paired) for inputs, outputs in shapes], wanted)


def sample_of(
    regions: Sequence[Region], liveliness: Callable[[Region], float] = lambda _: 0
) -> list[Region]:
    """Enough for what all cells share: their noise and their curves."""
    sample: list[Region] = []
    ranked = sorted(regions, key=lambda each: (-each.cells, each.shape, -liveliness(each)))
    for tile, outputs, inputs in ranked[:_SAMPLE_REGIONS]:
        sample.append(Region(tile, min(outputs, _DEFAULT_SIDE), min(inputs, _DEFAULT_SIDE)))
        if sum(each.cells for each in sample) >= _SAMPLE_CELLS:
            break
    return sample


def _check_size(cells: int, side: int) -> None:
    if cells > MAX_CELLS or side > MAX_SIDE:
        raise AnalogsimError(
            f"that is more than can be mapped at once: at most {MAX_CELLS:,} cells, and "
            f"{MAX_SIDE:,} inputs or outputs on a tile; name fewer tiles or smaller layers"
        )
