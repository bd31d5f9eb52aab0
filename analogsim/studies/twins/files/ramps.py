"""Ramps in a series of readings, and their direction where the readings make it plain."""

from itertools import pairwise

import numpy as np
import pandas as pd

from analogsim.studies.twins.measurements import Values

Ramp = tuple[int, Values]
"""1 for up or -1 for down, and the readings."""

MOST_UNCLEAR = 0.2
"""The share of a file that may show no direction, as stuck cells do."""

_FEWEST = 5
_SIGMAS = 5.0


def _noise(values: Values) -> float:
    return float(np.std(np.diff(values)) / np.sqrt(2))


def trend(values: Values) -> int:
    """1 or -1 if it goes from one end of its range to the other, by more than noise; else 0."""
    values = values[np.isfinite(values)]
    if len(values) < _FEWEST:
        return 0
    # A cell may saturate within a few pulses, so short starts are tried too.
    end = values[-max(2, len(values) // 5) :]
    span = np.ptp(np.quantile(values, [0.02, 0.98]))
    for count in len(end), 2:
        rise = end.mean() - values[:count].mean()
        error = _noise(values) * np.sqrt(1 / count + 1 / len(end))
        if abs(rise) > max(_SIGMAS * error, span / 2):
            return int(np.sign(rise))
    return 0


def ramps_in(values: Values) -> list[Ramp] | None:
    """One ramp, or several that go up and down in turn. None where that is not plain."""
    turns = _turns(values)
    parts = [values[start : end + 1] for start, end in pairwise([0, *turns, len(values) - 1])]
    ramps = [(trend(part), part) for part in parts]
    return ramps if all(sign and _is_steady(sign * part) for sign, part in ramps) else None


def _is_steady(rising: Values) -> bool:
    """Smaller cycles within it would not count as turns, and must not pass for noise."""
    rising = rising[np.isfinite(rising)]
    retreat = (np.maximum.accumulate(rising) - rising).max()
    return bool(retreat < np.ptp(rising) / 5 + 2 * _SIGMAS * _noise(rising))


def _turns(values: Values) -> list[int]:
    """The peaks and troughs between swings across most of the range."""
    finite = values[np.isfinite(values)]
    if len(finite) < 2 * _FEWEST or not (span := np.ptp(finite)):
        return []
    # Enough readings are averaged to bring the noise down to a fiftieth of the range.
    if (width := int(min((50 * _noise(finite) / span) ** 2, len(finite) / 20))) > 2:
        smooth = pd.Series(values).rolling(width | 1, min_periods=1, center=True).mean()
        values = np.asarray(smooth, np.float64)
        finite = values[np.isfinite(values)]
        span = np.ptp(finite)
    sides = 1 * (values > finite.max() - span / 4) - (values < finite.min() + span / 4)
    outer = np.flatnonzero(sides)
    arrivals = outer[np.r_[True, np.diff(sides[outer]) != 0]] if len(outer) else outer
    turns = []
    for start, end in pairwise(arrivals[1:]):
        # The tilt puts a turn at the end of a plateau, not at the plateau's noisiest reading.
        tilt = np.arange(end - start) * span / (end - start) / 4
        turns.append(int(start + np.nanargmax(sides[start] * values[start:end] + tilt)))
    return turns


def unbroken(ramps: list[Ramp]) -> list[Ramp]:
    """Cut at each NaN and each jump back to the start, so that every step is one interval's."""
    pieces = []
    for sign, values in ramps:
        steps = sign * np.diff(values)
        is_step = np.isfinite(steps)
        is_back = steps < -0.7 * (np.fmax.reduce(values) - np.fmin.reduce(values))
        if is_back.any():
            is_step &= ~(is_back & (steps < -10 * np.median(np.abs(steps[is_step]))))
        parts = np.split(values, np.flatnonzero(~is_step) + 1)
        pieces += [(sign, part) for part in parts if len(part) > 1]
    return pieces
