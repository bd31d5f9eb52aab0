"""The report of a characterisation."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from analogsim.studies.plots import COLOURS, tidied
from analogsim.studies.report import Section
from analogsim.studies.twins.measurements import Values
from analogsim.studies.twins.probing.curves import CurveFit, Trial, regress
from analogsim.studies.twins.probing.fabrication import output_gains_of
from analogsim.studies.twins.probing.noise import Noises
from analogsim.studies.twins.probing.response import Response
from analogsim.studies.twins.probing.survey import Survey
from analogsim.studies.twins.probing.verdict import HeldOut
from device_profiles import Curve
from device_profiles.chip_map import STUCK

_MOST_TILES, _MOST_MARKS, _MOST_POINTS = 16, 3000, 4000
_BINS = 12
_MEASURED: dict[str, Any] = {"fmt": "o", "color": COLOURS[0], "ms": 4, "label": "measured"}
_MARKS: dict[str, dict[str, Any]] = {
    "stuck_off": {"marker": "x", "color": "black", "ms": 6},
    "stuck_on": {"marker": "o", "color": "yellow", "mec": "black", "mew": 0.5, "ms": 4},
}
_MODELLED: dict[str, Any] = {"color": COLOURS[1], "label": "twin"}


def sections(survey: Survey, tiles: list[HeldOut]) -> list[Callable[[], Section]]:
    drawers = [partial(_maps, survey)]
    if survey.curves is not None and survey.noises is not None:
        drawers += [
            partial(_outputs, survey),
            partial(_curves, survey.curves),
            partial(_noises, survey.noises),
        ]
    return [*drawers, partial(_residuals, tiles)]


def _row_of_axes(count: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(9, 3.1), layout="constrained")
    return figure, [tidied(axes) for axes in figure.subplots(1, count, squeeze=False)[0]]


def _maps(survey: Survey) -> Section:
    every = survey.known.mapping.tiles
    tiles = sorted(every, key=lambda tile: (not tile.stuck.any(), tile.region.tile))[:_MOST_TILES]
    tiles.sort(key=lambda tile: tile.region.tile)
    errors = [np.where(tile.stuck, np.nan, 100 * (tile.gains.mean(0) - 1)) for tile in tiles]
    sizes = np.abs(np.concatenate([each[np.isfinite(each)] for each in errors] + [[0.0]]))
    end = max(0.1, float(np.quantile(sizes, 0.995)))
    columns = min(4, len(tiles))
    rows = math.ceil(len(tiles) / columns)
    figure = Figure(figsize=(9, 0.9 + rows * min(3.6, 7.4 / columns)), layout="constrained")
    marks = sum(np.count_nonzero(tile.stuck) for tile in tiles)
    for number, (tile, error) in enumerate(zip(tiles, errors, strict=True)):
        axes = figure.add_subplot(rows, columns, number + 1, facecolor="black")
        image = axes.imshow(
            error, "RdBu_r", vmin=-end, vmax=end, aspect="auto", interpolation="none"
        )
        for kind, look in _MARKS.items():
            outputs, inputs = np.argwhere(tile.stuck == STUCK[kind])[:_MOST_MARKS].T
            if kind == "stuck_on" or marks < _MOST_MARKS / 10:
                axes.plot(inputs, outputs, ls="none", scalex=False, scaley=False, **look)
        axes.set_title(f"Tile {tile.region.tile}", fontsize="medium")
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(MaxNLocator(4, integer=True))
    figure.supxlabel("Input", fontsize="medium")
    figure.supylabel("Output", fontsize="medium")
    figure.colorbar(image, ax=figure.axes, label="Gain error (%)")
    table = [["tile", "outputs x inputs", "stuck off", "stuck on"]] + [
        [str(tile.region.tile), "{} x {}".format(*tile.region.shape)]
        + [str(np.count_nonzero(tile.stuck == mark)) for mark in STUCK.values()]
        for tile in every
    ]
    text = (
        f"Each cell's gain as measured, to about {survey.known.mapping.gain_error:.1%}. Stuck "
        "cells are black. A dot marks one that is stuck on, and a cross a dead one, if those are "
        "few."
    )
    shown = [f"{len(tiles)} of the {len(every)} tiles are shown."] * (len(every) > len(tiles))
    return Section("Mismatch and faults", [text, *shown], figure, table, folded=True)


def _outputs(survey: Survey) -> Section:
    figure, (cells, gains, offsets) = _row_of_axes(3)
    tiles, known = survey.known.mapping.tiles, survey.known
    guesses = [known.tile(tile.region) for tile in tiles]
    ratios = [
        (tile.gains.mean(0) / guess.output_gains[:, None] - 1)[tile.stuck == 0]
        for tile, guess in zip(tiles, guesses, strict=True)
    ]
    sigma = math.sqrt(known.mismatch.spread.used**2 + known.mismatch.error)
    _histogram(cells, 100 * np.concatenate(ratios), 100 * sigma)
    cells.set_xlabel("A cell's gain error (%)")
    gains.plot(100 * (np.hstack([output_gains_of(each) for each in tiles]).mean(0) - 1), ".", ms=3)
    gains.set(xlabel="Output, tile after tile", ylabel="Gain error (%)")
    offsets.plot(np.hstack([each.offsets for each in tiles]).mean(0), ".", ms=3)
    offsets.set(xlabel="Output, tile after tile", ylabel="Offset")
    text = (
        "The cells' gains within their outputs, against the twin's mismatch with the measurement's "
        "own error added. Then each output's gain and offset, as measured."
    )
    return Section("Gains and offsets", [text], figure)


def _histogram(axes: Axes, values: Values, sigma: float) -> None:
    end = max(4 * sigma, float(np.quantile(np.abs(values), 0.999)), 1e-3)
    bins = np.linspace(-end, end, 42)
    axes.hist(values, bins.tolist(), density=True, color=COLOURS[0], alpha=0.6, label="measured")
    if sigma > end / 100:
        x = np.linspace(-end, end, 200)
        axes.plot(
            x, np.exp(-np.square(x / sigma) / 2) / sigma / math.sqrt(2 * math.pi), **_MODELLED
        )
    axes.set_yticks([])
    axes.legend(frameon=False, fontsize="small", loc="upper left", handlelength=1)


def _curves(fit: CurveFit) -> Section:
    figure, (inputs, weights, outputs) = _row_of_axes(3)
    response, trials = fit.response, fit.trials
    misses = np.hstack([t.worth * (t.sums - t.modelled(response, fit.gain)) for t in trials])
    grid = np.linspace(0, 1, 257)
    for axes, curve, pieces, name in (
        (inputs, response.inputs, partial(_by_input_size, response), "Input"),
        (weights, response.weights, _by_weight_size, "Weight"),
    ):
        effects = np.concatenate([pieces(trial) * trial.worth for trial in trials], axis=2)
        shifts, errors = regress(effects, misses)
        middles, seen = (np.arange(_BINS) + 0.5) / _BINS, errors > 1e-12
        bends = (curve(grid) - grid)[:-1]
        means = np.array([part.mean() for part in np.array_split(bends, _BINS)])
        axes.errorbar(middles[seen], 100 * (means + shifts)[seen], 200 * errors[seen], **_MEASURED)
        axes.plot(grid[:-1], 100 * bends, **_MODELLED)
        axes.set(xlabel=f"{name}'s size")
    straight = Response(
        response.declared, {k: v for k, v in response.keys.items() if k[:3] != "adc"}
    )
    sums = np.concatenate([t.modelled(straight, fit.gain)[t.worth > 0] for t in trials])
    found = np.concatenate([t.sums[t.worth > 0] for t in trials])
    groups = np.array_split(order := np.argsort(sums), min(2 * _BINS, max(1, sums.size // 4)))
    scale = 100 / min(response.declared.room, float(np.abs(sums).max(initial=1e-9)))
    x, gaps = [sums[g].mean() for g in groups], [(found - sums)[g] * scale for g in groups]
    errors = np.array([2 * each.std() / math.sqrt(each.size) for each in gaps])
    outputs.errorbar(x, [each.mean() for each in gaps], errors, **_MEASURED)
    ends = np.linspace(sums[order[0]], sums[order[-1]], 100)
    outputs.plot(ends, (response.bowed(ends) - ends) * scale, **_MODELLED)
    outputs.set(xlabel="Sum")
    inputs.set_ylabel("Off a straight line (% of full scale)")
    inputs.legend(frameon=False, fontsize="small")
    text = "How inputs, weights and sums bend. Bars are two standard errors."
    return Section("Curves", [text], figure)


def _in_bins(values: Values) -> Values:
    """(bins, ...): each value's sign, in the bin of its size."""
    bins = np.minimum((np.abs(values) * _BINS).astype(int), _BINS - 1)
    return np.asarray(np.sign(values) * (bins == np.arange(_BINS)[:, None, None]))


