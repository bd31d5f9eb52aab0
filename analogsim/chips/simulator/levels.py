"""The levels of cells that keep what they are given.

Draws have addresses, so what a write left can be worked out again from its codes. Training only
writes and multiplies, and never needs the levels themselves.
"""

import numpy as np
from numpy.typing import NDArray

from analogsim.checks import Floats
from analogsim.chips.backend import Grid
from analogsim.chips.simulator.curves import sigma_curve
from analogsim.kernels.cells import Write, scratch, store

UNCHANGED: Write = np.float32(1), sigma_curve(0.0), (0, 0, 1, 1, 0)
"""For levels in the place of codes."""


class Levels:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._values: Floats | None = None
        self._unstored: tuple[Floats, Write] | None = None

    @property
    def values(self) -> Floats:
        """They may be changed in place."""
        if self._values is None:
            self._values = np.zeros(self._grid.shape, np.float32)
        if self._unstored is not None:
            codes, write = self._unstored
            store(codes, write, self._grid.places, scratch(codes.shape[1]), self._values)
            self._unstored = None
        return self._values

    def write(
        self, codes: Floats, write: Write, chosen: NDArray[np.bool_] | None
    ) -> tuple[Floats, Write]:
        """Of the top left cells, or the `chosen` among them. Returns where their levels now are."""
        if chosen is None and codes.shape == self._grid.shape:
            self._unstored = codes, write
            return self._unstored
        part = self.values[: len(codes), : codes.shape[1]]
        written = np.empty_like(codes)
        store(codes, write, self._grid.places, scratch(codes.shape[1]), written)
        np.copyto(part, written, where=True if chosen is None else chosen)
        return self.values, UNCHANGED
