"""A converted model, scored by the user's own function."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from analogsim.checks import Floats
from analogsim.chips.array import Array
from analogsim.errors import AnalogsimError
from analogsim.learning.network import Product
from analogsim.torch.conversion import stay_of
from analogsim.torch.matrix import Matrix

Metric = Callable[[Any], float | Tensor]
"""From a model to one number, on data of the user's."""


def matrices_in(model: nn.Module) -> list[Matrix]:
    """Those of a converted model, or of a part of one. A tied weight comes once."""
    every, modules = stay_of(model).matrices, set(model.modules())
    if own := [each for each in every if any(layer.module in modules for layer in each.owners)]:
        return own
    raise AnalogsimError(
        f"this {type(model).__name__} has no weights on the chip; pass the whole converted model"
    )


class Judge:
    def __init__(self, model: nn.Module, metric: Metric) -> None:
        self.model, self.matrices, self._metric = model, matrices_in(model), metric
        self.stay = stay_of(model)
        if not callable(metric) or isinstance(metric, nn.Module):
            raise AnalogsimError(
                f"metric is a {type(metric).__name__}; use a function from the model to a number, "
                "as in lambda model: accuracy(model, loader)"
            )

    @property
    def arrays(self) -> list[Array]:
        return [array for matrix in self.matrices for array in matrix.arrays]

    def follow(self) -> None:
        """Put the weights on the chip as a score will find them."""
        with self.evaluating():
            self.stay.note_use()
            for matrix in self.matrices:
                matrix.follow()

    def score(self, products: Sequence[Product] | None = None) -> float:
        """On the chip, or with one of `products` in place of each of `arrays`."""
        taps, was_run = [matrix.through for matrix in self.matrices], False

        def through(own: list[Product], part: int, array: Array, x: Floats) -> Any:
            nonlocal was_run
            was_run = True
            return own[part](x) if own else array(x)

        try:
            given = iter(products or ())
            for matrix in self.matrices:
                matrix.through = partial(through, list(islice(given, matrix.form.parts)))
            with self.evaluating():
                value = self._metric(self.model)
        finally:
            for matrix, tap in zip(self.matrices, taps, strict=True):
                matrix.through = tap
        number = _checked(value)
        if not was_run:
            raise AnalogsimError(
                "the metric never ran the model that it was given; use its argument, as in "
                "lambda model: accuracy(model, loader), with data that can be gone through again"
            )
        return number

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """PyTorch's generator is put back too, so a loader that shuffles repeats its order."""
        modes = {module: module.training for module in self.model.modules()}
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                self.model.eval()
                yield
        finally:
            for module, training in modes.items():  # parents first, as train() sets the children
                if module.training != training:
                    module.train(training)


def _checked(value: object) -> float:
    number, shown = value, f"{value!r:.60}"
    if isinstance(value, Tensor | np.ndarray):
        shown = f"{value.dtype} of shape {tuple(value.shape)}"
        number = value.item() if math.prod(value.shape) == 1 else None
    if isinstance(number, bool) or not isinstance(number, Real):
        raise AnalogsimError(
            f"the metric returned {shown}; return one real number, such as a mean over the data"
        )
    if not math.isfinite(number):
        raise AnalogsimError(
            f"the metric returned {float(number)}; return a finite number, for a badly damaged "
            "model too, and use data that can be gone through again"
        )
    return float(number)
