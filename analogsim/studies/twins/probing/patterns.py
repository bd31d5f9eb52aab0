"""The weights and inputs of probes.

An ADC has room for only a few full products, and one cell's error may be far below its step. So
cells are measured as on a bridge: each output's weights share one size and one pattern of signs,
and the inputs are Hadamard rows that cancel that pattern. Every input can then be at full scale,
and what reaches the ADC is the errors alone. The one row that adds up is sent in pieces.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.linalg import hadamard

from analogsim.studies.twins.measurements import Values
from analogsim.studies.twins.probing.declared import USABLE, Declared

WIDTHS = 1, 2, 4, 8, 16, 32, 64, 128
"""How many inputs a probe may drive at once."""
ZERO_VECTORS = 4

_DITHER_STEPS = 0.6  # enough to make a sum's place within an ADC step uniform
_WIDEST_JITTER = 0.5


class _Block(NamedTuple):
    vectors: Values
    inverse: Values


@lru_cache(64)
def _block(width: int, *, signed: bool, alternating: bool, most: int) -> _Block:
    """Unit vectors of which none sums to over `most`, on weights of one sign or alternating."""
    rows = hadamard(width) if signed else (1 + hadamard(width)) // 2
    pattern = (-1) ** (np.arange(width) * alternating)
    vectors = []
    for row in rows:
        pieces = max(1, -(-abs(row @ pattern) // most))
        for piece in np.array_split(np.flatnonzero(row), pieces):
            vectors.append(row * np.isin(np.arange(width), piece))
    matrix = np.array(vectors, np.float64)
    return _Block(matrix, np.asarray(np.linalg.pinv(matrix), np.float64))


@dataclass(frozen=True)
class Bridge:
    """The shape of a probe, for a region of so many inputs."""

    declared: Declared
    inputs: int
    widest: int
    balances: bool = True
    """False for weights of any signs, which the inputs cannot be matched to."""

    @property
    def width(self) -> int:
        widest, chip = min(self.widest, self.inputs), self.declared
        if not (chip.inputs_are_signed or self._alternates):
            widest = min(widest, 2 * self._most)  # nothing cancels
        return max(width for width in WIDTHS if width <= widest)

    @property
    def starts(self) -> list[int]:
        """Of each block of inputs. The last overlaps its neighbour, to be as wide as the rest."""
        return [min(at, self.inputs - self.width) for at in range(0, self.inputs, self.width)]

    @property
    def block(self) -> _Block:
        signed = self.declared.inputs_are_signed
        return _block(self.width, signed=signed, alternating=self._alternates, most=self._most)

    @property
    def reads(self) -> int:
        return ZERO_VECTORS + len(self.starts) * len(self.block.vectors)

    @property
    def _alternates(self) -> bool:
        chip = self.declared
        return self.balances and chip.weights_are_signed and not chip.inputs_are_signed

    @property
    def _most(self) -> int:
        chip = self.declared
        return max(1, int(min(USABLE * chip.room / chip.amplitude + 1e-6, WIDTHS[-1])))

    def drawn(self, rng: Generator) -> "Probe":
        chip, count = self.declared, self.reads - ZERO_VECTORS
        order = rng.permutation(self.inputs)
        signs = np.resize([1.0, -1.0 if self._alternates else 1.0], self.inputs)[order]
        if self.balances and chip.weights_are_signed and chip.inputs_are_signed:
            signs = _signs(rng, self.inputs)
        flips = _signs(rng, count) if chip.inputs_are_signed else np.ones(count)
        return Probe(self, order, signs, flips)


@dataclass(frozen=True)
class Probe:
    """One draw of a bridge. No set of faults, or pattern of levels, adds up in every draw."""

    bridge: Bridge
    order: NDArray[np.int64]
    """Each input's place in the blocks."""
    signs: Values
    """Of each input's weights."""
    flips: Values
    """Of each vector."""

    def weights(self, sizes: Values, rng: Generator) -> Values:
        """With these sizes for each output, jittered so that the ADC's errors are independent."""
        chip = self.bridge.declared
        spread = _dither(chip) / chip.amplitude / math.sqrt(self.bridge.width)
        span = min(_WIDEST_JITTER, spread * math.sqrt(12))
        lowest = (sizes - span / 2).clip(max(0, chip.lowest_weight), chip.top_weight - span)
        levels = lowest[:, None] + span * rng.random((len(sizes), self.bridge.inputs))
        flips = _signs(rng, len(sizes))[:, None] if chip.weights_are_signed else 1
        return chip.weights(levels * self.signs * flips)

    def vectors(self) -> Values:
        bridge, block = self.bridge, self.bridge.block.vectors
        vectors = np.zeros((len(bridge.starts), len(block), bridge.inputs))
        for part, start in zip(vectors, bridge.starts, strict=True):
            part[:, start : start + bridge.width] = block
        driven = vectors.reshape(-1, bridge.inputs)[:, self.order] * self.flips[:, None]
        driven *= self._input_signs
        zeros = np.zeros((ZERO_VECTORS, bridge.inputs))
        return np.concatenate([zeros, driven * bridge.declared.amplitude])

    def widest_vectors(self, most: int) -> Values:
        """Those that drive the most inputs."""
        vectors = self.vectors()
        driven = np.count_nonzero(vectors, axis=1)
        return np.asarray(vectors[2 * driven >= driven.max()][:most])

    def solve(self, sums: Values) -> Values:
        """The weights, times the inputs' amplitude, that best give these sums of `vectors`."""
        bridge = self.bridge
        flipped = sums[ZERO_VECTORS:] * self.flips[:, None]
        solved = bridge.block.inverse @ flipped.reshape(len(bridge.starts), -1, sums.shape[1])
        totals, counts = np.zeros((bridge.inputs, sums.shape[1])), np.zeros(bridge.inputs)
        for part, start in zip(solved, bridge.starts, strict=True):
            totals[start : start + bridge.width] += part
            counts[start : start + bridge.width] += 1
        return np.asarray((totals.T / counts)[:, self.order] * self._input_signs)

    @property
    def _input_signs(self) -> Values | float:
        return self.signs if self.bridge.declared.inputs_are_signed else 1.0


