"""What the rules that write by pulses share. The weights live in the cells, not on the host.

In each rule's module, only the `Learner` knows of a network. The rest acts on single arrays, and
serves PyTorch's optimisers too.
"""

import math
import warnings
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from analogsim import checks
from analogsim.checks import Floats
from analogsim.chips import ranging
from analogsim.chips.array import Array
from analogsim.chips.backend import ChipSpec
from analogsim.errors import AnalogsimError
from analogsim.kernels.matmul import matmul
from analogsim.learning.data.strings import Strings
from analogsim.learning.forward import signals_on
from analogsim.learning.learner import Batch, Learner, Rule, Setup
from analogsim.learning.losses import LOSSES
from analogsim.learning.mlp import MLP
from analogsim.learning.network import Network, Product
from analogsim.learning.noise import WeightNoise
from analogsim.learning.placement import place_with
from analogsim.learning.recurrent import SecondOrderRNN, answers
from firmware_bridge.device import Feature

if TYPE_CHECKING:
    from analogsim.learning.settings import Settings

type Factors = tuple[Floats, Floats]
"""A layer's inputs and deltas, a row for each use of it. `inputs.T @ deltas` is its gradient."""

_RANGE_IN_INITIAL_LIMITS = 3
_RECURRENT_RANGE = 8.0
_HEADROOM = 1.25
_NEAR_BOUND, _SATURATED_SHARE = 0.7, 0.25  # cells' own bounds may lie well short of full scale


class Moment(NamedTuple):
    """Of an update."""

    samples: int
    lane: int
    place: int
    """With `lane`, it addresses the update's draws."""
    number: int
    """Of the step, in the run."""


@dataclass(frozen=True, kw_only=True)
class PulsedRule(Rule):
    weight_range: float | None = None
    """The weight that is full scale. By default each layer gets its own, from its size."""
    step: float | None = None
    """The share of full scale that a pulse is taken to move a weight by. By default the chip's."""
    arrays_a_layer: ClassVar[int] = 1

    def __post_init__(self) -> None:
        self._check_number("weight_range", 1e-6, 1e6)
        self._check_number("step", 1e-6, 2)

    def check_settings(self, net: Network, settings: "Settings", noise: WeightNoise | None) -> None:
        if noise is not None:
            raise AnalogsimError(
                f"{self.name} keeps the weights in the cells, where no noise can be injected; "
                "leave out noise, or use backprop"
            )

    def check_chip(self, net: Network, spec: ChipSpec) -> None:
        self.check_cells(spec, net.shapes, "use backprop")

    def check_cells(self, spec: ChipSpec, shapes: Iterable[tuple[int, ...]], other: str) -> None:
        """For arrays of (inputs, outputs). `other` is the way to train without pulses."""
        way_out = "use a chip such as rpu, or give a profile pulse.step"
        self.require(spec, Feature.PULSE, "cells that take pulses", way_out)
        self.require(spec, Feature.READ, "to read the weights back", other)
        if not (self.step or spec.pulse_step):
            raise AnalogsimError(
                f"{spec.name} does not say how far a pulse moves a weight; give {self.name} that "
                "share of full scale as its step"
            )
        if ranging.is_unsigned(spec.weights) or ranging.cells_per_weight(spec) > 1:
            raise AnalogsimError(
                f"{self.name} needs one signed cell for each weight, and {spec.name} takes two "
                f"columns for the two signs; {other}"
            )
        if spec.neuron and self.weight_range is not None:
            raise AnalogsimError(
                f"the neurons of {spec.name} fix its weight range at {spec.neuron_gain:g}; "
                "leave out weight_range"
            )
        needed = self.arrays_a_layer * sum(math.prod(spec.cover(shape)[1]) for shape in shapes)
        if needed > (spec.tiles or needed):
            raise AnalogsimError(
                f"{self.name} needs {needed} tiles for this network, and {spec.name} has "
                f"{spec.tiles}; pulsed weights cannot take turns on a tile, so use a smaller one"
            )

    def weight_ranges(self, net: Network, spec: ChipSpec) -> list[float]:
        if fixed := spec.neuron_gain if spec.neuron else self.weight_range:
            return [fixed] * len(net.layers)
        if (earlier := net.pulsed_on(spec.name)) is not None:
            return earlier.weight_ranges
        return [roomy_range(_usual_range(net, len(layer)), layer) for layer in net.layers]

    def step_on(self, spec: ChipSpec) -> float:
        return self.step or spec.pulse_step or math.nan

    def _check_number(self, name: str, low: float, high: float) -> None:
        if (value := getattr(self, name)) is not None:
            object.__setattr__(self, name, checks.number(name, value, low, high))


