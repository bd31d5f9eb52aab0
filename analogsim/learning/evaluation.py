"""Run a network on a chip, with all of that chip's noise and none that was injected."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from analogsim import checks
from analogsim.checks import Floats
from analogsim.chips.address import ChipOrAddress, opened
from analogsim.chips.array import Clipping
from analogsim.chips.counts import Counts
from analogsim.errors import AnalogsimError
from analogsim.learning.data.dataset import Data, column_names, column_order, feature_matrix
from analogsim.learning.data.strings import string_array
from analogsim.learning.encoding import Inputs
from analogsim.learning.forward import outputs_on
from analogsim.learning.losses import check_tolerance, right_rows
from analogsim.learning.matching import check_inputs, check_network, dataset_for, encoding_of
from analogsim.learning.mlp import MLP
from analogsim.learning.network import Network
from analogsim.learning.placement import Placement, clear_for_ageing, place
from device_profiles.synapses import MAX_AGE_S

_UNCLIPPED, _NO_WORK = Clipping(), Counts()


@dataclass(frozen=True)
class Evaluation:
    accuracy: float | None
    """The share of rows given the right class, from 0 to 1. None for regression."""
    rmse: float | None
    """The root-mean-square error, in the targets' units. None for classification."""
    split: str
    """Which rows: "test", "train", or "given" for a plain pair of arrays."""
    rows: int
    clipped: Clipping
    predictions: NDArray[Any] = field(repr=False, compare=False)
    counts: Counts = field(default=_NO_WORK, repr=False, compare=False)
    """The chip's work for `evaluate`, with any writes and any measuring of drift."""

    @property
    def metric(self) -> tuple[str, float]:
        """The name and value of whichever of accuracy and rmse applies."""
        return ("accuracy", self.accuracy or 0.0) if self.rmse is None else ("rmse", self.rmse)


class Scorer:
    """Rows made ready once, for scoring a network as often as needed."""

    def __init__(
        self, net: Network, data: Data, split: str | None = None, tolerance: float | None = None
    ) -> None:
        is_pair, data = isinstance(data, tuple), dataset_for(net, data)
        if is_pair or not split:
            split = data.scored_split
        x, self._y = data.rows(split)
        self.split = "given" if is_pair else split
        if not len(x):
            raise AnalogsimError(f"{data.name} has no {split} rows; leave out split")
        self._net, self._encoding = net, encoding_of(net, data.classes)
        self._tolerance = tolerance
        if tolerance is not None:
            self._tolerance = checks.number("tolerance", tolerance, 1e-9, 1, is_share=True)
            if data.classes is None:
                raise AnalogsimError("a tolerance is for scoring classes; leave it out here")
            check_tolerance(self._tolerance, net.output)
        if self._encoding.classes is not None:
            self._y = np.array(self._encoding.classes)[self._encoding.class_indices(self._y)]
        self.inputs = self._encoding.inputs(x)

    @property
    def is_regression(self) -> bool:
        return self._encoding.classes is None

    @cached_property
    def targets(self) -> Floats:
        return self._encoding.targets(self._y)

    def score(self, placement: Placement, inputs: Inputs | None = None) -> Evaluation:
        """On the chip, with the rows' own inputs or others in their place."""
        before = placement.clipped()
        outputs = outputs_on(self._net, placement, self.inputs if inputs is None else inputs)
        return self.judge(outputs, placement.clipped(since=before))

    def judge(self, outputs: Floats, clipped: Clipping = _UNCLIPPED) -> Evaluation:
        predictions = self._encoding.predictions(outputs, self._net.threshold)
        accuracy = rmse = None
        if self.is_regression:
            rmse = math.sqrt(np.mean(np.square(predictions - self._y)))
        elif self._tolerance is None:
            accuracy = float(np.mean(predictions == self._y))
        else:
            right = right_rows(self._net.loss, outputs, self.targets, self._tolerance)
            accuracy = float(right.mean())
        return Evaluation(accuracy, rmse, self.split, len(outputs), clipped, _plain(predictions))


def evaluate(
    net: Network,
    data: Data,
    chip: ChipOrAddress = "ideal",
    *,
    split: str | None = None,
    tolerance: float | None = None,
    age_s: float | None = None,
    compensate: bool = True,
) -> Evaluation:
    """Score the test rows, or the training rows if `split` is "train" or there are no others.

    With `tolerance`, a row is right only if every output is that close to its target.
    Weights that are already on the chip are not written again. With `age_s`, the chip then waits
    so many seconds more, and `compensate` is as for `Chip.wait`.
    """
    scorer = Scorer(net, data, split, tolerance)
    age_s = checked_age(age_s, compensate)
    with opened(chip) as connected:
        before, placement = connected.counts, place(net, connected)
        if age_s is not None:
            clear_for_ageing(net, connected)
            connected.wait(age_s, compensate=compensate)
        return replace(scorer.score(placement), counts=connected.counts - before)


def checked_age(age_s: float | None, compensate: bool) -> float | None:
    if age_s is not None:
        age_s = checks.number("age_s", age_s, 0, MAX_AGE_S)
    if not checks.flag("compensate", compensate) and age_s is None:
        raise AnalogsimError("drift is compensated after a wait; give an age too, or 0 for none")
    return age_s


def predict(net: Network, x: ArrayLike, chip: ChipOrAddress = "ideal") -> NDArray[Any]:
    """A label, or targets in the data's units, for each row or string of x."""
    check_network(net)
    encoding = encoding_of(net, None)
    if isinstance(net, MLP):
        given = checks.numbers("x", x)
        rows = feature_matrix("x", given[None] if given.shape == net.sizes[:1] else given)
        check_inputs(net, rows.shape[1], "x")
        rows = rows[:, column_order("x", column_names(x), encoding.feature_names) or slice(None)]
    else:
        rows = string_array("x", [x] if isinstance(x, str) else x)
    with opened(chip) as connected:
        outputs = outputs_on(net, place(net, connected), encoding.inputs(rows))
    return _plain(encoding.predictions(outputs, net.threshold))


def _plain(predictions: NDArray[Any]) -> NDArray[Any]:
    """A single target comes back as a vector, so that it compares with the user's own."""
    return predictions[:, 0] if predictions.shape[1:] == (1,) else predictions