def _by_input_size(response: Response, trial: Trial) -> Values:
    cells = trial.tile.conductances(response.weights(trial.sweep.weights))
    return _in_bins(trial.sweep.sizes) * (trial.sweep.signs @ cells.T)


def _by_weight_size(trial: Trial) -> Values:
    cells = _in_bins(trial.sweep.weights) * trial.tile.cell_gains * (trial.tile.stuck == 0)
    return np.asarray(trial.sweep.sizes * (trial.sweep.signs @ cells.swapaxes(1, 2)))


def _noises(noises: Noises) -> Section:
    figure, row = _row_of_axes(2)
    grid = np.linspace(0, 1, 101)
    for axes, name, spreads in zip(
        row, ("write", "read"), (noises.writes, noises.reads), strict=True
    ):
        sigmas, lows, highs = np.transpose(spreads)[:3]
        shown = highs < 1
        bars = (sigmas - lows)[shown], (highs - sigmas)[shown]
        axes.errorbar(noises.sizes[shown], sigmas[shown], bars, capsize=2, **_MEASURED)
        value = noises.findings.values().get(f"noise.{name}", 0.0)
        modelled = Curve(**value).at(grid) if isinstance(value, dict) else value + 0 * grid
        axes.plot(grid, modelled, **_MODELLED)
        top = max(modelled.max(), highs[shown].max(initial=0), 1e-5) * 1.25
        axes.set(xlabel="Weight's size", ylabel=f"{name.capitalize()} noise", ylim=(-top / 50, top))
    row[0].legend(frameon=False, fontsize="small")
    text = "Standard deviations, as shares of a full weight, with 95% intervals."
    return Section("Noise against weight", [text], figure)


