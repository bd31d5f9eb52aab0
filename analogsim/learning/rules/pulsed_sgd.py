"""Gradient descent by stochastic pulse trains (Gokmen and Vlasov, 2016)."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from analogsim import checks
from analogsim.chips.array import Array
from analogsim.errors import AnalogsimError
from analogsim.kernels.trains import MAX_TRAIN_LENGTH, coincidences
from analogsim.learning.learner import Learner, Setup
from analogsim.learning.network import Network
from analogsim.learning.noise import WeightNoise
from analogsim.learning.optimizers import FULL_BATCH, SGD, Optimizer
from analogsim.learning.recurrent import SecondOrderRNN
from analogsim.learning.rules.pulsed import Factors, Moment, PulsedLearner, PulsedRule

if TYPE_CHECKING:
    from analogsim.learning.settings import Settings

_MOST_TRAVEL = 0.5  # of full scale, in one round: beyond it, the order of the pulses would matter
_DRAWS_A_ROW = 2**32
_SHORT_SHARE = 0.1  # of a layer's trains, that calls for a warning
_MOMENTUM_GAIN, _MOST_USUAL_RATE = 10, 0.2
_SIGMOID_GAIN, _UNIT_SLOPE_GAIN = 5, 0.15


@dataclass(frozen=True, kw_only=True)
class TrainsRule(PulsedRule):
    train_length: int = 31
    """The most pulses that one sample can give a cell."""

    def __post_init__(self) -> None:
        super().__post_init__()
        length = checks.whole_number("train_length", self.train_length, 1, MAX_TRAIN_LENGTH)
        object.__setattr__(self, "train_length", length)

    def default_optimizer(self, net: Network, loss: str, name: str | None) -> Optimizer:
        if name in (None, SGD.name):
            return SGD(momentum=0)
        return super().default_optimizer(net, loss, name)

    def check_settings(self, net: Network, settings: "Settings", noise: WeightNoise | None) -> None:
        super().check_settings(net, settings, noise)
        if not isinstance(optimizer := settings.optimizer, SGD) or optimizer.momentum:
            raise AnalogsimError(
                f"{self.name} never has the gradient on the host, so it cannot use {optimizer}; "
                "use SGD with momentum=0, or the mixed-precision rule"
            )


@dataclass(frozen=True, kw_only=True)
class PulsedSGD(TrainsRule):
    """Rows and columns fire at random, and their coincidences pulse the weights."""

    name: ClassVar[str] = "pulsed-sgd"

    def learner(self, setup: Setup) -> Learner:
        return _PulsedDescent(setup, self)


class Trains:
    """Gives one layer's trains to an array."""

    def __init__(self, shape: tuple[int, ...], length: int, step: float, seed: int, layer: int):
        self._limits, self._stream = (length, _MOST_TRAVEL / step), (seed, layer)
        self._step = step
        self._rows = np.empty(shape[0], np.int64)
        self._counts = np.empty((shape[0], 2, shape[1]), np.int16)
        self.given = self.too_short = 0

    def give(self, array: Array, factors: Factors, gain: float, at: Moment) -> None:
        """On average, `gain` pulses for each unit of the gradient."""
        x, d = factors
        draws = *self._stream, at.lane, at.place * _DRAWS_A_ROW
        done, up_round = 0, at.number % 2
        while done < len(x):
            done, listed, too_short = coincidences(
                x, d, done, (gain, *self._limits), draws, up_round, self._rows, self._counts
            )
            array.holding.pulse(self._rows[:listed], self._counts[:listed])
            self.too_short += too_short
            up_round = 1 - up_round  # whichever comes last has the larger say
        self.given += len(x)

    def descend(self, array: Array, factors: Factors, rate: float, at: Moment) -> None:
        """On average, a step of SGD on the mean over the samples."""
        gain = rate / (at.samples * self._step * array.holding.weight_range)
        self.give(array, factors, gain, at)


def warn_of_short_trains(layers: Iterable[Trains], rate: float, stacklevel: int) -> bool:
    """Returns whether it warned."""
    share = max(trains.too_short / (trains.given or 1) for trains in layers)
    if share > _SHORT_SHARE:
        warnings.warn(
            f"{share:.0%} of a layer's pulse trains were too short for their updates; lower "
            f"the learning rate from {rate:g}, or raise train_length",
            stacklevel=stacklevel + 1,
        )
    return share > _SHORT_SHARE


class _PulsedDescent(PulsedLearner):
    def __init__(self, setup: Setup, rule: PulsedSGD) -> None:
        super().__init__(setup, rule)
        self._trains = [
            Trains(shape, rule.train_length, self.pulse_step, setup.seed, index)
            for index, shape in enumerate(setup.net.shapes)
        ]
        self._rate = setup.settings.optimizer.learning_rate or _usual_rate(setup)

    def update(self, index: int, factors: Factors, at: Moment) -> None:
        self._trains[index].descend(self.placement.arrays[index], factors, self._rate, at)

    def finish(self) -> None:
        super().finish()
        warn_of_short_trains(self._trains, self._rate, stacklevel=4)


def _usual_rate(setup: Setup) -> float:
    """Larger than backprop's, to make up for its momentum, unless the batch is small."""
    net, settings = setup.net, setup.settings
    rate = SGD().suited_to(setup.rows.inputs).learning_rate or 0.0
    if isinstance(net, SecondOrderRNN):
        return rate
    rate = min(rate * _MOMENTUM_GAIN, _MOST_USUAL_RATE) * min(1, settings.batch_size / FULL_BATCH)
    if settings.loss == "squared-error":  # its curvature goes as the square of the outputs' slope
        rate *= _SIGMOID_GAIN if net.output == "sigmoid" else _UNIT_SLOPE_GAIN
    return rate
