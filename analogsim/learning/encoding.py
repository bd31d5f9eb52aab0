"""Between a data set's values and a network's inputs and outputs. Fitted once, on training rows."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from analogsim.checks import Floats
from analogsim.errors import AnalogsimError
from analogsim.learning.data.dataset import Dataset, Label
from analogsim.learning.data.strings import Strings

type Inputs = Floats | Strings

_VALUES_AT_A_TIME = 16_000  # keeps the float64 temporaries in cache
_SAMPLED_ROWS = 512  # enough to place a column's middle and usual spread
_KNEE = 4.0
TANH_TARGET = 0.8  # short of 1, which a chip's neuron may never reach


@dataclass(frozen=True, eq=False)
class Encoding:
    """A scale's rows are the value that maps to 0, and the span that maps to 1.

    Inputs have a third: the knee, past which a scaled value grows only as its logarithm.
    """

    input_scale: NDArray[np.float64]
    target_scale: NDArray[np.float64]
    classes: tuple[Label, ...] | None
    feature_names: tuple[str, ...] | None = None
    alphabet: str | None = None
    """For strings, which have no input scale."""

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Encoding)
            and all(map(np.array_equal, vars(self).values(), vars(other).values()))
        )

    @classmethod
    def of_strings(cls, alphabet: str, classes: tuple[Label, ...] | None) -> Self:
        return cls(np.empty((3, 0)), _unchanged(1), classes, alphabet=alphabet)

    @classmethod
    def fitted(cls, data: Dataset, outputs: int, output: str, *, signed: bool = True) -> Self:
        """Targets span 0 to 1, or most of a tanh's range. Linear numeric ones are standardised.

        Unless `signed`, no input is centred, so that none is negative.
        """
        if data.classes is not None:
            target_scale = _unchanged(outputs)
        elif output == "linear":
            target_scale = _scale(data.y_train.mean(0), data.y_train.std(0))
        else:
            target_scale = _scale(data.y_train.min(0), np.ptp(data.y_train, 0))
        if output == "tanh":
            low, span = target_scale
            target_scale = np.stack([low + span / 2, span / (2 * TANH_TARGET)])
        input_scale = _input_scale(data.x_train, signed=signed)
        return cls(input_scale, target_scale, data.classes, data.feature_names)

    @classmethod
    def unscaled(cls, inputs: int, outputs: int, classes: tuple[Label, ...] | None) -> Self:
        return cls(
            np.vstack([_unchanged(inputs), np.full(inputs, np.inf)]), _unchanged(outputs), classes
        )

    def inputs(self, x: NDArray[Any]) -> Inputs:
        """Numbers are scaled, and get a last column of ones that drives the biases."""
        if self.alphabet is not None:
            return Strings.encoded(x, self.alphabet)
        origin, span, knee = self.input_scale
        encoded = np.empty((len(x), x.shape[1] + 1), np.float32)
        encoded[:, -1], step = 1, 1 + _VALUES_AT_A_TIME // x.shape[1]
        for start in range(0, len(x), step):
            rows = slice(start, start + step)
            scaled = (x[rows] - origin) / span
            if max(scaled.max(), -scaled.min()) > knee.min():
                tame = np.clip(scaled, -knee, knee)
                scaled = tame + np.sign(scaled) * np.log1p(np.abs(scaled - tame))
            encoded[rows, :-1] = scaled
        return encoded

    def targets(self, y: NDArray[Any]) -> Floats:
        origin, span = self.target_scale
        if self.classes is not None:
            wanted = np.arange(len(self.classes))[-span.size :]  # a lone output is the second's
            y = self.class_indices(y)[:, None] == wanted
        return np.ascontiguousarray((y - origin) / span, np.float32)

    def class_indices(self, y: NDArray[Any]) -> NDArray[np.int64]:
        known = {str(label): index for index, label in enumerate(self.classes or ())}
        labels, places = np.unique(y, return_inverse=True)
        for label in map(str, labels):
            if label not in known:
                raise AnalogsimError(
                    f'the label "{label}" is not one that the network was trained on: '
                    f"{', '.join(known)[:200]}"
                )
        return np.array([known[str(label)] for label in labels], np.int64)[places]

    def predictions(self, outputs: Floats, threshold: float) -> NDArray[Any]:
        """Labels, or targets in the data's units. A lone output picks a class at `threshold`."""
        origin, span = self.target_scale
        if self.classes is None:
            return np.asarray(outputs * span + origin)
        lone = outputs.shape[1] == 1
        winners = (outputs * span + origin > threshold)[:, 0] * 1 if lone else outputs.argmax(1)
        return np.asarray(np.array(self.classes)[winners])


def _input_scale(x: NDArray[Any], *, signed: bool) -> NDArray[np.float64]:
    """Origins, spans and knees.

    A column that rests on a floor, as pixels, counts and bits do, keeps that floor as its zero.
    Any other is centred, since uncentred inputs train badly. The span reaches the farthest value,
    unless that is an outlier, which would squeeze all the others together.
    """
    low, high = x.min(0).astype(np.float64), x.max(0).astype(np.float64)
    sample = np.sort(x[:: 1 + len(x) // _SAMPLED_ROWS].T.astype(np.float64, order="C"))
    rows = sample.shape[1]
    has_floor = (sample[:, min(rows - 1, max(1, rows // 50))] == low) | (not signed)
    origin = np.where(has_floor, low, (sample[:, (rows - 1) // 2] + sample[:, rows // 2]) / 2)
    distances = np.sort(np.abs(sample - origin[:, None]))
    # The 95th percentile of the distances that are not zero.
    place = rows - 1 - (np.count_nonzero(distances, 1) + 10) // 20
    usual, farthest = (
        distances[np.arange(len(origin)), place],
        np.maximum(high - origin, origin - low),
    )
    span = np.where((usual > 0) & (farthest > 2 * _KNEE * usual), 2 * usual, farthest)
    return np.vstack([_scale(origin, span), np.full(len(origin), _KNEE)])


def _scale(origin: NDArray[Any], span: NDArray[Any]) -> NDArray[np.float64]:
    # A constant column has no span; its own size keeps a later, different value in proportion.
    fallback = np.where(origin == 0, 1, np.abs(origin))
    return np.stack([origin, np.where(span > 1e-14 * np.abs(origin), span, fallback)])


def _unchanged(columns: int) -> NDArray[np.float64]:
    return np.stack([np.zeros(columns), np.ones(columns)])
