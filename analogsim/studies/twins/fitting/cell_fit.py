"""One fit to rows of readings: the read noise, then the rest, and what each part finds."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from analogsim.studies.twins.findings import Finding, Findings
from analogsim.studies.twins.fitting import cell_report
from analogsim.studies.twins.fitting.bins import Binning, Bins, Places
from analogsim.studies.twins.fitting.estimates import Estimates, rounded_up
from analogsim.studies.twins.fitting.misfit import FEWEST_CELLS, Residuals, judged
from analogsim.studies.twins.fitting.model import Domain, Model, Size, Terms
from analogsim.studies.twins.fitting.rows import Rows
from analogsim.studies.twins.fitting.search import Choice, Search
from analogsim.studies.twins.measurements import Values

_MOST_ROUNDS, _SAMPLE_ROWS = 3, 20_000
_SLIGHT_VARIANCE = 0.001  # as a share of a visit's
_POINT_GAP, _ROW_GAP = 0.005, 0.2  # the least, in size and in the logarithm of the age
_MOST_STRETCH = 2  # of ages that count from a first reading, and not from the write
WRITE_KEYS = {"write": "noise.write", "write_shift": "cells.write_shift"}
_AGEING_TERMS = ("drift", "drift_spread", "start_s", "leak_s")


class CellFit:
    def __init__(
        self, rows: Rows, seed: int, *, has_floor: bool = False, last_s: float = 0
    ) -> None:
        """`last_s` is the sources' last time, which the profile should hold for as an age."""
        self.rows, self._binning = rows, Binning(rows, seed)
        self._domain = replace(_domain(self._binning, last_s), has_floor=has_floor)
        self._choices: dict[str, Choice] = {}
        self.read: Estimates | None = None
        """The fit to the repeats, if there are any. Their noise is its term `write`."""
        self._fit: Estimates | None = None
        read_variances = self._fit_reads()
        if self._binning.visits().errors.size:
            self._fit_visits(read_variances)

    def writing(self) -> Findings:
        found, fit = Findings(), self._fit
        known = self.rows.baselines == 0
        if fit is not None and known.any():
            for name, key in WRITE_KEYS.items():
                if name in fit.model.parts:
                    found.keys[key] = fit.finding(name)
                else:
                    found.bounds |= self._bound(name, key)
            found.unresolved.append(
                "Mismatch between cells cannot be told from write noise without writing each cell "
                "many times, so it is counted in noise.write."
            )
        if not known.all():
            found.unresolved.append(
                "Where there are no targets, each cell's first reading stands for its target and "
                "for age 0, from which its other ages are counted. Those readings say nothing of "
                "write error or stuck cells."
            )
        if self.read is None:
            key = "noise.write" if known.any() else "ageing.relaxation"
            found.unresolved.append(
                f"No cell was read twice at one age, so read noise is counted in {key}."
            )
        else:
            found.sections.append(partial(cell_report.repeats_section, self.read))
            if self.read.model.count:
                found.keys["noise.read"] = self.read.finding("write")
            else:
                found.notes.append("Repeated readings agree, so the profile has no read noise.")
        return found

    def ageing(self) -> Findings:
        found, fit, domain = Findings(), self._fit, self._domain
        ages = domain.ages_s.size - domain.is_anchored
        if fit is None or ages < 1:
            found.notes.append("The readings are all of one age, so the profile does not age.")
            return found
        for name in filter(fit.model.parts.__contains__, _AGEING_TERMS):
            found.keys[f"ageing.{name}"] = fit.finding(name)
        if fit.model.rows:
            found.keys["ageing.relaxation"] = fit.relaxation()
        oldest_s = rounded_up(domain.ages_s[-1])
        if not found.keys:
            found.bounds |= self._bound("drift", "ageing.drift")
            found.notes.append(f"No ageing was seen in {oldest_s:g} s, so the profile has none.")
            return found
        found.keys["ageing.longest_s"] = Finding(oldest_s, kind="measured")
        if ages == 1:
            found.unresolved.append(
                "Two ages cannot tell drift, relaxation and a leak apart, so the profile holds at "
                "those ages, and is a guess between them."
            )
        if domain.is_anchored:
            first_s, later = domain.ages_s[0], "Later times in the file are the profile's ages."
            if fit.model.origin_s:
                later = (
                    f"That is its age 0, so a time of t in the file is an age of t - {first_s:g} s."
                )
            found.unresolved.append(
                f"The first readings are at {first_s:g} s, so any change before then is counted "
                f"as write error, and the profile's new cells are as they were then. {later}"
            )
        if "spread" in fit.model.parts:
            found.unresolved.append(
                "Slow noise, such as 1/f, is not told from relaxation, and counts in its spread."
            )
        return found

    def quality(self, sources: Sequence[str] = (), step: float = 0) -> Findings:
        """The problems, and the report's sections."""
        found, fit, residuals = Findings(), self._fit, None
        if fit is not None:
            residuals = Residuals.of(fit, self._binning.visits())
            found = judged(fit, residuals, sources, step)
            found.sections += cell_report.sections(fit, residuals)
        found.sections.append(partial(cell_report.choice_section, self._choices))
        if (cells := self._binning.cells) < FEWEST_CELLS:
            found.problems.append(
                f"Too few cells were measured, {cells}, to say how others would behave; measure "
                f"at least {FEWEST_CELLS}, and some hundreds for a spread within 10%."
            )
        return found

    def _fit_reads(self) -> Values:
        """Returns the variance of one reading in each bin."""
        bins = self._binning.of_repeats()
        count = bins.sums[:, 0].sum(0)
        if not count.any():
            return np.zeros(count.size)
        levels = np.minimum(bins.places.targets[count > 0], 1)
        domain = Domain(_thinned(levels, _POINT_GAP), np.empty(0))
        search = Search(bins, domain)
        terms = search.curve("Read noise", "write", {})
        self._choices |= search.choices
        self.read = Estimates(Model(terms, domain), bins)
        return self.read.model.predict(self.read.numbers, bins.places)[1]

    def _fit_visits(self, read_variances: Values) -> None:
        search = Search(self._binning.of_visits(read_variances), self._domain)
        terms, *others = search.openings()
        if not self._binning.is_exact:  # rows carried along the wrong family would favour it
            terms = min([terms, *others], key=partial(self._row_misses, search.bins))
        self._carry(terms, search)
        for _ in range(_MOST_ROUNDS):
            before, terms = terms, search.improved(terms)
            if not self._carry(terms, search) and terms == before:
                break
        self._choices |= search.choices
        self._terms: Terms = terms
        self._fit = Estimates(Model(terms, self._domain), search.bins)

    def _row_misses(self, bins: Bins, terms: Terms) -> float:
        fit, rows = Estimates(Model(terms, self._domain), bins), self.rows
        some = np.linspace(0, rows.values.size - 1, min(rows.values.size, _SAMPLE_ROWS)).astype(int)
        places = Places(rows.targets[some], rows.ages_s[some], rows.baselines[some] == 0)
        errors = rows.values[some] - places.targets
        return float(np.abs(errors - fit.model.predict(fit.numbers, places)[0]).mean())

    def _carry(self, terms: Terms, search: Search) -> bool:
        """Move rows to their bins' centres along this model, if that would change anything."""
        binning = self._binning
        if binning.is_exact:
            return False
        fit = Estimates(Model(terms, self._domain), search.bins)
        changes = fit.mean[binning.row_bins] - fit.model.predict(fit.numbers, binning.row_places)[0]
        moved = np.mean((changes - binning.changes) ** 2 / fit.variance[binning.row_bins])
        if moved < _SLIGHT_VARIANCE:
            return False
        binning.carry(changes)
        search.use(binning.of_visits(self._fit_reads()))
        return True

    def _bound(self, name: str, key: str) -> dict[str, float]:
        """The most that a term could be, had it been put in as one number."""
        assert self._fit is not None
        terms = {**self._terms, name: Size()}
        if name == "drift" and self.rows.baselines.min() == 0:
            terms.setdefault("write_shift", Size())
        ends = Estimates(Model(terms, self._domain), self._fit.bins).at(name, np.ones(1))
        return {key: float(np.abs(ends).max())} if len(ends) > 1 else {}


