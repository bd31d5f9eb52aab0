"""What the pulse optimisers share. The weights live in the cells, and the parameters follow them.

Each wraps an ordinary optimiser, whose groups and state are its own. That one moves all that is
digital, and gives schedulers what they expect.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn
from weakref import finalize

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from analogsim.chips.array import Array
from analogsim.chips.backend import part_of, prefixed
from analogsim.errors import AnalogsimError
from analogsim.learning.learner import State
from analogsim.learning.placement import chip_digest
from analogsim.learning.rules.pulsed import PulsedRule, roomy_range, usual_range, warn_of_bounds
from analogsim.torch import kinds
from analogsim.torch.conversion import stay_of
from analogsim.torch.keeping import Keeper
from analogsim.torch.matrix import Matrix
from analogsim.torch.tensors import to_host
from analogsim.torch.threads import torch_threads

Group = dict[str, Any]
Listed = tuple[Matrix, Tensor, Group]

_FIRST_CHECK, _CHECK_EVERY = 8, 64  # steps, for the warnings
_FORMAT = 1


class PulseOptimizer[Pulser](Optimizer, ABC):
    def __init__(self, model: nn.Module, rule: PulsedRule, inner: Optimizer) -> None:
        self._stay, self._rule, self._inner = stay_of(model), rule, inner
        self._keepers = {matrix: Keeper(matrix) for matrix in self._stay.matrices}
        self._pulsers: dict[Matrix, list[Pulser]] = {}
        self._matrices: dict[Tensor, list[Matrix]] = {}
        for matrix in self._keepers:
            layer, attribute = next(iter(matrix.owners.items()))
            for parameter in kinds.sources(layer.module, attribute):
                self._matrices.setdefault(parameter, []).append(matrix)
        self._steps, self._writes, self._warned = 0, -1, set[int]()
        Optimizer.__init__(self, [{"params": []}], inner.defaults)
        self.param_groups, self.state = inner.param_groups, inner.state
        trained = [each for each in self._listed() if each[1].requires_grad]
        if not trained:
            raise AnalogsimError(
                f"{type(self).__name__} has no weight on the chip to train; unfreeze one, pass "
                "the converted model's own parameters, or use an ordinary optimiser"
            )
        self._check(trained)
        shapes = [each.part_shape[::-1] for each, _, _ in trained for _ in range(each.form.parts)]
        rule.check_cells(self._stay.chip.spec, shapes, "use an ordinary optimiser")
        leave = finalize(self, _leave, list(self._keepers.values()))
        try:
            self._attach()
            for matrix, parameter, _ in trained:
                self._hold(matrix, parameter)
            for matrix, _, _ in trained:
                self._pulsers_of(matrix)
        except BaseException:
            leave()
            raise

    @abstractmethod
    def _start(self, array: Array) -> Pulser: ...

    @abstractmethod
    def _move(self, due: list[Listed]) -> None:
        """Pulse these matrices, and step the inner optimiser."""

    def _saved(self, pulser: Pulser) -> State:
        return {}

    def _restore(self, pulser: Pulser, saved: State, *, same_cells: bool) -> None:
        """With `same_cells`, this is the chip that it was saved from."""

    def _listen(self, keeper: Keeper) -> None:
        """Prepare for the backward passes of a matrix that it has been given."""

    def _check_group(self, matrix: Matrix, group: Group) -> None:
        """Refuse settings that pulses cannot honour."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        due = [each for each in self._listed() if each[1].grad is not None]
        self._check(due)
        for matrix, _, _ in due:
            if matrix.keeper is not self._keepers[matrix]:
                raise AnalogsimError(
                    f"a newer pulse optimiser has taken {matrix.name} over; use that one, or "
                    "make this one again"
                )
        with torch.no_grad(), torch_threads():
            for matrix, parameter, _ in due:
                self._hold(matrix, parameter)
            self._move(due)
            for matrix, parameter, _ in due:
                _read_into(parameter, matrix)
        self._steps, self._writes = self._steps + 1, self._stay.chip.counters[1]
        is_time = self._steps == _FIRST_CHECK or self._steps % _CHECK_EVERY == 0
        for number, warn in enumerate(self._warnings(due) if due and is_time else ()):
            if number not in self._warned and warn(stacklevel=3):
                self._warned.add(number)
        return loss

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if self.param_groups is self._inner.param_groups:
            self._attach()

    def state_dict(self) -> dict[str, Any]:
        """As any optimiser's, with the cells and the rule's own state under "pulses"."""
        chip, saved = self._stay.chip, {}
        for matrix, pulsers in self._pulsers.items():
            state: State = {}
            for part, pulser in enumerate(pulsers):
                state |= prefixed(f"rule.{part}.", self._saved(pulser))
            if matrix.is_pulsed and matrix.holds(matrix.parameter):
                state["weights"] = to_host(matrix.parameter)
                state["range"] = np.array(matrix.weight_range)
                state["tiles"] = np.array([array.tiles for array in matrix.arrays])
                for part, array in enumerate(matrix.arrays):
                    state |= prefixed(f"cells.{part}.", array.snapshot() or {})
            tensors = {name: torch.tensor(values) for name, values in state.items()}
            saved[matrix.name] = {"shape": matrix.shape, "tensors": tensors}
        own = {"format": _FORMAT, "rule": self._rule.name, "steps": self._steps, "matrices": saved}
        place = {"chip": self._chip_identity(), "counters": tuple(map(int, chip.counters))}
        return super().state_dict() | {"pulses": own | place}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """It leaves the parameters alone: load the model's state too, before or after."""
        saved = self._checked_state(state_dict)
        super().load_state_dict(state_dict)
        self._inner.__setstate__({"state": self.state, "param_groups": self.param_groups})
        self._steps, same_chip = saved["steps"], saved["chip"] == self._chip_identity()
        for matrix in self._keepers:
            if (own := saved["matrices"].get(matrix.name)) is not None:
                state = {name: to_host(values) for name, values in own["tensors"].items()}
                if same_chip and "weights" in state:
                    _restore_cells(matrix, state)
                for part, pulser in enumerate(self._pulsers_of(matrix)):
                    self._restore(pulser, part_of(f"rule.{part}.", state), same_cells=same_chip)
        if same_chip:
            self._stay.chip.counters = saved["counters"]

    def __getstate__(self) -> NoReturn:
        raise AnalogsimError(
            f"{type(self).__name__} holds a chip, and cannot be copied or pickled; use its "
            "state_dict()"
        )

    def _listed(self) -> list[Listed]:
        return [
            (matrix, parameter, group)
            for group in self.param_groups
            for parameter in group["params"]
            for matrix in self._matrices.get(parameter, ())
        ]

    def _attach(self) -> None:
        """Layers that it does not train get a keeper too, for their backward products."""
        listed = {matrix for matrix, _, _ in self._listed()}
        for matrix, keeper in self._keepers.items():
            keeper.is_trained, other = matrix in listed, matrix.keeper
            if other is not keeper and (keeper.is_trained or not (other and other.is_trained)):
                if other is not None:
                    other.leave()
                matrix.keeper = keeper
            if keeper.is_trained and not matrix.is_computed:
                self._listen(keeper)

    def _check(self, trained: list[Listed]) -> None:
        if self._stay.noise is not None:
            raise AnalogsimError(
                f"{type(self).__name__} keeps the weights in the cells, where no noise can be "
                "injected; call set_noise(model, None), or use an ordinary optimiser"
            )
        for matrix, parameter, group in trained:
            if matrix.is_computed or len(self._matrices[parameter]) > 1:
                why = "is worked out from other parameters, as by pruning or weight norm"
                why = why if matrix.is_computed else "is tied to a layer of another layout"
                raise AnalogsimError(
                    f"{matrix.name} {why}, so pulses cannot train it; undo that, freeze the "
                    "layer, or keep it digital with exclude"
                )
            self._check_group(matrix, group)

    def _hold(self, matrix: Matrix, parameter: Tensor) -> None:
        """Cells that pulses left, and that nobody has overruled, stay as they are."""
        wanted = self._rule.weight_range
        is_held = matrix.is_pulsed and matrix.is_pinned and matrix.holds(parameter)
        if not (is_held and wanted in (None, matrix.weight_range)):
            usual = usual_range(matrix.shape[1])
            matrix.hold_for_pulses(parameter, wanted or roomy_range(usual, to_host(parameter)))
        elif self._writes != self._stay.chip.counters[1]:  # a wait counts as a write
            for array in matrix.arrays:
                array.holding.forget_drift()

    def _pulsers_of(self, matrix: Matrix) -> list[Pulser]:
        if matrix not in self._pulsers:
            with matrix.named:
                self._pulsers[matrix] = [self._start(array) for array in matrix.arrays]
        return self._pulsers[matrix]

    def _warnings(self, due: list[Listed]) -> list[Callable[..., bool]]:
        """Each returns whether it warned, which it may do once."""
        ranges = [matrix.weight_range or 0.0 for matrix, _, _ in due]
        return [partial(warn_of_bounds, [to_host(parameter) for _, parameter, _ in due], ranges)]

    def _chip_identity(self) -> str:
        return f"{self._stay.chip.spec.name} {chip_digest(self._stay.chip)}"

    def _checked_state(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        saved: dict[str, Any] = state_dict.get("pulses", {})
        if (saved.get("format"), saved.get("rule")) != (_FORMAT, self._rule.name):
            raise AnalogsimError(
                f"this is not the state of a {type(self).__name__}; load it into the kind of "
                "optimiser that saved it"
            )
        shapes = {matrix.name: matrix.shape for matrix, _, _ in self._listed()}
        for name, own in saved["matrices"].items():
            if shapes.get(name) != tuple(own["shape"]):
                raise AnalogsimError(
                    f"the state has {name} on the chip, as {tuple(own['shape'])}, and this model "
                    "does not; convert the same model in the same way"
                )
        return saved


def _leave(keepers: list[Keeper]) -> None:
    for keeper in keepers:
        keeper.leave()


def _read_into(parameter: Tensor, matrix: Matrix) -> None:
    with matrix.named:
        parts = [torch.from_numpy(array.read()) for array in matrix.arrays]
    rows = parts[0] if len(parts) == 1 else torch.cat(parts)
    parameter.copy_(rows.t() if matrix.form.is_turned else rows.reshape(matrix.stored_shape))
    matrix.note()


def _restore_cells(matrix: Matrix, saved: State) -> None:
    """The next product writes over them, unless the parameter has the saved values by then."""
    matrix.hold_for_pulses(torch.from_numpy(saved["weights"]), float(saved["range"]))
    for part, (array, tiles) in enumerate(zip(matrix.arrays, saved["tiles"], strict=True)):
        if (snapshot := part_of(f"cells.{part}.", saved)) and array.tiles == tiles.tolist():
            array.restore(snapshot)
