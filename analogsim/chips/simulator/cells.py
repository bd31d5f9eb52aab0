"""Simulated synapses: what fabrication, writes, time, pulses and removal leave in them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from analogsim.checks import Floats
from analogsim.chips.backend import ChipSpec, Grid, PulseCounts, Snapshot
from analogsim.chips.simulator import temperature
from analogsim.chips.simulator.ageing import AgeingModel, Rows
from analogsim.chips.simulator.circuit import profile_crc
from analogsim.chips.simulator.curves import sigma_curve
from analogsim.chips.simulator.fabrication import Defects
from analogsim.chips.simulator.levels import UNCHANGED, Levels
from analogsim.chips.simulator.pulse_response import PulseResponse
from analogsim.chips.simulator.storage import Mask, Storage
from analogsim.kernels import cells
from analogsim.kernels.matmul import empty_panels, unpack
from analogsim.kernels.threads import share_rows
from device_profiles import Curve, Profile
from device_profiles.synapses import ROOM_KELVIN

_CELLS_A_BAND = 2**16  # levels are worked out so many at a time, which stay in cache
_PRODUCTS_PER_CELL = 200  # what that costs, for sharing among threads


@dataclass
class Shared:
    """Among a back end's blocks."""

    ageing: AgeingModel | None
    """None unless levels come from a `Storage`."""
    approximating: bool = False
    cells_written: int = 0


