"""Measured ramps beside simulated ones: whether they agree, and the report's sections."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from analogsim.studies.tables import Table
from analogsim.studies.twins.findings import Findings
from analogsim.studies.twins.fitting.pulse_model import Fit
from analogsim.studies.twins.fitting.pulse_noise import StepNoise
from analogsim.studies.twins.fitting.pulse_ramps import SIGNS, WAYS, Blocks, Ramps, scatter
from analogsim.studies.twins.measurements import Values

if TYPE_CHECKING:
    import pandas as pd

    from analogsim.studies.report import Section

# As weights, whose range is 2. A misfit must be this large, as well as beyond chance.
_CURVE_ERROR, _SPREAD_ERROR, _REVERSAL, _JUMP, _WANDER = 0.06, 0.1, 0.2, 0.4, 0.06
_BEYOND_CHANCE = 1.3  # times the worst of the simulated copies
_NO_EXCUSE = 2.5  # times a large misfit; inflated spreads would make any seem chance
_POINTS, _BINS = 32, 12


class Comparison(NamedTuple):
    """Of one direction. The first row is measured, and each of the rest is a simulated copy."""

    way: int
    pulses: Values
    weights: Values
    """(rows, ramps, pulses), NaN after a ramp's end."""

    @classmethod
    def of(cls, rows: Sequence[Blocks], way: int, middle: float, half: float) -> "Comparison":
        ramps = np.flatnonzero(rows[0].present[:, way])
        counts, times = rows[0].valid.sum(2)[:, way], rows[0].pulses[:, way]
        end = np.median(times[ramps, counts[ramps] - 1])
        pulses = np.linspace(np.median(times[ramps, 0]), end, min(_POINTS, int(counts.max())))
        levels = [
            [
                np.interp(
                    pulses, times[i, : counts[i]], row.levels[i, way, : counts[i]], right=np.nan
                )
                for i in ramps
            ]
            for row in rows
        ]
        return cls(way, pulses, (SIGNS[way] * np.array(levels) - middle) / half)

    @property
    def means(self) -> Values:
        return np.asarray(np.nanmean(self.weights, 1))

    @property
    def spreads(self) -> Values:
        return np.asarray(np.nanstd(self.weights, 1))

    @property
    def curve_error(self) -> float:
        return float(_distances(self.means)[0])

    def misfits(self) -> Findings:
        """Those beyond chance or very large: problems if large, and notes if smaller."""
        found, name, rising = Findings(), WAYS[self.way], SIGNS[self.way] * self.means
        falls = (np.maximum.accumulate(rising, 1) - rising).max(1)
        # Few ramps may stray by a step noise that they are too few to prove.
        curve_error = _CURVE_ERROR * (1 + 2 / np.sqrt(self.weights.shape[1]))
        misses, spreads = _distances(self.means), _distances(self.spreads)
        tests = {
            f"The response to {name} pulses reverses, by {falls[0] / 2:.0%} of the range.": (
                falls,
                _REVERSAL,
            ),
            f"The mean {name} ramp is missed by {misses[0] / 2:.0%} of the range.": (
                misses,
                curve_error,
            ),
            self._spread_missed(): (spreads, _SPREAD_ERROR),
        }
        for sentence, (sizes, large) in tests.items():
            chance = min(_BEYOND_CHANCE * sizes[1:].max(), _NO_EXCUSE * large)
            if sizes[0] > max(0.4 * large, chance):
                (found.problems if sizes[0] > large else found.notes).append(sentence)
        return found

    def _spread_missed(self) -> str:
        measured, modelled = self.spreads[0], self.spreads[1:].mean(0)
        worst = np.abs(modelled - measured).argmax()
        ratio = modelled[worst] / max(measured[worst], 1e-9)
        return (
            f"Modelled {WAYS[self.way]} ramps spread {ratio:.2g} times as widely as the measured "
            f"ones after {self.pulses[worst]:,.0f} pulses: by "
            f"{modelled[worst] / 2:.1%} of the range, against {measured[worst] / 2:.1%}."
        )


def _distances(curves: Values) -> Values:
    """Root mean square, from the simulated copies' mean."""
    return np.asarray(np.sqrt(np.square(curves - curves[1:].mean(0)).mean(1)))


