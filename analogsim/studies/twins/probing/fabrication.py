"""From measured cells to their process's statistics, and to this chip's own map."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from analogsim.studies.statistics import Estimate, mean_interval, share_interval
from analogsim.studies.twins.findings import Finding, Findings
from analogsim.studies.twins.measurements import Values
from analogsim.studies.twins.probing.estimates import CHANCE, Spread, excess_spread, record_mean
from analogsim.studies.twins.probing.mapping import LowTail, Mapping, Measured
from analogsim.studies.twins.probing.regions import Region
from device_profiles.chip_map import MOST_SIGMAS, STUCK, ChipMap, Planes

_FEWEST_IN_A_LINE = 8
_LEAST_GAIN = 1e-3


@dataclass(frozen=True)
class Tile:
    """The best guess at a region: measurements drawn toward the mean, as their noise warrants."""

    cell_gains: Values
    """With their output's gain in them."""
    output_gains: Values
    offsets: Values
    heights: Values
    stuck: NDArray[np.int8]

    def corner(self, region: Region) -> "Tile":
        outputs, cells = slice(region.outputs), (slice(region.outputs), slice(region.inputs))
        lines = self.output_gains[outputs], self.offsets[outputs], self.heights[outputs]
        return Tile(self.cell_gains[cells], *lines, self.stuck[cells])

    def conductances(self, weights: Values) -> Values:
        """What the cells give, where flawless ones would give `weights`."""
        held = (self.stuck == STUCK["stuck_on"]) * self.output_gains[:, None]
        return np.where(self.stuck, held, self.cell_gains * weights)


class _Scatter(NamedTuple):
    """Of some quantity, and the variance that its measurements add."""

    spread: Spread
    error: float

    @property
    def trust(self) -> float:
        return self.spread.used**2 / (self.spread.used**2 + self.error or 1)

    def draws(self, deviations: Values) -> Values:
        return np.clip(self.trust * deviations / (self.spread.used or 1), -MOST_SIGMAS, MOST_SIGMAS)


class Fabrication:
    def __init__(self, mapping: Mapping, *, is_digital: bool, has_neurons: bool) -> None:
        self.findings, self.mapping = Findings(), mapping
        measured = mapping.tiles
        live_counts = np.concatenate([(each.stuck == 0).sum(1) for each in measured])
        gains = np.hstack([output_gains_of(each) for each in measured])[:, live_counts > 0]
        self.mismatch = _mismatch(measured, mapping.doubtful)
        shared = self.mismatch.spread.sigma**2 * np.mean(1 / live_counts[live_counts > 0])
        self._scatters = {
            "mismatch": self.mismatch,
            "gain_mismatch": _scatter(gains / gains.mean(), shared),
            "offset_mismatch": _scatter(offsets := np.hstack([each.offsets for each in measured])),
            "height_mismatch": _scatter(np.hstack([each.heights for each in measured])),
        }
        self._gain, self._offset = 1.0, 0.0
        if is_digital:
            nothing = _Scatter(Spread(0, 0, 0, is_seen=False), 0)
            self._scatters = dict.fromkeys(self._scatters, nothing)
        else:
            self._gain += self._record_mean("neurons.gain_error", gains.mean(0) - 1)
            self._offset = self._record_mean("neurons.offset", offsets.mean(0))
            for name, scatter in self._scatters.items():
                if has_neurons or name != "height_mismatch":
                    section = "noise" if name == "mismatch" else "neurons"
                    scatter.spread.record(self.findings, f"{section}.{name}")
        self._planes = {each.region.tile: self._draws(each) for each in measured}
        self._record_faults()

    @property
    def chip_map(self) -> ChipMap:
        seen = {name for name, each in self._scatters.items() if each.spread.is_seen} | {"stuck"}
        return ChipMap.of(
            {
                tile: {name: plane for name, plane in planes.items() if name in seen}
                for tile, planes in self._planes.items()
            }
        )

    def tile(self, region: Region) -> Tile:
        planes = self._planes[region.tile]
        cells, gains, offsets, heights = (
            planes[name] * scatter.spread.used for name, scatter in self._scatters.items()
        )
        gains = self._gain * (1 + gains)
        lines = gains, self._offset + offsets, 1 + heights
        return Tile(gains[:, None] * (1 + cells), *lines, planes["stuck"]).corner(region)

    def doubt(self, name: str) -> float:
        """The variance of what the map may have wrong, in one cell's gain or one offset."""
        scatter = self._scatters[name]
        spread = scatter.spread
        return (
            scatter.trust * scatter.error if spread.is_seen else min(spread.high**2, scatter.error)
        )

    def _draws(self, tile: Measured) -> Planes:
        cells, gains, offsets, heights = self._scatters.values()
        has_live = (tile.stuck == 0).any(1)
        gain_draws = gains.draws((output_gains_of(tile).mean(0) / self._gain - 1) * has_live)
        output_gains = self._gain * (1 + gain_draws * gains.spread.used)
        output_gains[np.abs(output_gains) < _LEAST_GAIN] = _LEAST_GAIN
        deviations = (tile.gains.mean(0) / output_gains[:, None] - 1) * (tile.stuck == 0)
        return {
            "stuck": tile.stuck,
            "mismatch": cells.draws(deviations),
            "gain_mismatch": gain_draws,
            "offset_mismatch": offsets.draws(tile.offsets.mean(0) - self._offset),
            "height_mismatch": heights.draws(tile.heights.mean(0) - 1),
        }

    def _record_mean(self, key: str, values: Values) -> float:
        if values.size < 2:  # one output's own error is all that there is
            self.findings.keys[key] = Finding(float(values[0]), kind="measured")
            return float(values[0])
        _, low, high = mean_interval(values, 1 - CHANCE)
        return record_mean(self.findings, key, mean_interval(values), is_seen=low > 0 or high < 0)

    def _record_faults(self) -> None:
        findings, stuck = self.findings, [each.stuck for each in self.mapping.tiles]
        cells, doubtful = sum(each.size for each in stuck), self.mapping.doubtful.cells
        for kind, mark in STUCK.items():
            count = sum(int((each == mark).sum()) for each in stuck)
            share = share_interval(count, cells, 0.95)
            if count and kind == "stuck_off" and doubtful >= 0.1:
                sure = max(0, round(count - doubtful - np.sqrt(doubtful)))
                share = Estimate(share.mean, share_interval(sure, cells, 0.95).low, share.high)
                findings.unresolved.append(
                    f"Dead cells and live ones of almost no gain: about {doubtful:.2g} of the "
                    f"{count} that are mapped as dead may be live."
                )
            if count:
                findings.keys[f"faults.{kind}"] = Finding(*share, "measured")
            else:
                findings.bounds[f"faults.{kind}"] = share.high
        if (strays := self.mapping.strays).size:
            findings.notes.append(
                f"Cells that are stuck at neither 0 nor 1: {strays.size}, at weights from "
                f"{strays.min():.2f} to {strays.max():.2f}. The map has the nearer of the two."
            )
        for axis, name in (1, "outputs"), (0, "inputs"):
            wide = [each for each in stuck if each.shape[axis] >= _FEWEST_IN_A_LINE]
            if lines := sum(int(each.all(axis).sum()) for each in wide):
                findings.notes.append(
                    f"Every cell is stuck on {lines} of the {name}. The map has that; other chips "
                    "from the profile have the same share of faults, scattered."
                )


