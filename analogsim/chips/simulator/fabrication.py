"""What is drawn once for each synapse of a simulated chip, and belongs to its tile."""

import warnings
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from analogsim.checks import Floats
from analogsim.chips.backend import Grid
from analogsim.chips.simulator.temperature import threshold_sigma
from analogsim.kernels.streams import Source, draw
from device_profiles import ChipMap, Profile
from device_profiles.chip_map import STUCK

_LARGEST_LOG_GAIN = 20  # keeps squares of weights within float32


def cell_draws(grid: Grid, seed: int, source: Source, *, normal: bool, start: int = 0) -> Floats:
    draws = np.empty(grid.shape, np.float32)
    for tile, _, part in grid.parts():
        draws[part] = draw(draws[part].shape, seed, source, tile, normal=normal, start=start)
    return draws


class Defects(NamedTuple):
    """Each is empty if the profile has none of its kind."""

    mismatch_draws: Floats
    transistor_gains: Floats
    stuck: NDArray[np.int8]

    @classmethod
    def drawn(cls, profile: Profile, seed: int, grid: Grid) -> Self:
        mismatch = gains = np.empty((0, 0), np.float32)
        stuck, faults = np.empty((0, 0), np.int8), profile.faults
        if profile.noise.mismatch:
            mismatch = cell_draws(grid, seed, Source.MISMATCH, normal=True)
        if sigma := threshold_sigma(profile):
            logs = np.float32(sigma) * cell_draws(grid, seed, Source.THRESHOLD, normal=True)
            gains = np.exp(np.minimum(logs, _LARGEST_LOG_GAIN))
        if faults.stuck_off or faults.stuck_on:
            # Each kind takes its own end of the range, so adding one does not move the other.
            chance = cell_draws(grid, seed, Source.STUCK, normal=False)
            stuck = np.zeros(grid.shape, np.int8)
            stuck[chance < 2 * faults.stuck_off - 1] = STUCK["stuck_off"]
            stuck[chance > 1 - 2 * faults.stuck_on] = STUCK["stuck_on"]
        if profile.chip_map is not None:
            for tile, _, part in grid.parts():
                profile.chip_map.overlay(tile, "mismatch", mismatch[part].T)
                _put_faults(profile.chip_map, profile, tile, stuck[part].T)
        return cls(mismatch, gains, stuck)


def _put_faults(chip_map: ChipMap, profile: Profile, tile: int, stuck: NDArray[np.int8]) -> None:
    """A kind that the chip lacks is left as drawn, and one that the profile lacks stays off."""
    measured = stuck.copy()
    chip_map.overlay(tile, "stuck", measured)
    marks = [STUCK[kind] for kind in profile.faults.given() if kind in chip_map.stuck_shares]
    stuck[np.isin(stuck, marks)] = 0
    np.copyto(stuck, measured, where=np.isin(measured, marks))


def warn_of_unmeasured(chip_map: ChipMap, grid: Grid, name: str) -> None:
    cells = grid.shape[0] * grid.shape[1]
    covered = sum(chip_map.covered(tile, shape) for tile, shape in grid.corners())
    if covered < cells:
        warnings.warn(
            f"{cells - covered:,} of a matrix's {cells:,} cells are not in the map of "
            f"{name}, so their mismatch and faults are drawn, and are not that chip's; "
            "characterize it again with your network's layers",
            stacklevel=3,
        )
