"""Simulated synapses: what fabrication, writes, pulses and removal leave in them."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from analogsim.checks import Floats
from analogsim.chips.backend import ChipSpec, Grid
from analogsim.chips.circuit import sigma_curve
from analogsim.kernels import cells
from analogsim.kernels.matmul import empty_panels, unpack
from analogsim.kernels.streams import Source, draw
from device_profiles import Curve, Profile


class Cells:
    """The synapses under one matrix. A write, pulse or read may cover fewer than all.

    An analog cell's level is a share of full scale. A fixed-point cell's is its code.
    """

    def __init__(self, profile: Profile, spec: ChipSpec, seed: int, grid: Grid) -> None:
        self._profile, self._seed, self._grid = profile, seed, grid
        form = spec.weights
        low, high, full_scale = (form.low, form.high, form.full_scale) if form else (-1, 1, 1)
        level_per_code = 1 if profile.fixed_point else 1 / full_scale
        self._level_per_code = np.float32(level_per_code)
        self._weight_per_level = np.float32(1 / full_scale if profile.fixed_point else 1)
        self._level_bounds = np.float32(low * level_per_code), np.float32(high * level_per_code)
        sign_only = form is not None and form.is_sign_only
        self._pulse_step = np.float32(profile.pulse.step or (2 if sign_only else 1))
        self._compression = np.float32(profile.multiplier.weight_compression or 0)
        self._write_noise = sigma_curve(profile.noise.write)
        self._curves = sigma_curve(profile.noise.mismatch), sigma_curve(profile.noise.read)
        self._levels = np.zeros(grid.shape, np.float32)
        self._gain_draws, self._stuck = self._fabricate()
        self._set_mask(None)
        self.changes = 0
        self.weights = empty_panels(*grid.shape)

    def write(
        self, codes: Floats, write_index: int, spared: NDArray[np.bool_] | None = None
    ) -> None:
        """The `spared` cells stay as they are."""
        draws_at = self._seed, write_index, *self._grid.tile_shape
        step, places = self._level_per_code, self._grid.places
        levels = self._levels[: codes.shape[0], : codes.shape[1]]
        kept = None if spared is None else levels[spared]
        cells.store(codes, step, self._write_noise, draws_at, places, self._levels)
        if spared is not None:
            levels[spared] = kept
        self._expose(0, *codes.shape)

    def pulse(self, counts: NDArray[np.int64], first_row: int = 0) -> None:
        rows, columns = counts.shape
        if self._removed.size:
            counts = counts * ~self._removed[first_row : first_row + rows, :columns]
        levels = self._levels[first_row : first_row + rows, :columns]
        moved = np.clip(levels + counts.astype(np.float32) * self._pulse_step, *self._level_bounds)
        np.copyto(levels, moved, where=counts != 0)
        self._expose(first_row, rows, columns)

    def copy_tiles(self, tile: Callable[[int], "Cells"]) -> None:
        """Take each tile's levels from cells that hold that tile alone."""
        for number, _, part in self._grid.parts():
            own = self._levels[part]
            own[:] = tile(number)._levels[: own.shape[0], : own.shape[1]]
        self._expose(0, *self._grid.shape)

    def set_removed(self, removed: NDArray[np.bool_] | None) -> None:
        self._set_mask(removed)
        self._expose(0, *self._grid.shape)

    def read(self, shape: tuple[int, int] | None = None) -> Floats:
        """The weights, or the top left `shape` of them, as shares of full scale."""
        weights: Floats = (
            unpack(self.weights, *(shape or self._grid.shape)) * self._weight_per_level
        )
        return weights

    def _set_mask(self, removed: NDArray[np.bool_] | None) -> None:
        self._removed = np.empty((0, 0), np.bool_) if removed is None else removed
        # Read noise that is the same in every cell needs no second product.
        read = self._profile.noise.read
        varies = isinstance(read, Curve) or (read and removed is not None)
        self.read_variances = empty_panels(*(self._grid.shape if varies else (0, 0)))

    def _expose(self, first_row: int, rows: int, columns: int) -> None:
        self.changes += 1
        cells.expose(
            self._levels,
            (first_row, rows, columns),
            self._compression,
            self._curves,
            (self._gain_draws, self._stuck, self._removed),
            self._level_bounds[1],
            (self.weights, self.read_variances),
        )

    def _fabricate(self) -> tuple[Floats, NDArray[np.int8]]:
        faults, shape = self._profile.faults, self._grid.shape
        gain_draws = np.empty(shape if self._profile.noise.mismatch else (0, 0), np.float32)
        stuck = np.zeros(shape if faults.stuck_off or faults.stuck_on else (0, 0), np.int8)
        if not (gain_draws.size or stuck.size):
            return gain_draws, stuck
        for tile, _, part in self._grid.parts():
            size = self._levels[part].shape
            if gain_draws.size:
                gain_draws[part] = draw(size, self._seed, Source.MISMATCH, tile, normal=True)
            if stuck.size:
                # Each kind takes its own end of the range, so adding one does not move the other.
                chance = draw(size, self._seed, Source.STUCK, tile, normal=False)
                stuck[part][chance < 2 * faults.stuck_off - 1] = cells.STUCK_OFF
                stuck[part][chance > 1 - 2 * faults.stuck_on] = cells.STUCK_ON
        return gain_draws, stuck