def step_problems(fit: Fit, ramps: Ramps, noise: StepNoise) -> list[str]:
    """What single readings show and blocks of them hide."""
    problems = []
    for way, name in enumerate(WAYS):
        own = [pair[way] for pair in ramps.cells if pair[way].readings.size]
        jump = np.median([np.diff(ramp.readings).max() for ramp in own])
        noisy = 8 * np.median([scatter(ramp.readings) for ramp in own])
        # A table can take any one jump for a large step, so it is no excuse.
        largest = fit.steps[way, 0] * (1 + fit.response.is_soft) * (fit.response.points == 1)
        expected = min(2 * largest * np.median([ramp.pulses for ramp in own]), 1.2)
        # A cell that was written past its own bound returns to it at the first pulse.
        if jump > max(_JUMP, expected) + noisy + 2 * np.sqrt(fit.spreads[2]):
            problems.append(
                f"The cells switch abruptly: a typical {name} ramp jumps by {jump / 2:.0%} of the "
                "range between two readings."
            )
    modelled = noise.accumulating + 2 * noise.reading[0]
    readings = np.median([len(ramp.readings) for pair in ramps.cells for ramp in pair])
    if modelled > 1.5**2 * noise.measured and noise.accumulating * readings > _WANDER**2:
        problems.append(
            "The ramps wander from every response in a way that independent steps do not: the step "
            f"noise that would explain it is {np.sqrt(modelled / noise.measured):.2g} times what "
            "successive readings show."
        )
    return problems


def sections(
    comparisons: Sequence[Comparison], scores: Table, held_out: str
) -> list[Callable[[], "Section"]]:
    return [
        partial(_curves, comparisons),
        partial(_steps, comparisons),
        partial(_scores, scores, held_out),
    ]


def _curves(comparisons: Sequence[Comparison]) -> "Section":
    from analogsim.studies.panels import Panel, plot_panels
    from analogsim.studies.report import Section

    curves, spreads, residuals = [], [], []
    for each in comparisons:
        name, x, means = WAYS[each.way].capitalize(), each.pulses, each.means
        curves.append(Panel(f"{name}: mean ramp", "Pulses", "Weight", _beside(x, means)))
        if each.weights.shape[1] > 1:
            both = _beside(x, each.spreads)
            spreads.append(Panel(f"{name}: spread of ramps", "Pulses", "Standard deviation", both))
        both = _beside(x, means - means[1:].mean(0))
        residuals.append(Panel(f"{name}: residuals", "Pulses", "Less the modelled mean", both))
    errors = " and ".join(f"{each.curve_error / 2:.1%} {WAYS[each.way]}" for each in comparisons)
    text = (
        "The modelled curves come from simulating the profile's pulse keys through the same "
        "ramps, with the scatter that blocks of readings showed. "
        "Bars reach two standard deviations of such repeats each way. The mean ramps' "
        f"root-mean-square errors, as shares of the range, are {errors}."
    )
    return Section("Pulse ramps", [text], plot_panels(curves + spreads + residuals))


def _steps(comparisons: Sequence[Comparison]) -> "Section":
    from analogsim.studies.panels import Panel, plot_panels
    from analogsim.studies.report import Section

    panels = []
    for each in comparisons:
        steps = np.diff(each.weights) / np.diff(each.pulses)
        states = (each.weights[..., 1:] + each.weights[..., :-1]) / 2
        places = np.floor((states + 1) / 2 * _BINS)
        inside = (places[..., None] == np.arange(_BINS)) & np.isfinite(steps)[..., None]
        counts = inside.sum((1, 2))
        shown = (counts[0] > 0) & counts[1:].any(0)
        sums = np.einsum("rcp,rcpb->rb", np.nan_to_num(steps), inside)
        means = (sums / np.where(counts, counts, np.nan))[:, shown]
        both = _beside((2 * np.flatnonzero(shown) + 1) / _BINS - 1, means)
        panels.append(Panel(f"{WAYS[each.way].capitalize()} pulses", "Weight", "Mean step", both))
    text = "Measured and simulated ramps are treated alike, so noise and bounds bend both alike."
    figure = plot_panels(panels)
    for axes in figure.axes:
        axes.locator_params("x", nbins=5)  # signed labels are wide
    return Section("Steps against state", [text], figure)


def _scores(scores: Table, held_out: str) -> "Section":
    from analogsim.studies.report import Section

    text = f"The loss is minus the log likelihood of held-out {held_out}, on average."
    return Section("Pulse responses that were tried", [text], table=scores)


def _beside(x: Values, rows: Values) -> dict[str, "pd.DataFrame"]:
    import pandas as pd

    mean, reach = np.nanmean(rows[1:], 0), 2 * np.nanstd(rows[1:], 0)
    return {
        "measured": pd.DataFrame({"x": x, "mean": rows[0]}),
        "modelled": pd.DataFrame({"x": x, "mean": mean, "low": mean - reach, "high": mean + reach}),
    }