def _domain(binning: Binning, last_s: float) -> Domain:
    """The outermost points and rows lie at the ends of the readings, and not of the bins."""
    rows, (targets, ages_s, written) = binning.rows, binning.places
    sizes, aged = np.abs(rows.targets), rows.ages_s[rows.ages_s > 0]
    sizes = np.minimum([sizes.min(), sizes.max(), *np.abs(targets)], 1)
    gap = _POINT_GAP
    if aged.size and not written.any():
        # Noise in the first readings would give a curve a false slope over a narrow range.
        early = (rows.ages_s > 0) & (rows.ages_s <= np.quantile(aged, 0.1))
        gap = max(gap, 10 * np.std((rows.values - rows.targets)[early]))
    if aged.size:
        aged = np.r_[aged.min(), aged.max(), ages_s[ages_s > 0]]
        aged = aged[_thinned_places(np.log(aged), _ROW_GAP)]
        aged[-1] = np.clip(last_s, aged[-1], _MOST_STRETCH * aged[-1])
    is_anchored = bool(written.any() and ages_s[written].all())
    return Domain(_thinned(sizes, gap), aged, is_anchored)


def _thinned(values: Values, gap: float) -> Values:
    return values[_thinned_places(values, gap)]


def _thinned_places(values: Values, gap: float) -> list[int]:
    """In rising order, ending at the largest, with none within `gap` of the next."""
    kept: list[int] = []
    for place in np.argsort(-values):
        if not kept or values[kept[-1]] - values[place] >= gap:
            kept.append(place)
    if len(kept) > 1:
        kept[-1] = int(values.argmin())
    return kept[::-1]
