"""The weights that a product meets: with a training step's noise, and without removed synapses."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.autograd import Function
from torch.utils.module_tracker import ModuleTracker

from analogsim import checks
from analogsim.checks import Floats
from analogsim.errors import AnalogsimError
from analogsim.learning.noise import WeightNoise
from analogsim.torch import kinds
from analogsim.torch.matrix import Matrix
from analogsim.torch.tensors import from_host, to_host

_TRACKER = ModuleTracker()


class Draw(NamedTuple):
    number: int
    applied: Floats
    """Each weight's factor or offset."""
    noisy: Floats


def check_noise(noise: WeightNoise | None, layers: list[nn.Module]) -> None:
    """For these layers on the chip."""
    if noise is None:
        return
    if not isinstance(noise, WeightNoise):
        raise AnalogsimError(f"noise is {noise!r}; use a WeightNoise, such as WeightNoise(0.1)")
    if noise.anneal:
        raise AnalogsimError(
            "anneal needs the output errors, which only your loop sees; leave it out, and call "
            "set_noise with a smaller amplitude as training goes"
        )
    recurs = any(isinstance(layer, kinds.RECURRENT) for layer in layers)
    attends = any(isinstance(layer, nn.MultiheadAttention) for layer in layers)
    if noise.draw == "sample" and (recurs or attends):
        raise AnalogsimError(
            'recurrent and attention layers cannot have draw="sample"; use batches of one instead'
        )
    if noise.cumulative and not (recurs or noise.draw == "sample"):
        raise AnalogsimError(
            "cumulative noise builds up over steps or samples, and this model has one draw for "
            'a batch; leave it out, or add draw="sample"'
        )


def write_noisy(matrix: Matrix, rows: Tensor, noise: WeightNoise, earlier: Draw | None) -> Draw:
    """`earlier` is the draw for the last step or sample of the same pass.

    A draw is numbered by the chip's count of writes, so `Chip.counters` addresses all of a run's
    noise.
    """
    if _TRACKER.is_bw:
        raise AnalogsimError(
            f"{matrix.name} is being run again for a checkpoint, and would get other noise than it "
            "first did; turn off activation checkpointing, or the injected noise"
        )
    if matrix.is_pinned and not matrix.is_pulsed:
        warnings.warn(
            "injected noise is being written over aged cells, which makes them new; to test the "
            "aged model, call eval() first",
            stacklevel=1,
        )
    chip, clean = matrix.stay.chip, checks.floats(to_host(rows))
    number, builds_up = chip.counters[1], earlier is not None and noise.cumulative
    if earlier and noise.per == "sequence" and noise.draw == "batch":
        number = earlier.number
    is_needed = noise.kind == "multiplicative" or noise.cumulative
    applied = (
        earlier.applied.copy()
        if earlier and builds_up
        else np.empty_like(clean[: len(clean) * is_needed])
    )
    draw = Draw(number, applied, np.empty_like(clean))
    at = chip.seed, matrix.number, 0, number
    noise.apply(clean, at, np.float32(noise.amplitude), applied, draw.noisy, accumulate=builds_up)
    matrix.write(draw.noisy)
    return draw


def as_met(matrix: Matrix, rows: Tensor, draw: Draw | None) -> Tensor:
    """For the backward pass, which must see what the forward pass did."""
    if draw is not None and (noise := matrix.stay.noise) is not None:
        factors = from_host(draw.applied, rows) if noise.kind == "multiplicative" else None
        rows = _Noisy.apply(rows, (from_host(draw.noisy, rows), factors))
    if matrix.removed is not None:
        rows = rows * from_host(~matrix.removed, rows)
    return rows


class _Noisy(Function):
    """The gradient is that of the noisy loss, so it has any factor 1 + delta."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, drawn: tuple[Tensor, Tensor | None]) -> Tensor:
        noisy, ctx.factors = drawn
        return noisy.detach()

    @staticmethod
    def backward(ctx: Any, d: Tensor) -> tuple[Tensor | None, ...]:
        return d if ctx.factors is None else d * ctx.factors, None
