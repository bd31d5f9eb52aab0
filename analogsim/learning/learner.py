"""What the training loop asks of a learning rule.

A `Rule` is a frozen dataclass of settings, saved with the run. For each run it makes a `Learner`,
which holds all that changes. The loop calls, in order:

    rule.defaults, rule.default_optimizer, rule.check_settings   before a chip is opened
    rule.check_chip                                              before anything is written
    rule.learner, then learner.restore if the run is resumed
    for each epoch: step for each batch; end_epoch; load, if a tolerance is checked; state
    learner.finish, unless training failed; learner.close, always
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from analogsim.checks import Floats
from analogsim.chips.backend import ChipSpec
from analogsim.chips.chip import Chip
from analogsim.errors import AnalogsimError
from analogsim.kernels.learning import Update
from analogsim.learning.data.dataset import Dataset
from analogsim.learning.network import Network
from analogsim.learning.noise import Injector, WeightNoise
from analogsim.learning.optimizers import OPTIMIZERS, RECURRENT_RATE, SGD, Optimizer
from analogsim.learning.placement import Placement
from analogsim.learning.recurrent import SecondOrderRNN
from firmware_bridge.device import Feature

if TYPE_CHECKING:
    from analogsim.learning.settings import Settings, TrainingRows

type State = dict[str, NDArray[Any]]


class Defaults(NamedTuple):
    epochs: int
    batch_size: int
    shuffle: bool
    tolerance: float
    working_set: int | str


class Setup(NamedTuple):
    """What stays the same through a run."""

    net: Network
    chip: Chip
    settings: "Settings"
    rows: "TrainingRows"
    injector: Injector | None
    seed: int


class Batch(NamedTuple):
    rows: NDArray[np.int64]
    epoch: int
    """Counted over all the network's trainings. With `place`, it addresses a step's draws."""
    place: int
    """Of the first of these rows, in the epoch."""
    number: int
    """Of the step, in the run."""


class Learner(ABC):
    """One run of a rule. Making it puts the network on the chip."""

    def __init__(self, setup: Setup, placement: Placement) -> None:
        self.setup, self.placement = setup, placement
        self.averages = [np.zeros((0, layer.size), np.float32) for layer in setup.net.layers]
        """An optimiser's state for each layer. The loop saves it, and assigns into it to resume."""

    def start_optimizer(self) -> Update:
        """For a rule that uses one: makes room in `averages`, and gives its settings."""
        net, _, settings, rows, _, _ = self.setup
        size = settings.optimizer.state_size
        self.averages = [np.zeros((size, layer.size), np.float32) for layer in net.layers]
        return settings.optimizer.suited_to(rows.inputs, settings.batch_size).update

    @abstractmethod
    def step(self, batch: Batch) -> tuple[float, Floats]:
        """Learn from a batch. Returns its summed loss, and the loss's gradient at the outputs."""

    @property
    def dead_synapses(self) -> int:
        return 0

    def state(self) -> State:
        """All else that a resumed run needs, by name. The loop copies it."""
        return {}

    def restore(self, saved: State) -> None:
        """By default, assigns into the arrays of `state`. `net.layers` is already restored."""
        for name, values in self.state().items():
            values[...] = saved[name]

    def end_epoch(self) -> None:  # noqa: B027
        """Bring `net.layers` up to date."""

    def load(self) -> None:  # noqa: B027
        """Make the chip hold the clean weights, so that they can be checked."""

    def finish(self) -> None:  # noqa: B027
        """Leave the trained network on the chip, noted so that scoring does not write it again."""

    def close(self) -> None:  # noqa: B027
        """Give back whatever only training needed."""


class Rule(ABC):
    name: ClassVar[str]
    forward_only: ClassVar[bool] = False
    """Whether the whole network's output is all that it needs to see."""

    @abstractmethod
    def learner(self, setup: Setup) -> Learner: ...

    def defaults(self, net: Network, data: Dataset) -> Defaults:
        """The recurrent network's are those of Jim, Giles and Horne."""
        if isinstance(net, SecondOrderRNN):
            return Defaults(epochs=5000, batch_size=1, shuffle=False, tolerance=0.2, working_set=31)
        return Defaults(epochs=60, batch_size=32, shuffle=True, tolerance=0, working_set="all")

    def default_optimizer(self, net: Network, loss: str, name: str | None) -> Optimizer:
        """With this `name`, if the user gave one.

        Squared error saturates sigmoids and has no natural step size, and Adam copes with both.
        """
        recurrent = isinstance(net, SecondOrderRNN)
        kind = OPTIMIZERS[name or ("sgd" if recurrent or loss == "cross-entropy" else "adam")]
        return SGD(RECURRENT_RATE, momentum=0.5) if recurrent and kind is SGD else kind()

    def check_settings(  # noqa: B027
        self, net: Network, settings: "Settings", noise: WeightNoise | None
    ) -> None:
        """Refuse a network, optimiser or injected noise that the rule cannot honour."""

    def check_chip(self, net: Network, spec: ChipSpec) -> None:  # noqa: B027
        """Refuse a chip that lacks what the rule needs."""

    def require(self, spec: ChipSpec, feature: Feature, need: str, way_out: str) -> None:
        if feature not in spec.features:
            raise AnalogsimError(f"{self.name} needs {need}, which {spec.name} lacks; {way_out}")
