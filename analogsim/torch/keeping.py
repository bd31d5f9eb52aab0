"""What a pulse optimiser learns of one matrix from the backward passes.

Pulse trains need each product's inputs and deltas, where other optimisers need only `.grad`. That
stays the true gradient, and has the last word: the factors go when it is cleared, are scaled when
it is, and are refused if it is anything but their sum.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from analogsim.checks import Floats
from analogsim.errors import AnalogsimError, NotFiniteError
from analogsim.kernels.streams import Source, draw
from analogsim.learning.rules.pulsed import Factors, backward_product
from analogsim.learning.rules.pulsed_transfer import Transfer
from analogsim.torch.matrix import Matrix
from analogsim.torch.products import Span
from analogsim.torch.tensors import from_host, to_host
from analogsim.torch.threads import torch_threads

MOST_PASSES, MOST_ROWS = 32, 4096
"""Factors are dropped once they pass both, so that memory is bounded."""

_PROBES = 2
_ROUNDING = 1e-5


Mark = NDArray[np.float64]
"""A gradient's rows times the probes, which is enough to tell it from any other."""


class _Use(NamedTuple):
    parts: range
    x: Floats
    d: Floats
    mark: Mark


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
        with torch_threads(), self.matrix.named:
            if span.backwards:  # a calibrated range is for inputs, and would round deltas away
                return None if self.matrix.frozen_range else from_host(arrays[0](to_host(d)), x)
            pairs = zip(span.parts, d.chunk(len(span.parts), 1), strict=True)
            first, *more = (backward_product(arrays[part])(to_host(own)) for part, own in pairs)
        return from_host(sum(more, first), x)


class Record:
    """The factors of a parameter's `.grad`."""

    def __init__(self, matrix: Matrix) -> None:
        self._matrix, self._parameter = matrix, matrix.parameter
        probes = draw((_PROBES, matrix.shape[1]), 0, Source.PROBES, 0, normal=True)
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
        if (removed := self._matrix.removed) is not None:
            gradient = gradient * from_host(~removed[self._outputs(span.parts)], gradient)
        # Copies, since a loop may fill the same tensor with its next batch.
        copies = to_host(x).copy(), to_host(d).copy()
        self._latest.append(_Use(span.parts, *copies, self._mark(gradient)))

    @property
    def is_summed(self) -> bool:
        """Whether there were too many to keep, so that the gradient's rows stand in for them."""
        return self._passes > MOST_PASSES and self._rows > MOST_ROWS

    def factors(self) -> dict[int, Factors]:
        """By part, for those that have a gradient. It is `(x.T @ d).T`."""
        if (found := self._settle()) is None:
            return {}
        scale, size = self._scale(found.ravel()), self._matrix.part_shape[0]
        if self.is_summed and (grad := self._parameter.grad) is not None:
            parts = enumerate(self._matrix.rows(grad).split(size))
            return {
                part: (to_host(own).copy(), np.eye(size, dtype=np.float32)) for part, own in parts
            }
        joined = {}
        for part, uses in sorted(self._kept.items()):
            x, d = uses[0] if len(uses) == 1 else map(np.concatenate, zip(*uses, strict=True))
            joined[part] = x, np.multiply(d, np.float32(scale), order="C")
        return joined

    def _settle(self) -> Mark | None:
        """Take in the latest pass. Returns the mark of `.grad`, unless that is absent or zero."""
        grad, latest, self._latest = self._parameter.grad, self._latest, []
        if grad is None or not (found := self._mark(self._matrix.rows(grad))).any():
            self._clear()
            return None
        if latest and (grad is not self._grad_before or grad._version != self._version_before):
            self._passes += 1
            size = self._matrix.part_shape[0]
            for parts, x, d, mark in latest:
                self._marks[self._outputs(parts)] += mark
                self._size += _length(mark)
                self._rows += len(x)
                for place, part in enumerate(parts if len(x) else ()):
                    deltas = d[:, place * size : (place + 1) * size]
                    self._kept.setdefault(part, []).append((x, deltas))
            if self.is_summed:
                self._kept.clear()
        return found

    def _clear(self) -> None:
        self._kept: dict[int, list[Factors]] = {}
        self._marks = np.zeros((self._matrix.shape[0], _PROBES))
        self._passes = self._rows = 0
        self._size = 0.0

    def _outputs(self, parts: range) -> slice:
        size = self._matrix.part_shape[0]
        return slice(parts.start * size, parts.stop * size)

    def _mark(self, rows: Tensor) -> Mark:
        out = torch.empty(_PROBES, len(rows), dtype=torch.float32, device="cpu")  # not autocast
        torch.mm(self._probes, rows.detach().cpu().float().t(), out=out)
        return out.numpy().T.astype(np.float64, order="C")

    def _scale(self, found: Mark) -> float:
        """What the gradient has been multiplied by, as in clipping its norm."""
        if np.array_equal(found, expected := self._marks.ravel()) and math.isfinite(self._size):
            return 1.0
        if not np.isfinite(found).all():
            raise NotFiniteError(
                f"the gradient of {self._matrix.name} is not finite; check the data and the loss"
            )
        scale = float((found * expected).sum()) / (_length(expected) ** 2 or 1)
        if _length(found - scale * expected) > _ROUNDING * abs(scale) * self._size:
            raise AnalogsimError(
                f"the gradient of {self._matrix.name} has more in it than its products gave since "
                "this optimiser was made, and pulse trains see only those. A weight penalty, "
                "clipping by value and a tied embedding all do that; leave them out, or use "
                "MixedPrecision"
            )
        return scale


def _length(mark: Mark) -> float:
    return math.sqrt(np.square(mark).sum())
