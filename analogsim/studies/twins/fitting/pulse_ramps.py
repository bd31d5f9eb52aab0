"""Pulse traces, checked and cut into blocks.

The fit sees only the means of a ramp's blocks of readings. That bounds its work, and keeps noise
that fades within a block from passing for noise that accumulates. Down ramps are negated, so that
every ramp rises. Arrays are (cells, up and down, blocks).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, zip_longest
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from analogsim.errors import AnalogsimError
from analogsim.studies.twins.measurements import Traces, Values

SIGNS = np.array([1.0, -1.0])[:, None]
WAYS = "up", "down"
MOST_CELLS = 1024
_FEWEST_READINGS = 10
_BLOCKS_OF_FEW, _BLOCKS_OF_MANY, _FEW_CELLS = 64, 48, 4
_FEWEST_BLOCKS = 16
_END_BLOCKS, _LEAST_WIDTH = 3, 0.05
_LEVELLED_SHARE = 0.1  # of one direction's ramps, for its end to count as a bound
_CLEAR_SIGMAS = 4
_DEAD_SHARE = 0.05  # of a typical ramp's rise
_FLAT_TAILS = (4, 0.25), (10, 0.3)
"""A tail's rise at its ramp's mean pace, in sigmas, and the share of that which counts as flat."""


class Ramp(NamedTuple):
    readings: Values
    pulses: int
    """Between readings."""


_NO_RAMP = Ramp(np.empty(0), 1)


@dataclass(frozen=True)
class Blocks:
    levels: Values
    valid: NDArray[np.bool_]
    pulses: Values
    """Given before the middle of each block."""
    gaps: Values
    """Pulses from block to block, for each ramp."""
    samples: Values
    """Readings in a block, for each ramp."""
    bounded: NDArray[np.bool_]
    """For each direction, whether ramps stop at a bound."""
    lowest: float | None
    """On a chip's own scale, which is kept, its lowest level. Otherwise None."""

    def of(self, cells: NDArray[np.int64] | slice) -> Self:
        names = "levels", "valid", "pulses", "gaps", "samples"
        return replace(self, **{name: getattr(self, name)[cells] for name in names})

    @property
    def present(self) -> NDArray[np.bool_]:
        return self.valid[..., 0]

    def from_end(self, back: NDArray[np.int64] | int) -> Values:
        """Each ramp's level so many blocks before its last."""
        place = np.maximum(self.valid.sum(2) - 1 - back, 0)
        return np.take_along_axis(self.levels, place[..., None], 2)[..., 0]

    def ends(self) -> Values:
        return np.asarray(np.mean([self.from_end(back) for back in range(_END_BLOCKS)], 0))

    def widths(self) -> Values:
        """Each cell's range, as a share of the mean range."""
        ranges = self.ends().sum(1)
        return np.asarray(np.maximum(ranges / ranges.mean(), _LEAST_WIDTH))

    def alignment(self) -> tuple[Values, Values]:
        """Factors and shifts, for each ramp, that give every cell the same two ends."""
        ends = self.ends()[..., None]
        factors = np.ones_like(ends) / self.widths()[:, None, None]
        return factors, ends.mean(0) - factors * ends

    def levelled(self) -> NDArray[np.bool_]:
        """The ramps that end flat. The noisier a ramp, the longer the tail that must show it."""
        counts = np.maximum(self.valid.sum(2), 2)
        rises = self.from_end(0) - self.levels[..., 0]
        pace = np.maximum(rises, 1e-9) / (counts - 1)
        bends = np.abs(np.diff(self.levels, 2))[self.valid[..., 2:]]
        noise = 0.85 * np.median(bends)  # of a difference, were the noise white
        flat = np.zeros_like(self.present)
        for sigmas, share in _FLAT_TAILS:
            tail = np.clip(np.ceil(sigmas * noise / pace), 1, counts // 4 + 1).astype(int)
            flat |= self.from_end(0) - self.from_end(tail) < share * pace * tail
        has_moved = rises >= _DEAD_SHARE * np.median(rises[self.present])
        return np.asarray(flat & has_moved & self.present)


@dataclass(frozen=True)
class Ramps:
    """A reading is `middle + half * level`, where levels run from about -1 to 1."""

    cells: list[tuple[Ramp, Ramp]]
    """As levels, in random order."""
    blocks: Blocks
    middle: float
    half: float
    range_error: float
    """The relative standard error of `half`, from the ends that are not fitted as bounds."""
    unit: str
    are_paired: bool
    notes: list[str]
    widths: Values | None
    """Where each cell was brought to the same two ends, its own range as a share of that."""

    def alike(self, copy: Blocks) -> Blocks:
        """Simulated ramps, treated as these were."""
        if self.widths is None:
            return copy
        factors, shifts = copy.alignment()
        return replace(copy, levels=(factors * copy.levels + shifts) * copy.valid)


def gather(
    traces: Sequence[Traces], seed: int, lowest: float | None, *, aligned: bool = False
) -> Ramps:
    source = ", ".join(dict.fromkeys(each.source for each in traces))
    if len(units := {each.unit or "no unit" for each in traces}) > 1:
        mixed = " and ".join(sorted(units))
        raise AnalogsimError(f"the ramps of {source} mix {mixed}; give them all in one unit")
    notes: list[str] = []
    ups, downs = (_one_way(traces, way, source or "the input", notes) for way in range(2))
    are_paired = [bool(up.readings.size) for up in ups] == [bool(d.readings.size) for d in downs]
    ups, downs = ([ramp for ramp in ramps if ramp.readings.size] for ramps in (ups, downs))
    pairs = _responsive(list(zip_longest(ups, downs, fillvalue=_NO_RAMP)), notes)
    order = np.random.default_rng(seed).permutation(len(pairs))
    # Whole pairs come first, so that any leading part has ramps both ways.
    is_lone = np.array([not (up.readings.size and down.readings.size) for up, down in pairs])
    order = order[np.argsort(is_lone[order], kind="stable")]
    if len(pairs) > MOST_CELLS:
        notes.append(f"{MOST_CELLS:,} of {len(pairs):,} ramps each way were drawn for the fit.")
    cells = [pairs[index] for index in order[:MOST_CELLS]]

    blocks, widths = _blocks(cells, lowest), None
    if aligned:
        widths = blocks.widths()
        cells = [
            (
                Ramp(by[0] * up.readings + to[0], up.pulses),
                Ramp(by[1] * down.readings + to[1], down.pulses),
            )
            for (up, down), by, to in zip(cells, *blocks.alignment(), strict=True)
        ]
        blocks = _blocks(cells, lowest)
    middle, half, range_error = 0.0, 1.0, 0.0
    if lowest is None:
        half = float(np.abs(blocks.levels).max())  # so that no square overflows or vanishes
        levelled = replace(blocks, levels=blocks.levels / half).levelled()
        bounded = levelled.sum(0) >= _LEVELLED_SHARE * blocks.present.sum(0)
        top, bottom = (
            blocks.from_end(0)[levelled[:, way], way].mean()
            if bounded[way]
            else _furthest(cells, blocks, way)
            for way in range(2)
        )
        middle, half = float(top - bottom) / 2, float(top + bottom) / 2
        if not half > 0:
            raise AnalogsimError(
                f"the up ramps of {source} end below the down ramps' ends; give ramps that cover "
                "the same range"
            )
        noise = np.median([scatter(r.readings / half) for r in cells[0] if r.readings.size])
        range_error = float(noise * np.sqrt((~bounded).sum() / 2 / blocks.samples[0].mean()))
        levels = (blocks.levels - SIGNS * middle) / half * blocks.valid
        blocks = replace(blocks, levels=levels, bounded=bounded)
    scaled = [
        (
            up._replace(readings=(up.readings - middle) / half),
            down._replace(readings=(down.readings + middle) / half),
        )
        for up, down in cells
    ]
    unit = traces[0].unit
    return Ramps(scaled, blocks, middle, half, range_error, unit, are_paired, notes, widths)


def scatter(readings: Values) -> float:
    """A rough standard deviation of one reading, which neither trends nor jumps upset."""
    return 0.6 * float(np.median(np.abs(np.diff(readings, 2))))


def _one_way(traces: Sequence[Traces], way: int, source: str, notes: list[str]) -> list[Ramp]:
    """A ramp that is too short is left empty, to show whether the rest keep their partners."""
    name = WAYS[way]
    ramps = [
        Ramp(SIGNS[way] * readings, each.pulses_per_reading)
        for each in traces
        for readings in getattr(each, name)
    ]
    if not ramps:
        raise AnalogsimError(
            f"{source} has no {name} ramps; a cell's response needs pulses both ways, so give the "
            "up and the down ramps together"
        )
    kept = [ramp.readings for ramp in ramps if ramp.readings.size >= _FEWEST_READINGS]
    if not kept:
        raise AnalogsimError(
            f"the longest {name} ramp of {source} has {max(len(r.readings) for r in ramps)} "
            f"readings; a fit needs at least {_FEWEST_READINGS}"
        )
    if short := len(ramps) - len(kept):
        notes.append(f"{short:,} {name} ramps of under {_FEWEST_READINGS} readings were left out.")
    longest = max(map(_moving_length, kept))
    if longest < max(map(len, kept)):
        notes.append(f"The {name} ramps are cut at {longest:,} readings, long after levelling off.")
    _check_rise([readings[:longest] for readings in kept], name, source)
    return [
        ramp._replace(readings=ramp.readings[:longest])
        if ramp.readings.size >= _FEWEST_READINGS
        else _NO_RAMP
        for ramp in ramps
    ]


def _responsive(pairs: list[tuple[Ramp, Ramp]], notes: list[str]) -> list[tuple[Ramp, Ramp]]:
    """Dead cells are no part of a Gaussian spread. A direction always keeps its typical ramp."""
    rises = np.array(
        [
            [abs(r[-len(r) // 4 :].mean() - r[0]) if r.size else np.nan for r, _ in pair]
            for pair in pairs
        ]
    )
    moved = (rises >= _DEAD_SHARE * np.nanmedian(rises, 0)).any(1)
    if dead := len(pairs) - moved.sum():
        notes.append(f"{dead:,} of {len(pairs):,} cells did not answer pulses, and were left out.")
    return list(compress(pairs, moved))


def _moving_length(readings: Values) -> int:
    """Halved while the ramp is over within a quarter of it, or blocks would miss its shape."""
    count = len(readings)
    while count > 2 * _BLOCKS_OF_FEW:
        end = readings[count // 2 : count].mean()
        rise = end - readings[: 1 + count // 256].mean()
        if not abs(end - readings[count // 8 : count // 4].mean()) < 0.05 * rise:
            break
        count //= 2
    return count


def _check_rise(ramps: list[Values], name: str, source: str) -> None:
    size = max(np.abs(readings).max() for readings in ramps) or 1.0
    rises, errors = np.empty((2, 2, len(ramps)))
    for number, readings in enumerate(each / size for each in ramps):
        count = len(readings) // 4
        noise, rest = scatter(readings), readings[count:].mean()
        # The first reading alone shows a cell that switches at once.
        rises[:, number] = rest - readings[:count].mean(), rest - readings[0]
        errors[:, number] = noise * np.sqrt(4 / (3 * count)), noise * np.sqrt(1 + 1 / (3 * count))
    sigmas = rises.sum(1) / (np.sqrt(np.square(errors).sum(1)) + 1e-12 * len(ramps))
    if sigmas.max() > _CLEAR_SIGMAS:
        return
    if sigmas.min() < -_CLEAR_SIGMAS:
        raise AnalogsimError(
            f"the {name} ramps of {source} move the other way; swap up and down, and check that "
            "the readings are not resistances"
        )
    raise AnalogsimError(
        f"the {name} ramps of {source} are flat: they move by no more than their noise; give more "
        "or stronger pulses"
    )


def _blocks(cells: list[tuple[Ramp, Ramp]], lowest: float | None) -> Blocks:
    """First readings are left out: a cell written past its bound jumps at its first pulse."""
    most = _BLOCKS_OF_FEW if len(cells) <= _FEW_CELLS else _BLOCKS_OF_MANY
    # Real reading noise lingers, so a block should move by at least as much as a reading scatters.
    ramps = [
        ramp.readings for pair in cells[:_BLOCKS_OF_MANY] for ramp in pair if ramp.readings.size
    ]
    rise = np.median([np.ptp(np.quantile(readings, [0.05, 0.95])) for readings in ramps])
    noise = np.median([scatter(readings) for readings in ramps])
    if noise * most > rise and max(map(len, ramps)) > 2 * most:
        most = max(int(rise / noise), _FEWEST_BLOCKS)
    sizes = np.array([[max(len(ramp.readings) - 1, 0) for ramp in pair] for pair in cells])
    between = np.array([[ramp.pulses for ramp in pair] for pair in cells], float)[..., None]
    samples = np.maximum(-(-sizes // most), 1)
    counts = sizes // samples
    places = np.arange(counts.max())
    levels = np.zeros((*sizes.shape, len(places)))
    for cell, way in np.argwhere(counts):
        count, each = counts[cell, way], samples[cell, way]
        readings = cells[cell][way].readings[1 : 1 + count * each]
        levels[cell, way, :count] = readings.reshape(count, each).mean(1)
    width = samples[..., None].astype(float)
    pulses = between * (places * width + (width + 1) / 2)
    valid = places < counts[..., None]
    return Blocks(levels, valid, pulses, between * width, width, np.ones(2, np.bool_), lowest)


def _furthest(cells: list[tuple[Ramp, Ramp]], blocks: Blocks, way: int) -> float:
    """That any ramp ends or starts in this direction, by a line through two blocks' readings."""
    ends = []
    for cell, own in np.argwhere(blocks.present):
        readings = cells[cell][own].readings
        count = 2 * int(blocks.samples[cell, own, 0])
        edge = readings[::-1][:count] if own == way else -readings[:count]
        places = np.arange(count) - (count - 1) / 2
        ends.append(edge.mean() + places[0] * (places @ edge) / (places @ places))
    return float(max(ends))
