"""Remove a converted model's weights, and see what survives."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import pandas as pd
import torch
from torch import nn

from analogsim.chips.array import Array
from analogsim.progress import Progress, silent
from analogsim.studies.damage import (
    DEFAULT_TRIALS,
    Masks,
    Score,
    Shapes,
    Subject,
    check_alike,
    sweep,
)
from analogsim.studies.faults import DEFAULT_FRACTIONS, RemovalOrder, fault_table, removal
from analogsim.torch.conversion import copied
from analogsim.torch.matrix import Matrix
from analogsim.torch.metric import Judge, Metric, matrices_in
from analogsim.torch.threads import torch_threads


def fault_sweep(
    model: nn.Module | Sequence[nn.Module],
    metric: Metric,
    *,
    fractions: Iterable[float] = DEFAULT_FRACTIONS,
    trials: int = DEFAULT_TRIALS,
    seed: int = 0,
    progress: Progress = silent,
) -> pd.DataFrame:
    """`metric(model)` with each share of the weights on the chip removed, `trials` times over.

    The table is that of `analogsim.fault_sweep`. Each model runs on its own chip as that now is,
    under `eval()` and `no_grad`, and is left as it was.
    """
    judges = [Judge(each, metric) for each in (model if isinstance(model, Sequence) else [model])]
    check_alike((_shapes(each.matrices) for each in judges), "model")
    with torch_threads():
        scores = sweep(removal(fractions, seed), list(map(_visit, judges)), trials, progress)
    return fault_table(scores)


def remove_weights[Model: nn.Module](model: Model, fraction: float, seed: int = 0) -> Model:
    """A copy that has lost that share of its weights on the chip, for good.

    Training, writes and ageing leave them removed. They are zero in the copy's parameters, unless
    a layer computes its weights or a digital one shares them.
    """
    matrices = matrices_in(model)
    masks = RemovalOrder(_shapes(matrices), _removed(matrices), seed).masks(fraction)
    damaged = copied(model)
    holders = Counter(id(p) for each in damaged.modules() for p in each._parameters.values())
    for matrix, mask in zip(matrices_in(damaged), masks, strict=True):
        matrix.release()  # or only the layers that lose nothing would keep their age
        if not mask.any():
            continue
        matrix.set_removed(removed := np.ascontiguousarray(mask.T))
        if not matrix.is_computed and holders[id(matrix.parameter)] == len(matrix.owners):
            stored = mask if matrix.form.is_turned else removed.reshape(matrix.stored_shape)
            weight = matrix.parameter.detach()
            weight.masked_fill_(torch.as_tensor(stored, device=weight.device), 0)
    return damaged


class _ScoredModel:
    split = "given"

    def __init__(self, judge: Judge) -> None:
        self._judge, self.chip = judge, judge.stay.chip
        self.arrays: Sequence[Array] = judge.arrays
        self.shapes, self.removed = _shapes(judge.matrices), _removed(judge.matrices)

    def set_removed(self, masks: Masks) -> None:
        for matrix, mask in zip(self._judge.matrices, masks, strict=True):
            if matrix.removed is not None or mask.any():
                matrix.set_removed(mask.T)

    def score(self) -> Score:
        return "metric", self._judge.score()


@contextmanager
def _visit(judge: Judge) -> Iterator[Subject]:
    judge.follow()
    with ExitStack() as undoing:  # it restores every matrix, even if a board fails at one
        for matrix in judge.matrices:
            undoing.callback(_restore, matrix, matrix.removed)
        yield _ScoredModel(judge)


def _restore(matrix: Matrix, removed: np.ndarray | None) -> None:
    if matrix.removed is not removed:
        matrix.set_removed(removed)


def _shapes(matrices: Sequence[Matrix]) -> Shapes:
    """As the cells lie, so that no mask has to be transposed on its way to them."""
    return [matrix.shape[::-1] for matrix in matrices]


def _removed(matrices: Sequence[Matrix]) -> Masks | None:
    if all(matrix.removed is None for matrix in matrices):
        return None
    return [
        np.zeros(matrix.shape[::-1], np.bool_) if matrix.removed is None else matrix.removed.T
        for matrix in matrices
    ]
