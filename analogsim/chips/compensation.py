"""One gain for each array, to undo the drift that its cells share.

It uses products alone, so a board can do it. Random vectors go through the array twice before any
time passes, and once after each wait. Each later answer is projected onto the first, which leaves
out their independent noise, and the gain is the ratio of two projections.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from analogsim.checks import Floats
from analogsim.kernels.streams import Source, draw

_OUTPUTS_MEASURED = 4096
_FEWEST_PROBES, _MOST_PROBES = 32, 512
_MOST_GAIN = 100  # cells that have lost more than this give mostly noise
_STANDARD_ERRORS = 3

Measure = Callable[[Floats], NDArray[np.floating]]


class Baseline:
    def __init__(
        self, measure: Measure, shape: tuple[int, int], density: float, gain: float
    ) -> None:
        """Probes drive a share `density` of the inputs. `gain` undoes the drift before now."""
        inputs, outputs = shape
        count = min(max(_OUTPUTS_MEASURED // outputs, _FEWEST_PROBES), _MOST_PROBES)
        self._probe_shape, self._density, self._gain = (count, inputs), density, gain
        probes = self._probes()
        self._first = measure(probes)
        self._projections = self._project(measure(probes))

    def gain(self, measure: Measure) -> float:
        """As it was, unless the change stands out from the noise."""
        before, now = self._projections, self._project(measure(self._probes()))
        if before.mean() <= _doubt(before):
            return self._gain
        share_left = float(now.mean() / before.mean())
        doubt = _doubt(now - share_left * before) / float(before.mean())
        if abs(1 - share_left) <= doubt:
            return self._gain
        return min(self._gain / max(share_left, doubt, 1 / _MOST_GAIN), _MOST_GAIN)

    def _probes(self) -> Floats:
        """Drawn again at each use, as they may outweigh a narrow matrix many times."""
        probes = draw(self._probe_shape, 0, Source.PROBES, 0, normal=False)
        # NumPy's `sign` and `copysign` take several times as long.
        return np.asarray(probes / np.abs(probes) * (np.abs(probes) <= self._density))

    def _project(self, answers: NDArray[np.floating]) -> NDArray[np.float64]:
        first = self._first.astype(np.float64)
        first -= first.mean(0)  # offsets do not drift
        return np.asarray((first * answers).sum(1))


def _doubt(values: NDArray[np.float64]) -> float:
    """Of their mean."""
    return _STANDARD_ERRORS * float(values.std()) / math.sqrt(values.size)
