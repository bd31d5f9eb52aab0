"""Share a loss out among parts that can each be turned on and off, such as sources or layers.

Trial n meets the same draws whichever parts are on, so differences are taken trial by trial.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from analogsim.studies.statistics import Estimate, mean_interval

_LUCK = 0.1  # of the whole loss

type Scores = NDArray[np.float64]
"""(trials, measures)."""
type Estimates = dict[str, Estimate]
"""By measure, with 95% intervals over the trials."""


class Measure(NamedTuple):
    name: str
    higher_is_better: bool = False
    least: float = 0.0
    """The smallest change that is worth naming."""

    def is_harm(self, change: Estimates) -> bool:
        return change[self.name].low > 0 and change[self.name].mean >= self.least

    def is_help(self, change: Estimates) -> bool:
        return change[self.name].high < 0 and change[self.name].mean <= -self.least


class Part(NamedTuple):
    """Harm is positive, whichever way a measure runs."""

    alone: Estimates
    """What is lost with this part on, and no other."""
    won_back: Estimates
    """What is regained by turning it off, and no other. Negative if that makes things worse."""

    def both(self, measure: str) -> float:
        """One view would miss causes that mask each other, and the other those that combine."""
        return self.alone[measure].mean + self.won_back[measure].mean


class Attribution(NamedTuple):
    score: Estimates
    """With every part on."""
    lost: Estimates
    parts: dict[str, Part]
    """Worst first."""
    interaction: Estimates
    """What is lost in all, less the sum of what each part loses alone."""
    ranked_by: str
    helpful: list[str]
    """The parts whose removal clearly makes things worse. They come last."""
    rest: Part | None = None
    """Those that were not tried singly, as one."""


def attribute(
    names: Sequence[str],
    measures: Sequence[Measure],
    ideal: Scores,
    score: Callable[[frozenset[str]], Scores],
    rest: Collection[str] = (),
) -> Attribution:
    """`score` runs the trials with those parts on. With none on, the scores are `ideal`.

    The first of `measures` ranks the parts if any clearly harms it. If none does, the last ranks
    them: it should be one that any disturbance moves.
    """
    scored = cache(lambda on: score(on) if on else ideal)
    everything = frozenset([*names, *rest])
    whole = scored(everything)
    ideal = np.broadcast_to(ideal, whole.shape)

    def part_of(on: frozenset[str]) -> Part:
        changes = scored(on) - ideal, whole - scored(everything - on)
        return Part(*(harm(measures, each) for each in changes))

    parts = {name: part_of(frozenset([name])) for name in names}
    first = measures[0]
    # A few rows that lie near a boundary can make one view look harmful by luck.
    is_clear = any(
        part.both(first.name) >= 2 * first.least and any(map(first.is_harm, part))
        for part in parts.values()
    )
    by = measures[0 if is_clear else -1].name
    lost = harm(measures, whole - ideal)
    helpful = [name for name in names if _helps(parts[name], measures[:-1] or measures, lost)]

    def rank(name: str) -> tuple[bool, float, float]:
        return name not in helpful, parts[name].both(by), parts[name].both(measures[-1].name)

    return Attribution(
        estimates(measures, whole),
        lost,
        {name: parts[name] for name in sorted(names, key=rank, reverse=True)},
        harm(measures, whole - ideal - sum(scored(on) - ideal for on in _groups(names, rest))),
        by,
        helpful,
        part_of(frozenset(rest)) if rest else None,
    )


def _helps(part: Part, measures: Sequence[Measure], lost: Estimates) -> bool:
    """Once another part has ruined the score, removing this one moves it by luck."""
    return part.both(measures[0].name) <= measures[0].least and any(
        each.is_help(part.won_back)
        and -part.both(each.name) > max(2 * each.least, _LUCK * abs(lost[each.name].mean))
        for each in measures
    )


def choices(names: Sequence[str], rest: Collection[str] = ()) -> list[frozenset[str]]:
    """What `attribute` calls `score` with: everything, then each part alone and all but it."""
    everything = frozenset([*names, *rest])
    each = (on for group in _groups(names, rest) for on in (group, everything - group))
    return [on for on in dict.fromkeys([everything, *each]) if on]


def _groups(names: Sequence[str], rest: Collection[str]) -> list[frozenset[str]]:
    return [frozenset([name]) for name in names] + [frozenset(rest)] * bool(rest)


def worst_first(
    measures: Sequence[Measure], ideal: Scores, alone: Mapping[str, Scores]
) -> dict[str, dict[str, float]]:
    """What each part loses alone in one trial, by measure.

    One trial's score is partly luck, so the steadier last measure has an equal say in the order.
    """
    lost = {
        name: {measure: each.mean for measure, each in harm(measures, scores - ideal).items()}
        for name, scores in alone.items()
    }
    scales = {
        each.name: max(each.least, *(own[each.name] for own in lost.values())) or 1
        for each in (measures[0], measures[-1])
    }

    def rank(name: str) -> float:
        return sum(max(lost[name][measure], 0) / scale for measure, scale in scales.items())

    return {name: lost[name] for name in sorted(lost, key=rank, reverse=True)}


def estimates(measures: Sequence[Measure], scores: Scores) -> Estimates:
    return {each.name: mean_interval(own) for each, own in zip(measures, scores.T, strict=True)}


def harm(measures: Sequence[Measure], changes: Scores) -> Estimates:
    signs = [-1 if each.higher_is_better else 1 for each in measures]
    return estimates(measures, changes * signs + 0)  # adding 0 turns -0 into 0
