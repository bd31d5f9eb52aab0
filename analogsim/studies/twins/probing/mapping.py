"""Map each cell's gain, and each output's gain and offset.

Every cell is written to one end of its range and then to the other, and measured by the same
inputs. The difference is its gain, free of offsets. A stuck cell has none. Such pairs are repeated,
and what they have in common is mismatch, while what they do not is noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.special import ndtr, softmax

from analogsim.errors import AnalogsimError
from analogsim.studies.twins.measurements import Values
from analogsim.studies.twins.probing.declared import Declared
from analogsim.studies.twins.probing.meter import Effort, Meter
from analogsim.studies.twins.probing.patterns import (
    WIDTHS,
    ZERO_VECTORS,
    Bridge,
    Probe,
    widest_for,
)
from analogsim.studies.twins.probing.regions import Region
from analogsim.studies.twins.probing.response import Response
from device_profiles.chip_map import STUCK

_PILOT_WIDTH, _PILOT_READS = 8, 16
_HEIGHT_READS = 16
_STUCK_SIGMAS = 5
_LEAK = 0.05  # of a live cell's gain, that a dead one may keep
_STRAY = 0.25  # of full scale


class _Pair(NamedTuple):
    probe: Probe
    weights: NDArray[np.float32]
    """(2, outputs, inputs)"""
    outputs: NDArray[np.float32]
    """(2, vectors, outputs)"""
    mean_signs: Values
    """Of the vectors, for each input."""


@dataclass
class Measured:
    """A region's cells and outputs. Arrays have a leading axis of repeats where they can."""

    region: Region
    gains: Values
    offsets: Values
    heights: Values
    stuck: NDArray[np.int8]


class LowTail(NamedTuple):
    """Live cells that are likely to have so little gain that they pass for dead."""

    cells: float
    depth: float
    """How far below the others they lie, as a share of the mean gain."""


class Mapping(NamedTuple):
    tiles: list[Measured]
    gain_error: float
    """The standard error of one cell's gain, as a share of the mean."""
    doubtful: LowTail
    strays: Values
    """The weights of stuck cells that are neither off nor on."""


def first_effort(chip: Declared, regions: Sequence[Region], pilot: Region) -> Effort:
    """Before any pair."""
    heights = [Effort(_HEIGHT_READS, region.cells) for region in regions if chip.neuron]
    return Effort(2 * _PILOT_READS, pilot.cells).plus(*heights)


def pair_effort(chip: Declared, regions: Sequence[Region], widest: int | None = None) -> Effort:
    """At most, until the width is known."""
    reads = {
        inputs: max(Bridge(chip, inputs, w).reads for w in ([widest] if widest else WIDTHS))
        for inputs in {region.inputs for region in regions}
    }
    return Effort().plus(*(Effort(reads[each.inputs], each.cells) for each in regions)).times(2)


