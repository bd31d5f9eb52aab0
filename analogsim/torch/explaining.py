"""`explain`, for a converted model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from analogsim import checks
from analogsim.checks import Floats
from analogsim.chips.array import Array
from analogsim.chips.backend import ChipSpec
from analogsim.chips.chip import Chip
from analogsim.errors import AnalogsimError
from analogsim.learning.network import Product
from analogsim.progress import Progress, silent
from analogsim.studies.explain.attribution import Measure
from analogsim.studies.explain.explanation import Explanation
from analogsim.studies.explain.layers import unwarned
from analogsim.studies.explain.study import Announce, Study
from analogsim.studies.explain.subject import Outcome, Seated, Weights, spread
from analogsim.studies.twins.twin import Twin
from analogsim.torch.matrix import Matrix
from analogsim.torch.metric import Judge, Metric
from analogsim.torch.tensors import to_host
from analogsim.torch.threads import torch_threads
from device_profiles import Profile

DEFAULT_TRIALS, DEFAULT_TOP_LAYERS = 5, 8

_MOST_OUTPUTS, _VALUES_AN_OUTPUT = 256, 2**14


def explain(
    model: nn.Module,
    metric: Metric,
    *,
    higher_is_better: bool = True,
    twin: str | Path | Profile | Twin | None = None,
    trials: int = DEFAULT_TRIALS,
    top_layers: int = DEFAULT_TOP_LAYERS,
    age_s: float | None = None,
    compensate: bool = True,
    announce: Announce = lambda _: None,
    progress: Progress = silent,
) -> Explanation:
    """Why `metric(model)` is worse on the chip than in ideal arithmetic, by source and by layer.

    With many layers, each is tried alone once, and only the worst `top_layers` get every trial.
    The other options are those of `analogsim.explain`.
    """
    judge, sense = Judge(model, metric), checks.flag("higher_is_better", higher_is_better)
    study = Study(twin, trials, age_s, compensate, top_layers, announce, progress)
    with torch_threads():
        return study.run(_ModelSubject(judge, sense), judge.stay.chip)


class _ModelSubject:
    """The model itself runs every trial, with its products sent to other arrays."""

    split = "given"
    rows: int | None = None

    def __init__(self, judge: Judge, higher_is_better: bool) -> None:
        self._judge, self._higher_is_better = judge, higher_is_better

    def weights(self) -> list[Weights]:
        judge = self._judge
        with unwarned(judge.arrays):
            judge.score()  # some layers show only when they run that they compute their weights
        with judge.evaluating():
            return [part for matrix in judge.matrices for part in _parts(matrix)]

    def measures(self, ideal: list[float]) -> tuple[Measure, ...]:
        share = 0.01 if self._higher_is_better else 0.05  # as for accuracy, and for RMS error
        return (Measure("metric", self._higher_is_better, share * abs(ideal[0])),)

    def run(self, chip: Chip, arrays: Sequence[Array], products: Sequence[Product]) -> Outcome:
        judge, outputs = self._judge, list[Floats]()

        def keep(_model: nn.Module, _inputs: object, result: object) -> None:
            for tensor in _float_tensors(result):
                if len(outputs) < _MOST_OUTPUTS:
                    outputs.append(_sample(tensor))

        own, vectors = judge.stay.chip, judge.stay.chip.counters[0]
        with judge.model.register_forward_hook(keep):
            score = judge.score(products)
        if chip is not own and own.counters[0] != vectors:
            raise AnalogsimError(
                "the metric runs products on the chip that explain cannot take apart: those of a "
                "layer tied to another's transpose, or of layers outside this model. Keep such a "
                "layer digital with exclude, or pass the whole model"
            )
        return Outcome([score], outputs)

    def check_fits(self, spec: ChipSpec) -> None:
        """Any matrix fits a chip without neurons."""

    @contextmanager
    def visit(self, chip: Chip, *, to_age: bool = False) -> Iterator[Seated]:
        judge = self._judge
        judge.follow()
        pulsed = [matrix.name for matrix in judge.matrices if matrix.is_pulsed]
        written = [matrix.name for matrix in judge.matrices if not matrix.is_pulsed]
        if pulsed and written:
            raise AnalogsimError(
                f"{pulsed[0]} was set by pulses and {written[0]} was written, so they have no one "
                "ideal to be compared with; pulse every layer on the chip, or convert the model "
                "again, which writes them all"
            )
        if to_age:
            with judge.evaluating():
                judge.stay.prepare_to_age()
        yield Seated(judge.arrays, bool(pulsed))
        judge.follow()

    def release(self, chip: Chip) -> None:
        self._judge.stay.release()


def _parts(matrix: Matrix) -> Iterator[Weights]:
    count = matrix.form.parts
    masks = [None] * count if matrix.removed is None else np.split(matrix.removed, count)
    for values, removed in zip(np.split(matrix.values(), count), masks, strict=True):
        yield Weights(matrix.name, values, removed)


def _float_tensors(result: object) -> Iterator[Tensor]:
    if isinstance(result, Tensor):
        if result.is_floating_point() and result.numel():
            yield result
    elif isinstance(result, Mapping):
        yield from _float_tensors(list(result.values()))
    elif is_dataclass(result):
        yield from _float_tensors(getattr(result, "__dict__", {}))
    elif isinstance(result, list | tuple):
        for each in result:
            yield from _float_tensors(each)


def _sample(tensor: Tensor) -> Floats:
    """Some of its values. Infinite ones, such as masked logits, count as zero."""
    places = torch.as_tensor(spread(tensor.numel(), _VALUES_AN_OUTPUT), device=tensor.device)
    return to_host(tensor.take(places).float().nan_to_num(0, 0, 0))
