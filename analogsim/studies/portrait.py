"""A picture of a profile, measured on chips made to it: weights, pulses and a transfer curve."""

import math
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from analogsim.chips.address import connect
from analogsim.chips.array import Array
from analogsim.chips.chip import Chip
from analogsim.chips.profiles import load_profile
from analogsim.chips.ranging import is_unsigned
from analogsim.chips.simulator.temperature import ageing_pace
from analogsim.durations import UNITS_S
from analogsim.learning.activations import ACTIVATIONS
from analogsim.studies.plots import COLOURS, MARKERS, plain, save, tidied
from device_profiles import Profile
from device_profiles.synapses import MAX_AGE_S
from firmware_bridge.device import Feature
from firmware_bridge.messages import PULSE_COUNTS

type Values = NDArray[np.float64]

_CELLS, _MOST_CHIPS, _BINS, _SIDE = 200_000, 200, 20, 64
_LINES, _POINTS, _MOST_ROWS = 6, 120, 4096
_EXACT = 1e-6  # a smaller error is float32's


def plot_profile(source: str | Path | Profile, path: str | Path | None = None) -> Figure:
    """Whichever panels the profile has something to show in. `path` ends in .png, .svg or .pdf."""
    profile = load_profile(source)
    panels: list[Callable[[Axes], None]] = []
    with connect(profile) as chip:
        readable = Feature.READ in chip.spec.features
    if readable:
        ages_s = _ages_s(profile)
        weights, means, spreads = _weight_errors(profile, ages_s)
        draw = partial(_draw_errors, weights, [_age_text(age_s) for age_s in ages_s])
        if spreads.max() > _EXACT:
            panels.append(partial(draw, spreads, 0, "Spread of the error"))
        if len(ages_s) > 1:
            least = spreads.max() / 2  # so that sampling error is not blown up to look like a shift
            panels.append(partial(draw, means, least, "Mean error, uncompensated"))
        if profile.pulse.step:
            panels.append(partial(_draw_pulses, profile, profile.pulse.step))
    panels.append(partial(_draw_transfer, profile))
    figure = Figure(figsize=(0.6 + 2.9 * len(panels), 2.9), layout="constrained")
    figure.suptitle(f"Simulated {plain(profile.name)}", fontsize="medium", fontweight="bold")
    for number, panel in enumerate(panels, 1):
        panel(tidied(figure.add_subplot(1, len(panels), number)))
    if path is not None:
        save(figure, path)
    return figure


def _ages_s(profile: Profile) -> list[float]:
    """Zero, and up to three more that the profile holds for."""
    keys, pace = profile.ageing, ageing_pace(profile)
    if not keys.given() or keys.refresh_s:
        return [0.0]
    limits_s = [limit / pace for limit in (keys.limit_s, keys.leak_s) if limit]
    oldest = min([*limits_s, MAX_AGE_S if limits_s else UNITS_S["y"]])
    earlier = [unit for unit in UNITS_S.values() if unit < 0.9 * oldest]
    return [0.0, *earlier[-2:], oldest]


def _age_text(age_s: float) -> str:
    unit = max((u for u in UNITS_S if UNITS_S[u] <= age_s), key=UNITS_S.__getitem__, default="s")
    rounded = float(f"{age_s / UNITS_S[unit]:.2g}")
    return f"{rounded:g} {unit}" if age_s else "new"


def _raw(chip: Chip, shares: Values) -> Array:
    full_scale = chip.spec.neuron_gain
    return chip.program(shares * full_scale, weight_range=full_scale, input_range=1)


