"""Ramps in a series of readings, and their direction where the readings make it plain."""

from functools import cache
from itertools import pairwise

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from analogsim.studies.twins.measurements import Values

type Ramp = tuple[int, Values]
"""1 for up or -1 for down, and the readings."""

MOST_UNCLEAR = 0.2
"""The share of a file that may show no direction, as stuck cells do."""

_FEWEST = 5
_SIGMAS = 5.0
_WILD_BENDS, _WILD_SHARE = 2.5, 0.02  # the first is about 10 sigma; the second is of the range
_CORNER_POINTS = 64
_WALKS = 0.0, 0.1, 1.0, 10.0  # a step's variance, for a reading's of 1
_PLAUSIBLE = 4.0  # twice the logarithm of the odds against a turn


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


def tamed(values: Values) -> tuple[Values, NDArray[np.intp]]:
    """With each wild single reading replaced by its neighbours' mean; and where those were.

    A gap would part a ramp from its cell. The first reading is never wild: cells may jump at once.
    """
    around = np.pad(values, 2, "reflect") if len(values) >= 2 * _FEWEST else np.empty(0)
    bends = np.abs(np.diff(around, 2))
    if not np.isfinite(bends).any():
        return values, np.empty(0, np.intp)
    steps = np.diff(around)
    earlier, into, out, later = (steps[start:][: len(values)] for start in range(4))
    low, high = np.nanquantile(values, [0.02, 0.98])
    least = max(_WILD_BENDS * np.nanquantile(bends, 0.9), _WILD_SHARE * (high - low))
    # A turn is a peak too, but with steps as large beside it.
    sizes = np.minimum(abs(into), abs(out)) - 2 * np.minimum(abs(earlier), abs(later))
    is_wild = (np.sign(into) != np.sign(out)) & (sizes > least)
    is_wild[0] = False
    return np.where(is_wild, values + (out - into) / 2, values), np.flatnonzero(is_wild)


def ramps_in(values: Values) -> list[Ramp] | None:
    """One ramp, or several that go up and down in turn. None where that is not plain."""
    turns = [(0, 0), *_turns(values), (len(values) - 1, 0)]
    parts = [values[start : end + 1] for (_, start), (end, _) in pairwise(turns)]
    ramps = [(trend(part), part) for part in parts]
    return ramps if all(sign and _is_steady(sign * part) for sign, part in ramps) else None


def _is_steady(rising: Values) -> bool:
    """Smaller cycles within it would not count as turns, and must not pass for noise."""
    rising = rising[np.isfinite(rising)]
    retreat = (np.maximum.accumulate(rising) - rising).max()
    return bool(retreat < np.ptp(rising) / 5 + 2 * _SIGMAS * _noise(rising))


def _turns(readings: Values) -> list[tuple[int, int]]:
    """Between swings across most of the range: the first and last reading that each may be."""
    values, finite = readings, readings[np.isfinite(readings)]
    if len(finite) < 2 * _FEWEST or not (span := np.ptp(finite)):
        return []
    # Enough readings are averaged to bring the noise down to a fiftieth of the range.
    noise = np.std(np.diff(finite, 2)) / np.sqrt(6)  # to which steep ramps add little
    if (width := int(min((50 * noise / span) ** 2, len(finite) / 20))) > 2:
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
        rough = int(start + np.nanargmax(sides[start] * values[start:end] + tilt))
        gone = outer[np.searchsorted(outer, end) - 1] + 1
        reach = max(gone - rough, _FEWEST)
        window = np.arange(max(rough - reach, 0), min(rough + reach + 1, end + 1))
        window = window[np.isfinite(readings[window])]
        first, last = window[_corner(readings[window] / span)] if len(window) > 8 else [rough] * 2
        turns.append((int(first), int(last)))
    return turns


def _corner(values: Values) -> list[int]:
    """The first and last place at which two lines or parabolas may meet, to give these readings."""
    every = -(-len(values) // _CORNER_POINTS)
    means = values[: len(values) // every * every].reshape(-1, every).mean(1)
    whiteners, bases, log_dets = _parabolas(len(means))
    white = whiteners @ (means - means.mean())
    explained = np.square(white[:, None, None] @ bases)[:, :, 0].cumsum(2)[..., [2, 4]]
    left = np.maximum(np.square(white).sum(1)[:, None, None] - explained, 1e-12)
    charges = log_dets[:, None, None] + [0, 2 * np.log(len(means))]  # lines, and parabolas
    deviances = ((len(means) - 5) * np.log(left) + charges).min((0, 2))
    first, last = 2 + np.flatnonzero(deviances < deviances.min() + _PLAUSIBLE)[[0, -1]]
    if every > 1 and last - first < 2:  # so sharp that a closer look will tell more
        start = max(first - 4, 0) * every
        return [start + place for place in _corner(values[start : (last + 5) * every])]
    return [first * every, (last + 1) * every - 1]


@cache
def _parabolas(count: int) -> tuple[Values, Values, Values]:
    """For each mix of noise that stays and noise that does not, and each corner."""
    places = np.arange(count)
    walked = np.minimum.outer(places, places) + 1
    roots = np.linalg.cholesky(np.eye(count) + np.multiply.outer(_WALKS, walked))
    whiteners, since = np.linalg.inv(roots), places - places[2:-2, None]
    before, after = np.minimum(since, 0), np.maximum(since, 0)
    curves = np.stack([since**0, before, after, before**2, after**2], -1)
    return whiteners, np.linalg.qr(whiteners[:, None] @ curves)[0], 2 * np.linalg.slogdet(roots)[1]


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
