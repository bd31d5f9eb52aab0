"""Weights held as conductances, or in cells that age or are written off target.

A weight's level comes from one or two planes of cells, each on a scale where 1 is the largest
conductance and g0 is the smallest:

    signed   one cell that holds the level itself
    pair     g0 + (1 - g0) max(level, 0), less a second cell for max(-level, 0)
    offset   g0 + (1 - g0) (1 + level) / 2, less one reference cell for each row of a tile

Draws have addresses, so what a write left can be worked out again from what it aimed at. It is
kept only once some cells have been changed alone.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from analogsim.checks import Floats
from analogsim.chips.backend import Grid, Snapshot
from analogsim.chips.simulator.ageing import AgeingModel, Ages
from analogsim.chips.simulator.curves import curve_values, sigma_curve
from analogsim.kernels.cells import PLANE_LANES, TRY_LANES, DrawsAt, store
from device_profiles import Profile

Mask = NDArray[np.bool_]

_REFERENCE = 1
_AS_WRITTEN, _TO_BE_DRAWN = -np.inf, np.inf


class Storage:
    """It covers as much of its block's top left corner as has been used."""

    def __init__(self, profile: Profile, seed: int, grid: Grid) -> None:
        self._seed, self._grid, self._mapping = seed, grid, profile.cells.mapping
        self._write_noise = sigma_curve(profile.noise.write)
        self._write_shift = sigma_curve(profile.cells.write_shift)
        self._lowest = np.float32(1 / (profile.cells.on_off_ratio or np.inf))
        self.span = np.float32((1 - self._lowest) / (2 if self._mapping == "offset" else 1))
        """The conductance of a full weight."""
        self.cells_per_weight = 2 if self._mapping == "pair" else 1
        self.model = AgeingModel(profile)
        self.written_s = 0.0
        """Since the last write."""
        self._aims = np.zeros((0, 0), np.float32)
        self._programmed: Floats | None = None
        self._ages_s: Ages | None = None
        # A pulsed cell relaxes by a new draw, which the next wait makes.
        self._relaxes = bool(profile.ageing.relaxation)
        self._later_draws: Floats | None = None
        self._write_index = self._flicker_index = 0

    @property
    def shape(self) -> tuple[int, int]:
        return self._aims.shape[0], self._aims.shape[1]

    @property
    def oldest_s(self) -> float:
        return self.written_s if self._ages_s is None else float(self._ages_s.max())

    def write(self, aims: Floats, write_index: int, chosen: Mask | None, attempt: int) -> None:
        """Of all cells or the `chosen` ones. An earlier write's index adds to that write."""
        self.cover(aims.shape)
        if chosen is None and aims.shape == self.shape:
            self._aims, self._programmed, self._ages_s, self._later_draws = aims, None, None, None
        else:
            planes = [
                self._written(self._targets(aims, plane), plane, write_index, attempt)
                for plane in range(self.cells_per_weight)
            ]
            chosen = np.ones(aims.shape, np.bool_) if chosen is None else chosen
            self._change(aims, planes, chosen, _AS_WRITTEN)
        if chosen is None or write_index != self._write_index:
            self._write_index = self._flicker_index = write_index
            self.written_s = 0.0

    def hold(self, levels: Floats, chosen: Mask) -> None:
        """Leave the chosen cells at exactly these levels, as new."""
        planes = [self._targets(levels, plane) for plane in range(self.cells_per_weight)]
        if self._mapping == "offset":
            reference = self._reference(steady=True)[: levels.shape[0], : levels.shape[1]]
            planes = [reference + self.span * levels]
        if self._relaxes and self._later_draws is None:
            shape = self.cells_per_weight, *self.shape
            self._later_draws = np.full(shape, _AS_WRITTEN, np.float32)
        self._change(levels, planes, chosen, _TO_BE_DRAWN)

    def wait(self, seconds: float, write_index: int) -> None:
        self.written_s, self._flicker_index = self.written_s + seconds, write_index
        if self._ages_s is not None:
            self._ages_s += seconds
        for plane, draws in enumerate(() if self._later_draws is None else self._later_draws):
            fresh, at = np.zeros_like(draws), self._draws_at(plane, write_index)
            store(fresh, np.float32(1), sigma_curve(1.0), at, self._grid.places, fresh)
            np.copyto(draws, fresh, where=draws == _TO_BE_DRAWN)

    def present(self, levels: Floats, *, steady: bool) -> Floats | None:
        """Set the levels. Returns the conductance that a zero weight would have at each place."""
        self.model.check(self.oldest_s)
        first = self._plane(0, steady)
        if self._mapping is None:
            levels[:] = first
            return None
        second = self._plane(1, steady) if self._mapping == "pair" else self._reference(steady)
        np.subtract(first, second, out=levels)
        if self.span != 1:
            levels /= self.span
        return np.minimum(first, second, out=first) if self._mapping == "pair" else second

    def cover(self, shape: tuple[int, ...]) -> None:
        more = [(0, max(0, need - have)) for need, have in zip(shape, self.shape, strict=True)]
        if not self._aims.size:
            self._aims = np.zeros(shape, np.float32)
        elif any(after for _, after in more):
            self._aims = np.pad(self._aims, more)
            if self._programmed is not None:
                self._programmed = np.pad(self._programmed, [(0, 0), *more])
            if self._later_draws is not None:
                padding = [(0, 0), *more]
                self._later_draws = np.pad(self._later_draws, padding, constant_values=_AS_WRITTEN)
            if self._ages_s is not None:
                self._ages_s = np.pad(self._ages_s, more)

    def snapshot(self) -> Snapshot:
        kept: dict[str, Any] = {
            "programmed": self._programmed,
            "ages_s": self._ages_s,
            "later_draws": self._later_draws,
        }
        return {name: values.copy() for name, values in kept.items() if values is not None} | {
            "aims": self._aims.copy(),
            "written_s": np.array([self.written_s]),
            "indices": np.array([self._write_index, self._flicker_index], np.int64),
        }

    def restore(self, snapshot: Snapshot) -> None:
        own = {name: values.copy() for name, values in snapshot.items()}
        self._aims, self.written_s = own["aims"], float(own["written_s"][0])
        self._programmed, self._ages_s = own.get("programmed"), own.get("ages_s")
        self._later_draws = own.get("later_draws")
        self._write_index, self._flicker_index = own["indices"].tolist()

    def _change(self, aims: Floats, planes: list[Floats], chosen: Mask, draw: float) -> None:
        if self._programmed is None:
            self._programmed = np.stack(
                [
                    self._written(self._targets(self._aims, plane), plane, self._write_index)
                    for plane in range(self.cells_per_weight)
                ]
            )
        if self._ages_s is None and self.written_s:
            self._ages_s = np.full(self.shape, self.written_s)
        part = slice(aims.shape[0]), slice(aims.shape[1])
        np.copyto(self._aims[part], aims, where=chosen)
        for programmed, values in zip(self._programmed, planes, strict=True):
            np.copyto(programmed[part], values, where=chosen)
        if self._ages_s is not None:
            self._ages_s[part][chosen] = 0
        if self._later_draws is not None:
            np.copyto(self._later_draws[:, *part], draw, where=chosen)

    def _targets(self, levels: Floats, plane: int) -> Floats:
        if self._mapping is None:
            return levels
        targets: Floats = levels * (-self.span if plane else self.span)
        if self._mapping == "offset":
            targets += self.span
        np.maximum(targets, 0, out=targets)
        if self._lowest:
            targets += self._lowest
        return targets

    def _written(self, targets: Floats, plane: int, write_index: int, attempt: int = 0) -> Floats:
        cells, at = np.empty_like(targets), self._draws_at(plane, write_index, attempt)
        store(targets, np.float32(1), self._write_noise, at, self._grid.places, cells)
        if self._write_shift[0].size:
            shifts = curve_values(self._write_shift, targets)
            if self._mapping is None:  # a size shrinks no further than zero
                np.maximum(shifts, -np.abs(targets), out=shifts)
            cells += np.where(targets < 0, -shifts, shifts)
        return cells

    def _plane(self, plane: int, steady: bool) -> Floats:
        return self._aged(self._targets(self._aims, plane), plane, steady)

    def _reference(self, steady: bool) -> Floats:
        (rows, columns), width = self.shape, self._grid.tile_shape[1]
        targets = self._targets(np.zeros((rows, -(-columns // width)), np.float32), 0)
        return self._aged(targets, _REFERENCE, steady)[:, np.arange(columns) // width]

    def _aged(self, targets: Floats, plane: int, steady: bool) -> Floats:
        ages_s, later = np.full((1, 1), self.written_s), np.empty((0, 0), np.float32)
        if self._programmed is None or plane == self.cells_per_weight:
            cells = self._written(targets, plane, self._write_index)
        else:
            cells = self._programmed[plane].copy()
            ages_s = ages_s if self._ages_s is None else self._ages_s
            later = later if self._later_draws is None else self._later_draws[plane]
        written, waited = (
            self._draws_at(plane, i) for i in (self._write_index, self._flicker_index)
        )
        floor = -np.inf if self._mapping is None else 0
        draws = written, waited, self._grid.places
        self.model.apply(
            cells, targets, ages_s, draws, later_draws=later, floor=floor, steady=steady
        )
        self.model.leak(cells, ages_s, self.written_s, steady=steady)
        return cells

    def _draws_at(self, plane: int, index: int, attempt: int = 0) -> DrawsAt:
        rows, columns = self._grid.tile_shape
        width = 1 if plane == self.cells_per_weight else columns  # a tile has one reference column
        return self._seed, index, rows, width, plane * PLANE_LANES + attempt * TRY_LANES
