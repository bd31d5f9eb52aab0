"""The pulse rules of `analogsim.learning.rules`, as PyTorch optimisers."""

import inspect
import warnings
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import nn
from torch.optim import SGD, Optimizer
from torch.optim.optimizer import ParamsT

from analogsim import checks
from analogsim.checks import Floats
from analogsim.chips.array import Array
from analogsim.errors import AnalogsimError
from analogsim.learning.learner import State
from analogsim.learning.rules import pulsed_mixed, pulsed_sgd, pulsed_transfer
from analogsim.learning.rules.pulsed import Factors, Moment
from analogsim.learning.rules.pulsed_sgd import Trains, TrainsRule, warn_of_short_trains
from analogsim.learning.rules.pulsed_transfer import Transfer
from analogsim.torch.conversion import stay_of
from analogsim.torch.keeping import MOST_PASSES, Keeper, Record
from analogsim.torch.matrix import Matrix
from analogsim.torch.pulsing import Group, Listed, PulseOptimizer
from analogsim.torch.tensors import to_host

_USUAL_RATE = 0.1
_LANES = 2**32
_MOST_SAMPLES = 256


def _plain(model: nn.Module, lr: float, params: ParamsT | None, options: dict[str, Any]) -> SGD:
    stay_of(model)
    rate = checks.number("lr", lr, 0, 1e6)
    return SGD(model.parameters() if params is None else params, rate, **options)


class _TrainsOptimizer[Pulser](PulseOptimizer[Pulser]):
    @abstractmethod
    def _descend(
        self, pulser: Pulser, array: Array, factors: Factors, rate: float, at: Moment
    ) -> None: ...

    def _listen(self, keeper: Keeper) -> None:
        keeper.record = keeper.record or Record(keeper.matrix)

    def _check_group(self, matrix: Matrix, group: Group) -> None:
        for name in "momentum", "weight_decay":
            if group[name]:
                raise AnalogsimError(
                    f"{name} is {group[name]:g} for {matrix.name}, and pulse trains carry only "
                    "the gradient; leave it at 0 (cycle_momentum=False, if a scheduler sets it), "
                    "or use MixedPrecision"
                )

    def _move(self, due: list[Listed]) -> None:
        records = [self._keepers[matrix].record for matrix, _, _ in due]
        factors = [record.factors() if record else {} for record in records]
        if any(record and record.is_summed for record in records):
            warnings.warn(
                f"the gradients of over {MOST_PASSES} backward passes were added on the host, "
                "where opposite pulses cancel; call step and zero_grad more often",
                stacklevel=4,
            )
        grads = [parameter.grad for _, parameter, _ in due]
        try:
            for _, parameter, _ in due:
                parameter.grad = None
            self._inner.step()
        finally:
            for (_, parameter, _), grad in zip(due, grads, strict=True):
                parameter.grad = grad
        # The chip's count of vectors keeps a later optimiser from repeating this one's draws.
        place, lane = divmod(self._stay.chip.counters[0] + self._steps, _LANES)
        at = Moment(1, lane, place, self._steps)
        for (matrix, _, group), own in zip(due, factors, strict=True):
            pulsers, arrays = self._pulsers_of(matrix), matrix.arrays
            with matrix.named:
                for part, (x, d) in own.items():
                    signed = x, -d if group["maximize"] else d
                    self._descend(pulsers[part], arrays[part], signed, float(group["lr"]), at)


class PulsedSGD(_TrainsOptimizer[Trains]):
    """Trains a converted model by random pulse trains. On average a step is `torch.optim.SGD`'s.

    `params` are parameters or groups, by default all of the model's. Those that are not on the
    chip get `torch.optim.SGD`, with any further `options`. See `analogsim.PulsedSGD` for the rest.
    """

    _rule: TrainsRule

    def __init__(
        self,
        model: nn.Module,
        lr: float = _USUAL_RATE,
        *,
        params: ParamsT | None = None,
        weight_range: float | None = None,
        step: float | None = None,
        train_length: int = TrainsRule.train_length,
        **options: Any,
    ) -> None:
        rule = pulsed_sgd.PulsedSGD(weight_range=weight_range, step=step, train_length=train_length)
        super().__init__(model, rule, _plain(model, lr, params, options))

    def _start(self, array: Array) -> Trains:
        chip, rule = self._stay.chip, self._rule
        step = rule.step_on(chip.spec)
        return Trains(array.shape[::-1], rule.train_length, step, chip.seed, array.tiles[0])

    def _descend(
        self, pulser: Trains, array: Array, factors: Factors, rate: float, at: Moment
    ) -> None:
        pulser.descend(array, factors, rate, at)

    def _warnings(self, due: list[Listed]) -> list[Callable[..., bool]]:
        layers = [trains for matrix, _, _ in due for trains in self._pulsers[matrix]]
        rate = max(float(group["lr"]) for _, _, group in due)
        return [partial(warn_of_short_trains, layers, rate), *super()._warnings(due)]


