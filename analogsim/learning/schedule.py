"""What is decided between epochs: which rows come next, how much noise, and when to stop.

Everything here has a member axis. A lone network is an ensemble of one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from analogsim.checks import Floats
from analogsim.kernels.orders import permutations
from analogsim.kernels.streams import Source
from analogsim.learning.noise import WeightNoise
from analogsim.learning.settings import Settings

type Members = NDArray[np.int64]
type Flags = NDArray[np.bool_]

_LEAST_ANNEALED = 0.01
_ANNEALING_STEP = 0.1  # the share of the way to its goal that the noise moves in an epoch
_ROWS_CHECKED_AT_A_TIME = 2**22


class Schedule:
    def __init__(
        self,
        settings: Settings,
        noises: Sequence[WeightNoise | None],
        seeds: Sequence[int],
        rows: int,
    ) -> None:
        self._settings, self._rows, count = settings, rows, len(noises)
        self.seeds = np.array(seeds, np.int64)
        self._peaks = np.array([noise.amplitude if noise else 0 for noise in noises])
        self._anneals = np.array([bool(noise and noise.anneal) for noise in noises])
        first = rows if isinstance(settings.working_set, str) else min(rows, settings.working_set)
        self.amplitudes = self._peaks.astype(np.float32)
        self.steps = np.zeros(count, np.int64)
        self.converged = np.zeros(count, np.bool_)
        self.sizes = np.full(count, first, np.int64)
        """Of the working sets."""
        self._working_rows = np.tile(np.arange(rows * (first < rows), dtype=np.int32), (count, 1))
        """In order, and then numbers of no meaning. Empty if every row is always used."""

    @property
    def state(self) -> dict[str, NDArray[Any]]:
        """All that changes. Assign into the arrays to go back to an earlier epoch."""
        return {
            "amplitudes": self.amplitudes,
            "steps": self.steps,
            "converged": self.converged,
            "working_sizes": self.sizes,
            "working_rows": self._working_rows,
        }

    def orders(self, members: Members, ages: NDArray[np.int64]) -> NDArray[np.int64]:
        """Each member's rows for its epoch `ages`, of which the first `sizes` count."""
        sizes = self.sizes[members]
        if self._settings.shuffle:
            places = permutations(sizes, self.seeds[members], Source.SHUFFLE, ages)
            chosen = self._working_rows[members[:, None], places] if self._grows else places
        elif self._grows:
            chosen = self._working_rows[members, : sizes.max()]
        else:
            chosen = np.tile(np.arange(self._rows), (len(members), 1))
        return np.ascontiguousarray(chosen, np.int64)

    def end_epoch(
        self,
        members: Members,
        worst_errors: Floats,
        learnt: Flags,
        wrong_rows: Callable[[Members], Flags],
    ) -> None:
        """`worst_errors` were seen under noise. The rest is judged on clean weights.

        `learnt` is for the working sets, and `wrong_rows` gives (members, all rows).
        """
        self.steps[members] += -(-self.sizes[members] // self._settings.batch_size)
        if (anneals := self._anneals[members]).any():
            self._anneal(members[anneals], worst_errors[anneals])
            learnt = learnt & ~(anneals & (worst_errors >= self._settings.tolerance))
        if not learnt.any():
            return
        finished = members[learnt]
        has_all = self.sizes[finished] == self._rows
        self.converged[finished[has_all]] = True
        growing, step = finished[~has_all], 1 + _ROWS_CHECKED_AT_A_TIME // self._rows
        for first in range(0, len(growing), step):
            part = growing[first : first + step]
            for member, wrong in zip(part, wrong_rows(part), strict=True):
                self._grow(member, wrong)

    @property
    def _grows(self) -> bool:
        return bool(self._working_rows.size)

    def _anneal(self, members: Members, worst_errors: Floats) -> None:
        """Towards the full amplitude at an error of 1, and 1% at the tolerance."""
        peaks, tolerance = self._peaks[members], self._settings.tolerance
        least = np.minimum(peaks, _LEAST_ANNEALED)
        goals = least + (peaks - least) * np.interp(worst_errors, [tolerance, 1], [0, 1])
        self.amplitudes[members] += _ANNEALING_STEP * (goals - self.amplitudes[members])

    def _grow(self, member: int, wrong: Flags) -> None:
        self.converged[member] = not wrong.any()
        working = self._working_rows[member, : self.sizes[member]]
        wrong[working] = False  # a noisy chip can fail a row that it has just passed
        grown = np.sort(np.append(working, np.flatnonzero(wrong)[: self._settings.growth]))
        self._working_rows[member, : grown.size], self.sizes[member] = grown, grown.size
