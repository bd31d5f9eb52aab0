"""Input ranges that are chosen once, from data, and then frozen.

Nothing reruns a vector under a frozen range. Too small a range clips inputs and each tile's sums;
too large a one leaves them to the converters' steps and the noise. So ranges are tried on the chip
itself, which needs no model of any of these and works on a board.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from itertools import count, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from analogsim import checks
from analogsim.checks import Floats
from analogsim.chips.array import Array
from analogsim.errors import AnalogsimError
from analogsim.kernels.converters import converter, encode_inputs
from analogsim.kernels.matmul import matmul
from analogsim.torch.matrix import Matrix
from analogsim.torch.metric import Judge, matrices_in
from analogsim.torch.threads import torch_threads

Run = Callable[[Any, Any], object]

_LARGEST_KEPT, _RANDOM_KEPT = 128, 384  # vectors, for each array
_LIMITS = 1e-30, 1e30
_STEPS = 4  # to a doubling
_LEAST_SHARE = 1 / 8  # of a typical vector's need: below it, a noisy chip would do best by silence
_TOLERANCE = 1.02  # of the least squared error, given up as room for inputs that were not seen


def calibrate(
    model: nn.Module, loader: Iterable[Any], *, batches: int | None = None, run: Run | None = None
) -> dict[str, float]:
    """Fix the input range of each matrix on the chip, and return the ranges by name.

    A batch is the model's input, a tuple or list that starts with it, or a dict of its keyword
    arguments. For any other kind, `run(model, batch)` calls the model. `batches` limits how many
    are used. No cell is rewritten. `set_input_ranges(model, None)` undoes it.
    """
    if batches is not None:
        checks.whole_number("batches", batches, 1, 10**9)
    if not (run is None or callable(run)):
        raise AnalogsimError(f"run is {run!r}; use a function of the model and a batch")
    if not isinstance(loader, Iterable):
        raise AnalogsimError(f"loader is a {type(loader).__name__}; use a DataLoader, or a list")
    samples: dict[Matrix, list[_Sample]] = {}

    def look(_: nn.Module) -> float:
        for batch in islice([loader] if isinstance(loader, Tensor | Mapping) else loader, batches):
            (run or _run)(model, batch)
        if not any(any(own) for own in samples.values()):
            raise AnalogsimError(
                "no data reached the chip, or only zeros; check that the loader has batches "
                "left, and that any run calls the model that it is given"
            )
        return 0

    judge = Judge(model, look)
    ranges = {matrix: matrix.frozen_range for matrix in judge.matrices}
    try:
        judge.follow()
        for matrix in ranges:
            matrix.freeze(None)
            samples[matrix] = [_Sample(array) for array in matrix.arrays]
        judge.score([sample.run for own in samples.values() for sample in own])
        with judge.evaluating(), torch_threads():
            found = {each: _best_range(each, own) for each, own in samples.items() if any(own)}
        ranges |= found
    finally:
        for matrix, input_range in ranges.items():
            matrix.freeze(input_range)
    if missed := [matrix.name for matrix in ranges if matrix not in found]:
        warnings.warn(
            f"these saw no data, or only zeros, so their ranges are unchanged: {', '.join(missed)}",
            stacklevel=2,
        )
    return {matrix.name: input_range for matrix, input_range in found.items()}


def input_ranges(model: nn.Module) -> dict[str, float]:
    """Those that are frozen, by name."""
    return {m.name: m.frozen_range for m in matrices_in(model) if m.frozen_range is not None}


def set_input_ranges(model: nn.Module, ranges: Mapping[str, float] | None) -> None:
    """Freeze these, and make all others automatic. No cell is rewritten."""
    matrices = {matrix.name: matrix for matrix in matrices_in(model)}
    if not isinstance(ranges, Mapping | None):
        raise AnalogsimError(
            f"ranges is a {type(ranges).__name__}; use the dict that calibrate returns, or None"
        )
    checked = {}
    for name, value in (ranges or {}).items():
        checks.choice("a name in ranges", name, matrices)
        checked[name] = checks.number(f"the range of {name}", value, *_LIMITS)
    for name, matrix in matrices.items():
        matrix.freeze(checked.get(name))


def _run(model: nn.Module, batch: Any) -> object:
    is_pair = isinstance(batch, tuple | list) and not isinstance(batch, PackedSequence)
    x = batch[0] if is_pair and batch else batch
    if not isinstance(x, Tensor | Mapping | tuple | list):
        raise AnalogsimError(
            f"the loader gives a {type(x).__name__}; give tensors, (x, y) pairs or dicts of "
            "keyword arguments, or pass run=lambda model, batch: ..."
        )
    return model(**x) if isinstance(x, Mapping) else model(x)


class _Top:
    """The vectors with the highest keys so far, and the ranges that they need."""

    def __init__(self, size: int, inputs: int) -> None:
        self._size, self.x = size, np.empty((0, inputs), np.float32)
        self.needs = self._keys = np.empty(0)

    def add(self, x: Floats, needs: NDArray[Any], keys: NDArray[Any]) -> None:
        least = self._keys[-1] if len(self.x) == self._size else 0
        if (new := np.flatnonzero(keys > least)).size:
            new = new[np.argsort(-keys[new], kind="stable")[: self._size]]
            keys = np.concatenate([self._keys, keys[new]])
            kept = np.argsort(-keys, kind="stable")[: self._size]
            self.x, self._keys = np.concatenate([self.x, x[new]])[kept], keys[kept]
            self.needs = np.concatenate([self.needs, needs[new]])[kept]


class _Sample:
    """An array's most demanding input vectors, and random ones that stand for the rest.

    What a vector needs is its automatic range. The sample is false until it has seen any but zeros.
    """

    def __init__(self, array: Array) -> None:
        self._array, self._lots, self._count = array, np.random.default_rng(0), 0
        self.largest = _Top(_LARGEST_KEPT, array.shape[1])
        self.random = _Top(_RANDOM_KEPT, array.shape[1])

    def __bool__(self) -> bool:
        return self._count > 0

    def run(self, x: Floats) -> NDArray[Any]:
        y, holding = self._array(x), self._array.holding
        x, needs = checks.floats(x), np.empty(len(x))
        automatic, dac = tuple(holding.forward.ranging), converter(holding.spec.inputs)
        encode_inputs(x, automatic, dac, (0, 0, 0), np.empty_like(x), needs)
        self._count += int(np.count_nonzero(needs))
        self.largest.add(x, needs, needs)
        self.random.add(x, needs, self._lots.random(len(x)) * (needs > 0))
        return y

    def error_against(self, weights: Floats) -> Callable[[], float]:
        """It gives the error of all that was seen, at the range that the array then has.

        A vector's squared error is relative to its own outputs plus a typical vector's. Otherwise a
        few huge ones, as transformers have, would leave all the others without resolution.
        """
        largest, route = self.largest, self._array.holding.forward
        others = self._count - len(largest.x)
        rest = self.random.x[(self.random.needs <= largest.needs[-1]) & (others > 0)]
        x = np.concatenate([largest.x, rest])
        counts = np.repeat([1, others / max(1, len(rest))], [len(largest.x), len(rest)])
        exact = matmul(x, checks.floats(weights.T)).astype(np.float64)
        sizes = np.square(exact).sum(1)
        if not (useful := sizes > 0).any():
            return lambda: 0.0
        typical = np.quantile(sizes[useful], 0.5, weights=counts[useful], method="inverted_cdf")

        def error() -> float:
            before = route.inputs_clipped, route.outputs_clipped  # a trial's are not the user's
            y = self._array(x)
            route.inputs_clipped, route.outputs_clipped = before
            return float((np.square(y - exact).sum(1) * counts / (sizes + typical)).sum())

        return error


def _best_range(matrix: Matrix, samples: list[_Sample]) -> float:
    """The largest whose error is near the least. Doublings find the place, then finer steps."""
    weights = matrix.values() if matrix.removed is None else matrix.values() * ~matrix.removed
    parts = zip(samples, np.split(weights, len(samples)), strict=True)
    errors = [sample.error_against(own) for sample, own in parts if sample]
    top = max(float(sample.largest.needs[0]) for sample in samples if sample)
    usual = np.median(np.concatenate([sample.random.needs for sample in samples]))
    tried: dict[int, float] = {}

    def at(step: int) -> float:
        return float(np.clip(top * 2 ** (step / _STEPS), *_LIMITS))

    def error(step: int) -> float:
        if step not in tried:
            matrix.freeze(at(step))
            with matrix.named:
                tried[step] = sum(each() for each in errors)
        return tried[step]

    for step in count(math.ceil(math.log2(usual * _LEAST_SHARE / top)) * _STEPS, _STEPS):
        least = min(tried.values(), default=math.inf)
        # Once few vectors clip, twice the least error is noise, which only grows with the range.
        is_past = error(step) > 2 * least and at(step) > 2 * usual
        if is_past or (step > 0 and error(step) * _TOLERANCE >= least):
            break
    best = min(tried, key=error)
    least = min(map(error, range(best - _STEPS + 1, best + _STEPS)))
    return at(max(step for step in tried if error(step) <= least * _TOLERANCE))
