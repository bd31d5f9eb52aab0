"""Train and score many small networks at once, in float arithmetic.

Each epoch is one pass over the members that have not stopped. They are sorted into groups that
share a kind of noise and have working sets of like size, so that vector lanes stay full.
"""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from analogsim import checks
from analogsim.checks import Floats
from analogsim.errors import AnalogsimError
from analogsim.kernels.group import Members, Method, Noise
from analogsim.kernels.lanes import WIDTH
from analogsim.kernels.threads import take_turns
from analogsim.learning.data.dataset import Data
from analogsim.learning.evaluation import Scorer
from analogsim.learning.lanes import LaneRunner, checked_members, stacked_weights
from analogsim.learning.losses import right_rows
from analogsim.learning.matching import dataset_for
from analogsim.learning.network import Network
from analogsim.learning.noise import WeightNoise
from analogsim.learning.rules.backprop import Backprop
from analogsim.learning.rules.virtual_targets import VirtualTargets, hidden_targets
from analogsim.learning.schedule import Schedule
from analogsim.learning.settings import (
    MAX_EPOCHS,
    Options,
    Settings,
    TrainingRows,
    checked_noise,
)
from analogsim.progress import Progress, silent

_ROWS_AT_A_TIME = 2**20  # over all the members in one call: it bounds memory, and Ctrl-C's wait
_COST_OF_TRAINING = 20  # for each weight and row, in a matrix product's multiplications

type Chosen = NDArray[np.int64]


@dataclass(frozen=True)
class EnsembleHistory:
    """Each field has an entry for each member."""

    epochs: NDArray[np.int64]
    converged: NDArray[np.bool_]
    """Every training row came within the tolerance."""
    diverged: NDArray[np.bool_]
    """Its weights overflowed, and it holds those of its last good epoch."""
    losses: list[Floats] = field(repr=False)
    """The mean training loss of each epoch, under the injected noise."""


def train_ensemble(
    nets: Sequence[Network],
    data: Data,
    *,
    noise: WeightNoise | Iterable[WeightNoise | None] | None = None,
    epochs: int | Iterable[int] | None = None,
    seeds: Iterable[int] | None = None,
    progress: Progress = silent,
    **options: Unpack[Options],
) -> EnsembleHistory:
    """Train networks of one design in place, each as `train` would on the ideal chip.

    `noise` and `epochs` are one for all or one for each. `seeds` are by default the networks' own.
    The other options are those of `train`. No member's result depends on the others.
    """
    nets = checked_members(nets)
    if "chip" in options:
        raise AnalogsimError("an ensemble runs in float arithmetic; use train for a chip")
    if len(set(map(id, nets))) < len(nets):
        raise AnalogsimError("the same network is in the list twice; make one for each member")
    first, count = nets[0], len(nets)
    dataset = dataset_for(first, data)
    rows, settings = TrainingRows.of(first, dataset), Settings.checked(first, dataset, options)
    noises = [checked_noise(each, first) for each in _for_each("noise", noise, count)]
    if not (settings.rule == Backprop() or isinstance(settings.rule, VirtualTargets)):
        raise AnalogsimError(
            f"an ensemble runs plain backprop or virtual-targets, and the rule is {settings.rule}; "
            "use train on each network"
        )
    settings.rule.check_settings(first, settings, None)
    epochs = settings.rule.defaults(first, dataset).epochs if epochs is None else epochs
    limits = _for_each("epochs", epochs, count)
    limits = [checks.whole_number("epochs", each, 1, MAX_EPOCHS) for each in limits]
    own_seeds = [net.seed for net in nets] if seeds is None else _for_each("seeds", seeds, count)
    ensemble = _Ensemble(nets, settings, rows, noises, list(map(checks.seed_number, own_seeds)))
    if (
        count > 1
        and len({*zip(own_seeds, noises, limits, strict=True)}) == 1
        and ensemble.is_uniform
    ):
        warnings.warn("every member will end alike; give each network its own seed", stacklevel=2)
    try:
        history = ensemble.run(np.array(limits), progress)
    finally:
        ensemble.hand_back()
    if history.diverged.any():
        warnings.warn(
            f"{history.diverged.sum()} of {count} networks diverged and were stopped; lower the "
            "learning rate or the noise",
            stacklevel=2,
        )
    return history


