"""Choosing a cell's model: one question at a time, with the other answers held."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from analogsim.studies.twins.fitting.bins import Bins
from analogsim.studies.twins.fitting.likelihood import Likelihood
from analogsim.studies.twins.fitting.model import Domain, Model, Size, Terms
from analogsim.studies.twins.fitting.selection import Candidate, simplest
from analogsim.studies.twins.measurements import Values

_POINTS, _ROWS = (1, 2, 3, 5, 9, 17), (2, 3, 5, 9, 17)
_PATIENCE = 2  # larger curves that may fail to help before the rest go untried
_MOST_NUMBERS, _VISITS_PER_NUMBER = 160, 3
_HOPELESS = 0.5  # a visit's loss beyond the best, at which no model is kept for being simple
_NEGLIGIBLE = 2e-4  # the loss from a mean that is off by 2% of the spread
_MEAN, _SCATTER = ("leak_s", "drift", "start_s", "shift"), ("drift_spread", "spread")
_WORDS = {
    "write": "noise",
    "write_shift": "mean error",
    "leak_s": "leak",
    "drift": "power-law drift",
    "drift_spread": "spread of the exponent",
    "shift": "relaxation shift",
    "spread": "relaxation spread",
}


class Choice(NamedTuple):
    candidates: list[Candidate]
    chosen: Candidate


def described(terms: Terms, names: Iterable[str] = _WORDS) -> str:
    words = []
    for name in (name for name in names if name in terms and name in _WORDS):
        points, rows = terms[name]
        shape = [f"{points} points"] * (points > 1) + [f"{rows} ages"] * (rows > 1)
        words.append(_WORDS[name] + (f" ({', '.join(shape)})" if shape else ""))
    return ", ".join(words) or "none"


class Search:
    def __init__(self, bins: Bins, domain: Domain) -> None:
        self.domain = domain
        self.choices: dict[str, Choice] = {}
        """The last answer to each question."""
        self._points = sorted({min(count, domain.sizes.size) for count in _POINTS})
        self._rows = sorted({min(count, domain.ages_s.size) for count in _ROWS})
        self._is_written = bool(bins.places.written.any())
        self.can_age = domain.ages_s.size > domain.is_anchored
        # Each term's latest numbers in each family of models, from which a fit takes fewer steps.
        self._hints: dict[frozenset[str], dict[tuple[str, Size], Values]] = {}
        self.use(bins)

    def use(self, bins: Bins) -> None:
        self.bins = bins
        self._known: dict[frozenset[tuple[str, Size]], Candidate] = {}

    def openings(self) -> list[Terms]:
        """One of each family, roomy enough that what is not yet chosen misleads no choice."""
        terms = {"write": self._size(3), "write_shift": self._size(2)} if self._is_written else {}
        if not self.can_age:
            return [terms]
        terms["spread"] = self._size(3, 3)
        drift = {"drift": self._size(3), "start_s": Size()}
        return [terms | each for each in ({"shift": self._size(3, 5)}, {"leak_s": Size()}, drift)]

    def improved(self, terms: Terms) -> Terms:
        if self.can_age:
            if self._is_written:
                # So that a chance mean in the cells' write errors cannot pass for ageing.
                terms = {"write_shift": Size(), **terms}
            terms = self._choose("How the mean changes with age", _MEAN, self._means(terms))
            terms = self._choose("How the spread grows", _SCATTER, self._scatters(terms))
        if self._is_written:
            terms = self.curve("Mean write error", "write_shift", terms)
            terms = self.curve("Write noise", "write", terms)
        return terms

    def curve(self, question: str, name: str, terms: Terms) -> Terms:
        rest = _without(terms, name)
        return self._choose(question, [name], [rest, *self._curves(name, rest)])

    def _means(self, terms: Terms) -> Iterator[Terms]:
        rest = _without(terms, *_MEAN)
        plain = _without(rest, "drift_spread")
        if "drift_spread" in rest:  # which needs drift, so the other models get a stand-in
            plain |= {"spread": self._size(3, 3)}
        yield from (plain, plain | {"leak_s": Size()})
        if self.domain.ages_s.size > 1 + self.domain.is_anchored:
            yield from self._curves("drift", rest | {"start_s": Size()})
        yield from self._tables("shift", plain)

    def _scatters(self, terms: Terms) -> Iterator[Terms]:
        bases = [_without(terms, *_SCATTER)]
        if "drift" in terms:
            yield from (curves := self._curves("drift_spread", bases[0]))
            bases.append(dict(self._simplest(curves)))
        for base in bases:
            yield base
            yield from self._tables("spread", base)

    def _size(self, points: int, rows: int = 1) -> Size:
        return Size(min(points, self._points[-1]), min(rows, self._rows[-1]) or 1)

    def _curves(self, name: str, rest: Terms, rows: int = 1) -> list[Terms]:
        return self._climb(lambda count: {**rest, name: Size(count, rows)}, self._points)

    def _tables(self, name: str, rest: Terms) -> list[Terms]:
        """Curves that go as the logarithm of the age, and then the best of them at more ages."""
        tried = self._curves(name, rest, self._rows[0])
        points = min(tried, key=self._loss)[name].points
        tried += (more := self._climb(lambda n: {**rest, name: Size(points, n)}, self._rows))
        return tried + self._curves(name, rest, self._simplest(more)[name].rows)

    def _climb(self, build: Callable[[int], Terms], counts: list[int]) -> list[Terms]:
        tried, most = [build(counts[0])], self.bins.sums[:, 0].sum() / _VISITS_PER_NUMBER
        for terms in map(build, counts[1:]):
            losses = np.array([*map(self._loss, tried)])
            failures = len(tried) - 1 - np.argmax(losses < losses.min() + _NEGLIGIBLE)
            if failures >= _PATIENCE or Model(terms, self.domain).count > min(most, _MOST_NUMBERS):
                break
            tried.append(terms)
        return tried

    def _scored(self, terms: Terms) -> Candidate:
        if (key := frozenset(terms.items())) not in self._known:
            model = Model(terms, self.domain)
            family = frozenset(terms.keys() - {"write", "write_shift"})
            known = self._hints.setdefault(family, {})
            hints = {
                name: known[name, size] for name, size in terms.items() if (name, size) in known
            }
            losses, numbers = Likelihood(model, self.bins).held_out(hints)
            known |= {(name, size): numbers[:, model.parts[name]] for name, size in terms.items()}
            self._known[key] = Candidate(described(terms), model.count, losses)
        return self._known[key]

    def _loss(self, terms: Terms) -> float:
        return float(self._scored(terms).losses.mean())

    def _simplest(self, options: list[Terms]) -> Terms:
        limit = min(map(self._loss, options)) + _HOPELESS
        hopeful = [self._scored(each) for each in options if self._loss(each) <= limit]
        chosen = simplest(hopeful, _NEGLIGIBLE)
        return next(each for each in options if self._scored(each) is chosen)

    def _choose(self, question: str, names: Iterable[str], offered: Iterable[Terms]) -> Terms:
        options = list(offered)
        terms = self._simplest(options)
        named = {
            described(each, names): self._scored(each)._replace(name=described(each, names))
            for each in options
        }
        self.choices[question] = Choice([*named.values()], named[described(terms, names)])
        return terms


def _without(terms: Terms, *names: str) -> dict[str, Size]:
    return {name: size for name, size in terms.items() if name not in names}
