"""Figures. They never touch pyplot, so they need no screen and change no global state."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from itertools import cycle
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from analogsim import checks
from analogsim.errors import AnalogsimError
from analogsim.files import user_path, write_whole

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = "osD^v<>"


def plot_faults(
    tables: pd.DataFrame | Mapping[str, pd.DataFrame], path: str | Path | None = None
) -> Figure:
    """Draw a table from `fault_sweep` or `input_noise_sweep`, or several of one kind by name.

    A `path` ends in .png, .svg or .pdf.
    """
    named = {"": tables} if isinstance(tables, pd.DataFrame) else tables
    given = list(named.values()) if isinstance(named, Mapping) else []
    if not given or not all(isinstance(each, pd.DataFrame) and "varied" in each for each in given):
        raise AnalogsimError("plot_faults takes a table from fault_sweep, or a dictionary of them")
    level = "sigma" if "sigma" in given[0] else "fraction"
    if not all(level in each for each in given):
        raise AnalogsimError("plot the tables of fault_sweep and of input_noise_sweep separately")
    figure, axes = _figure()
    for (name, unsorted), colour, marker in zip(named.items(), cycle(COLOURS), cycle(MARKERS)):
        table = unsorted.sort_values(level)
        axes.fill_between(table[level], table.low, table.high, color=colour, alpha=0.2, lw=0)
        axes.plot(table[level], table["mean"], color=colour, marker=marker, label=plain(name))
    first = given[0].iloc[0]
    over = first.networks if first.varied == "networks" else first.trials
    title = f"Mean and 95% interval over {over} {first.varied}" if over > 1 else "One trial"
    axes.set_title(title, fontsize="medium")
    axes.set_xlabel(
        "Weights removed" if level == "fraction" else "Input noise (standard deviation)"
    )
    if level == "fraction":
        axes.xaxis.set_major_formatter(_percent)
    score = {"accuracy": "Accuracy", "rmse": "RMS error"}.get(first.metric, "Metric")
    axes.set_ylabel(
        score + {"test": " on test rows", "train": " on training rows"}.get(first.split, "")
    )
    if first.metric == "accuracy":
        axes.yaxis.set_major_formatter(_percent)
    if any(named):
        axes.legend(frameon=False)
    if path is not None:
        save(figure, path)
    return figure


def plot_losses(curves: Mapping[str, Sequence[float]]) -> Figure:
    figure, axes = _figure()
    styles = cycle(("-", "--", ":"))
    for (name, losses), colour, style in zip(curves.items(), cycle(COLOURS), styles):
        epochs = range(1, len(losses) + 1)
        axes.plot(epochs, losses, style, color=colour, linewidth=2, label=plain(name))
    axes.set(xlabel="Epoch", ylabel="Training loss", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    return figure


def save(figure: Figure, path: str | Path) -> None:
    path = user_path("path", path)
    kind = checks.choice("the plot's suffix", path.suffix.lower(), (".png", ".svg", ".pdf"))
    write_whole(path, rendered(figure, kind[1:]))


def rendered(figure: Figure, kind: str) -> bytes:
    buffer = BytesIO()
    figure.savefig(buffer, format=kind, dpi=150)
    return buffer.getvalue()


def _figure() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    return figure, tidied(figure.add_subplot())


def tidied(axes: Axes) -> Axes:
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _percent(share: float, _position: float | None) -> str:
    return f"{100 * share:.4g}%"


def plain(text: object) -> str:
    """Matplotlib reads what lies between dollar signs as mathematics."""
    return str(text).replace("$", r"\$")
