"""A network's forward pass on a chip, whether the host or the chip applies the activations."""

from collections.abc import Callable
from functools import partial

import numpy as np

from analogsim import checks
from analogsim.checks import Floats
from analogsim.learning.encoding import Inputs
from analogsim.learning.mlp import MLP
from analogsim.learning.network import Network
from analogsim.learning.placement import Placement
from firmware_bridge.device import Feature

_ROWS_AT_A_TIME = 2048


def signals_on(net: MLP, placement: Placement, inputs: Floats) -> list[Floats]:
    """What went into each layer, with its column of ones, and then the outputs."""
    return net.forward(placement.arrays, inputs, activated=bool(placement.chip.spec.neuron))


def outputs_on(net: Network, placement: Placement, inputs: Inputs) -> Floats:
    return in_parts(partial(_outputs, net, placement), inputs)


def in_parts(run: Callable[[Inputs], Floats], inputs: Inputs) -> Floats:
    """So that memory does not grow with the rows."""
    if len(inputs) <= _ROWS_AT_A_TIME:
        return run(inputs)
    starts = range(0, len(inputs), _ROWS_AT_A_TIME)
    return np.concatenate([run(inputs[start : start + _ROWS_AT_A_TIME]) for start in starts])


def _outputs(net: Network, placement: Placement, inputs: Inputs) -> Floats:
    chip = placement.chip
    if Feature.CHAINED in chip.spec.features:
        assert isinstance(inputs, np.ndarray)
        return checks.floats(chip.chain(placement.arrays, inputs))
    return net.outputs(placement.arrays, inputs, activated=bool(chip.spec.neuron))
