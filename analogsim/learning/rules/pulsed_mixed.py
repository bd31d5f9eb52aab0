"""Mixed-precision training (Nandakumar et al., 2020)."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from analogsim.checks import Floats
from analogsim.chips.array import Array
from analogsim.errors import NotFiniteError
from analogsim.kernels.learning import descend
from analogsim.kernels.matmul import matmul
from analogsim.kernels.trains import whole_steps
from analogsim.learning.learner import Learner, Setup, State
from analogsim.learning.rules.pulsed import Factors, Moment, PulsedLearner, PulsedRule


@dataclass(frozen=True, kw_only=True)
class MixedPrecision(PulsedRule):
    """The host adds up an optimiser's updates, and gives a pulse for each whole step of them."""

    name: ClassVar[str] = "mixed-precision"

    def learner(self, setup: Setup) -> Learner:
        return _Accumulation(setup, self)


def pay(array: Array, owed: Floats, step: float) -> None:
    """Take the whole steps out of the weights `owed`, of (inputs, outputs), as pulses."""
    rows, counts = np.empty(len(owed), np.int64), np.empty_like(owed[:, None], np.int16)
    listed = whole_steps(owed, np.float32(step * array.holding.weight_range), rows, counts)
    array.holding.pulse(rows[:listed], counts[:listed])


class _Accumulation(PulsedLearner):
    def __init__(self, setup: Setup, rule: MixedPrecision) -> None:
        super().__init__(setup, rule)
        self._update = self.start_optimizer()
        self._owed = [np.zeros_like(layer) for layer in setup.net.layers]

    def update(self, index: int, factors: Factors, at: Moment) -> None:
        (x, d), owed, removed = factors, self._owed[index], self.setup.net.removed
        gradient = matmul(x, d / np.float32(at.samples), transpose_left=True)
        if removed is not None:
            gradient[removed[index]] = 0
        descend(owed.ravel(), gradient.ravel(), self.averages[index], self._update, at.number)
        pay(self.placement.arrays[index], owed, self.pulse_step)

    def end_epoch(self) -> None:
        if not all(np.isfinite(owed).all() for owed in self._owed):
            raise NotFiniteError
        super().end_epoch()

    def state(self) -> State:
        return {f"owed.{index}": owed for index, owed in enumerate(self._owed)}
