"""The passes over every weight that each training step makes. Arrays are flat.

What happens to one weight is a `scalar` function, which ensembles apply to lanes.
"""

import math
from typing import NamedTuple

import numpy as np

from analogsim.kernels.jit import Scalar, Values, kernel, scalar
from analogsim.kernels.lanes import WIDTH, everywhere, select
from analogsim.kernels.maths import ONE, ZERO
from analogsim.kernels.rows import put, take
from analogsim.kernels.streams import Source, fill_normal, fill_uniform

STEPS_A_STRING = 2**16
"""Step t of an epoch's nth string takes draw number n * STEPS_A_STRING + t."""

_CHUNK = 2048  # draws made at a time, so that they are used while still in cache
_NEGLIGIBLE = np.float32(1e-30)


class Update(NamedTuple):
    """An optimiser's settings. SGD's momentum is `beta1`."""

    adam: bool
    rate: float
    beta1: float
    beta2: float = 0.0
    epsilon: float = 0.0


@scalar
def neutral(multiplicative: Scalar) -> Scalar:
    """The factor or offset that leaves a weight as it is."""
    return ONE if multiplicative else ZERO


@scalar
def applied(value: Scalar, noise: Scalar, multiplicative: Scalar) -> Scalar:
    """A weight under a factor or offset, or one factor or offset on top of another."""
    return value * noise if multiplicative else value + noise


@scalar
def fresh_noise(draw: Scalar, amplitude: Scalar, multiplicative: Scalar) -> Scalar:
    """The factor 1 + delta, or the offset delta."""
    return neutral(multiplicative) + amplitude * draw


@kernel
def perturb(
    weights: Values,
    draws_at: tuple[int, int, int, int],
    amplitude: np.float32,
    how: tuple[bool, bool, bool],
    noise: Values,
    noisy: Values,
) -> None:
    """Set `noise` to each weight's factor or offset, and `noisy` to the weights with it applied.

    `draws_at` is (seed, layer, epoch, draw within the epoch). `how` is (normal, multiplicative,
    accumulate); to accumulate is to build on what `noise` already holds. Otherwise `noise` may be
    empty, which saves filling it.
    """
    seed, layer, epoch, number = draws_at
    normal, multiplicative, accumulate = how
    room = np.empty(_CHUNK, np.float32)
    for start in range(0, weights.size, _CHUNK):
        clean, held, out = weights[start : start + _CHUNK], noise[start:], noisy[start:]
        draws, stream = room[: clean.size], (seed, Source.INJECTED.value, layer, epoch)
        if normal:
            fill_normal(draws, stream, number * weights.size + start)
        else:
            fill_uniform(draws, stream, number * weights.size + start)
        for at in range(0, clean.size, WIDTH):
            earlier = take(held, at) if accumulate else everywhere(neutral(multiplicative))
            fresh = fresh_noise(take(draws, at), amplitude, multiplicative)
            total = applied(earlier, fresh, multiplicative)
            put(out, at, applied(take(clean, at), total, multiplicative))
            if held.size:
                put(held, at, total)


@scalar
def flushed(value: Scalar) -> Scalar:
    """What decays for ever would reach subnormal numbers, which are slow."""
    return select(abs(value) < _NEGLIGIBLE, ZERO, value)


@scalar
def sgd_move(slope: Scalar, velocity: Scalar, update: Update) -> tuple[Scalar, Scalar]:
    """What to take from a weight, and its new velocity."""
    velocity = flushed(np.float32(update.beta1) * velocity + slope)
    return np.float32(update.rate) * velocity, velocity


@scalar
def adam_corrected(update: Update, number: Scalar) -> tuple[Scalar, Scalar]:
    """The rate and epsilon for a step, numbered from 0, with the averages' bias taken out."""
    warmth = math.sqrt(1 - update.beta2 ** (number + 1))
    rate = update.rate * warmth / (1 - update.beta1 ** (number + 1))
    return np.float32(rate), np.float32(update.epsilon * warmth)


@scalar
def adam_move(
    slope: Scalar, mean: Scalar, square: Scalar, update: Update, corrected: Scalar
) -> tuple[Scalar, Scalar, Scalar]:
    """What to take from a weight, and its new averages."""
    beta1, beta2 = np.float32(update.beta1), np.float32(update.beta2)
    mean = flushed(beta1 * mean + (ONE - beta1) * slope)
    square = flushed(beta2 * square + (ONE - beta2) * slope * slope)
    return corrected[0] * mean / (math.sqrt(square) + corrected[1]), mean, square


@kernel
def descend(weights: Values, gradient: Values, state: Values, update: Update, number: int) -> None:
    """One step of the optimiser, whose `state` is (1 or 2, weights.size)."""
    means, squares = state[0], state[-1]
    if update.adam:
        corrected = adam_corrected(update, number)
        for index in range(weights.size):
            move, means[index], squares[index] = adam_move(
                gradient[index], means[index], squares[index], update, corrected
            )
            weights[index] -= move
    else:
        for index in range(weights.size):
            move, means[index] = sgd_move(gradient[index], means[index], update)
            weights[index] -= move
