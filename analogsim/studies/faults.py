"""Remove weights and see what survives."""

import math
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from itertools import accumulate

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from analogsim import checks
from analogsim.chips.address import ChipOrAddress
from analogsim.errors import AnalogsimError
from analogsim.kernels.streams import Source
from analogsim.learning.data.dataset import Data
from analogsim.learning.matching import check_network
from analogsim.learning.network import Network
from analogsim.progress import Progress, silent
from analogsim.studies.damage import (
    DEFAULT_TRIALS,
    Damage,
    Masks,
    Score,
    Scores,
    Shapes,
    Subject,
    checked_levels,
    checked_networks,
    score_under,
    weights_left,
)
from firmware_bridge.device import Feature

DEFAULT_FRACTIONS = (0.0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5)

_KEY_BITS, _WORDS_AT_A_TIME = 16, 2**18


class RemovalOrder:
    """One random order of a network's remaining synapses. A larger share extends a smaller one.

    It is the order of `kernels.orders.permutation`, found in two bytes a weight and with no sort.
    Only the top bits of each word are kept, and the few that tie at a cut are drawn again in full.
    """

    def __init__(self, shapes: Shapes, removed: Masks | None, seed: int, index: int = 0) -> None:
        self._shapes, self._seed, self._index = shapes, checks.seed_number(seed), index
        self._gone = None if removed is None else np.concatenate([m.ravel() for m in removed])
        self._keys = np.empty(weights_left(shapes, removed), np.uint16)
        counts = np.zeros(2**_KEY_BITS, np.int64)
        for start in range(0, self._keys.size, _WORDS_AT_A_TIME):
            keys = self._keys[start : start + _WORDS_AT_A_TIME]
            keys[:] = self._words(start, keys.size) >> (64 - _KEY_BITS)
            counts += np.bincount(keys, minlength=counts.size)
        self._up_to_key = counts.cumsum()

    def masks(self, fraction: float) -> list[NDArray[np.bool_]]:
        gone = self._first(_count(_share(fraction), self._keys.size))
        if self._gone is not None:
            gone, chosen = self._gone.copy(), gone
            gone[~self._gone] = chosen
        parts = np.split(gone, list(accumulate(map(math.prod, self._shapes[:-1]))))
        return [part.reshape(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def _first(self, count: int) -> NDArray[np.bool_]:
        if not count:
            return np.zeros(self._keys.size, np.bool_)
        cut = int(np.searchsorted(self._up_to_key, count))
        chosen = self._keys <= cut
        if spared := self._up_to_key[cut] - count:
            tied = np.flatnonzero(self._keys == cut).tolist()
            chosen[sorted(tied, key=lambda place: self._words(place, 1)[0])[-spared:]] = False
        return chosen

    def _words(self, start: int, count: int) -> NDArray[np.uint64]:
        block, skipped = divmod(start, 4)
        key = np.array([self._seed, Source.REMOVAL], np.uint64)
        counter = np.array([block, self._index, 0, 0], np.uint64)
        return np.random.Philox(key=key, counter=counter).random_raw(skipped + count)[skipped:]


def remove_weights[Net: Network](net: Net, fraction: float, seed: int = 0) -> Net:
    """A copy that has lost that share of its weights and biases, on every chip and for good.

    They are zero in the copy's weights and true in its `removed`, and training leaves them so.
    """
    check_network(net)
    damaged = deepcopy(net)
    damaged.removed = RemovalOrder(net.shapes, net.removed, seed).masks(fraction)
    damaged.zero_removed(damaged.layers)
    return damaged


def removal(fractions: Iterable[float], seed: int) -> Damage:
    shares, seed = checked_levels("fractions", fractions, _share), checks.seed_number(seed)

    def trial(subject: Subject, index: int) -> Iterator[Score]:
        if any(shares):
            _check_restorable(subject)
        order = RemovalOrder(subject.shapes, subject.removed, seed, index)
        for share in shares:
            subject.set_removed(order.masks(share))
            yield subject.score()

    return Damage("removing weights", "fraction", shares, "masks", trial)


def fault_table(scores: Scores) -> pd.DataFrame:
    removed = [_count(share, scores.weights) for share in scores.damage.levels]
    return scores.table(removed=removed, weights=scores.weights, removal=scores.removal)


def fault_sweep(
    net: Network | Sequence[Network],
    data: Data,
    chip: ChipOrAddress = "ideal",
    *,
    fractions: Iterable[float] = DEFAULT_FRACTIONS,
    trials: int = DEFAULT_TRIALS,
    seed: int = 0,
    tolerance: float | None = None,
    progress: Progress = silent,
) -> pd.DataFrame:
    """Score the network with each share of its weights and biases removed, `trials` times over.

    The table has `fraction`, and the `mean` score with a 95% interval from `low` to `high`. For one
    network the interval covers the choice of masks; for several, the choice of network too. It
    never covers the choice of chip or of test rows. The networks are left as they were.
    `tolerance` is as in `evaluate`.
    """
    nets = checked_networks(net)
    scores = score_under(removal(fractions, seed), nets, data, chip, trials, tolerance, progress)
    return fault_table(scores)


def _check_restorable(subject: Subject) -> None:
    """Before any weight is removed that could not be put back."""
    chip = subject.chip
    is_analog_board = chip.profile is None and Feature.EXACT not in chip.spec.features
    if is_analog_board and any(array.holding.is_pinned for array in subject.arrays):
        raise AnalogsimError(
            f"{chip.spec.name} holds aged or pulsed weights, and a board can restore a removed one "
            "only by writing it as new; start afresh with chip.release, or sweep on a simulation "
            "of the board's twin"
        )


def _count(fraction: float, weights: int) -> int:
    return round(fraction * weights)


def _share(fraction: object) -> float:
    return checks.number("a fraction", fraction, 0, 1, is_share=True)