def widest_for(chip: Declared, cell_error: float, noise: float = 0, sigmas: float = 4.5) -> int:
    """The most inputs at which the ADC has room for so many standard deviations of a sum.

    That comes from cells with this RMS error, and from an output's own noise.
    """
    spare = max((chip.room / sigmas) ** 2 - _dither(chip) ** 2 - noise**2, noise**2 / 4)
    return max(w for w in WIDTHS if w <= 2 or w * (chip.amplitude * cell_error) ** 2 <= spare)


def random_products(
    chip: Declared, outputs: int, sizes: Values, rng: Generator, *, aligned: bool
) -> tuple[Values, Values]:
    """Random weights, and inputs of these sizes, of which as many are on as there is room for.

    Every other vector is of one sign, as activations often are. If `aligned`, it has the signs that
    all outputs' weights then share, and its sums take any share of the ADC's range.
    """
    (count, inputs), low, high = sizes.shape, chip.lowest_weight, chip.top_weight
    signs = _signs(rng, count, inputs) if chip.inputs_are_signed else np.ones(sizes.shape)
    signs[::2] = 1
    rooms, pattern, flips = np.full((count, 1), chip.room), np.ones(inputs), np.ones((outputs, 1))
    if aligned:
        rooms[::2] *= rng.uniform(0.3, 1.1, rooms[::2].shape)
        if chip.weights_are_signed:
            low, flips = 0, _signs(rng, outputs, 1)
            pattern = _signs(rng, inputs) if chip.inputs_are_signed else pattern
    weights = chip.weights(rng.uniform(low, high, (outputs, inputs)) * flips * pattern)
    vectors = chip.inputs(sizes * signs)
    driven = np.sign(vectors) if chip.is_serial else vectors  # each bit is at full scale
    means = np.abs(driven.cumsum(1)) * (low + high) / 2
    spreads = np.sqrt(np.square(driven).cumsum(1) * (high - low) ** 2 / 12)
    fits = np.maximum.accumulate(means + (2 if aligned else 3) * spreads, axis=1) <= rooms
    fits[:, 0] = True
    return weights, rng.permuted(vectors * fits, axis=1) * pattern


def _dither(chip: Declared) -> float:
    """The spread that jitter gives a sum."""
    step = chip.step * (chip.room if chip.neuron else 1)
    return min(_DITHER_STEPS * step, chip.room / 6)


def _signs(rng: Generator, *shape: int) -> Values:
    return rng.choice(np.array([-1.0, 1.0]), shape)