def _weight_errors(profile: Profile, ages_s: list[float]) -> tuple[Values, Values, Values]:
    """Weights, and the error's mean and spread around each at each age, as shares of full scale."""
    shape = min(profile.array.outputs or _SIDE, _SIDE), min(profile.array.inputs or _SIDE, _SIDE)
    chips = min(_CELLS // math.prod(shape), _MOST_CHIPS)
    lowest = 0 if profile.weights.coding == "unsigned" else -1
    targets = np.random.default_rng(0).uniform(lowest, 1, (chips, *shape))
    errors = np.empty((len(ages_s), *targets.shape))
    for seed, shares in enumerate(targets):
        with connect(profile, seed) as chip:
            array = _raw(chip, shares)
            for at_age, seconds in zip(errors, np.diff(ages_s, prepend=0), strict=True):
                chip.wait(seconds)
                at_age[seed] = array.read() / chip.spec.neuron_gain - shares
    weights, means, spreads = [], [], []
    for cells in np.array_split(targets.ravel().argsort(), _BINS):
        near, own = targets.ravel()[cells], errors.reshape(len(ages_s), -1)[:, cells]
        weights.append(near.mean())
        means.append(own.mean(1))
        slopes = np.polyfit(near, own.T, 1)[0]  # a mean that changes across the bin is not spread
        spreads.append((own - np.outer(slopes, near)).std(1))
    return np.array(weights), np.transpose(means), np.transpose(spreads)


def _draw_errors(
    weights: Values, ages: list[str], errors: Values, least: float, title: str, axes: Axes
) -> None:
    for age, curve, colour, marker in zip(ages, errors, COLOURS, MARKERS, strict=False):
        axes.plot(weights, 100 * curve, color=colour, marker=marker, markersize=3, label=age)
    axes.update_datalim([(0, -100 * least), (0, 100 * least)])
    axes.autoscale_view()
    if len(ages) > 1 and axes is axes.figure.axes[0]:
        low, high = axes.get_ylim()
        axes.set_ylim(low, high + 0.3 * (high - low))
        axes.legend(frameon=False, fontsize="small", ncols=2, loc="upper center")
    _label(axes, title, "Weight", "% of full scale")


def _draw_pulses(profile: Profile, step: float, axes: Axes) -> None:
    burst = min(max(1, round(0.05 / step)), PULSE_COUNTS.high)
    bursts = min(math.ceil(2 / step / burst), 200)
    signs = np.repeat([1, -1, -1, 1, 1], bursts)
    with connect(profile) as chip:
        array = _raw(chip, np.zeros((min(_LINES, profile.array.outputs or _LINES), 1)))
        weights = [array.read()]
        for sign in signs:
            array.pulse(np.full(array.shape, sign * burst))
            weights.append(array.read())
    for cell, colour in zip(np.hstack(weights) / profile.neurons.gain, cycle(COLOURS)):
        axes.plot(burst * np.arange(cell.size), cell, color=colour, linewidth=1)
    _label(axes, f"{array.shape[0]} cells: up, down, up", "Pulses", "Weight")


def _draw_transfer(profile: Profile, axes: Axes) -> None:
    with connect(profile) as chip:
        spec, (sums, outputs) = chip.spec, _transfer(chip)
    for output, colour in zip(outputs.T, cycle(COLOURS)):
        axes.plot(sums, output, color=colour, linewidth=1)
    exact = ACTIVATIONS[spec.neuron or "linear"].value(sums)
    axes.plot(sums, exact, "k--", linewidth=1, label=spec.neuron or "exact")
    axes.legend(frameon=False, fontsize="small", loc="upper left")
    title = f"{outputs.shape[1]} {'neurons' if spec.neuron else 'outputs'}, full-scale weights"
    _label(axes, title, "Exact sum", "Output")


def _transfer(chip: Chip) -> tuple[Values, Values]:
    """Sums that run a little past saturation, and a few outputs' answers."""
    spec, signs = chip.spec, [1] if is_unsigned(chip.spec.weights) else [-1, 1]
    if spec.neuron:
        reach = (3 if spec.neuron == "tanh" else 6) / spec.neuron_gain
    else:
        reach = 1.25 * spec.output_limit if spec.output_limit else 4
    rows = min(math.ceil(reach), spec.tile_inputs or _MOST_ROWS, _MOST_ROWS)
    x = np.linspace(0, min(1, reach / rows), _POINTS)[:, None].repeat(rows, 1)
    if spec.inputs:  # whole codes, which the rows step through in turn
        codes = np.floor(x * spec.inputs.high + (np.arange(rows) + 0.5) / rows)
        x = codes / spec.inputs.full_scale
    sums, outputs = [], []
    for sign in signs:
        array = _raw(chip, np.full((min(_LINES, spec.tile_outputs or _LINES), rows), float(sign)))
        answers = chip.chain([array], x) if Feature.CHAINED in spec.features else array(x)
        sums.append(sign * spec.neuron_gain * x.sum(1)[::sign])
        outputs.append(answers[::sign])
        array.release()  # the other sign takes the same tile
    return np.concatenate(sums), np.concatenate(outputs)


def _label(axes: Axes, title: str, x_label: str, y_label: str) -> None:
    axes.set_title(title, fontsize="medium")
    axes.set(xlabel=x_label, ylabel=y_label)