class Cells:
    """The synapses under one matrix. A write, pulse or read may cover fewer than all.

    An analog cell's level is a share of full scale. A fixed-point cell's is its code. Levels are
    kept as they are, unless they come from a `Storage`: then they are worked out when next needed.
    """

    def __init__(
        self, profile: Profile, spec: ChipSpec, seed: int, grid: Grid, shared: Shared
    ) -> None:
        self._profile, self._seed, self._grid, self._shared = profile, seed, grid, shared
        form = spec.weights
        low, high, full_scale = (form.low, form.high, form.full_scale) if form else (-1, 1, 1)
        level_per_code = 1 if profile.fixed_point else 1 / full_scale
        self._level_per_code = np.float32(level_per_code)
        self._full_level = np.float32(full_scale if profile.fixed_point else 1)
        self._level_bounds = np.float32(low * level_per_code), np.float32(high * level_per_code)
        sign_only = form is not None and form.is_sign_only
        step = profile.pulse.step or (2 if sign_only else 1)
        self._response = PulseResponse(profile.pulse, step, self._level_bounds, seed, grid)
        strength = temperature.compression(profile.multiplier.weight_compression, profile)
        self._compression = np.float32(strength)
        self._write_noise = sigma_curve(profile.noise.write)
        read_noise = sigma_curve(profile.noise.read, temperature.noise_scale(profile))
        heat = profile.temperature
        warming = sigma_curve(heat.coefficient_per_k, heat.kelvin - ROOM_KELVIN)
        self._curves = sigma_curve(profile.noise.mismatch), warming, read_noise
        self._storage = Storage(profile, shared.ageing, seed, grid) if shared.ageing else None
        self._levels = Levels(grid)  # with a `Storage`, only pulses use them
        self._baselines: Floats | None = None
        self._stale = self._steady = False
        self._unverified: Mask | None = None
        self._defects = Defects.drawn(profile, seed, grid)
        self._set_mask(None)
        self.shape, self.changes = grid.shape, 0
        self.weights = empty_panels(*grid.shape)

    def write(self, codes: Floats, write_index: int, spared: Mask | None = None) -> None:
        """The `spared` cells stay as they are. The others' codes must too, until the next write."""
        chosen = ~spared if spared is not None and spared.any() else None
        self._response.note_write(write_index)
        programmed = self._program(codes, write_index, chosen, 0)
        if tolerance := self._profile.cells.verify_tolerance:
            programmed += self._verify(codes, write_index, chosen, tolerance)
        if self._profile.cells.mapping == "offset":
            programmed += len(codes) * len(range(0, codes.shape[1], self._grid.tile_shape[1]))
        self._shared.cells_written += programmed * (
            self._storage.cells_per_weight if self._storage else 1
        )

    def wait(self, seconds: float, write_index: int) -> None:
        if self._storage is not None:
            self._storage.wait(seconds, write_index)
            self._stale = True

    def check_wait(self, seconds: float) -> None:
        """Refuse an age that the profile does not cover, as any later use of the cells would."""
        if self._storage is not None:
            self._storage.model.check(self._storage.oldest_s + seconds)

    def pulse(self, counts: NDArray[np.int64], first_row: int = 0) -> None:
        rows = np.arange(first_row, first_row + len(counts))
        self.pulse_rows(rows, np.ascontiguousarray(counts[:, None], np.int16))

    def pulse_rows(self, rows: NDArray[np.int64], counts: PulseCounts) -> None:
        storage, columns = self._storage, counts.shape[2]
        if storage is None:
            self._response.apply(self._levels.values, rows, counts, self._removed)
            self._expose(rows, columns)
            return
        pulsed = np.zeros((rows.max() + 1, columns), np.bool_)
        part = slice(len(pulsed)), slice(columns)
        storage.cover(pulsed.shape)
        # Singly, since the trip through conductances rounds the levels.
        for each in counts.swapaxes(0, 1):
            storage.model.check(storage.oldest_s)
            self._levels.values[rows, : storage.shape[1]] = storage.present(rows, steady=True)
            self._response.apply(self._levels.values, rows, each[:, None].copy(), self._removed)
            pulsed[rows] = each != 0
            if self._removed.size:
                pulsed &= ~self._removed[part]
            storage.hold(self._levels.values[part], pulsed)
            self._stale = True

    def copy_tiles(self, tile: Callable[[int], "Cells"]) -> None:
        """Take each tile's levels from fixed-point cells that hold that tile alone."""
        for number, _, part in self._grid.parts():
            own = self._levels.values[part]
            own[:] = tile(number)._levels.values[: own.shape[0], : own.shape[1]]
        self._expose(*self._grid.shape)

    def set_removed(self, removed: Mask | None) -> None:
        self._set_mask(removed)
        if self._storage is None:
            self._expose(*self._grid.shape)
            return
        self._stale = True
        if self._storage.shape != self._grid.shape:  # cells never written may be stuck, or removed
            self._expose(*self._grid.shape, (np.zeros(self._grid.shape, np.float32), UNCHANGED))

    def read(self, shape: tuple[int, int] | None = None) -> Floats:
        """The weights, or the top left `shape` of them, as shares of full scale."""
        self._settle(steady=self._storage is not None and not self._storage.written_s)
        return self._exposed(shape or self._grid.shape)

    def profile_crc(self) -> int:
        return profile_crc(self._profile)

    def unverified(self) -> Mask | None:
        return self._unverified

    def snapshot(self) -> Snapshot:
        held: Snapshot = (
            self._storage.snapshot() if self._storage else {"levels": self._levels.values.copy()}
        )
        if self._unverified is not None:
            held["unverified"] = self._unverified.copy()
        return held | self._response.snapshot()

    def restore(self, snapshot: Snapshot) -> None:
        self._response.restore(snapshot)
        self._unverified = snapshot.get("unverified")
        if self._storage is None:
            self._levels.values[:] = snapshot["levels"]
            self._expose(*self._grid.shape)
        else:
            self._storage.restore(snapshot)
            self._stale = True

    def _program(self, codes: Floats, write_index: int, chosen: Mask | None, attempt: int) -> int:
        if self._storage is not None:
            self._storage.write(codes, self._level_per_code, write_index, chosen, attempt)
            self._stale = True
        else:
            draws_at = self._seed, write_index, *self._grid.tile_shape, attempt * cells.TRY_LANES
            write = self._level_per_code, self._write_noise, draws_at
            self._expose(len(codes), codes.shape[1], self._levels.write(codes, write, chosen))
        return codes.size if chosen is None else int(np.count_nonzero(chosen))

    def _verify(self, codes: Floats, write_index: int, chosen: Mask | None, limit: float) -> int:
        """Write again what reads wrong. Each aim is corrected by the mean error so far."""
        rows, columns = codes.shape
        step, tries, programmed = self._level_per_code, self._profile.cells.verify_tries, 0
        aims, wrong = codes.copy(), np.ones(codes.shape, np.bool_) if chosen is None else chosen
        if self._removed.size:
            wrong = wrong & ~self._removed[:rows, :columns]
        for attempt in range(1, tries + 1):
            self._settle(steady=True)
            errors = self._exposed((rows, columns)) - codes * step
            wrong = wrong & (np.abs(errors) > limit)
            if attempt == tries or not wrong.any():
                break
            aims -= errors / (step * np.float32(attempt + 1))
            np.clip(aims, *(bound / step for bound in self._level_bounds), out=aims)
            programmed += self._program(aims, write_index, wrong, attempt)
        self._unverified = wrong
        return programmed

    def _settle(self, *, steady: bool) -> None:
        """Bring the weights up to date. Steady ones have no 1/f noise, and are just refreshed."""
        storage = self._storage
        if storage is not None and (
            self._stale or (steady != self._steady and storage.model.fluctuates)
        ):
            self._stale = True  # in case it is interrupted
            if storage.shape[0]:
                self._expose_stored(storage, steady)
            self._stale, self._steady = False, steady

    def _expose_stored(self, storage: Storage, steady: bool) -> None:
        (rows, columns), wired = storage.shape, self._profile.wires.resistance
        storage.model.check(storage.oldest_s)
        self._baselines = np.empty(storage.shape, np.float32) if wired else None
        height = max(1, _CELLS_A_BAND // columns)

        def expose(part: slice) -> None:
            for top in range(part.start, part.stop, height):
                band = np.arange(top, min(top + height, part.stop))
                levels = storage.present(band, self._baselines, steady=steady)
                self._expose(band, columns, (levels, UNCHANGED), top)

        share_rows(expose, rows, rows * columns * _PRODUCTS_PER_CELL)

    def _exposed(self, shape: tuple[int, int]) -> Floats:
        shares = np.empty(shape, np.float32)
        unpack(self.weights, self._full_level, shares)
        return shares

    def _set_mask(self, removed: Mask | None) -> None:
        self._removed = np.empty((0, 0), np.bool_) if removed is None else removed
        # Read noise that is the same in every cell needs no second product.
        read = self._profile.noise.read
        varies = isinstance(read, Curve) or (read and removed is not None)
        self.read_variances = empty_panels(*(self._grid.shape if varies else (0, 0)))

    def _expose(
        self,
        rows: int | Rows,
        columns: int,
        source: tuple[Floats, cells.Write] | None = None,
        first_row: int = 0,
    ) -> None:
        """Of the first so many rows, or of those listed. A given `source` begins at `first_row`."""
        self.changes += 1
        cells.expose(
            *(source or (self._levels.values, UNCHANGED)),
            first_row,
            np.arange(rows) if isinstance(rows, int) else rows,
            columns,
            self._compression,
            self._curves,
            (*self._defects, self._removed),
            self._level_bounds[1],
            self._grid.places,
            cells.scratch(columns),
            (self.weights, self.read_variances),
        )
