"""Run a network on variants of a simulated chip."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from analogsim.checks import Floats
from analogsim.chips.array import Array
from analogsim.chips.backend import Snapshot
from analogsim.chips.chip import Chip
from analogsim.kernels.converters import InputRanging
from analogsim.studies.explain.attribution import Scores
from analogsim.studies.explain.layers import unwarned
from analogsim.studies.explain.sources import WEIGHT_CLIPPING, Source, sources_of, varies
from analogsim.studies.explain.subject import Reference, Seated
from analogsim.studies.explain.variants import program, variant
from device_profiles import Profile

_TWINS_COUNTERS = 2**33, 2**30  # or an emulated board would share its noise with its own profile
_SCREENING_COUNTERS = 2**34, 2**29  # or the layers chosen for bad luck would be judged on it again


class Age(NamedTuple):
    seconds: float
    compensate: bool


class Place(NamedTuple):
    """How one array sits on the chip that is being explained."""

    tiles: list[int]
    weight_range: float | None
    """Fixed for pulses."""
    frozen_range: float | None
    """A calibrated input range."""
    ranging: InputRanging
    snapshot: Snapshot | None
    """Of simulated cells that pulses have set."""


class Seat(NamedTuple):
    places: list[Place]
    is_pulsed: bool
    seed: int
    on_board: bool

    @classmethod
    def of(cls, seated: Seated, chip: Chip) -> Self:
        places = [
            Place(
                array.tiles,
                array.holding.weight_range if seated.is_pulsed else None,
                array.holding.forward.frozen,
                array.holding.forward.ranging,
                array.snapshot() if seated.is_pulsed else None,
            )
            for array in seated.arrays
        ]
        return cls(places, seated.is_pulsed, chip.seed, chip.profile is None)


class Simulation:
    """A network on variants of a profile: the chip's own, or a board's twin."""

    def __init__(
        self, reference: Reference, profile: Profile, seat: Seat, age: Age | None, trials: int
    ) -> None:
        self._reference, self._profile, self._seat, self._age = reference, profile, seat, age
        self.trials = trials
        self.on_score: Callable[[], object] = lambda: None
        calibrated = any(place.frozen_range for place in seat.places)
        stated = sources_of(profile, aged=bool(age and age.seconds), calibrated=calibrated)
        self.held = [each for each in stated if each.in_cells and seat.is_pulsed]
        """Pulsed weights were read from their cells, and so have these in them already."""
        self.sources = {each.name: each for each in stated if each not in self.held}

    def trials_with(self, on: Collection[str]) -> int:
        """There is one trial if nothing would differ."""
        return self.trials if varies(self._profile, [self.sources[name] for name in on]) else 1

    def with_sources(self, on: Collection[str]) -> Scores:
        off = [source for name, source in self.sources.items() if name not in on]
        placements = self.placements(self.trials_with(on), off)
        return self._repeated([self._score(chip, arrays, arrays) for chip, arrays in placements])

    def with_layers(self, choices: Sequence[Collection[str]]) -> list[Scores]:
        """For each choice of layers, with every source off in the others."""
        trials = self._mixed(choices, self.trials_with(self.sources), None)
        return [self._repeated(each) for each in zip(*trials, strict=True)]

    def screened(self) -> dict[str, Scores]:
        """One trial with each layer alone, on draws that no other trial meets."""
        names = list(self._reference.layers)
        (scores,) = self._mixed([[name] for name in names], 1, _SCREENING_COUNTERS)
        return {name: np.array([each]) for name, each in zip(names, scores, strict=True)}

    def placements(
        self, trials: int, off: Collection[Source] = (), counters: tuple[int, int] | None = None
    ) -> Iterator[tuple[Chip, list[Array]]]:
        """One chip, written afresh for each trial."""
        seat = self._seat
        # A twin cannot be given a board's pulses, so it holds exactly what was read after them.
        is_stand_in = seat.on_board and seat.is_pulsed
        lifted = [*off, *self.held, WEIGHT_CLIPPING] if is_stand_in else off
        with variant(self._profile, seat.seed, lifted) as chip:
            chip.counters = counters or (_TWINS_COUNTERS if seat.on_board else (0, 0))
            for _ in range(trials):
                with self._written(chip) as arrays, unwarned(arrays):
                    for array, place in zip(arrays, seat.places, strict=True):
                        if is_stand_in:
                            array.holding.forward.ranging = place.ranging
                    if self._age is not None:
                        chip.wait(self._age.seconds, compensate=self._age.compensate)
                    yield chip, arrays

    @contextmanager
    def _written(self, chip: Chip) -> Iterator[list[Array]]:
        pairs = list(zip(self._reference.weights, self._seat.places, strict=True))
        same_tiles = all(_has_tiles(chip, each.values.shape, place) for each, place in pairs)
        arrays = []
        for each, place in pairs:
            ranges = place.weight_range, place.frozen_range
            arrays.append(program(chip, each.values, *ranges, place.tiles if same_tiles else None))
            if self._seat.is_pulsed:
                arrays[-1].holding.pin("pulsed")
            if place.snapshot is not None:
                arrays[-1].restore(place.snapshot)
        for array, (each, _) in zip(arrays, pairs, strict=True):
            if each.removed is not None and each.removed.any():
                array.set_removed(each.removed)
        yield arrays
        for array in arrays:
            array.release()

    def _mixed(
        self, choices: Sequence[Collection[str]], trials: int, counters: tuple[int, int] | None
    ) -> Iterator[list[list[float]]]:
        """Each trial's scores. The choices share its write, and start from the same draws."""
        reference = self._reference
        names = [each.layer for each in reference.weights]
        for quiet in self.placements(1, self.sources.values()):
            for real in self.placements(trials, (), counters):
                leader, scores, ends = real[0], [], []
                start = leader.counters
                for on in choices:
                    leader.counters = start
                    sides = [real if name in on else quiet for name in names]
                    chosen = [(chip, own[index]) for index, (chip, own) in enumerate(sides)]
                    products = [partial(_in_step, leader, *each) for each in chosen]
                    scores.append(self._score(leader, [array for _, array in chosen], products))
                    ends.append(leader.counters)
                leader.counters = ends[0]
                yield scores

    def _score(self, chip: Chip, arrays: Sequence[Array], products: Sequence[Any]) -> list[float]:
        scores = self._reference.score(chip, arrays, products)
        self.on_score()
        return scores

    def _repeated(self, scores: Sequence[list[float]]) -> Scores:
        return np.broadcast_to(scores, (self.trials, len(scores[0])))


def _has_tiles(chip: Chip, shape: tuple[int, ...], place: Place) -> bool:
    """A twin may be cut into other tiles than its board is."""
    outputs, inputs = shape
    needed = chip.tiles_needed((outputs, inputs))
    if place.weight_range:
        needed = math.prod(chip.spec.cover((inputs, outputs))[1])
    return needed == len(place.tiles) and max(place.tiles) < (chip.spec.tiles or math.inf)


def _in_step(leader: Chip, chip: Chip, array: Array, x: Floats) -> Any:
    """Count a product on the leader too, so that its later layers meet their usual draws."""
    chip.counters = leader.counters
    y = array(x)
    leader.counters = chip.counters
    return y