def evaluate_ensemble(
    nets: Sequence[Network], data: Data, *, split: str | None = None, tolerance: float | None = None
) -> NDArray[np.float64]:
    """Each network's accuracy, or RMS error for regression, as `evaluate` on the ideal chip."""
    nets = checked_members(nets)
    scorers = {net.loss: net for net in nets}  # the loss decides how outputs are read
    by_loss = {loss: Scorer(net, data, split, tolerance) for loss, net in scorers.items()}
    scorer = by_loss[nets[0].loss]
    runner, weights = LaneRunner(nets[0], scorer.inputs, scorer.targets), stacked_weights(nets)
    scores, step = np.empty(len(nets)), _members_at_a_time(scorer.targets.size // 8)
    for first in range(0, len(nets), step):
        for member, outputs in enumerate(runner.outputs(weights[first : first + step]), first):
            scores[member] = by_loss[nets[member].loss].judge(outputs).metric[1]
    return scores


class _Ensemble:
    def __init__(
        self,
        nets: list[Network],
        settings: Settings,
        rows: TrainingRows,
        noises: list[WeightNoise | None],
        seeds: list[int],
    ) -> None:
        self._nets, self._settings, self._rows = nets, settings, rows
        count, row_count = len(nets), len(rows.targets)
        targets = hidden_targets(nets[0], settings.rule, count, row_count)
        self._runner = LaneRunner(
            nets[0], rows.inputs, rows.targets, settings.loss, (settings.rule, targets)
        )
        self._schedule = Schedule(settings, noises, seeds, row_count)
        weights = stacked_weights(nets)
        self._members = Members(
            weights,
            np.zeros((count, settings.optimizer.state_size * weights.shape[1]), np.float32),
            _present(nets),
            self._schedule.seeds,
            np.array([net.epochs_trained for net in nets], np.int64),
            self._schedule.steps,
            self._schedule.amplitudes,
            losses=np.zeros(count),
            worst_errors=np.zeros(count, np.float32),
            learnt=np.zeros(count, np.bool_),
        )
        self._first_ages = self._members.ages.copy()
        update = settings.optimizer.suited_to(rows.inputs, settings.batch_size).update
        kinds = [_kind_of(noise) for noise in noises]
        distinct = list(dict.fromkeys(kinds))
        self._kinds = np.array([distinct.index(kind) for kind in kinds])
        self._methods = [
            Method(kind, update, settings.batch_size, settings.tolerance) for kind in distinct
        ]

    @property
    def is_uniform(self) -> bool:
        return bool((self._members.weights == self._members.weights[0]).all())

    def run(self, limits: NDArray[np.int64], progress: Progress) -> EnsembleHistory:
        members, schedule = self._members, self._schedule
        active, total = np.arange(len(limits)), int(limits.sum())
        # Each epoch's members are those with at least so many epochs, so only its losses are kept.
        losses: list[Floats] = []
        while active.size:
            self._epoch(active)
            active = active[np.isfinite(members.losses[active])]
            losses.append((members.losses[active] / schedule.sizes[active]).astype(np.float32))
            outcome = members.worst_errors[active], members.learnt[active]
            schedule.end_epoch(active, *outcome, self._wrong_rows)
            active = active[~schedule.converged[active] & (limits[active] > len(losses))]
            left = int(limits[active].sum()) - active.size * len(losses)
            progress(f"epoch {len(losses)}, {active.size} still training", total - left, total)
        epochs, diverged = members.ages - self._first_ages, ~np.isfinite(members.losses)
        return EnsembleHistory(epochs, schedule.converged, diverged, _by_member(losses, epochs))

    def hand_back(self) -> None:
        for net, weights, age in zip(
            self._nets, self._members.weights, self._members.ages, strict=True
        ):
            for layer, trained in zip(net.layers, net.as_layers(weights), strict=True):
                layer[...] = trained
            net.encoding, net.loss = self._rows.encoding, self._settings.loss
            net.home, net.epochs_trained = None, int(age)

    def _epoch(self, active: Chosen) -> None:
        for kind, method in enumerate(self._methods):
            chosen = active[self._kinds[active] == kind] if len(self._methods) > 1 else active
            sizes = self._schedule.sizes[chosen]
            chosen = chosen[np.argsort(-sizes, kind="stable")]
            products = _COST_OF_TRAINING * int(sizes.sum()) * self._runner.products_a_row
            take_turns(partial(self._train, chosen, method), -(-chosen.size // WIDTH), products)

    def _train(self, chosen: Chosen, method: Method, turn: int, turns: int) -> None:
        """Every `turns`th group, so that threads get like shares of the large working sets."""
        members, schedule = self._members, self._schedule
        if turns > 1:
            chosen = chosen[np.arange(chosen.size) // WIDTH % turns == turn]
        step = _members_at_a_time(len(self._rows.targets))
        for first in range(0, chosen.size, step):
            part = chosen[first : first + step]
            orders = schedule.orders(part, members.ages[part])
            self._runner.epoch(members, (part, orders, schedule.sizes[part]), method)

    def _wrong_rows(self, chosen: Chosen) -> NDArray[np.bool_]:
        loss, tolerance, targets = self._settings.loss, self._settings.tolerance, self._rows.targets
        outputs = self._runner.outputs(self._members.weights[chosen])
        return ~np.array([right_rows(loss, each, targets, tolerance) for each in outputs])


def _for_each(name: str, value: object, count: int) -> list[Any]:
    if not isinstance(value, Iterable) or isinstance(value, str):
        return [value] * count
    values = list(islice(value, count + 1))
    if len(values) != count:
        raise AnalogsimError(f"{name} needs one entry for each of the {count} networks")
    return values


def _members_at_a_time(rows: int) -> int:
    return WIDTH * max(1, _ROWS_AT_A_TIME // (1 + rows) // WIDTH)


def _kind_of(noise: WeightNoise | None) -> Noise:
    if noise is None:
        return Noise()
    return Noise(
        injected=True,
        normal=noise.distribution == "normal",
        multiplicative=noise.kind == "multiplicative",
        per_sample=noise.draw == "sample",
        per_step=noise.per == "step",
        cumulative=noise.cumulative,
    )


def _present(nets: Sequence[Network]) -> Floats:
    removes = any(net.removed is not None for net in nets)
    present = np.ones((len(nets) * removes, nets[0].weight_count), np.float32)
    for net, row in zip(nets, present, strict=False):
        net.zero_removed(net.as_layers(row))
    return present


def _by_member(losses: list[Floats], epochs: NDArray[np.int64]) -> list[Floats]:
    ends, members = np.cumsum(epochs), np.arange(len(epochs))
    flat, starts = np.empty(ends[-1], np.float32), ends - epochs
    for epoch, values in enumerate(losses):
        members = members[epochs[members] > epoch]
        flat[starts[members] + epoch] = values
    return np.split(flat, ends[:-1])
