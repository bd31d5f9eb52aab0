"""Measurements of single cells, from a file or a chip. Every number in them is finite."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Values = NDArray[np.float64]


@dataclass(frozen=True)
class Readings:
    """A row for each reading of a written cell. Rows with the same cell and age are repeats."""

    source: str
    unit: str
    """Of `values` and `targets`: "S" for siemens, or "" for the source's own numbers."""
    cells: NDArray[np.int64]
    """From 0. A cell that is written again gets a new number."""
    values: Values
    targets: Values | None
    ages_s: Values | None
    notes: tuple[str, ...] = ()
    """What was left out or assumed in reading them."""
    lines: NDArray[np.int64] | None = None
    """Where each row is in its file."""

    def where(self, kept: NDArray[np.bool_]) -> "Readings":
        columns = {name: each for name, each in vars(self).items() if isinstance(each, np.ndarray)}
        chosen: dict[str, Any] = {name: each[kept] for name, each in columns.items()}
        return replace(self, **chosen)


@dataclass(frozen=True)
class Traces:
    """Ramps of readings, between which a cell got pulses of one direction."""

    source: str
    unit: str
    up: tuple[Values, ...]
    down: tuple[Values, ...]
    pulses_per_reading: int = 1
    notes: tuple[str, ...] = ()
