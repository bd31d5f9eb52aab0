"""What a pulse optimiser learns of one matrix from the backward passes.

Pulse trains need each product's inputs and deltas, where other optimisers need only `.grad`. That
stays the true gradient, and has the last word: the factors go when it is cleared, are scaled when
it is, and are refused if it is anything but their sum.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from analogsim.checks import Floats
from analogsim.errors import AnalogsimError, NotFiniteError
from analogsim.kernels.streams import Source, draw
from analogsim.learning.rules.pulsed import Factors, backward_product
from analogsim.learning.rules.pulsed_transfer import Transfer
from analogsim.torch.matrix import Matrix
from analogsim.torch.products import Span
from analogsim.torch.tensors import from_host, to_host

MOST_PASSES, MOST_ROWS = 32, 4096
"""Factors are dropped once they pass both, so that memory is bounded."""

_PROBES = 2
_ROUNDING = 1e-5


class _Use(NamedTuple):
    part: int
    factors: Factors
    mark: Tensor
    """Its gradient times the probes, which is enough to tell it from any other."""


class Keeper:
    """Runs a matrix's backward products on the chip, while pulses are training its model."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix, self._peers = matrix, matrix.stay.matrices
        self.is_trained = False
        self.record: Record | None = None
        self.transfers: list[Transfer] = []

    def leave(self) -> None:
        """Give back what only training needed. The cells stay as they are."""
        for transfer in self.transfers:
            transfer.close()
        self.record = None
        if self.matrix.keeper is self:
            self.matrix.keeper = None

    def backward(
        self, span: Span, x: Tensor, d: Tensor, gradient: Tensor | None, wants_x: bool
    ) -> Tensor | None:
        if self.record is not None and gradient is not None:
            self.record.add(span, *((d, x, gradient.t()) if span.backwards else (x, d, gradient)))
        # The chip's products have no derivatives, which a backward pass with a graph needs.
        if not wants_x or torch.is_grad_enabled() or not any(m.is_pulsed for m in self._peers):
            return None
        arrays = self.matrix.arrays
        with self.matrix.named():
            if span.backwards:  # a calibrated range is for inputs, and would round deltas away
                return None if self.matrix.frozen_range else from_host(arrays[0](to_host(d)), x)
            pairs = zip(span.parts, d.chunk(len(span.parts), 1), strict=True)
            first, *more = (backward_product(arrays[part])(to_host(own)) for part, own in pairs)
        return from_host(sum(more, first), x)


class Record:
    """The factors of a parameter's `.grad`."""

    def __init__(self, matrix: Matrix) -> None:
        self._matrix, self._parameter = matrix, matrix.parameter
        probes = draw((matrix.shape[1], _PROBES), 0, Source.PROBES, 0, normal=True)
        self._probes = torch.from_numpy(probes)
        self._latest: list[_Use] = []
        """Of a backward pass that may not be adding to `.grad`, as `autograd.grad` does not."""
        self._pass, self._grad_before, self._version_before = -1, self._parameter.grad, 0
        self._clear()

    def add(self, span: Span, x: Tensor, d: Tensor, gradient: Tensor) -> None:
        if (running := torch._C._current_graph_task_id()) != self._pass:
            self._settle()
            grad = self._parameter.grad
            self._pass, self._grad_before = running, grad
            self._version_before = 0 if grad is None else grad._version
        removed, size = self._matrix.removed, self._matrix.part_shape[0]
        inputs = to_host(x).copy()  # a loop may fill the same tensor with its next batch
        for part, deltas, own in zip(
            span.parts, d.split(size, 1), gradient.split(size), strict=True
        ):
            if removed is not None:
                own = own * from_host(~removed[part * size : (part + 1) * size], own)
            self._latest.append(_Use(part, (inputs, to_host(deltas).copy()), self._mark(own)))

    @property
    def is_summed(self) -> bool:
        """Whether there were too many to keep, so that the gradient's rows stand in for them."""
        return self._passes > MOST_PASSES and self._rows > MOST_ROWS

    def factors(self) -> dict[int, Factors]:
        """By part, for those that have a gradient. It is `(x.T @ d).T`."""
        self._settle()
        if (grad := self._parameter.grad) is None:
            return {}
        rows = self._matrix.rows(grad)
        if not (scale := self._scale(rows)):
            return {}
        if self.is_summed:
            unit = np.eye(self._matrix.part_shape[0], dtype=np.float32)
            parts = enumerate(rows.split(len(unit)))
            return {part: (to_host(own).copy(), unit) for part, own in parts}
        return {
            part: (_joined([x for x, _ in own]), _joined([d for _, d in own]) * np.float32(scale))
            for part, own in sorted(self._kept.items())
        }

    def _settle(self) -> None:
        grad, latest, self._latest = self._parameter.grad, self._latest, []
        if grad is None or not self._mark(self._matrix.rows(grad)).any():
            self._clear()
        elif latest and (grad is not self._grad_before or grad._version != self._version_before):
            self._passes += 1
            for part, factors, own in latest:
                self._marks[part] += own
                self._size += float(own.norm())
                self._rows += len(factors[0])
                if len(factors[0]):
                    self._kept.setdefault(part, []).append(factors)
            if self.is_summed:
                self._kept.clear()

    def _clear(self) -> None:
        self._kept: dict[int, list[Factors]] = {}
        self._marks = torch.zeros(self._matrix.form.parts, self._matrix.part_shape[0], _PROBES)
        self._passes = self._rows = 0
        self._size = 0.0

    def _mark(self, rows: Tensor) -> Tensor:
        return rows.detach().cpu() @ self._probes

    def _scale(self, rows: Tensor) -> float:
        """What the gradient has been multiplied by, as in clipping its norm."""
        found, expected = self._mark(rows).double().ravel(), self._marks.double().ravel()
        if not found.isfinite().all():
            raise NotFiniteError(
                f"the gradient of {self._matrix.name} is not finite; check the data and the loss"
            )
        scale = float(found @ expected) / (float(expected @ expected) or 1)
        if (found - scale * expected).norm() > _ROUNDING * abs(scale) * self._size:
            raise AnalogsimError(
                f"the gradient of {self._matrix.name} has more in it than its products gave since "
                "this optimiser was made, and pulse trains see only those. A weight penalty, "
                "clipping by value and a tied embedding all do that; leave them out, or use "
                "MixedPrecision"
            )
        return scale


def _joined(blocks: list[Floats]) -> Floats:
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