class TikiTaka(_TrainsOptimizer[Transfer]):
    """Trains a converted model on asymmetric cells, with a second array for each of its own.

    For weights on the chip, `lr` is the rate of transfer, which the loss's scale does not change.
    The options are as for `PulsedSGD` and `analogsim.TikiTaka`.
    """

    _rule: pulsed_transfer.TikiTaka

    def __init__(
        self,
        model: nn.Module,
        lr: float = _USUAL_RATE,
        *,
        params: ParamsT | None = None,
        weight_range: float | None = None,
        step: float | None = None,
        train_length: int = TrainsRule.train_length,
        fast_pulses: float = pulsed_transfer.TikiTaka.fast_pulses,
        transfer_every: int = pulsed_transfer.TikiTaka.transfer_every,
        **options: Any,
    ) -> None:
        rule = pulsed_transfer.TikiTaka(
            weight_range=weight_range,
            step=step,
            train_length=train_length,
            fast_pulses=fast_pulses,
            transfer_every=transfer_every,
        )
        super().__init__(model, rule, _plain(model, lr, params, options))

    def _pulsers_of(self, matrix: Matrix) -> list[Transfer]:
        transfers = super()._pulsers_of(matrix)
        self._keepers[matrix].transfers = transfers
        return transfers

    def _start(self, array: Array) -> Transfer:
        chip = self._stay.chip
        return Transfer(chip, array.shape[::-1], self._rule, chip.seed, array.tiles[0])

    def _descend(
        self, pulser: Transfer, array: Array, factors: Factors, rate: float, at: Moment
    ) -> None:
        # A convolution's many windows mostly cancel, and at full strength would wash the array out.
        samples = min(rows := len(factors[0]), _MOST_SAMPLES)
        pulser.descend(array, factors, rate, at._replace(samples=samples), samples / rows)

    def _saved(self, pulser: Transfer) -> State:
        return pulser.state()

    def _restore(self, pulser: Transfer, saved: State, *, same_cells: bool) -> None:
        """Other cells have other symmetry points, so there it carries on from its own."""
        if same_cells and saved["fast.tiles"].tolist() == pulser.tiles:
            pulser.close()
            pulser.restore(saved)


class MixedPrecision(PulseOptimizer[Floats]):
    """Adds up an ordinary optimiser's updates on the host, and gives a pulse for each whole step.

    `optimizer` is one made for the converted model's parameters. By default it is
    `torch.optim.SGD`, from `lr`, `params` and `options`. See `analogsim.MixedPrecision` too.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float | None = None,
        *,
        optimizer: Optimizer | None = None,
        params: ParamsT | None = None,
        weight_range: float | None = None,
        step: float | None = None,
        **options: Any,
    ) -> None:
        rule = pulsed_mixed.MixedPrecision(weight_range=weight_range, step=step)
        if optimizer is None:
            optimizer = _plain(model, _USUAL_RATE if lr is None else lr, params, options)
        elif not isinstance(optimizer, Optimizer) or isinstance(optimizer, PulseOptimizer):
            raise AnalogsimError(
                f"optimizer is {getattr(optimizer, '__name__', type(optimizer).__name__)}; use an "
                "ordinary one that is already made, such as torch.optim.Adam(model.parameters())"
            )
        elif lr is not None or params is not None or options:
            given = "lr" if lr is not None else next(iter(options), "params")
            raise AnalogsimError(f"{given} is the optimizer's own; give it when you make that")
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise AnalogsimError(
                f"{type(optimizer).__name__} tries weights out within a step, which would take "
                "writes; use one that needs no closure"
            )
        super().__init__(model, rule, optimizer)

    def _start(self, array: Array) -> Floats:
        return np.zeros(array.shape[::-1], np.float32)

    def _move(self, due: list[Listed]) -> None:
        before = [parameter.clone() for _, parameter, _ in due]
        self._inner.step()
        moves = []
        for (matrix, parameter, _), old in zip(due, before, strict=True):
            moves.append(to_host(matrix.rows(parameter - old)))
            parameter.copy_(old)
        for (matrix, _, _), move in zip(due, moves, strict=True):
            checks.finite(f"the update of {matrix.name}", move)
        step = self._rule.step_on(self._stay.chip.spec)
        for (matrix, _, _), move in zip(due, moves, strict=True):
            parts = np.split(move, matrix.form.parts)
            with matrix.named:
                for array, owed, own in zip(
                    matrix.arrays, self._pulsers_of(matrix), parts, strict=True
                ):
                    owed += own.T
                    pulsed_mixed.pay(array, owed, step)

    def _saved(self, pulser: Floats) -> State:
        return {"owed": pulser}

    def _restore(self, pulser: Floats, saved: State, *, same_cells: bool) -> None:
        pulser[...] = saved["owed"]
