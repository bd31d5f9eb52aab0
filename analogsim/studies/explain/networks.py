"""`explain`, for this package's own networks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from analogsim.checks import Floats
from analogsim.chips.address import ChipOrAddress
from analogsim.chips.array import Array
from analogsim.chips.backend import ChipSpec
from analogsim.chips.chip import Chip
from analogsim.errors import AnalogsimError
from analogsim.learning.data.dataset import Data
from analogsim.learning.encoding import Inputs
from analogsim.learning.evaluation import Scorer
from analogsim.learning.forward import in_parts
from analogsim.learning.losses import ROW_LOSSES
from analogsim.learning.matching import check_network
from analogsim.learning.network import Network, Product
from analogsim.learning.neurons import check_fits
from analogsim.learning.placement import clear_for_ageing, place
from analogsim.progress import Progress, silent
from analogsim.studies.explain.attribution import Measure
from analogsim.studies.explain.explanation import Explanation
from analogsim.studies.explain.layers import ClipCounter
from analogsim.studies.explain.study import Announce, Study
from analogsim.studies.explain.subject import Outcome, Seated, Weights
from analogsim.studies.twins.twin import Twin
from device_profiles import Profile
from firmware_bridge.device import Feature

DEFAULT_TRIALS = 20


def explain(
    net: Network,
    data: Data,
    chip: ChipOrAddress | None = None,
    *,
    twin: str | Path | Profile | Twin | None = None,
    trials: int = DEFAULT_TRIALS,
    tolerance: float | None = None,
    age_s: float | None = None,
    compensate: bool = True,
    announce: Announce = lambda _: None,
    progress: Progress = silent,
) -> Explanation:
    """Why the network does worse on this chip than in ideal arithmetic, by source and by layer.

    A board's sources come from its `twin`. Without one, the cells under the network are
    characterised, if that harms nothing; `announce` is given the plan first, and may raise to stop
    there. `tolerance`, `age_s` and `compensate` are as for `evaluate`.
    """
    check_network(net)
    if chip is None:  # optional only so that a call meant for analogsim.torch is told so
        raise AnalogsimError('explain needs the chip, as in explain(net, data, "pcm")')
    study = Study(twin, trials, age_s, compensate, len(net.layers), announce, progress)
    return study.run(NetworkSubject(net, data, tolerance), chip)


class NetworkSubject:
    """A network and the rows that it is scored on."""

    def __init__(self, net: Network, data: Data, tolerance: float | None) -> None:
        self._net, self._scorer = net, Scorer(net, data, tolerance=tolerance)
        self.split = self._scorer.split
        self.rows: int | None = len(self._scorer.inputs)

    def weights(self) -> list[Weights]:
        net = self._net
        return [
            Weights(f"layer {index}", layer.T, net.removed[index].T if net.removed else None)
            for index, layer in enumerate(net.layers)
        ]

    def measures(self, ideal: list[float]) -> tuple[Measure, ...]:
        score, loss = ideal
        metric = Measure("accuracy", higher_is_better=True, least=0.01)
        if self._scorer.is_regression:
            metric = Measure("rmse", least=0.05 * score)
        return metric, Measure("loss", least=0.1 * loss)

    def run(self, chip: Chip, arrays: Sequence[Array], products: Sequence[Product]) -> Outcome:
        """The scores are the metric, and the training loss for each row."""
        net, scorer = self._net, self._scorer
        if Feature.CHAINED in chip.spec.features:
            assert isinstance(scorer.inputs, np.ndarray)
            outputs = in_parts(partial(_chained, chip, arrays), scorer.inputs)
            if isinstance(products[0], ClipCounter):
                products[0].note(scorer.inputs)
        else:
            run = partial(net.outputs, products, activated=bool(chip.spec.neuron))
            outputs = in_parts(run, scorer.inputs)
        losses = ROW_LOSSES[net.loss or "squared-error"](outputs, scorer.targets)[0]
        scores = [scorer.judge(outputs).metric[1], float(losses.mean(dtype=np.float64))]
        return Outcome(scores, [outputs])

    def check_fits(self, spec: ChipSpec) -> None:
        check_fits(self._net, spec)

    @contextmanager
    def visit(self, chip: Chip, *, to_age: bool = False) -> Iterator[Seated]:
        net, name = self._net, chip.spec.name
        visiting, placement = net not in chip.residents, place(net, chip)
        is_pulsed, notes = placement.weight_ranges is not None, []
        if chip.profile is None and net.pulsed_on(name) and not is_pulsed:
            notes.append(
                "The network was trained by pulses, and has been written again as it was last read."
            )
        trained_here = net.home is not None and net.home.chip_name == name
        try:
            if to_age:
                clear_for_ageing(net, chip)
            yield Seated(placement.arrays, is_pulsed, trained_here, notes)
        finally:
            if visiting:
                chip.release(net)

    def release(self, chip: Chip) -> None:
        chip.release(self._net)


def _chained(chip: Chip, arrays: Sequence[Array], x: Inputs) -> Floats:
    """As `Chip.chain`, also for arrays on several variants of the chip."""
    assert isinstance(x, np.ndarray)
    first, (samples, writes) = arrays[0].holding, chip.counters
    if all(array.holding.state is first.state for array in arrays):
        return chip.chain(arrays, x)
    y = np.empty((len(x), arrays[-1].shape[0]), np.float32)
    blocks = [array.holding.block() for array in arrays]
    steps = np.full(y.shape[1], chip.spec.output_step)
    first.state.backend.chain(blocks, x, first.forward.ranging, steps, samples, y)
    chip.counters = samples + len(x), writes
    return y
