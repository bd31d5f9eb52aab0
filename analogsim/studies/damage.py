"""Score networks again and again under rising levels of some random damage."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from analogsim import checks
from analogsim.chips.address import ChipOrAddress, opened
from analogsim.chips.array import Array
from analogsim.chips.chip import Chip
from analogsim.errors import AnalogsimError
from analogsim.learning.data.dataset import Data
from analogsim.learning.encoding import Inputs
from analogsim.learning.evaluation import Scorer
from analogsim.learning.matching import check_network
from analogsim.learning.network import Network
from analogsim.learning.placement import place
from analogsim.progress import Progress
from analogsim.studies.statistics import mean_interval

DEFAULT_TRIALS = 35
MAX_EVALUATIONS = 10**7

type Masks = Sequence[NDArray[np.bool_]]
type Shapes = Sequence[tuple[int, ...]]
type Score = tuple[str, float]
"""The metric's name and value."""

_LIMITS = {"accuracy": (0, 1), "rmse": (0, None)}


class Subject(Protocol):
    """Any kind of network, on its chip. Shapes and masks are (inputs, outputs), by layer."""

    chip: Chip
    arrays: Sequence[Array]
    shapes: Shapes
    removed: Masks | None
    """The weights that it had lost for good before the study."""
    split: str

    def set_removed(self, masks: Masks) -> None:
        """Until the study ends."""

    def score(self) -> Score: ...


class Damage(NamedTuple):
    doing: str
    """For progress reports."""
    column: str
    """What a level is called."""
    levels: list[float]
    varied: str
    """What differs from trial to trial."""
    trial: Callable[[Subject, int], Iterable[Score]]
    """Scores one network at every level. Its last argument numbers the trial."""


@dataclass(frozen=True)
class Scores:
    values: NDArray[np.float64]
    """(levels, networks, trials)."""
    damage: Damage
    weights: int
    """That the last network had left to lose."""
    metric: str
    split: str
    removal: str
    chip_seed: int | str
    """This and `removal` list each network's, if their chips differ in it."""

    def table(self, **more: Any) -> pd.DataFrame:
        _, networks, trials = self.values.shape
        # Trials on one network are not independent of each other, so each network counts once.
        samples = self.values.mean(2) if networks > 1 else self.values[:, 0]
        estimates = pd.DataFrame([mean_interval(sample) for sample in samples])
        table = estimates.clip(*_LIMITS.get(self.metric, (None, None)))
        table.insert(0, self.damage.column, self.damage.levels)
        return table.assign(
            **more,
            trials=trials,
            networks=networks,
            metric=self.metric,
            split=self.split,
            varied="networks" if networks > 1 else self.damage.varied,
            chip_seed=self.chip_seed,
        )


def sweep(
    damage: Damage,
    visits: Sequence[AbstractContextManager[Subject]],
    trials: int,
    progress: Progress,
) -> Scores:
    """Each visit puts its network on its chip, and undoes the damage however the trials end."""
    most_trials = MAX_EVALUATIONS // (len(visits) * len(damage.levels))
    trials = checks.whole_number("trials", trials, 1, most_trials)
    values, chips = np.empty((len(damage.levels), len(visits), trials)), []
    for member, visit in enumerate(visits):
        with visit as subject:
            chips.append((subject.chip.spec.removal, subject.chip.seed))
            for trial in range(trials):
                results = list(damage.trial(subject, member << 32 | trial))
                values[:, member, trial] = [value for _, value in results]
                progress(damage.doing, member * trials + trial + 1, len(visits) * trials)
    weights = weights_left(subject.shapes, subject.removed)
    removal, seed = map(_shared_or_listed, zip(*chips, strict=True))
    return Scores(values, damage, weights, results[0][0], subject.split, removal, seed)


def weights_left(shapes: Shapes, removed: Masks | None) -> int:
    return sum(map(math.prod, shapes)) - sum(int(np.count_nonzero(gone)) for gone in removed or ())


def check_alike(shapes: Iterable[Shapes], noun: str) -> None:
    if len(set(map(tuple, shapes))) != 1:
        raise AnalogsimError(f"pass one {noun}, or several of the same sizes to average over")


def checked_levels(name: str, levels: object, check: Callable[[object], float]) -> list[float]:
    checked = list(map(check, levels)) if isinstance(levels, Iterable) else []
    if not checked:
        raise AnalogsimError(f"{name} is {levels!r}; list some, as in [0, 0.1, 0.2]")
    return checked


class ScoredNetwork:
    """One of this package's networks, as a `Subject`."""

    def __init__(self, net: Network, scorer: Scorer, chip: Chip) -> None:
        self.chip, self.scorer, self.split = chip, scorer, scorer.split
        self._placement = place(net, chip)
        self.arrays: Sequence[Array] = self._placement.arrays
        self.shapes: Shapes = net.shapes
        self.removed: Masks | None = net.removed

    def set_removed(self, masks: Masks | None) -> None:
        self._placement.set_removed(masks)

    def score(self, inputs: Inputs | None = None) -> Score:
        return self.scorer.score(self._placement, inputs).metric


def checked_networks(net: Network | Sequence[Network]) -> list[Network]:
    nets = list(net) if isinstance(net, Sequence) else [net]
    for each in nets:
        check_network(each)
    check_alike((each.shapes for each in nets), "network")
    return nets


def score_under(
    damage: Damage,
    nets: Sequence[Network],
    data: Data,
    chip: ChipOrAddress,
    trials: int,
    tolerance: float | None,
    progress: Progress,
) -> Scores:
    """`sweep`, for this package's networks."""
    with opened(chip) as connected:
        visits = [_visit(net, data, connected, tolerance) for net in nets]
        return sweep(damage, visits, trials, progress)


@contextmanager
def _visit(net: Network, data: Data, chip: Chip, tolerance: float | None) -> Iterator[Subject]:
    visiting = net not in chip.residents
    subject = ScoredNetwork(net, Scorer(net, data, tolerance=tolerance), chip)
    try:
        yield subject
    finally:
        subject.set_removed(net.removed)
        if visiting:
            chip.release(net)


def _shared_or_listed(values: Sequence[Any]) -> Any:
    return values[0] if len(set(values)) == 1 else ", ".join(map(str, values))
