"""The report's sections on cells: measured against modelled, residuals, and the choice of model."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from analogsim.studies.twins.fitting.estimates import Estimates
from analogsim.studies.twins.fitting.misfit import Residuals
from analogsim.studies.twins.fitting.search import Choice
from analogsim.studies.twins.fitting.selection import score_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from analogsim.studies.report import Section

_LINES = 5
_LABELS = {"target": "Target (share of full scale)", "age": "Age (s)"}


def sections(fit: Estimates, residuals: Residuals) -> list[Callable[[], "Section"]]:
    return [partial(draw, fit, residuals) for draw in (_moments, _residuals)]


def repeats_section(fit: Estimates) -> "Section":
    from analogsim.studies.report import Section

    (count, _, squares), levels = fit.bins.sums.sum(0), fit.bins.places.targets
    seen = np.flatnonzero(count)[np.argsort(levels[count > 0])]
    figure, (axes,) = _grid(1, 1)
    axes.plot(levels[seen], 100 * np.sqrt(squares[seen] / count[seen]), "o", ms=3, label="measured")
    axes.plot(levels[seen], 100 * np.sqrt(fit.variance[seen]), label="modelled")
    axes.set(xlabel="Mean reading (share of full scale)", ylabel="Spread (% of full scale)")
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.legend(frameon=False)
    text = "The spread of a cell's repeated readings. Each point is one target at one age."
    return Section("Read noise", [text], figure)


def _grid(rows: int, columns: int) -> tuple["Figure", list["Axes"]]:
    from matplotlib.figure import Figure

    from analogsim.studies.plots import tidied

    figure = Figure(figsize=(9, 3.2 * rows), layout="constrained")
    return figure, [tidied(each) for each in figure.subplots(rows, columns, squeeze=False).flat]


def _table(fit: Estimates, residuals: Residuals) -> pd.DataFrame:
    bins, places = residuals.visits.bins, fit.bins.places
    columns = {"target": places.targets[bins], "age": places.ages_s[bins]}
    columns |= {"error": 100 * residuals.visits.errors, "score": residuals.scores}
    columns |= {"mean": 100 * fit.mean[bins], "variance": 1e4 * fit.variance[bins]}
    return pd.DataFrame(columns)


def _pooled(table: pd.DataFrame, by: str) -> pd.DataFrame:
    """Spreads are about the pool's own mean, so they include how that varies within it."""
    pools = table.groupby(by)
    return pd.DataFrame(
        {
            "readings": pools.size(),
            "mean": pools["error"].mean(),
            "modelled mean": pools["mean"].mean(),
            "spread": pools["error"].std(),
            "modelled spread": (pools["variance"].mean() + pools["mean"].var(ddof=0)) ** 0.5,
        }
    )


def _varied(table: pd.DataFrame) -> list[str]:
    return [name for name in _LABELS if table[name].nunique() > 1] or ["target"]


def _label(axes: "Axes", table: pd.DataFrame, by: str) -> None:
    axes.set_xlabel(_LABELS[by])
    if by == "age":
        first = 10 ** np.floor(np.log10(table.age[table.age > 0].min()))
        axes.set_xscale("symlog", linthresh=first)
        axes.set_xlim(table.age.min() / 1.5 or -0.3 * first, 1.5 * table.age.max())


def _lines(table: pd.DataFrame, by: str) -> dict[str, pd.DataFrame]:
    """A few ages to draw against the target, or a few bands of targets to draw against age."""
    if by == "target":
        ages_s = np.unique(table.age)
        shown = ages_s[np.unique(np.linspace(0, ages_s.size - 1, _LINES).round().astype(int))]
        return {f"{age_s:.3g} s": table[table.age == age_s] for age_s in shown}
    targets = np.unique(table.target)
    return {
        f"{band[0]:.2f}" + f" to {band[-1]:.2f}" * (band.size > 1): table[table.target.isin(band)]
        for band in np.array_split(targets, min(_LINES, targets.size))
    }


