"""A convolution on a chip: each window of the input is one vector, and each group one array."""

import operator
from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from analogsim.checks import Floats
from analogsim.errors import AnalogsimError
from analogsim.kernels.patches import gather
from analogsim.torch.matrix import Matrix
from analogsim.torch.products import Span, linear
from analogsim.torch.tensors import from_host, to_host

_VALUES_AT_A_TIME = 2**18  # of windows, so that they stay in cache and memory stays small
_FEWEST_WINDOWS = 512  # or there would be too few to share among threads

Sizes = int | Sequence[int]


class Geometry(NamedTuple):
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    def padded(self, x: Tensor) -> Tensor:
        sides = [side for each in self.padding[::-1] for side in (each, each)]
        return functional.pad(x, sides) if any(sides) else x

    def windows(self, x: Tensor) -> Tensor:
        """A view of a padded input, as (batch, *places, channels, *kernel)."""
        for axis, (size, step, _, gap) in enumerate(zip(*self, strict=True), 2):
            x = x.unfold(axis, (size - 1) * gap + 1, step)[..., ::gap]
        return x.movedim(1, 1 + len(self.kernel))


def convolve(
    matrix: Matrix,
    x: Tensor,
    rows: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    channels_last: bool,
) -> Tensor:
    """As `torch.conv2d` and its kin, for a batch."""
    _, group_channels, *kernel = matrix.stored_shape
    stride, dilation = _each(stride, len(kernel)), _each(dilation, len(kernel))
    reaches = [(size - 1) * gap for size, gap in zip(kernel, dilation, strict=True)]
    if padding == "same":
        if any(reach % 2 for reach in reaches):
            x = functional.pad(x, [side for reach in reaches[::-1] for side in (0, reach % 2)])
        padding = [reach // 2 for reach in reaches]
    padding = _each(0 if isinstance(padding, str) else padding, len(kernel))
    least = [max(1, reach + 1 - 2 * pad) for reach, pad in zip(reaches, padding, strict=True)]
    fits = x.ndim == len(least) + 2 and x.shape[1] == group_channels * groups
    if not (fits and groups == matrix.form.parts and all(map(operator.ge, x.shape[2:], least))):
        raise AnalogsimError(
            f"{matrix.name} takes {group_channels * matrix.form.parts} channels of at least "
            f"{' by '.join(map(str, least))}, and was given shape {tuple(x.shape)}"
        )
    geometry = Geometry(tuple(kernel), stride, padding, dilation)
    if matrix.keeper is not None and torch.is_grad_enabled():
        y = _window_by_window(matrix, x, rows, bias, geometry)
        return y if channels_last else y.contiguous()
    arguments = x, rows, bias, matrix, geometry, channels_last
    return _Convolution.apply(*arguments)  # type: ignore[no-any-return]


def _each(sizes: Sizes, axes: int) -> tuple[int, ...]:
    listed = tuple(np.atleast_1d(sizes).tolist())
    return listed * (axes // len(listed))


def _window_by_window(
    matrix: Matrix, x: Tensor, rows: Tensor, bias: Tensor | None, geometry: Geometry
) -> Tensor:
    """Pulses need each window and its gradient, so all the windows are kept."""
    windows = geometry.windows(geometry.padded(x)).flatten(x.ndim - 1).chunk(matrix.form.parts, -1)
    sums = [
        linear(Span(matrix, range(part, part + 1)), own, rows, None)
        for part, own in enumerate(windows)
    ]
    y = torch.cat(sums, -1)
    return (y if bias is None else y + bias).movedim(-1, 1)


def _on_chip(
    matrix: Matrix, geometry: Geometry, x: Tensor, bias: Tensor | None, channels_last: bool
) -> Floats:
    padded = geometry.padded(x.cpu()).contiguous()
    windows, source = geometry.windows(padded), to_host(padded).ravel()
    sizes, strides, split = windows.shape, windows.stride(), x.ndim - 1
    samples, places = _offsets(sizes[:1], strides[:1]), _offsets(sizes[1:split], strides[1:split])
    (outputs, inputs), groups = matrix.part_shape, matrix.form.parts
    taps = _offsets(sizes[split:], strides[split:]).reshape(groups, inputs)
    if channels_last:
        y = np.empty((len(x), len(places), groups * outputs), np.float32).swapaxes(1, 2)
    else:
        y = np.empty((len(x), groups * outputs, len(places)), np.float32)
    biases = np.zeros(y.shape[1], np.float32) if bias is None else to_host(bias)
    most_windows = max(_VALUES_AT_A_TIME // inputs, _FEWEST_WINDOWS)
    room = np.empty((min(most_windows, len(samples) * len(places)), inputs), np.float32)
    for group, some, part in product(
        range(groups),
        _pieces(len(samples), most_windows // len(places)),
        _pieces(len(places), most_windows),
    ):
        shape = len(samples[some]), len(places[part]), -1
        vectors = room[: shape[0] * shape[1]]
        gather(source, samples[some], places[part], taps[group], vectors.reshape(shape))
        sums = matrix.run(group, vectors).reshape(shape)
        own = slice(group * outputs, (group + 1) * outputs)
        np.add(sums.swapaxes(1, 2), biases[own, None], out=y[some, own, part])
    return y.reshape(*y.shape[:2], *sizes[1:split])


def _offsets(sizes: Sequence[int], strides: Sequence[int]) -> NDArray[np.int64]:
    """Of a view's values, in order."""
    along = (np.arange(size) * stride for size, stride in zip(sizes, strides, strict=True))
    return np.ravel(reduce(np.add.outer, along))


def _pieces(count: int, most: int) -> list[slice]:
    size = max(1, most)
    return [slice(start, start + size) for start in range(0, count, size)]


class _Convolution(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        rows: Tensor,
        bias: Tensor | None,
        matrix: Matrix,
        geometry: Geometry,
        channels_last: bool,
    ) -> Tensor:
        ctx.save_for_backward(x, rows)
        ctx.geometry, ctx.shape, ctx.groups = geometry, matrix.stored_shape, matrix.form.parts
        return from_host(_on_chip(matrix, geometry, x, bias, channels_last), x)

    @staticmethod
    def backward(ctx: Any, d: Tensor) -> tuple[Tensor | None, ...]:
        (x, rows), (_, stride, padding, dilation) = ctx.saved_tensors, ctx.geometry
        how = stride, padding, dilation, False, [0] * len(stride), ctx.groups
        d_x, d_weight, d_bias = torch.ops.aten.convolution_backward(
            d, x, rows.reshape(ctx.shape), [len(rows)], *how, ctx.needs_input_grad[:3]
        )
        wants_rows, wants_bias = ctx.needs_input_grad[1:3]
        d_rows = d_weight.reshape(rows.shape) if wants_rows else None
        return d_x, d_rows, d_bias if wants_bias else None, None, None, None
