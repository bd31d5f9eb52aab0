"""Separate write, read and output noise.

The same weights are written several times, and each time the same inputs are repeated. What changes
between writes, and not between reads, is write noise. What changes between reads grows with the
inputs if it is read noise, and does not if it is output noise. Each output holds one size of
weight, so a noise that depends on the weight gives a curve.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import fdtrc

from analogsim.studies.twins.findings import Finding, Findings
from analogsim.studies.twins.measurements import Values
from analogsim.studies.twins.probing.estimates import CHANCE, Jackknife, Spread, within_limit
from analogsim.studies.twins.probing.fabrication import Fabrication, Tile
from analogsim.studies.twins.probing.meter import Effort, Meter
from analogsim.studies.twins.probing.patterns import Bridge
from analogsim.studies.twins.probing.regions import Region
from analogsim.studies.twins.probing.response import Response
from firmware_bridge.device import Rounding

FEWEST_REPEATS, MOST_REPEATS = 3, 32

_SIZES = np.array([0, 0.125, 0.25, 0.5, 0.75, 1])
_WRITES, _VECTORS, _EVEN_REPEATS = 3, 64, 12
_FLAT_WITHIN = 0.1
_CLEAR_OF_RAILS_SIGMAS = 3

# What is summed for each output. Each group has its weight first, then a variance, and then what
# that variance is for one unit of the noises that feed it.
_DENSE, _SPARSE, _BETWEEN = slice(0, 4), slice(4, 8), slice(8, 11)
_BY_SIZE = 4  # the variances that come before those for each size


class Noises(NamedTuple):
    output: Spread
    read: Spread
    write: Spread
    sizes: Values
    reads: list[Spread]
    writes: list[Spread]
    findings: Findings
    is_settled: bool
    negligible: float
    """A cell's noise that is less than this is lost in an output's other noise and its steps."""
    negligible_output: float


def round_effort(sample: Sequence[Region], repeats: int) -> Effort:
    each = (Effort(sum(_vector_counts(r, repeats)) * repeats, r.cells) for r in sample)
    return Effort().plus(*each).times(_WRITES)


def _vector_counts(region: Region, repeats: int) -> tuple[int, int]:
    """With many inputs on, at most, and with one. Output noise alone is quickly measured."""
    dense = min(_VECTORS, 2 * region.inputs)
    return dense, min(dense, _VECTORS * repeats // _EVEN_REPEATS)


class NoiseProbe:
    def __init__(
        self, meter: Meter, response: Response, step: float, widest: int, rng: Generator
    ) -> None:
        self._meter, self._response, self._step = meter, response, step
        self._chip, self._widest, self._rng = meter.declared, widest, rng
        lowest = max(0, self._chip.lowest_weight)
        self._sizes = np.unique(self._chip.weights(np.maximum(_SIZES, lowest)))
        self._units: list[tuple[int, Values]] = []
        self._outputs_so_far, self._noise_ratio = 0, 1.0
        self.rounds = 0

    @property
    def best_repeats(self) -> int:
        """Enough to average the noise of reading down to that of writing, and ever more."""
        return round(min(MOST_REPEATS, max(2 * self._units[-1][0], self._noise_ratio)))

    def add_round(self, sample: Sequence[Region], known: Fabrication, repeats: int) -> None:
        for region in sample:
            self._units.append((repeats, self._measure(region, known.tile(region), repeats)))
        self._outputs_so_far += 1  # so that each output meets another size next time
        self.rounds += 1

    def estimate(self) -> Noises:
        for _ in range(2):  # a round's worth depends on the ratio that the rounds show
            units = np.concatenate([self._weighted(*each) for each in self._units])
            totals = units.sum((0, 1))
            within, between = (totals[g][1] / (totals[g][0] or 1) for g in (_DENSE, _BETWEEN))
            self._noise_ratio = within / max(between, within / 1e3, 1e-30)
        found, count = Jackknife.of(self._variances, units), self._sizes.size
        output, read, write, either = map(found.spread, range(_BY_SIZE))
        by_size = [found.spread(_BY_SIZE + index) for index in range(2 * count)]
        findings = Findings()
        output.record(findings, "noise.output")
        for key, whole, first in ("noise.read", read, 0), ("noise.write", write, count):
            whole.record(findings, key)
            part = slice(_BY_SIZE + first, _BY_SIZE + first + count)
            if whole.is_seen and _varies(*(each[part] for each in found)):
                findings.keys[key] = self._curve(key, by_size[first : first + count])
        # Such noise shows only as codes that sometimes flip, and one input flips too few of them.
        is_hidden = either.sigma < self._step / 3
        if either.is_seen and (is_hidden or not (output.is_seen or read.is_seen)):
            findings.keys.pop("noise.read", None)
            findings.bounds = {k: most for k, most in findings.bounds.items() if k == "noise.write"}
            either.record(findings, "noise.output")
            why = ", which are under a third of the ADC's step" * is_hidden
            findings.unresolved.append(f"Read and output noise{why}: noise.output stands for both.")
            if is_hidden:  # more readings would not help
                output, read = either, Spread(0, 0, 0, is_seen=False)
        # Noise well under half a step, or far under the rest, is not worth chasing.
        share = 0.06 if self._step else 0.25
        least = max(0.38 * self._step, share * math.sqrt(within + max(between, 0)))
        negligible = least / math.sqrt(totals[_DENSE][3] / (totals[_DENSE][0] or 1) or 1)
        sought = (read, write) if totals[_BETWEEN][2] else (read,)  # unless every cell is stuck
        settled = output.is_settled(least) and all(each.is_settled(negligible) for each in sought)
        curves = self._sizes, by_size[:count], by_size[count:]
        return Noises(output, read, write, *curves, findings, settled, negligible, least)

    def _measure(self, region: Region, tile: Tile, repeats: int) -> Values:
        """Sums of (outputs, sizes, statistics), which are zero but for each output's own size."""
        chip, rng, response = self._chip, self._rng, self._response
        chosen = (self._outputs_so_far + np.arange(region.outputs)) % self._sizes.size
        self._outputs_so_far += region.outputs
        probe = Bridge(chip, region.inputs, self._widest).drawn(rng)
        weights = probe.weights(self._sizes[chosen], rng)
        most, count = _vector_counts(region, repeats)
        dense, sparse = probe.widest_vectors(most), np.zeros((count, region.inputs))
        sizes = chip.inputs(chip.amplitude * rng.uniform(0.3, 1, count))
        sparse[np.arange(count), rng.integers(region.inputs, size=count)] = sizes
        vectors, outputs = np.concatenate([dense, sparse]), []
        for _ in range(_WRITES):
            self._meter.write(region, weights)
            outputs.append(self._meter.read(np.tile(vectors, (repeats, 1))))
        readings = np.reshape(outputs, (_WRITES, repeats, len(vectors), -1))
        means, within = readings.mean((0, 1)), readings.var(1, ddof=1).mean(0)
        between = readings.mean(1).var(0, ddof=1) - within / repeats
        slopes, powers = (
            np.square(response.slopes(means, tile.heights)),
            response.inputs(vectors) ** 2,
        )
        read_gains = slopes * powers.sum(1)[:, None] * np.square(tile.output_gains)
        cell_gains = tile.cell_gains * response.weight_slopes(weights) * (tile.stuck == 0)
        write_gains = slopes * (powers @ np.square(cell_gains).T)
        ones, is_dense = np.ones_like(means), (np.arange(len(vectors)) < len(dense))[:, None]
        margins = _CLEAR_OF_RAILS_SIGMAS * np.sqrt(
            (within + between).mean(1, keepdims=True).clip(0)
        )
        usable = (slopes > 0) & (means > chip.rails[0] + margins) & (means < chip.limit - margins)
        # With no weights, nothing moves a sum about within an ADC step.
        stirred = (self._sizes[chosen] > 0) | (self._sizes.size == 1)
        reads = np.array([ones, within, ones if chip.neuron else slopes, read_gains])
        groups = [
            reads * (repeats - 1) * is_dense,
            reads * (repeats - 1) * ~is_dense * stirred,
            np.array([ones, between, write_gains]) * is_dense,
        ]
        sums = (np.concatenate(groups) * usable).sum(1).T
        return np.asarray(sums[:, None] * np.eye(self._sizes.size)[chosen][:, :, None])

    def _weighted(self, repeats: int, units: Values) -> Values:
        weighted = units.copy()
        weighted[..., _BETWEEN] /= (1 + self._noise_ratio / repeats) ** 2
        return weighted

    def _variances(self, totals: Values) -> Values:
        """Output, read, write, and output and read as one; then read and write at each size."""
        pooled = np.concatenate([totals.sum(-2, keepdims=True), totals], -2)
        dense, sparse, between = (
            np.moveaxis(pooled[..., group][..., 1:] / pooled[..., group][..., :1], -1, 0)
            for group in (_DENSE, _SPARSE, _BETWEEN)
        )
        within = dense[0] / self._chip.averaging
        many, one = self._unrounded(within), self._unrounded(sparse[0] / self._chip.averaging)
        crossed = sparse[1] * dense[2] - dense[1] * sparse[2]
        output = np.nan_to_num((one * dense[2] - many * sparse[2]) / crossed)[..., :1]
        reads = (many - output * dense[1]) / dense[2]
        writes = (self._unrounded(within + between[0]) - many) / between[1]
        firsts = [output, reads[..., :1], writes[..., :1], (many / dense[1])[..., :1]]
        return np.concatenate([*firsts, reads[..., 1:], writes[..., 1:]], -1)

    def _unrounded(self, variances: Values) -> Values:
        """The noise before the ADC, from the variance of its codes about a uniformly placed sum."""
        step, adc = self._step, self._chip.adc
        if not step:
            return variances
        # Sheppard's twelfth of a step squared, less what is the same in each reading.
        noises, orders = np.linspace(0, 1, 501)[1:] ** 2, np.arange(1, 201)[:, None]
        shared = np.exp(-4 * (np.pi * orders) ** 2 * noises) / orders**2
        added = np.r_[0, 1 / 12 - shared.sum(0) / (2 * np.pi**2)]
        if adc is not None and adc.rounding is Rounding.STOCHASTIC:
            return variances - step**2 / 6
        rounding = np.interp(variances / step**2, np.r_[0, noises] + added, added)
        return np.asarray(variances - rounding * step**2)

    def _curve(self, key: str, spreads: list[Spread]) -> Finding:
        sizes = np.unique(np.r_[0, self._sizes[:-1], 1])
        ends = (np.interp(sizes, self._sizes, end) for end in np.transpose(spreads)[:3])
        middle, low, high = (
            {"points": [[size, within_limit(key, y)] for size, y in np.c_[sizes, end].tolist()]}
            for end in ends
        )
        return Finding(middle, low, high, "measured")


def _varies(variances: Values, errors: Values, dfs: Values) -> bool:
    """Whether these differ by more than chance, and by enough to matter."""
    if variances.size < 2 or not (np.isfinite(variances).all() and (errors > 0).all()):
        return False
    mean = np.average(variances, weights=errors**-2)
    # Each error rests on a few outputs, so the pooled one keeps a lucky small one from counting.
    errors = np.maximum(errors, np.sqrt(np.square(errors).mean()) / 1.2)
    ratio = np.square((variances - mean) / errors).sum() / (variances.size - 1)
    chance = fdtrc(variances.size - 1, dfs.sum() / 2, ratio)
    sigmas = np.sqrt(variances.clip(0))
    return bool(chance < CHANCE / 10 and np.ptp(sigmas) > _FLAT_WITHIN * sigmas.mean())
