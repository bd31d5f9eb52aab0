"""Single cells, seen through products alone, for measuring how they drift and take pulses."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from analogsim.studies.twins.measurements import Values
from analogsim.studies.twins.probing.declared import Declared
from analogsim.studies.twins.probing.fabrication import Tile
from analogsim.studies.twins.probing.meter import Effort, Meter
from analogsim.studies.twins.probing.patterns import Bridge, widest_for
from analogsim.studies.twins.probing.regions import Region
from analogsim.studies.twins.probing.response import Response

_SIDE = 32
_WIDEST_SPREAD = 0.65  # of levels about their mean
_WEAKEST_GAIN = 0.3


class Work(NamedTuple):
    """The most that an experiment does to every cell of the sample."""

    writes: int
    measures: int
    pulses: int = 0

    def effort(self, chip: Declared, region: Region) -> Effort:
        sample = corner_of(region)
        return Effort(self.measures * _bridge(chip, sample).reads, self.writes * sample.cells)


def corner_of(region: Region) -> Region:
    return Region(region.tile, min(region.outputs, _SIDE), min(region.inputs, _SIDE))


def _bridge(chip: Declared, region: Region) -> Bridge:
    return Bridge(chip, region.inputs, widest_for(chip, _WIDEST_SPREAD), balances=False)


class CellProbe:
    """Levels are shares of full scale, of (outputs, inputs)."""

    def __init__(
        self, meter: Meter, region: Region, tile: Tile, response: Response, rng: Generator
    ) -> None:
        self._meter, self._region, self._response, self._rng = (
            meter,
            corner_of(region),
            response,
            rng,
        )
        self._tile = tile = tile.corner(self._region)
        self.spec, self.shape = meter.chip.spec, self._region.shape
        self.live = (tile.stuck == 0) & (tile.cell_gains > _WEAKEST_GAIN * tile.output_gains.mean())
        """False where a cell is stuck, or too weak to read."""
        self.lowest = meter.declared.lowest_weight

    def write(self, levels: ArrayLike) -> Values:
        """Returns them as they were rounded."""
        wanted = np.broadcast_to(np.asarray(levels, np.float64), self.shape)
        rounded = self._meter.declared.weights(wanted)
        self._meter.write(self._region, rounded)
        return np.array(rounded)

    def measure(self) -> Values:
        """Corrected for each cell's gain and for the chip's curves. Its noise is new each time."""
        probe = _bridge(self._meter.declared, self._region).drawn(self._rng)
        outputs, tile = self._meter.read(probe.vectors()), self._tile
        sums = self._response.sums(outputs, tile.heights) - tile.offsets
        cells = probe.solve(sums) / self._response.amplitude
        return self._response.levels(cells / np.where(self.live, tile.cell_gains, 1))

    def pulse(self, counts: ArrayLike) -> None:
        self._meter.array.pulse(np.broadcast_to(counts, self.shape))

    def wait(self, seconds: float) -> None:
        self._meter.chip.wait(seconds)
