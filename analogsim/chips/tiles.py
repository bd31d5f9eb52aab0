"""Which matrix is on which tile.

A matrix gets the lowest free tiles, so the same program meets the same mismatch. Where there are
too few, tiles are used in turn: writing one matrix displaces those that share its tiles, and a
displaced matrix is written again before its next use. Tiles are never shared where writes wear the
cells, or while they hold pulsed or aged weights, which a rewrite would lose.
"""

from collections.abc import Sequence
from itertools import count
from weakref import finalize

import numpy as np
from numpy.typing import NDArray

from analogsim import checks
from analogsim.chips.backend import ChipSpec, Grid
from analogsim.errors import AnalogsimError
from firmware_bridge.device import Feature

MAX_TILES = 2**24
"""As many as the random streams can tell apart."""


class TilePool:
    def __init__(self, spec: ChipSpec) -> None:
        self._spec = spec
        self._numbers = count(1)
        self.ever_shared = False
        # For each tile: how many leases hold it, which wrote it last, and whether to keep it.
        self.holders = np.zeros(spec.tiles or 0, np.int32)
        self.writers = np.zeros(spec.tiles or 0, np.int64)
        self.pinned = np.zeros(spec.tiles or 0, np.bool_)

    def needed(self, shape: tuple[int, int]) -> int:
        down, across = self._spec.cover(shape)[1]
        return down * across

    def check_room(self, needed: int, what: str) -> None:
        """Refuse more tiles than are free, on a chip that must not reuse them."""
        spec = self._spec
        free = int(np.count_nonzero(self.holders == 0))
        if Feature.WRITES_WEAR in spec.features and needed > free:
            raise AnalogsimError(
                f"{what} needs {needed} tiles of {spec.tile_inputs or 'any'} inputs by "
                f"{spec.tile_outputs or 'any'} outputs, and {spec.name} has {free} free of "
                f"{spec.tiles}; its writes wear the cells, so tiles are not reused. Make it "
                "smaller, or release what else is on the chip"
            )

    def lease(self, shape: tuple[int, int], wanted: Sequence[int] | None) -> "Lease":
        tile_shape, grid_shape = self._spec.cover(shape)
        needed = self.needed(shape)
        if needed + np.count_nonzero(self.holders) > MAX_TILES:
            raise AnalogsimError(f"this takes {needed:,} tiles; a chip holds {MAX_TILES:,} at most")
        tiles = self._choose(needed) if wanted is None else self._checked(wanted, needed)
        if (more := int(tiles.max()) + 1 - self.holders.size) > 0:
            self.holders = np.pad(self.holders, (0, more))
            self.writers = np.pad(self.writers, (0, more))
            self.pinned = np.pad(self.pinned, (0, more))
        turns = _earlier_uses(tiles)
        if turns.any() or self.holders[tiles].any():
            wears = Feature.WRITES_WEAR in self._spec.features
            if wears or self.pinned[tiles].any():
                reason = "writes wear them" if wears else "they hold aged or pulsed weights"
                raise AnalogsimError(
                    f"the tiles needed are in use, and {reason}; release what is on them"
                )
            self.ever_shared = True
        self.holders[tiles] += 1
        places = np.stack([tiles, turns]).reshape(2, *grid_shape)
        grid = Grid(shape, tile_shape, places, int(turns.max()) + 1)
        return Lease(self, grid, next(self._numbers))

    def take_back(self, tiles: NDArray[np.int64]) -> None:
        self.holders[tiles] -= 1
        self.pinned[tiles] = False

    def _choose(self, needed: int) -> NDArray[np.int64]:
        if self._spec.tiles is None:
            return np.flatnonzero(np.pad(self.holders, (0, needed)) == 0)[:needed]
        self.check_room(needed, "this matrix")
        order = np.argsort(self.holders, kind="stable")
        usable = order[~self.pinned[order]]
        return np.resize(usable if usable.size else order, needed)

    def _checked(self, wanted: Sequence[int], needed: int) -> NDArray[np.int64]:
        last, listed = (self._spec.tiles or MAX_TILES) - 1, checks.numbers("tiles", wanted).ravel()
        tiles = [checks.whole_number("a tile", tile, 0, last) for tile in listed.tolist()]
        if len(tiles) != needed:
            raise AnalogsimError(f"tiles names {len(tiles)}, and this matrix takes {needed}")
        return np.array(tiles, np.int64)


class Lease:
    """A matrix's hold on its tiles, until `end` is called or nothing refers to it."""

    def __init__(self, pool: TilePool, grid: Grid, number: int) -> None:
        self._pool, self._number, self.grid = pool, number, grid
        self.tiles: NDArray[np.int64] = grid.places[0].ravel()
        self.end = finalize(self, pool.take_back, self.tiles)

    @property
    def shared(self) -> bool:
        return self.grid.turns > 1 or bool((self._pool.holders[self.tiles] > 1).any())

    @property
    def displaced(self) -> bool:
        return self._pool.ever_shared and (
            self.grid.turns > 1 or bool((self._pool.writers[self.tiles] != self._number).any())
        )

    def begin_write(self) -> None:
        """Until it ends, the tiles hold nobody's weights."""
        self._pool.writers[self.tiles] = 0
        self._pool.pinned[self.tiles] = False

    def end_write(self) -> None:
        self._pool.writers[self.tiles] = self._number

    def pin(self) -> None:
        self._pool.pinned[self.tiles] = True


def _earlier_uses(tiles: NDArray[np.int64]) -> NDArray[np.int64]:
    order = np.argsort(tiles, kind="stable")
    uses = np.empty_like(tiles)
    uses[order] = np.arange(tiles.size) - np.searchsorted(tiles[order], tiles[order])
    return uses
