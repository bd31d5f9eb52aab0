"""What `explain` needs of any kind of network, and what it compares each run with."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from analogsim.checks import Floats
from analogsim.chips.address import connect
from analogsim.chips.array import Array
from analogsim.chips.backend import ChipSpec
from analogsim.chips.chip import Chip
from analogsim.learning.activations import ACTIVATIONS
from analogsim.learning.network import Product
from analogsim.studies.explain.attribution import Measure, Scores
from analogsim.studies.explain.layers import (
    ClipCounter,
    Clipped,
    Outputs,
    layer_outputs,
    squared_distances,
)
from analogsim.studies.explain.wording import listed

# What each layer is given on its own: so many vectors, but fewer of very long ones.
_MOST_VECTORS, _FEWEST_VECTORS, _MOST_VALUES = 1024, 64, 2**20
_GOLDEN = (math.sqrt(5) - 1) / 2
_SAME = 1e-4


class Weights(NamedTuple):
    """Those of one array. A layer may have several, of one shape."""

    layer: str
    values: Floats
    """(outputs, inputs), as is `removed`."""
    removed: NDArray[np.bool_] | None


class Outcome(NamedTuple):
    scores: list[float]
    outputs: Outputs
    """The network's own, or the same sample of them in every run. There may be none."""


class Seated(NamedTuple):
    """A network on the chip that is being explained."""

    arrays: Sequence[Array]
    is_pulsed: bool = False
    trained_here: bool = False
    notes: Sequence[str] = ()


class Subject(Protocol):
    """A network, and how it is scored. Arrays and products come in the order of `weights`."""

    split: str
    rows: int | None

    def weights(self) -> Sequence[Weights]: ...

    def measures(self, ideal: list[float]) -> tuple[Measure, ...]:
        """One for each of a run's scores, given those of ideal arithmetic."""

    def run(self, chip: Chip, arrays: Sequence[Array], products: Sequence[Product]) -> Outcome:
        """With each product in place of its array, which is on that chip or a variant of it."""

    def check_fits(self, spec: ChipSpec) -> None: ...

    def visit(self, chip: Chip, *, to_age: bool = False) -> AbstractContextManager[Seated]:
        """Afterwards it is on the chip if it was before. To age, it needs tiles of its own."""

    def release(self, chip: Chip) -> None:
        """Free its tiles during a visit."""


class Reference:
    """A subject in ideal arithmetic: its scores, and what each layer takes and gives."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.weights = subject, subject.weights()
        with connect("ideal") as chip:
            arrays = [chip.program(each.values) for each in self.weights]
            for array, each in zip(arrays, self.weights, strict=True):
                array.set_removed(each.removed)
            # The first run counts each array's vectors, so that the second can sample them evenly.
            counters = [_Sampler(array, 0, 1) for array in arrays]
            first = subject.run(chip, arrays, counters)
            parts: dict[str, list[int]] = {}
            for index, each in enumerate(self.weights):
                parts.setdefault(each.layer, []).append(index)
            samplers = [
                _Sampler(array, counter.seen, len(parts[each.layer]))
                for array, counter, each in zip(arrays, counters, self.weights, strict=True)
            ]
            second = subject.run(chip, arrays, samplers)
            self._inputs = [np.concatenate(each.kept) for each in samplers]
            self.layers = {
                name: own for name, own in parts.items() if any(len(self._inputs[i]) for i in own)
            }
            """The arrays of each layer that is run, by their places."""
            self._sums = self.layer_outputs(chip, arrays)
        self._outputs = first.outputs
        if not first.outputs or self._error(second.outputs) > _SAME:
            self._outputs = ()
        self.measures = subject.measures(first.scores) + (Measure("error"),) * bool(self._outputs)
        self.ideal: Scores = np.array([self._judged(first)])
        idle = [name for name in parts if name not in self.layers]
        self.notes = _cautions(first, second, idle, has_error=bool(self._outputs))

    def score(
        self, chip: Chip, arrays: Sequence[Array], products: Sequence[Product] | None = None
    ) -> list[float]:
        """By each of `measures`."""
        return self._judged(self.subject.run(chip, arrays, products or arrays))

    def metered(self, chip: Chip, arrays: Sequence[Array]) -> tuple[list[float], list[Clipped]]:
        """The same, with each layer's clipping."""
        meters = [ClipCounter(chip, array) for array in arrays]
        scores = self.score(chip, arrays, meters)
        parts = ([meters[index].clipped() for index in own] for own in self.layers.values())
        return scores, [Clipped(*np.mean(each, 0).tolist()) for each in parts]

    def layer_outputs(self, chip: Chip, arrays: Sequence[Array]) -> Outputs:
        """For the inputs that each layer has in ideal arithmetic."""
        outputs = layer_outputs(chip, arrays, self._inputs)
        return [np.concatenate([outputs[index] for index in own]) for own in self.layers.values()]

    def ideal_layer_outputs(self, chip: Chip) -> Outputs:
        return list(map(ACTIVATIONS[chip.spec.neuron or "linear"].value, self._sums))

    def _judged(self, outcome: Outcome) -> list[float]:
        return outcome.scores + ([self._error(outcome.outputs)] if self._outputs else [])

    def _error(self, outputs: Outputs) -> float:
        """The relative RMS error. An output that is missing or of another shape is wholly wrong."""
        matched = [
            outputs[index]
            if index < len(outputs) and outputs[index].shape == ideal.shape
            else np.zeros_like(ideal)
            for index, ideal in enumerate(self._outputs)
        ]
        found, exact = ([np.concatenate(each, axis=None)] for each in (matched, self._outputs))
        return math.sqrt(squared_distances(found, exact, exact)[0])


def spread(count: int, most: int) -> NDArray[np.int64]:
    """Up to `most` places below `count`. A fixed stride could meet one corner of every image."""
    if count <= most:
        return np.arange(count)
    return np.unique((np.arange(most) * _GOLDEN % 1 * count).astype(np.int64))


def _cautions(first: Outcome, second: Outcome, idle: list[str], *, has_error: bool) -> list[str]:
    notes = [f"These layers were never run, and are left out: {listed(idle)}."] if idle else []
    if not math.isclose(one := first.scores[0], other := second.scores[0], rel_tol=_SAME):
        notes.append(
            f"The metric does not repeat: ideal arithmetic gave {one:.4g} and then {other:.4g}. "
            "No interval covers that, so give it the same data every time."
        )
    if not has_error:
        notes.append(
            "There is no output error, since the network's outputs "
            + ("differ from one ideal run to the next." if first.outputs else "were never seen.")
        )
    return notes


class _Sampler:
    """One of a layer's `parts` arrays, that keeps some of the `expected` vectors."""

    def __init__(self, array: Array, expected: int, parts: int) -> None:
        most = min(max(_MOST_VALUES // (parts * max(array.shape)), _FEWEST_VECTORS), _MOST_VECTORS)
        self._array, self._places, self.seen = array, spread(expected, most), 0
        self.kept = [np.empty((0, array.shape[1]), np.float32)]

    def __call__(self, x: Floats) -> Any:
        start, stop = np.searchsorted(self._places, [self.seen, self.seen + len(x)])
        if start < stop:
            self.kept.append(x[self._places[start:stop] - self.seen])
        self.seen += len(x)
        return self._array(x)
