"""Losses. Each gives its value, and its gradient with respect to the outputs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from analogsim.checks import Floats
from analogsim.errors import AnalogsimError
from analogsim.learning.encoding import TANH_TARGET

type RowLoss = Callable[[Floats, Floats], tuple[NDArray[Any], Floats]]
type Loss = Callable[[Floats, Floats], tuple[float, Floats]]


def squared_error(outputs: Floats, targets: Floats) -> tuple[NDArray[Any], Floats]:
    """Half the squared distance."""
    error = outputs - targets
    return 0.5 * np.square(error, dtype=np.float64).sum(1), error


def cross_entropy(outputs: Floats, targets: Floats) -> tuple[NDArray[Any], Floats]:
    """Of the outputs' softmax. A lone output is the log-odds of the second class."""
    if outputs.shape[1] == 1:
        logits, both = np.hstack([0 * outputs, outputs]), np.hstack([1 - targets, targets])
        losses, gradient = cross_entropy(logits, both)
        return losses, gradient[:, 1:].copy()
    shifted = outputs - outputs.max(1, keepdims=True)
    odds = np.exp(shifted)
    totals = odds.sum(1, keepdims=True)
    odds /= totals
    return np.log(totals[:, 0]) - np.einsum("ij,ij->i", shifted, targets), odds - targets


def _summed(loss: RowLoss, outputs: Floats, targets: Floats) -> tuple[float, Floats]:
    losses, gradient = loss(outputs, targets)
    return float(losses.sum()), gradient


ROW_LOSSES: dict[str, RowLoss] = {"cross-entropy": cross_entropy, "squared-error": squared_error}
LOSSES: dict[str, Loss] = {name: partial(_summed, loss) for name, loss in ROW_LOSSES.items()}
"""Summed over the rows."""


def check_tolerance(tolerance: float, output: str) -> None:
    """Refuse one that an output could meet for two classes at once."""
    if tolerance > (most := TANH_TARGET if output == "tanh" else 0.5):
        raise AnalogsimError(
            f"tolerance is {tolerance:g}, which {output} outputs could meet with the wrong class; "
            f"use at most {most:g}"
        )


def right_rows(
    loss: str | None, outputs: Floats, targets: Floats, tolerance: float
) -> NDArray[np.bool_]:
    """Those with every error within the tolerance: of the probabilities, under cross-entropy."""
    errors = cross_entropy(outputs, targets)[1] if loss == "cross-entropy" else outputs - targets
    return np.asarray(np.abs(errors).max(1) < tolerance)
