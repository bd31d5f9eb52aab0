"""What can be seen of one layer at a time, on any chip: its clipping, its error, and a twin's."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from analogsim import checks
from analogsim.checks import Floats
from analogsim.chips import ranging
from analogsim.chips.array import Array
from analogsim.chips.chip import Chip
from analogsim.kernels.converters import converter, encode_inputs
from analogsim.studies.statistics import mean_interval
from firmware_bridge.device import Feature

_CONFIDENCE = 0.99
_MATERIAL_SHARE = 0.25  # of the board's squared error, which a twin may miss: half of its RMS
_FLOAT32_ERROR = 1e-5

type Outputs = Sequence[NDArray[Any]]
"""Each layer's."""


class Clipped(NamedTuple):
    """The first three are shares that went past full scale."""

    weights: float
    inputs: float
    outputs: float
    """Of the conversions that were kept."""
    reruns: float
    """For each vector, how often it clipped and was run again at half the size."""
    drive: float
    """The mean share of full scale that a vector's largest input was first given."""


class Gap(NamedTuple):
    """Root-mean-square differences, as shares of the ideal outputs' RMS."""

    twin_error: float
    """Between the twin and ideal arithmetic."""
    gap: float
    """Between the board and the twin."""
    noise: float
    """Between two runs of the twin, each written afresh: the gap that a right twin would have."""
    differs: bool


class ClipCounter:
    """An array, that counts what passes through it."""

    def __init__(self, chip: Chip, array: Array) -> None:
        self._chip, self._array, self._before = chip, array, array.clipped
        self._vectors = self._conversions = self._driven = 0
        self._drive = 0.0

    def __call__(self, x: Floats) -> NDArray[Any]:
        before = self._chip.counts.adc_conversions
        y = self._array(x)
        self._conversions += self._chip.counts.adc_conversions - before
        self.note(x)
        return y

    def note(self, x: Floats) -> None:
        """Of vectors that went in by another way."""
        x = checks.floats(x)
        self._vectors += len(x)
        dac, ranges = converter(self._chip.spec.inputs), np.empty(len(x))
        rule = tuple(self._array.holding.forward.ranging)
        encode_inputs(x, rule, dac, (0, 0, 0), np.empty_like(x), ranges)
        peaks = np.abs(x).max(1)
        used = (peaks > 0) & (ranges > 0)
        self._drive += float(np.minimum(peaks[used] / ranges[used], 1).sum())
        self._driven += int(used.sum())

    def clipped(self) -> Clipped:
        array, spec, holding = self._array, self._chip.spec, self._array.holding
        signs = 1 + (not holding.input_range and ranging.splits_inputs(spec))
        each = signs * spec.input_passes * spec.slices * spec.cover(holding.shape)[1][0]
        vectors, now = self._vectors or 1, array.clipped
        kept = vectors * each * holding.shape[1]
        return Clipped(
            now.weights / math.prod(array.shape),
            (now.inputs - self._before.inputs) / (vectors * array.shape[1]),
            (now.outputs - self._before.outputs) / kept,
            max(0.0, self._conversions / kept - 1),
            self._drive / self._driven if self._driven else 1.0,
        )


@contextmanager
def unwarned(arrays: Sequence[Array]) -> Iterator[None]:
    """Clipping is reported, and so needs no warning."""
    routes = [array.holding.forward for array in arrays]
    for route in routes:
        route.warns = False
    try:
        yield
    finally:
        for route in routes:
            route.warns = True


def layer_outputs(chip: Chip, arrays: Sequence[Array], inputs: Sequence[Floats]) -> Outputs:
    """Each layer on its own. A chip that chains them shows one as a chain of one."""
    chained = Feature.CHAINED in chip.spec.features
    pairs = zip(arrays, inputs, strict=True)
    return [chip.chain([array], x) if chained else array(x) for array, x in pairs]


def squared_distances(first: Outputs, second: Outputs, ideal: Outputs) -> NDArray[np.float64]:
    """For each layer, as a share of the ideal outputs' mean square."""
    return np.array(
        [
            _mean_square(one - other) / (_mean_square(exact) or 1)
            for one, other, exact in zip(first, second, ideal, strict=True)
        ]
    )


def gaps(board: Outputs, twin_runs: Iterable[Outputs], ideal: Outputs) -> list[Gap]:
    """A twin differs if its gap is not that of noise: larger, or smaller as it is too noisy."""
    errors, between, within, last = [], [], [], None
    for run in twin_runs:
        errors.append(squared_distances(run, ideal, ideal))
        between.append(squared_distances(run, board, ideal))
        if last is not None:
            within.append(squared_distances(run, last, ideal))
        last = run
    found = []
    for layer, board_error in enumerate(squared_distances(board, ideal, ideal)):
        error, gap = (float(np.mean(each, 0)[layer]) for each in (errors, between))
        noise = mean_interval(np.array(within)[:, layer], _CONFIDENCE)
        # The board was run once, so its gap may stray as far as one pair of runs does.
        chance = (noise.high - noise.mean) * math.sqrt(len(within) + 1)
        limit = max(chance, _MATERIAL_SHARE * board_error, _FLOAT32_ERROR**2)
        differs = bool(abs(gap - noise.mean) > limit)
        found.append(Gap(math.sqrt(error), math.sqrt(gap), math.sqrt(noise.mean), differs))
    return found


def _mean_square(values: NDArray[Any]) -> float:
    return float(np.square(values, dtype=np.float64).mean())
