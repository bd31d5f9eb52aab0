"""An explanation as a page with plots."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analogsim.studies.explain.attribution import Attribution
from analogsim.studies.explain.wording import TITLES, topics, what_varied
from analogsim.studies.plots import COLOURS, plain, tidied
from analogsim.studies.report import Section, write_report
from analogsim.studies.statistics import Estimate

if TYPE_CHECKING:
    from analogsim.studies.explain.explanation import Explanation

_MOST_LAYERS = 12  # in a plot, or a table that is not folded
_LONGEST_LABEL = 48

type Bars = Mapping[str, Sequence[Estimate]]


def write_explanation(found: "Explanation", path: Path) -> None:
    sections = [Section("The answer", [found.answer, *found.notes, what_varied(found)])]
    for key, topic in topics(found).items():
        figure, is_long = None, len(found.layers) > _MOST_LAYERS
        if key in ("sources", "by_layer"):
            is_long &= key == "by_layer" and len(getattr(found, key).parts) > _MOST_LAYERS
            figure = _plot_parts(found, getattr(found, key), _MOST_LAYERS if is_long else None)
        elif key == "twin":
            figure = _plot_gaps(found)
        elif key == "layers" and is_long:
            figure = _plot_errors(found)
        folded = is_long and key != "score"
        sections.append(Section(topic.heading, [topic.text], figure, topic.table, folded))
    write_report(path, f"What is lost on {found.chip}", sections)


def _plot_parts(found: "Explanation", shared: Attribution, most: int | None) -> Figure:
    named, metric = dict(list(shared.parts.items())[:most]), found.measures[0]
    if shared.rest and not most:
        named["(all the others)"] = shared.rest
    figure, (left, *right) = _figure(list(named), 1 + ("error" in found.ideal))
    parts, in_points = named.values(), metric.name == "accuracy"
    views = {"alone": [each.alone for each in parts], "won back": [each.won_back for each in parts]}
    bars = {view: [each[metric.name] for each in harms] for view, harms in views.items()}
    _draw(left, bars, 100 if in_points else 1)
    change = f"{'Fall' if metric.higher_is_better else 'Rise'} in {TITLES[metric.name]}"
    left.set_xlabel("Accuracy lost (points)" if in_points else change)
    for axes in right:
        _draw(axes, {"alone": [each["error"] for each in views["alone"]]}, 100)
        axes.set_xlabel("Output error alone (%)")
    figure.legend(*left.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure


def _plot_errors(found: "Explanation") -> Figure:
    names = sorted(found.layers, key=lambda name: -found.layers[name].error)[:_MOST_LAYERS]
    figure, (axes,) = _figure(names, 1, 1)
    _draw(axes, {"error": [Estimate(*[found.layers[name].error] * 3) for name in names]}, 100)
    axes.set_xlabel(f"Error (%), of the {len(names)} layers with the most")
    return figure


def _plot_gaps(found: "Explanation") -> Figure:
    assert found.twin is not None
    every, names = found.twin.gaps, list(found.twin.gaps)
    if len(names) > _MOST_LAYERS:
        names.sort(key=lambda name: (not every[name].differs, -every[name].gap))
        del names[_MOST_LAYERS:]
    gaps, (figure, (axes,)) = [every[name] for name in names], _figure(names, 1, 4)
    sizes = {
        "board's error": [found.layers[name].error for name in names],
        "twin's error": [gap.twin_error for gap in gaps],
        "gap": [gap.gap for gap in gaps],
        "a right twin's gap": [gap.noise for gap in gaps],
    }
    _draw(axes, {name: [Estimate(x, x, x) for x in each] for name, each in sizes.items()}, 100)
    axes.set_xlabel(
        "RMS, as a share of the ideal outputs (%)"
        + ", worst layers only" * (len(names) < len(every))
    )
    figure.legend(loc="outside upper center", ncols=4)
    return figure


def _figure(names: Sequence[str], panels: int, bars: int = 2) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(8.6, 1.2 + 0.17 * bars * len(names)), layout="constrained")
    axes = [tidied(each) for each in figure.subplots(1, panels, sharey=True, squeeze=False)[0]]
    stems = (name.removesuffix(".weight") for name in names)
    ends = (name if len(name) <= _LONGEST_LABEL else f"…{name[-_LONGEST_LABEL:]}" for name in stems)
    axes[0].set_yticks(range(len(names)), map(plain, ends))
    axes[0].set_ylim(len(names) - 0.5, -0.5)
    return figure, axes


def _draw(axes: Axes, bars: Bars, scale: float) -> None:
    height = 0.8 / len(bars)
    for index, ((label, estimates), colour) in enumerate(zip(bars.items(), COLOURS, strict=False)):
        means, _, highs = scale * np.array(estimates).T
        places = np.arange(len(means)) - 0.4 + (index + 0.5) * height
        axes.barh(places, means, height, xerr=highs - means, color=colour, label=label)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.locator_params("x", nbins=5)
    axes.set_axisbelow(True)
    axes.grid(False, axis="y")