def output_gains_of(tile: Measured) -> Values:
    """For each repeat, the mean over an output's live cells."""
    live = tile.stuck == 0
    return np.asarray((tile.gains * live).sum(2) / np.maximum(live.sum(1), 1))


def _scatter(repeats: Values, also: float = 0.0) -> _Scatter:
    """Among columns. `also` is a known variance that is no part of it."""
    count, size = repeats.shape
    error = float(repeats.var(0, ddof=1).mean() / count)
    error_df = size * (count - 1) * min(1e3, (1 + also / (error or 1e-300))) ** 2
    total = float(repeats.mean(0).var(ddof=1)) if size > 1 else 0.0
    return _Scatter(excess_spread(total, size - 1, error + also, error_df), error + also)


def _mismatch(tiles: list[Measured], tail: LowTail) -> _Scatter:
    """Among the live cells of each output, as a share of that output's gain."""
    squares = fourths = errors = scale = cells = df = 0.0
    for tile in tiles:
        live, output_gains = tile.stuck == 0, output_gains_of(tile)
        deviations = (tile.gains - output_gains[:, :, None])[:, live]
        own_dfs, own_squares = np.maximum(live.sum(1) - 1, 0), np.square(deviations.mean(0))
        squares, fourths = squares + own_squares.sum(), fourths + np.square(own_squares).sum()
        errors += deviations.var(0, ddof=1).sum() / len(deviations)
        scale += own_dfs @ np.square(output_gains.mean(0))
        cells, df = cells + own_squares.size, df + own_dfs.sum()
    # Heavy tails, as of transistors in weak inversion, make a variance less certain.
    kurtosis = max(3, cells * fourths / (squares**2 or 1))
    # The cells that pass for dead are the low tail of the live ones.
    lost = tail.cells / (cells + tail.cells)
    total, error = (
        (1 - lost) * (squares / (scale or 1) + lost * tail.depth**2),
        errors / (scale or 1),
    )
    total, error = (each / (1 - lost * tail.depth) ** 2 for each in (total, error))
    kurtosis += 4 * lost * tail.depth**4 / (total**2 or 1)  # and so does a tail that is inferred
    error_df = df * (len(tiles[0].gains) - 1)
    return _Scatter(excess_spread(total, df * 2 / (kurtosis - 1), error, error_df), error)