def _residuals(tiles: list[HeldOut]) -> Section:
    figure, (errors, spread, heat) = _row_of_axes(3)
    nominal, measured, predicted, variances = np.concatenate(
        [[t.nominal, t.measured, t.predicted, t.variances] for t in tiles], axis=2
    )
    residuals, sigma = measured - predicted, math.sqrt(variances.mean())
    every = slice(None, None, 1 + residuals.size // _MOST_POINTS)
    x, y = ((each - nominal).ravel()[every] for each in (predicted, measured))
    errors.plot(x, y, ".", ms=2, alpha=0.4, rasterized=True)
    errors.axline((0, 0), slope=1, color=COLOURS[1], lw=1)
    errors.set(xlabel="Error that the twin predicts", ylabel="Error measured")
    _histogram(spread, residuals.ravel(), sigma)
    spread.set_xlabel("Residual")
    end = max(3 * float(residuals.std()), 1e-6)
    image = heat.imshow(
        residuals, "RdBu_r", vmin=-end, vmax=end, aspect="auto", interpolation="none"
    )
    heat.grid(visible=False)
    heat.set(xlabel="Output, tile after tile", ylabel="Vector")
    figure.colorbar(image, label="Residual")
    text = (
        "New random weights and inputs, to which nothing was fitted. An error is an output less "
        "the ideal one, and a residual is an output less the mean of the twin's. Residuals should "
        "be as wide as the twin's own noise, and have no pattern."
    )
    return Section("Residuals on held-out products", [text], figure)
