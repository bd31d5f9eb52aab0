"""What a characterisation will ask of a chip, worked out before anything is written."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from analogsim import checks
from analogsim.chips.chip import Chip
from analogsim.errors import AnalogsimError
from analogsim.studies.twins.probing import curves, mapping, noise, regions, validation
from analogsim.studies.twins.probing.cells import Work
from analogsim.studies.twins.probing.declared import Declared
from analogsim.studies.twins.probing.meter import Effort
from analogsim.studies.twins.probing.regions import Layers, Region
from firmware_bridge.device import Feature

FIRST_PAIRS, MOST_PAIRS, MOST_ROUNDS = 2, 32, 16

_SPARE = Effort(reads=60_000, writes=300_000)
_SPARE_OUTPUTS = 64  # a read of more outputs tells more, and costs more
_FEWEST_OUTPUTS_SAMPLED = 24
_FEWEST_DEFAULT_CELLS = 128
_LARGEST_BUDGET = 10**12


@dataclass(frozen=True)
class Plan:
    """`first` is what every probe takes once, at most. `budget` is never passed."""

    name: str
    regions: list[Region]
    first: Effort
    budget: Effort
    last: Effort
    """The part of `first` that comes after any repeats."""
    pulses: int
    """To each cell of a sample, at most."""
    wait_s: float
    wears: bool

    @property
    def sample(self) -> list[Region]:
        """The shapes of the sample. Once they are mapped, livelier tiles may take their places."""
        return regions.sample_of(self.regions)

    @property
    def first_rounds(self) -> int:
        """A chip with few outputs shows each of them several sizes of weight."""
        return -(-_FEWEST_OUTPUTS_SAMPLED // sum(region.outputs for region in self.sample))

    @property
    def checked(self) -> list[Region]:
        """Few outputs are checked with several sets of weights, or luck would excuse much."""
        outputs = sum(region.outputs for region in self.regions)
        return self.regions * -(-_FEWEST_OUTPUTS_SAMPLED // outputs)

    @property
    def cells(self) -> int:
        return sum(region.cells for region in self.regions)

    def __str__(self) -> str:
        first, budget, tiles = self.first, self.budget, len(self.regions)
        text = (
            f"Mapping {self.cells:,} cells on {tiles} tile{'s' * (tiles > 1)} of {self.name} takes "
            f"up to {first.reads:,} reads (input vectors) and {first.writes:,} writes (weights)"
        )
        if budget != first:
            text += (
                f", or {budget.reads:,} and {budget.writes:,} if its noises are hard to separate"
            )
        more = [
            f"Some cells get up to {self.pulses:,} pulses." * bool(self.pulses),
            f"It waits {self.wait_s:g} s for drift." * bool(self.wait_s),
            "What those cells hold is lost" + ", and writes wear them" * self.wears + ".",
        ]
        return " ".join([text + ".", *filter(None, more)])

    def summary(self) -> dict[str, float]:
        return {
            "cells": self.cells,
            "first_reads": self.first.reads,
            "first_writes": self.first.writes,
            "max_reads": self.budget.reads,
            "max_writes": self.budget.writes,
            "max_pulses": self.pulses,
        }


def make_plan(
    chip: Chip,
    layers: Layers | None,
    tiles: Sequence[int] | None,
    limits: tuple[int | None, int | None],
    works: Sequence[Work],
    wait_s: float,
) -> Plan:
    """With neither layers nor tiles, fewer cells are mapped if the limits call for that."""
    (declared := Declared(chip.spec)).check()
    most = [
        None if limit is None else checks.whole_number(name, limit, 1, _LARGEST_BUDGET)
        for name, limit in zip(("max_reads", "max_writes"), limits, strict=True)
    ]
    allowed = Effort(*(limit or _LARGEST_BUDGET for limit in most))
    if layers is not None and tiles is not None:
        raise AnalogsimError("layers and tiles each choose the cells to map; give only one")
    if layers is not None:
        plan = _plan(declared, regions.under_layers(chip, layers), works, wait_s)
    elif tiles is not None:
        plan = _plan(declared, regions.whole_tiles(chip.spec, tiles), works, wait_s)
    else:
        cells = regions.DEFAULT_CELLS
        while True:
            plan = _plan(declared, regions.first_tiles(chip.spec, cells), works, wait_s)
            if plan.first.is_within(allowed) or (cells := cells // 2) < _FEWEST_DEFAULT_CELLS:
                break
    if not plan.first.is_within(allowed):
        raise AnalogsimError(
            f"mapping {plan.cells:,} cells of {plan.name} takes up to {plan.first.reads:,} reads "
            f"and {plan.first.writes:,} writes, which is past the budget; raise it to those"
            + ", or map fewer cells"
            * (layers is not None or tiles is not None)
        )
    budget = (given or default for given, default in zip(most, plan.budget, strict=True))
    return replace(plan, budget=Effort(*map(min, budget, _most_useful(declared, plan))))


def _plan(chip: Declared, cells: list[Region], works: Sequence[Work], wait_s: float) -> Plan:
    features, pulses = chip.spec.features, sum(work.pulses for work in works)
    wears = Feature.WRITES_WEAR in features
    plan = Plan(chip.spec.name, cells, Effort(), Effort(), Effort(), pulses, wait_s, wears)
    sample = plan.sample
    last = validation.effort(plan.checked).plus(*(work.effort(chip, sample[0]) for work in works))
    first = last.plus(
        mapping.first_effort(chip, cells, sample[0]),
        mapping.pair_effort(chip, cells).times(FIRST_PAIRS),
    )
    if not chip.is_digital:
        once = curves.sweep_effort(sample).plus(noise.round_effort(sample, noise.FEWEST_REPEATS))
        first = first.plus(once.times(plan.first_rounds))
    widest = max(_SPARE_OUTPUTS, sample[0].outputs)
    # A source-meter takes seconds for a read, and some cells last only so many writes.
    spare = Effort(
        first.reads if Feature.HOST_SUMS in features else _SPARE.reads * _SPARE_OUTPUTS // widest,
        first.writes if wears else max(first.writes, _SPARE.writes),
    )
    return replace(plan, first=first, budget=first.plus(spare), last=last)


def _most_useful(chip: Declared, plan: Plan) -> Effort:
    rounds = noise.round_effort(plan.sample, noise.MOST_REPEATS).times(MOST_ROUNDS)
    pairs = mapping.pair_effort(chip, plan.regions).times(MOST_PAIRS - FIRST_PAIRS)
    sweeps = curves.sweep_effort(plan.sample).times(curves.MOST_SWEEPS)
    return plan.first if chip.is_digital else plan.first.plus(rounds, pairs, sweeps)
