"""Perturb the inputs and see what survives."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from analogsim import checks
from analogsim.chips.address import ChipOrAddress
from analogsim.errors import AnalogsimError
from analogsim.kernels.streams import Source, draw
from analogsim.learning.data.dataset import Data
from analogsim.learning.network import Network
from analogsim.progress import Progress, silent
from analogsim.studies.damage import (
    DEFAULT_TRIALS,
    Damage,
    Score,
    ScoredNetwork,
    Subject,
    checked_levels,
    checked_networks,
    score_under,
)

DEFAULT_SIGMAS = (0.0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5)


def input_noise(sigmas: Iterable[float], seed: int) -> Damage:
    seed = checks.seed_number(seed)
    levels = checked_levels(
        "sigmas", sigmas, lambda sigma: checks.number("a sigma", sigma, 0, 4, is_share=True)
    )

    def trial(subject: Subject, index: int) -> Iterator[Score]:
        assert isinstance(subject, ScoredNetwork)  # a metric of the user's keeps its own inputs
        scorer = subject.scorer
        if not isinstance(scorer.inputs, np.ndarray):
            raise AnalogsimError("input noise is for an MLP's numbers, and these are strings")
        (member, number), shape = divmod(index, 2**32), scorer.inputs.shape
        draws = draw(shape, seed, Source.INPUT_NOISE, member, normal=True, start=number * shape[1])
        draws[:, -1] = 0  # the biases' input
        for sigma in levels:
            yield subject.score(checks.floats(scorer.inputs + sigma * draws))

    return Damage("perturbing inputs", "sigma", levels, "draws", trial)


def input_noise_sweep(
    net: Network | Sequence[Network],
    data: Data,
    chip: ChipOrAddress = "ideal",
    *,
    sigmas: Iterable[float] = DEFAULT_SIGMAS,
    trials: int = DEFAULT_TRIALS,
    seed: int = 0,
    tolerance: float | None = None,
    progress: Progress = silent,
) -> pd.DataFrame:
    """As `fault_sweep`, with Gaussian noise added to every input in place of removed weights.

    Each `sigma` is a standard deviation on the network's own scale, where bits are 0 and 1.
    """
    damage, nets = input_noise(sigmas, seed), checked_networks(net)
    return score_under(damage, nets, data, chip, trials, tolerance, progress).table()
