"""One chip's own mismatch and faults, as measured. docs/twins.md describes the file."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

FORMAT = 1
MAX_MAP_BYTES = 2**30

STUCK = {"stuck_off": 1, "stuck_on": 2}
"""What marks each kind of fault in a tile's `stuck` plane."""
CELL_PLANES = "stuck", "mismatch"
OUTPUT_PLANES = "gain_mismatch", "offset_mismatch", "height_mismatch"

type Planes = dict[str, NDArray[Any]]

_NAME = re.compile(rf"(\d{{1,8}})\.({'|'.join(CELL_PLANES + OUTPUT_PLANES)})")
MOST_SIGMAS = 1e4


@dataclass(frozen=True)
class ChipMap:
    """For the top left corners of some tiles: what a simulated chip would draw from its seed.

    Each tile has `stuck`, of (outputs, inputs). Its other planes are optional, and are in standard
    deviations of the profile key of the same name, so that key still sets their size.
    """

    content: bytes = field(repr=False)

    @classmethod
    def of(cls, tiles: Mapping[int, Planes]) -> Self:
        tensors = {
            f"{tile}.{name}": np.ascontiguousarray(plane, np.int8 if name == "stuck" else "f4")
            for tile, planes in tiles.items()
            for name, plane in planes.items()
        }
        return cls(safetensors.numpy.save(tensors | {"format": np.array([FORMAT], np.int64)}))

    @cached_property
    def tiles(self) -> dict[int, Planes]:
        """Raises ValueError if the content is not a map."""
        try:
            tensors = safetensors.numpy.load(self.content)
        except (SafetensorError, LookupError):
            raise ValueError("is damaged, or is not a chip's map") from None
        if (version := tensors.pop("format", np.empty(0)).tolist()) != [FORMAT]:
            raise ValueError("is in a later format" if version else "is not a chip's map")
        tiles: dict[int, Planes] = {}
        for name, plane in tensors.items():
            if (parts := _NAME.fullmatch(name)) is None:
                raise ValueError(f'has a plane called "{name:.40}", which is not a chip map\'s')
            tiles.setdefault(int(parts[1]), {})[parts[2]] = plane
        for tile, planes in tiles.items():
            _check_tile(tile, planes)
        return dict(sorted(tiles.items()))

    @cached_property
    def stuck_shares(self) -> dict[str, float]:
        """Of the measured cells, for each kind of fault that they have."""
        marks = [planes["stuck"].ravel() for planes in self.tiles.values()]
        counts = np.bincount(np.concatenate([np.empty(0, np.int8), *marks]), minlength=3)
        return {kind: counts[mark] / counts.sum() for kind, mark in STUCK.items() if counts[mark]}

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def overlay(self, tile: int, name: str, drawn: NDArray[Any]) -> None:
        """Put what was measured in place of what was drawn, which is (outputs, inputs) too."""
        if (plane := self.tiles.get(tile, {}).get(name)) is not None:
            both = tuple(map(slice, np.minimum(plane.shape, drawn.shape)))
            drawn[both] = plane[both]

    def covered(self, tile: int, shape: tuple[int, int]) -> int:
        """How many cells were measured, of a corner of (outputs, inputs)."""
        measured = self.tiles[tile]["stuck"].shape if tile in self.tiles else (0, 0)
        return int(np.minimum(measured, shape).prod())


def _check_tile(tile: int, planes: Planes) -> None:
    stuck = planes.get("stuck", np.empty(0))
    if stuck.ndim != 2 or stuck.dtype != np.int8 or not np.isin(stuck, (0, *STUCK.values())).all():
        raise ValueError(f"needs {tile}.stuck, an int8 matrix of 0, 1 and 2")
    for name, plane in planes.items():
        shape = stuck.shape if name in CELL_PLANES else stuck.shape[:1]
        if plane.shape != shape or not (np.abs(plane.astype(float)) <= MOST_SIGMAS).all():
            raise ValueError(f"needs {tile}.{name} to be finite numbers, of shape {shape}")
