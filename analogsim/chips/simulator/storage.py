"""Weights held as conductances, or in cells that age or are written off target.

A weight's level comes from one or two planes of cells, each on a scale where 1 is the largest
conductance and g0 is the smallest:

    signed   one cell that holds the level itself
    pair     g0 + (1 - g0) max(level, 0), less a second cell for max(-level, 0)
    offset   g0 + (1 - g0) (1 + level) / 2, less one reference cell for each row of a tile

Draws have addresses, so what a write left can be worked out again from what it aimed at. It is
kept only once some cells have been changed alone. Until then the aims are the writer's own codes.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from analogsim.checks import Floats
from analogsim.chips.backend import Grid, Snapshot
from analogsim.chips.simulator.ageing import AS_PROGRAMMED, AgeingModel, Ages, Rows
from analogsim.chips.simulator.curves import sigma_curve
from analogsim.kernels.ageing import Writing, conductances
from analogsim.kernels.cells import PLANE_LANES, TRY_LANES, DrawsAt, scratch, store
from device_profiles import Profile

Mask = NDArray[np.bool_]
_Cells = tuple[Floats, np.float32, Rows, Writing, tuple[Floats, Floats]]
"""The first arguments of `conductances`."""

_REFERENCE = 1
_AS_WRITTEN, _TO_BE_DRAWN = -np.inf, np.inf
_NO_PLANES = np.empty((0, 0, 0), np.float32)


class Storage:
    """It covers as much of its block's top left corner as has been used."""

    def __init__(self, profile: Profile, model: AgeingModel, seed: int, grid: Grid) -> None:
        self._seed, self._grid, self._mapping = seed, grid, profile.cells.mapping
        self._write_curves = (
            sigma_curve(profile.noise.write),
            sigma_curve(profile.cells.write_shift),
        )
        lowest = np.float32(1 / (profile.cells.on_off_ratio or np.inf))
        self.span = np.float32((1 - lowest) / (2 if self._mapping == "offset" else 1))
        """The conductance of a full weight."""
        zero = self.span if self._mapping == "offset" else np.float32(0)
        self._targets = self.span, zero, np.float32(0 if self._mapping else -np.inf), lowest
        self.cells_per_weight = 2 if self._mapping == "pair" else 1
        self.model = model
        self.written_s = 0.0
        """Since the last write."""
        self._aims, self._step = np.zeros((0, 0), np.float32), np.float32(1)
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

    def write(
        self, codes: Floats, step: np.float32, write_index: int, chosen: Mask | None, attempt: int
    ) -> None:
        """Of all cells or the `chosen` ones. An earlier write's index adds to that write."""
        if chosen is None and len(codes) >= self.shape[0] and codes.shape[1] >= self.shape[1]:
            self._aims, self._step = codes, step
            self._programmed = self._ages_s = self._later_draws = None
        else:
            self.cover(codes.shape)
            aims = codes * step
            planes = self._written(aims, self._writing(write_index, attempt))
            chosen = np.ones(aims.shape, np.bool_) if chosen is None else chosen
            self._change(aims, planes, chosen, _AS_WRITTEN)
        if chosen is None or write_index != self._write_index:
            self._write_index = self._flicker_index = write_index
            self.written_s = 0.0

    def hold(self, levels: Floats, chosen: Mask) -> None:
        """Leave the chosen cells at exactly these levels, as new."""
        if self._mapping == "offset":
            reference = self._reference(np.arange(len(levels)), steady=True)
            planes = (reference[:, : levels.shape[1]] + self.span * levels)[None]
        else:
            exact = self._targets, sigma_curve(0.0), sigma_curve(0.0), self._draws_at(0, 0)
            planes = self._written(np.ascontiguousarray(levels), exact)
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
            write = np.float32(1), sigma_curve(1.0), at
            store(fresh, write, self._grid.places, scratch(fresh.shape[1]), fresh)
            np.copyto(draws, fresh, where=draws == _TO_BE_DRAWN)

    def present(self, rows: Rows, baselines: Floats | None = None, *, steady: bool) -> Floats:
        """These rows' levels. Sets their `baselines`: the conductance of a zero weight there."""
        ages_s = self.written_s if self._ages_s is None else self._ages_s[rows]
        programmed = _NO_PLANES if self._programmed is None else self._programmed
        changed = programmed, _NO_PLANES if self._later_draws is None else self._later_draws
        planes = np.empty((self.cells_per_weight, len(rows), self.shape[1]), np.float32)
        cells = self._aims, self._step, rows, self._writing(self._write_index), changed
        self._age(cells, ages_s, planes, steady)
        levels: Floats = planes[0]
        if self._mapping is None:
            return levels
        is_pair = self._mapping == "pair"
        second = planes[1] if is_pair else self._reference(rows, steady)
        if baselines is not None:
            baselines[rows] = np.minimum(levels, second) if is_pair else second
        levels -= second
        if self.span != 1:
            levels /= self.span
        return levels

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
            "aims": self._aims * self._step,
            "written_s": np.array([self.written_s]),
            "indices": np.array([self._write_index, self._flicker_index], np.int64),
        }

    def restore(self, snapshot: Snapshot) -> None:
        own = {name: values.copy() for name, values in snapshot.items()}
        self._aims, self._step = own["aims"], np.float32(1)
        self.written_s = float(own["written_s"][0])
        self._programmed, self._ages_s = own.get("programmed"), own.get("ages_s")
        self._later_draws = own.get("later_draws")
        self._write_index, self._flicker_index = own["indices"].tolist()

    def _change(self, aims: Floats, planes: Floats, chosen: Mask, draw: float) -> None:
        if self._programmed is None:
            self._aims, self._step = self._aims * self._step, np.float32(1)
            self._programmed = self._written(self._aims, self._writing(self._write_index))
        if self._ages_s is None and self.written_s:
            self._ages_s = np.full(self.shape, self.written_s)
        part = slice(aims.shape[0]), slice(aims.shape[1])
        np.copyto(self._aims[part], aims, where=chosen)
        np.copyto(self._programmed[:, *part], planes, where=chosen)
        if self._ages_s is not None:
            self._ages_s[part][chosen] = 0
        if self._later_draws is not None:
            np.copyto(self._later_draws[:, *part], draw, where=chosen)

    def _writing(self, write_index: int, attempt: int = 0, plane: int = 0) -> Writing:
        return self._targets, *self._write_curves, self._draws_at(plane, write_index, attempt)

    def _written(self, aims: Floats, writing: Writing) -> Floats:
        planes = np.empty((self.cells_per_weight, *aims.shape), np.float32)
        cells = aims, np.float32(1), np.arange(len(aims)), writing, (_NO_PLANES, _NO_PLANES)
        conductances(*cells, AS_PROGRAMMED, 0, self._grid.places, scratch(aims.shape[1]), planes)
        return planes

    def _reference(self, rows: Rows, steady: bool) -> Floats:
        width, writing = self._grid.tile_shape[1], self._writing(self._write_index, 0, _REFERENCE)
        aims = np.zeros((self.shape[0], -(-self.shape[1] // width)), np.float32)
        plane = np.empty((1, len(rows), aims.shape[1]), np.float32)
        cells = aims, np.float32(1), rows, writing, (_NO_PLANES, _NO_PLANES)
        self._age(cells, self.written_s, plane, steady)
        return np.repeat(plane[0], min(width, self.shape[1]), 1)[:, : self.shape[1]]

    def _age(self, cells: _Cells, ages_s: Ages | float, planes: Floats, steady: bool) -> None:
        ageing = self.model.at(ages_s, planes.shape[2], steady=steady)
        room = scratch(planes.shape[2]), planes
        conductances(*cells, ageing, self._flicker_index, self._grid.places, *room)
        self.model.leak(planes, cells[2], ages_s, self.written_s, steady=steady)

    def _draws_at(self, plane: int, index: int, attempt: int = 0) -> DrawsAt:
        rows, columns = self._grid.tile_shape
        width = 1 if plane == self.cells_per_weight else columns  # a tile has one reference column
        return self._seed, index, rows, width, plane * PLANE_LANES + attempt * TRY_LANES