def _moments(fit: Estimates, residuals: Residuals) -> "Section":
    from analogsim.studies.plots import COLOURS, MARKERS
    from analogsim.studies.report import Section

    table = _table(fit, residuals)
    figure, grid = _grid(len(varied := _varied(table)), 2)
    for by, pair in zip(varied, zip(grid[::2], grid[1::2], strict=True), strict=True):
        lines = _lines(table, by)
        for (name, part), colour, marker in zip(lines.items(), COLOURS, MARKERS, strict=False):
            pools = _pooled(part, by)
            for axes, what, share in zip(pair, ("mean", "spread"), (1, 0.5), strict=True):
                bars = 1.96 * pools["modelled spread"] * np.sqrt(share / pools.readings)
                look: dict[str, Any] = {"color": colour, "ms": 3, "lw": 0.6, "label": name}
                axes.errorbar(pools.index, pools[what], bars, fmt=marker, **look)
                style = "-" if len(pools) > 1 else "_"
                axes.plot(pools[f"modelled {what}"], style, color=colour, ms=30)
        for axes, label in zip(pair, ("Mean error", "Spread"), strict=True):
            axes.set_ylabel(f"{label} (% of full scale)")
            _label(axes, table, by)
        if len(lines) > 1:
            title = "Age" if by == "target" else "Target"
            place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
            pair[1].legend(title=title, frameon=False, fontsize="small", **place)
    pools = _pooled(table, varied[-1]).reset_index()
    numbers = [[f"{each:.4g}" for each in row] for row in pools.to_numpy()]
    text = (
        "Points are measured, and lines are the model. A cell's repeats are averaged first. Bars "
        "show how far 95% of points would stray by chance, if the errors were normal."
    )
    headings = [
        _LABELS[varied[-1]].lower(),
        "readings",
        *(f"{each}, %" for each in pools.columns[2:]),
    ]
    return Section("Cells, measured and modelled", [text], figure, [headings, *numbers], True)


def _residuals(fit: Estimates, residuals: Residuals) -> "Section":
    from analogsim.studies.plots import COLOURS
    from analogsim.studies.report import Section

    table = _table(fit, residuals)
    figure, (*grid, last) = _grid(1, len(varied := _varied(table)) + 1)
    for by, axes in zip(varied, grid, strict=True):
        bands = table.groupby(by).score.quantile(np.array([0.025, 0.16, 0.5, 0.84, 0.975]))
        for share, line in bands.unstack().items():
            axes.axhline(ndtri(share), color="grey", lw=0.8, ls="--")
            axes.plot(line, ".-", color=COLOURS[0], lw=1)
        axes.set_ylabel("Residual (standard deviations)")
        _label(axes, table, by)
    reach = -ndtri(0.5 / max(len(table), 2))
    normal = np.linspace(-reach, reach, 101)
    last.plot(normal, normal, "--", color="grey", lw=0.8)
    last.plot(normal, np.quantile(table.score, ndtr(normal)), ".", color=COLOURS[0])
    last.set(xlabel="Normal quantile", ylabel="Residual's quantile")
    text = (
        "Each error less the model's mean, over the model's spread: first its median and the "
        "ranges that hold 68% and 95%, then its whole distribution. A perfect fit follows the "
        "dashed lines."
    )
    return Section("Residuals of the cells", [text], figure)


def choice_section(choices: Mapping[str, Choice]) -> "Section":
    from analogsim.studies.report import Section

    table: list[list[str]] = []
    for question, choice in choices.items():
        headings, *rows = score_rows(*choice)
        table = table or [["question", *headings]]
        table += [[question * (number == 0), *row] for number, row in enumerate(rows)]
    answers = [f"{question}: {choice.chosen.name}." for question, choice in choices.items()]
    text = (
        "Each model was scored on cells that it was not fitted to, by the negative log-likelihood "
        "of a reading. The simplest that no other clearly beats was chosen."
    )
    return Section(
        "Choice of the cells' model", [text, " ".join(answers)], table=table, folded=True
    )
