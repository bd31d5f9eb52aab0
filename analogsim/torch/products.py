"""Products that a chip does forwards. Backwards they are digital, unless pulses train them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from analogsim.errors import AnalogsimError
from analogsim.torch.matrix import Matrix
from analogsim.torch.tensors import from_host, to_host


class Span(NamedTuple):
    """Some of a matrix's parts, which all get the same inputs."""

    matrix: Matrix
    parts: range
    backwards: bool = False
    """Whether the columns are driven, for a layer that is tied to the matrix's transpose."""


def linear(span: Span, x: Tensor, rows: Tensor, bias: Tensor | None) -> Tensor:
    """`rows` is the whole matrix, as the chip now holds it. Biases are added digitally."""
    matrix, parts, backwards = span
    if len(parts) < matrix.form.parts:
        size = matrix.part_shape[0]
        rows = rows[parts.start * size : parts.stop * size]
    weight = rows.t() if backwards else rows
    outputs, inputs = weight.shape
    if x.shape[-1:] != (inputs,):
        raise AnalogsimError(
            f"{matrix.name} takes {inputs} inputs, and was given shape {tuple(x.shape)}"
        )
    batch = x if x.ndim == 2 else x.reshape(-1, inputs)
    if torch.is_grad_enabled():
        y: Tensor = _Product.apply(batch, weight, bias, span)
    else:
        y = _on_chip(span, batch, bias)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], outputs)


def _on_chip(span: Span, x: Tensor, bias: Tensor | None) -> Tensor:
    (matrix, parts, backwards), batch = span, to_host(x)
    if backwards:
        with matrix.named:
            sums = [matrix.arrays[0].transposed(batch)]
    else:
        sums = [matrix.run(part, batch) for part in parts]
    y = from_host(np.hstack(sums) if len(sums) > 1 else sums[0], x)
    return y if bias is None else y.add_(bias)


class _Product(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, span: Span) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.span = span if span.matrix.keeper else None  # or a kept loss would keep the tiles
        return _on_chip(span, x, bias)

    @staticmethod
    def backward(ctx: Any, d: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (wants_x, wants_weight, wants_bias, _) = (
            ctx.saved_tensors,
            ctx.needs_input_grad,
        )
        d_weight = d.t() @ x if wants_weight else None
        keeper = ctx.span and ctx.span.matrix.keeper
        d_x = keeper.backward(ctx.span, x, d, d_weight, wants_x) if keeper else None
        if wants_x and d_x is None:
            d_x = d @ weight
        return d_x, d_weight, d.sum(0) if wants_bias else None, None
