"""What weight noise does to a network's outputs, to second order, in float64.

The mean and covariance of each layer's disturbance are carried forward beside its values. That
gives the papers' sums of second derivatives exactly, in time linear in a string's length, with no
Hessian ever formed. Everything is for noise of unit variance. Axes: r row, j and m a layer's
inputs, i and n its outputs, k symbol.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from analogsim.learning.activations import ACTIVATIONS, Activation
from analogsim.learning.data.strings import Strings
from analogsim.learning.mlp import MLP
from analogsim.learning.noise import WeightNoise
from analogsim.learning.recurrent import SecondOrderRNN

type Doubles = NDArray[np.float64]

_SIGMOID = ACTIVATIONS["sigmoid"]


class Moments(NamedTuple):
    values: Doubles
    covariance: Doubles
    bend: Doubles
    """The mean disturbance that comes of curvature."""
    shift: Doubles
    """The mean disturbance that comes of noise whose own mean is not zero."""


def clean_layers(net: MLP | SecondOrderRNN) -> list[Doubles]:
    layers: list[Any] = [layer.astype(np.float64) for layer in net.layers]
    net.zero_removed(layers)
    return layers


def _variances(net: MLP | SecondOrderRNN, noise: WeightNoise) -> list[Doubles]:
    multiplies = noise.kind == "multiplicative"
    variances: list[Any] = [w * w if multiplies else np.ones_like(w) for w in clean_layers(net)]
    net.zero_removed(variances)
    return variances


def _activated(activation: Activation, sums: Moments) -> Moments:
    """A covariance of independent sums may be given, and is then kept, as its diagonal."""
    values = activation.value(sums.values)
    slopes = activation.slope(values).astype(np.float64)
    if sums.covariance.ndim == 2:
        spread, covariance = sums.covariance, sums.covariance * slopes**2
    else:
        spread = np.einsum("rii->ri", sums.covariance)
        covariance = sums.covariance * slopes[:, :, None] * slopes[:, None]
    bend = slopes * sums.bend + activation.curvature(values) * spread / 2
    return Moments(values, covariance, bend, slopes * sums.shift)


def _diagonal(values: Doubles) -> Doubles:
    return np.asarray(values[:, :, None] * np.eye(values.shape[1]))


def _activations(net: MLP) -> list[Activation]:
    return [ACTIVATIONS[net.activation]] * (len(net.layers) - 1) + [ACTIVATIONS[net.output]]


def feedforward_moments(net: MLP, inputs: Doubles, noise: WeightNoise) -> Moments:
    """`inputs` has no column of ones."""
    last, values = None, inputs
    for layer, variance, activation in zip(
        clean_layers(net), _variances(net, noise), _activations(net), strict=True
    ):
        weights, own = layer[:-1], values**2 @ variance[:-1] + variance[-1]
        sums = Moments(values @ weights + layer[-1], own, 0 * own, 0 * own)
        if last is not None:
            spread = last.covariance
            left = weights.T * spread[:, None] if spread.ndim == 2 else weights.T @ spread
            sums = sums._replace(
                covariance=left @ weights + _diagonal(own), bend=last.bend @ weights
            )
        last = _activated(activation, sums)
        values = last.values
    assert last is not None
    return last._replace(covariance=_diagonal(last.covariance)) if len(net.layers) == 1 else last


def feedforward_values(net: MLP, inputs: Doubles) -> list[Doubles]:
    """The inputs, and then each layer's outputs."""
    values = [inputs]
    for layer, activation in zip(clean_layers(net), _activations(net), strict=True):
        values.append(activation.value(values[-1] @ layer[:-1] + layer[-1]))
    return values


def feedforward_sensitivities(net: MLP, inputs: Doubles) -> list[Doubles]:
    """For each weight, the square of its derivative, summed over the outputs and rows."""
    values, layers, activations = (
        feedforward_values(net, inputs),
        clean_layers(net),
        _activations(net),
    )
    derivatives, sums = np.eye(net.output_count)[None], []
    for index in reversed(range(len(layers))):
        derivatives = derivatives * activations[index].slope(values[index + 1])[:, None]
        squares = np.square(derivatives).sum(1)
        sums.append(np.vstack([np.square(values[index]).T @ squares, squares.sum(0)]))
        derivatives = derivatives @ layers[index][:-1].T if index else derivatives
    return sums[::-1]


def _correlation(noise: WeightNoise, step: int) -> tuple[float, float, float, float]:
    """Table 1 as numbers: this step's variance, its two factors, and its mean relative change.

    The covariance of a weight's noise at two steps is the first factor of the earlier one times the
    second factor of the later one.
    """
    count = step + 1
    if noise.per == "step":
        return (count, count, 1, 0) if noise.cumulative else (1, 0, 0, 0)
    if not noise.cumulative:
        return 1, 1, 1, 0
    return count**2, count, count, step * count / 2 * (noise.kind == "multiplicative")


def recurrent_moments(
    net: SecondOrderRNN, strings: Strings, noise: WeightNoise
) -> Iterator[tuple[NDArray[np.intp], Moments, Doubles]]:
    """At each step, the strings that end there, their outputs' moments, and those outputs' traces.

    A trace is the derivative with respect to one weight, (r, k, j, i), summed over the steps with
    their first factors. It is empty for noise that has no memory.
    """
    size, rows = net.neurons, np.arange(len(strings))
    blocks, variances = (
        m[0].reshape(net.blocks.shape) for m in (clean_layers(net), _variances(net, noise))
    )
    zeros = np.zeros((len(rows), size))
    last = Moments(zeros + np.eye(size)[0], _diagonal(zeros), zeros, zeros)
    remembers = noise.per == "sequence" or noise.cumulative
    traces = np.zeros((len(rows), size, net.symbol_count * remembers, size, size))
    for step in range(strings.lengths.max()):
        symbols, each = strings.symbols[strings.starts[rows] + step], np.arange(len(rows))
        own, earlier, later, growth = _correlation(noise, step)
        weights, variance, state = blocks[symbols], variances[symbols], last.values
        into = weights.transpose(0, 2, 1)
        sums, bend, shift = (np.einsum("rj,rji->ri", v, weights) for v in (state, *last[2:]))
        covariance = into @ last.covariance @ weights
        covariance += _diagonal(own * np.einsum("rj,rji->ri", state**2, variance))
        if remembers:
            # The state already carries earlier noise of the very weights that it now meets.
            shared = later * traces[each, :, symbols] * variance[:, None]
            across = into @ np.einsum("rmji,rj->rmi", shared, state)
            covariance += across + across.transpose(0, 2, 1)
            bend += np.einsum("rjji->ri", shared)
            traces = (into @ traces.reshape(len(rows), size, -1)).reshape(traces.shape)
            traces[each, :, symbols] += earlier * np.einsum("ni,rj->rnji", np.eye(size), state)
        last = _activated(_SIGMOID, Moments(sums, covariance, bend, shift + growth * sums))
        traces *= _SIGMOID.slope(last.values)[:, :, None, None, None]
        if (ends := strings.lengths[rows] == step + 1).any():
            values, covariance, bend, shift = (part[ends, :1] for part in last)
            yield rows[ends], Moments(values, covariance[..., :1], bend, shift), traces[ends, 0]
            rows, traces, last = rows[~ends], traces[~ends], Moments(*(p[~ends] for p in last))
