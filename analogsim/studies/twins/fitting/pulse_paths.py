"""Where a cell without noise is after any number of pulses, in closed form.

The simulator gives no derivatives, and takes a table's pulses one by one. What these forms leave
out, such as noise that is reflected at a bound, is measured on it afterwards and taken off.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from analogsim.studies.twins.measurements import Values


class Response(NamedTuple):
    points: int = 1
    """In each direction's table, or 1 for a response that has a name."""
    is_soft: bool = False

    @property
    def name(self) -> str:
        if self.points > 1:
            return f"table of {self.points} points"
        return "soft-bounds" if self.is_soft else "constant"


def path(
    response: Response,
    steps: Values,
    starts: Values,
    ahead: Values,
    behind: Values,
    pulses: Values,
) -> tuple[Values, Values]:
    """Levels before the bound ahead clips them, and the logarithm of the step at each.

    `steps` is (up and down, points), in the order of travel. The rest are (cells, up and down, 1 or
    more); `ahead` and `behind` are the bounds' sizes, and `pulses` are scaled by the cell's gain.
    """
    if response.is_soft:
        fading = pulses * np.log1p(-np.minimum(steps / ahead, 0.999))
        return ahead - (ahead - starts) * np.exp(fading), fading + np.log(steps)
    if response.points == 1:
        return starts + steps * pulses, np.log(steps) + np.zeros_like(pulses)
    levels, sizes = np.empty((2, *pulses.shape))
    for way in range(2):
        table, front, back = _Table(steps[way]), ahead[:, way], behind[:, way]
        # Each half of the table is stretched to the cell's own bound, and takes longer with it.
        stretch = np.where(starts[:, way] > 0, front, back)
        elapsed = table.time_to(starts[:, way] / stretch) * stretch + pulses[:, way]
        stretch = np.where(elapsed > 0, front, back)
        shares, sizes[:, way] = table.after(elapsed / stretch)
        levels[:, way] = shares * stretch
    return levels, sizes


def steps_at(response: Response, steps: Values, bounds: Values, levels: Values) -> Values:
    """Of a typical cell. `bounds` is the top and the bottom; `levels` has a row each way."""
    if response.is_soft:
        return np.asarray(steps * (1 - levels / bounds[:, None]))
    shares = levels / np.where(levels > 0, bounds[:, None], bounds[::-1, None])
    places = np.linspace(-1, 1, response.points)
    return np.array([np.interp(shares[way], places, steps[way]) for way in range(2)])


class _Table:
    """Between two points the step is linear in the level, so the level is exponential in time."""

    def __init__(self, steps: Values) -> None:
        places = np.linspace(-1, 1, len(steps))
        # A flat piece at each end carries a path on past the bounds.
        self._places, self._steps = np.append(-1, places), np.append(steps[0], steps)
        slopes = np.concatenate([[0], np.diff(steps) / np.diff(places), [0]])
        self._slopes = np.where(slopes == 0, 1e-30, slopes)
        spans = self._span(np.arange(1, len(steps)), np.diff(places))
        self._times = np.concatenate([[0, 0], np.cumsum(spans)])
        self._times -= self.time_to(np.zeros(1))

    def time_to(self, shares: Values) -> Values:
        """From a level of 0."""
        piece = np.searchsorted(self._places[1:], shares)
        return np.asarray(self._times[piece] + self._span(piece, shares - self._places[piece]))

    def after(self, times: Values) -> tuple[Values, Values]:
        piece = np.searchsorted(self._times[1:], times)
        slopes, steps = self._slopes[piece], self._steps[piece]
        growth = slopes * (times - self._times[piece])
        return self._places[piece] + steps * np.expm1(growth) / slopes, np.log(steps) + growth

    def _span(self, piece: NDArray[np.int64], distance: Values) -> Values:
        slopes = self._slopes[piece]
        return np.asarray(np.log1p(slopes * distance / self._steps[piece]) / slopes)
