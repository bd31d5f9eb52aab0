"""Run one of this package's networks: ideally, on a chip, and on variants of a simulated one."""

import math
from collections.abc import Collection, Iterator, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from analogsim.checks import Floats
from analogsim.chips.address import connect
from analogsim.chips.array import Array
from analogsim.chips.chip import Chip
from analogsim.kernels.converters import InputRanging
from analogsim.learning.activations import ACTIVATIONS
from analogsim.learning.data.dataset import Data
from analogsim.learning.encoding import Inputs
from analogsim.learning.evaluation import Scorer
from analogsim.learning.forward import in_parts, outputs_on
from analogsim.learning.losses import ROW_LOSSES
from analogsim.learning.network import Home, Network, Product
from analogsim.learning.placement import Placement, place, place_with
from analogsim.studies.explain.attribution import Measure, Scores
from analogsim.studies.explain.layers import (
    ClipCounter,
    Clipped,
    Outputs,
    layer_outputs,
    squared_distances,
    unwarned,
)
from analogsim.studies.explain.sources import WEIGHT_CLIPPING, Source, sources_of, varies
from analogsim.studies.explain.variants import variant
from device_profiles import Profile
from firmware_bridge.device import Feature

_LAYER_VECTORS = 1024  # that each layer is given on its own
_TWINS_COUNTERS = 2**33, 2**30  # or an emulated board would share its noise with its own profile


class Age(NamedTuple):
    seconds: float
    compensate: bool


class Subject:
    """A network and the rows that it is scored on."""

    def __init__(self, net: Network, data: Data, tolerance: float | None) -> None:
        self.net, self.scorer = net, Scorer(net, data, tolerance=tolerance)
        self.layer_names = [f"layer {index}" for index in range(len(net.layers))]
        rows = self.scorer.inputs
        with connect("ideal") as chip:
            placement = place(net, chip)
            self._ideal_outputs = outputs_on(net, placement, rows)
            seen: list[list[Floats]] = [[] for _ in net.layers]
            taps = [partial(_tapped, *pair) for pair in zip(placement.arrays, seen, strict=True)]
            net.outputs(taps, _spread(rows))
            self.layer_inputs = [_spread(np.concatenate(each)) for each in seen]
            self._ideal_sums = layer_outputs(chip, placement.arrays, self.layer_inputs)
        self.ideal: Scores = np.array([self.judge(self._ideal_outputs)])
        score, loss, _ = self.ideal[0].tolist()
        metric = Measure("accuracy", higher_is_better=True, least=0.01)
        if self.scorer.judge(self._ideal_outputs).accuracy is None:
            metric = Measure("rmse", least=0.05 * score)
        self.measures = metric, Measure("loss", least=0.1 * loss), Measure("error")

    def judge(self, outputs: Floats) -> list[float]:
        """The metric, the training loss for each row, and the outputs' relative RMS error."""
        losses = ROW_LOSSES[self.net.loss or "squared-error"](outputs, self.scorer.targets)[0]
        ideal = [self._ideal_outputs]
        error = math.sqrt(squared_distances([outputs], ideal, ideal)[0])
        return [self.scorer.judge(outputs).metric[1], float(losses.mean(dtype=np.float64)), error]

    def score(self, placement: Placement) -> list[float]:
        return self.judge(outputs_on(self.net, placement, self.scorer.inputs))

    def metered(self, placement: Placement) -> tuple[list[float], list[Clipped]]:
        """The same, with each layer's clipping."""
        meters = [ClipCounter(placement.chip, array) for array in placement.arrays]
        if Feature.CHAINED in placement.chip.spec.features:
            assert isinstance(self.scorer.inputs, np.ndarray)
            scores = self.score(placement)
            meters[0].note(self.scorer.inputs)
        else:
            scores = self.through(meters, placement.chip)
        return scores, [meter.clipped() for meter in meters]

    def through(self, products: Sequence[Product], chip: Chip) -> list[float]:
        run = partial(self.net.outputs, products, activated=bool(chip.spec.neuron))
        return self.judge(in_parts(run, self.scorer.inputs))

    def layer_outputs(self, placement: Placement) -> Outputs:
        """For the inputs that each layer has in ideal arithmetic."""
        return layer_outputs(placement.chip, placement.arrays, self.layer_inputs)

    def ideal_layer_outputs(self, chip: Chip) -> Outputs:
        return list(map(ACTIVATIONS[chip.spec.neuron or "linear"].value, self._ideal_sums))