def usual_range(inputs: int) -> float:
    return _RANGE_IN_INITIAL_LIMITS * math.sqrt(6 / inputs)


def roomy_range(usual: float, weights: Floats) -> float:
    """Pulses cannot rescale a layer, so its range must leave room for all of its training."""
    return max(usual, _HEADROOM * float(np.abs(weights).max()))


def backward_product(array: Array) -> Product:
    if Feature.TRANSPOSE in array.holding.spec.features:
        return array.transposed
    return lambda deltas: matmul(deltas, checks.floats(array.read()))


def warn_of_bounds(layers: Iterable[Floats], ranges: Iterable[float], stacklevel: int) -> bool:
    """Returns whether it warned."""
    pairs = zip(layers, ranges, strict=True)
    share = max(float(np.mean(np.abs(layer) > _NEAR_BOUND * limit)) for layer, limit in pairs)
    if share > _SATURATED_SHARE:
        warnings.warn(
            f"{share:.0%} of a layer's cells are near their bounds; lower the learning rate, "
            "or raise weight_range",
            stacklevel=stacklevel + 1,
        )
    return share > _SATURATED_SHARE


def _usual_range(net: Network, inputs: int) -> float:
    if not isinstance(net, MLP):
        return _RECURRENT_RANGE
    has_sigmoids = net.output == "sigmoid" or (net.activation == "sigmoid" and len(net.layers) > 1)
    return usual_range(inputs) * (2 if has_sigmoids else 1)


class PulsedLearner(Learner):
    """Both products run on the pulsed cells. `net.layers` is only what was last read from them."""

    def __init__(self, setup: Setup, rule: PulsedRule) -> None:
        net, spec = setup.net, setup.chip.spec
        self.weight_ranges = rule.weight_ranges(net, spec)
        super().__init__(setup, place_with(net, setup.chip, self.weight_ranges))
        for array in self.placement.arrays:
            array.holding.forget_drift()
        self.pulse_step = rule.step_on(spec)
        self._backward = [backward_product(array) for array in self.placement.arrays]

    @abstractmethod
    def update(self, index: int, factors: Factors, at: Moment) -> None:
        """Move a layer against the gradient of the batch's summed loss."""

    def step(self, batch: Batch) -> tuple[float, Floats]:
        net, (_, inputs, targets) = self.setup.net, self.setup.rows
        passes: Any = self._feedforward if isinstance(net, MLP) else self._recurrent
        loss, errors, factors = passes(net, inputs[batch.rows], targets[batch.rows])
        self.placement.note(None)
        at = Moment(len(batch.rows), batch.epoch, batch.place, batch.number)
        for index, own in enumerate(factors):
            self.update(index, own, at)
        return loss, errors

    def end_epoch(self) -> None:
        net = self.setup.net
        for layer, array in zip(net.layers, self.placement.arrays, strict=True):
            layer[...] = array.read().T + 0  # or a -0 would tell a simulator's hash from a board's
        net.zero_removed(net.layers)
        self.placement.note(net.layers)

    def finish(self) -> None:
        warn_of_bounds(self.setup.net.layers, self.weight_ranges, stacklevel=4)

    def _feedforward(
        self, net: MLP, inputs: Floats, targets: Floats
    ) -> tuple[float, Floats, list[Factors]]:
        signals = signals_on(net, self.placement, inputs)
        loss, errors = LOSSES[self.setup.settings.loss](signals[-1], targets)
        deltas = net.deltas(self._backward, signals, errors)
        return loss, errors, list(zip(signals, deltas, strict=False))

    def _recurrent(
        self, net: SecondOrderRNN, inputs: Strings, targets: Floats
    ) -> tuple[float, Floats, list[Factors]]:
        activated = bool(self.setup.chip.spec.neuron)
        steps = list(net.forward(self.placement.arrays[0], inputs, activated=activated))
        loss, errors = LOSSES[self.setup.settings.loss](answers(steps, len(targets)), targets)
        layers = net.layers * len(steps)
        deltas = list(net.deltas(layers, steps, errors, lambda _, d: self._backward[0](d)))
        used = np.concatenate([step.inputs for step in reversed(steps)])
        return loss, errors, [(used, np.concatenate(deltas))]