class Mapper:
    def __init__(
        self, meter: Meter, regions: Sequence[Region], pilot: Region, rng: Generator
    ) -> None:
        self._meter, self._chip, self._rng = meter, meter.declared, rng
        self._pairs: dict[Region, list[_Pair]] = {region: [] for region in regions}
        self._heights = {region.tile: self._measure_heights(region) for region in regions}
        self.pairs = 0
        self.cell_error, self.output_noise = self._pilot(pilot)
        self.widest = widest_for(self._chip, self.cell_error, self.output_noise)

    def add_pair(self) -> None:
        chip, meter = self._chip, self._meter
        for region, pairs in self._pairs.items():
            probe = Bridge(chip, region.inputs, self.widest).drawn(self._rng)
            first = probe.weights(np.ones(region.outputs), self._rng)
            second = -first if chip.weights_are_signed else np.full_like(first, chip.lowest_weight)
            vectors, outputs = probe.vectors(), []
            for weights in first, second:
                meter.write(region, weights)
                outputs.append(meter.read(vectors))
            both = np.array([first, second], np.float32), np.array(outputs, np.float32)
            pairs.append(_Pair(probe, *both, np.sign(vectors[ZERO_VECTORS:]).mean(0)))
        self.pairs += 1

    def solve(self, response: Response, scale: float = 1.0) -> Mapping:
        """`scale` corrects the gain that all cells share."""
        solved = {region: self._solve(region, response, scale) for region in self._pairs}
        threshold, mean, error, doubtful = self._dead_threshold([s[0] for s in solved.values()])
        tiles, strays = [], []
        for region, (gains, rests, sums, drives) in solved.items():
            gain = gains.mean(0)
            is_stuck = np.abs(gain) < threshold
            # A cell that is stuck on gives what its output's gain makes of a full weight.
            full = np.sum(gain * ~is_stuck, 1) / np.maximum(np.sum(~is_stuck, 1), 1)
            levels = rests / np.where(np.abs(full) > threshold, full, mean)[:, None]
            is_on, is_off = is_stuck & (levels > 0.5), is_stuck & (levels <= 0.5)
            is_stray = np.abs(levels - is_on) > max(_STRAY, 2 * threshold / mean)
            strays.append(levels[is_stuck & is_stray])
            stuck = (is_on * STUCK["stuck_on"] + is_off * STUCK["stuck_off"]).astype(np.int8)
            held = np.where(is_on | is_stray, rests, 0)
            offsets = [
                outputs - (np.where(stuck, held, gain * weights) @ inputs)
                for outputs, (weights, inputs) in zip(sums, drives, strict=True)
            ]
            heights = self._heights[region.tile]
            tiles.append(Measured(region, gains, np.array(offsets), heights, stuck))
        return Mapping(tiles, error / mean, doubtful, np.concatenate(strays))

    def _solve(
        self, region: Region, response: Response, scale: float
    ) -> tuple[Values, Values, list[Values], list[tuple[Values, Values]]]:
        """Each pair's gains; what cells give whatever they hold; and each pair's means."""
        gains, rests, mean_sums, drives = [], [], [], []
        heights, amplitude = self._heights[region.tile].mean(0), response.amplitude / scale
        for probe, weights, outputs, mean_signs in self._pairs[region]:
            sums = response.sums(outputs.astype(np.float64), heights)
            first, second = (response.weights(each.astype(np.float64)) for each in weights)
            gains.append(probe.solve(sums[0] - sums[1]) / (amplitude * (first - second)))
            middle = sums.mean(0) - sums[:, :ZERO_VECTORS].mean((0, 1))
            rests.append(probe.solve(middle) / amplitude - gains[-1] * (first + second) / 2)
            mean_sums.append(sums[:, ZERO_VECTORS:].mean((0, 1)))
            drives.append(((first + second) / 2, mean_signs * amplitude))
        return np.array(gains), np.mean(rests, 0), mean_sums, drives

    def _dead_threshold(self, repeats: list[Values]) -> tuple[float, float, float, LowTail]:
        """The gain below which a cell is dead; the mean gain; its error; and `doubtful`."""
        gains = np.concatenate([each.mean(0).ravel() for each in repeats])
        errors = np.concatenate([each.var(0, ddof=1).ravel() / len(each) for each in repeats])
        error = float(np.sqrt(errors.mean()))
        if gains.mean() <= max(_STUCK_SIGMAS * error / np.sqrt(gains.size), 0.01):
            raise AnalogsimError(
                f"the outputs of {self._chip.spec.name} do not follow its weights (their gain is "
                f"{gains.mean():.2g}); check its power and wiring, and run board check"
            )
        # Weighted by itself, the mean is that of the live cells however many are dead.
        mean = max(np.square(gains).mean() - error**2, gains.mean() ** 2) / gains.mean()
        threshold = min(mean / 2, max(_STUCK_SIGMAS * error, _LEAK * mean))
        return threshold, mean, error, _low_tail(gains, threshold)

    def _measure_heights(self, region: Region) -> Values:
        """Two readings of how high each neuron goes."""
        chip, heights = self._chip, np.ones((2, region.outputs))
        if not chip.neuron:
            return heights
        self._meter.write(region, np.full(region.shape, chip.top_weight))
        top = float(chip.inputs(np.array(1.0)))
        outputs = self._meter.read(np.full((_HEIGHT_READS, region.inputs), top))
        if chip.output(np.array(region.inputs * top / 2)) < 0.999:
            return heights  # it cannot be driven far enough to tell its height from its gain
        heights = outputs.reshape(2, -1, region.outputs).mean(1)
        # An ADC hides heights past its end. They are taken to mirror those that fall short.
        hidden = np.median(outputs, axis=0) >= chip.limit - chip.step
        heights[:, hidden] = 1 + np.median(1 - heights[:, ~hidden]) if hidden.mean() < 0.75 else 1
        return np.where(heights < 0.5, 1, heights)  # its cells are dead

    def _pilot(self, region: Region) -> tuple[float, float]:
        """Roughly, from a narrow probe: a cell's RMS error, and an output's noise."""
        chip, meter = self._chip, self._meter
        probe = Bridge(chip, region.inputs, _PILOT_WIDTH).drawn(self._rng)
        weights = probe.weights(np.ones(region.outputs), self._rng)
        vectors = probe.widest_vectors(_PILOT_READS)
        meter.write(region, weights)
        outputs = meter.read(np.concatenate([vectors, np.zeros((_PILOT_READS, region.inputs))]))
        sums = Response(chip).sums(outputs, self._heights[region.tile].mean(0)[: region.outputs])
        idle, driven = sums[len(vectors) :], sums[: len(vectors)] - vectors @ weights.T
        noise, total = idle.var(0, ddof=1).mean(), np.square(driven - idle.mean(0)).mean()
        cells = max(total - noise, total / 20) / np.square(vectors).sum(1).mean()
        return float(np.sqrt(cells)), float(np.sqrt(noise))


def _low_tail(gains: Values, threshold: float) -> LowTail:
    """From the normal curve that, without its part near zero, has the live cells' moments."""
    sizes, near_zero = np.abs(gains), np.linspace(-threshold, threshold, 33)
    live = gains[sizes >= min(threshold, sizes.max())]
    centre, spread, lost, depth = live.mean(), live.std() + 1e-9, 0.0, 0.0
    for _ in range(6):
        middle = centre - lost * depth
        width = np.sqrt((1 - lost) * (spread**2 + lost * depth**2))
        lost = min(0.5, ndtr((threshold - middle) / width) - ndtr((-threshold - middle) / width))
        depth = centre - softmax(-np.square((near_zero - middle) / width) / 2) @ near_zero
    # Gains need not be normal, so there must also be as many cells just past the threshold.
    nearby = np.count_nonzero((sizes >= threshold) & (sizes < 2 * threshold))
    return LowTail(float(min(lost / (1 - lost) * live.size, 1.5 * nearby)), float(depth / centre))