class Seat(NamedTuple):
    """How a network sits on the chip that is being explained."""

    home: Home
    weight_ranges: list[float] | None
    """For pulsed weights."""
    rangings: list[InputRanging]
    seed: int
    on_board: bool

    @classmethod
    def of(cls, net: Network, placement: Placement) -> Self:
        chip, rangings = placement.chip, [a.holding.forward.ranging for a in placement.arrays]
        home = placement.home(net)
        return cls(home, placement.weight_ranges, rangings, chip.seed, chip.profile is None)

    def taken_by(self, net: Network, chip_name: str) -> Network:
        """A stand-in with the same weights, which goes to these tiles on a chip of that name."""
        seated = copy(net)
        seated.home = self.home._replace(chip_name=chip_name)
        return seated


class Simulation:
    """A network on variants of a profile: the chip's own, or a board's twin."""

    def __init__(
        self, subject: Subject, profile: Profile, seat: Seat, age: Age | None, trials: int
    ) -> None:
        self._subject, self._profile, self._age, self.trials = subject, profile, age, trials
        self._seat, self._net = seat, seat.taken_by(subject.net, profile.name)
        stated = sources_of(profile, aged=bool(age and age.seconds))
        self.held = [each for each in stated if each.in_cells and seat.weight_ranges]
        """Pulsed weights were read from their cells, and so have these in them already."""
        self.sources = {each.name: each for each in stated if each not in self.held}

    def with_sources(self, on: Collection[str]) -> Scores:
        off = [source for name, source in self.sources.items() if name not in on]
        return self._repeated([self._subject.score(each) for each in self.placements(off)])

    def with_layers(self, on: Collection[str]) -> Scores:
        """The other layers have every source off."""
        subject, scores = self._subject, []
        quiet = self.placements(self.sources.values(), self._trials_for(()))
        for real, exact in zip(self.placements(), quiet, strict=True):
            sides = [real if name in on else exact for name in subject.layer_names]
            arrays = [side.arrays[index] for index, side in enumerate(sides)]
            if Feature.CHAINED in real.chip.spec.features:
                outputs = in_parts(partial(_chained, real.chip, arrays), subject.scorer.inputs)
                scores.append(subject.judge(outputs))
            else:
                pairs = zip(sides, arrays, strict=True)
                products = [partial(_in_step, real.chip, side.chip, one) for side, one in pairs]
                scores.append(subject.through(products, real.chip))
        return self._repeated(scores)

    def placements(
        self, off: Collection[Source] = (), trials: int | None = None
    ) -> Iterator[Placement]:
        """One chip, written afresh for each trial. There is one trial if nothing would differ."""
        seat = self._seat
        # A twin cannot be given a board's pulses, so it holds exactly what was read after them.
        is_stand_in = seat.on_board and seat.weight_ranges is not None
        lifted = [*off, *self.held, WEIGHT_CLIPPING] if is_stand_in else off
        with variant(self._profile, seat.seed, lifted) as chip:
            if seat.on_board:
                chip.counters = _TWINS_COUNTERS
            for _ in range(trials or self._trials_for(off)):
                placement = place_with(self._net, chip, seat.weight_ranges)
                for array, ranging in zip(placement.arrays, seat.rangings, strict=True):
                    if is_stand_in:
                        array.holding.forward.ranging = ranging
                if self._age is not None:
                    chip.wait(self._age.seconds, compensate=self._age.compensate)
                with unwarned(placement.arrays):
                    yield placement
                chip.release(self._net)

    def _trials_for(self, off: Collection[Source]) -> int:
        on = [source for source in self.sources.values() if source not in off]
        return self.trials if varies(self._profile, on) else 1

    def _repeated(self, scores: list[list[float]]) -> Scores:
        return np.broadcast_to(scores, (self.trials, len(scores[0])))


def _spread(rows: Any) -> Any:
    return rows[np.arange(0, len(rows), -(-len(rows) // _LAYER_VECTORS))]


def _tapped(array: Array, seen: list[Floats], x: Floats) -> Any:
    seen.append(x)
    return array(x)


def _in_step(leader: Chip, chip: Chip, array: Array, x: Floats) -> Any:
    """Count a product on the leader too, so that its later layers meet their usual draws."""
    chip.counters = leader.counters
    y = array(x)
    leader.counters = chip.counters
    return y


def _chained(chip: Chip, arrays: Sequence[Array], x: Inputs) -> Floats:
    """As `Chip.chain`, for arrays on several variants of the chip."""
    assert isinstance(x, np.ndarray)
    first, (samples, writes) = arrays[0].holding, chip.counters
    y = np.empty((len(x), arrays[-1].shape[0]), np.float32)
    blocks = [array.holding.block() for array in arrays]
    steps = np.full(y.shape[1], chip.spec.output_step)
    first.state.backend.chain(blocks, x, first.forward.ranging, steps, samples, y)
    chip.counters = samples + len(x), writes
    return y
