"""From readings of single cells to a profile's keys for writes, reads, faults and time."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from analogsim import checks
from analogsim.errors import AnalogsimError
from analogsim.studies.twins.findings import Finding, Findings
from analogsim.studies.twins.fitting import cell_report
from analogsim.studies.twins.fitting.bins import Binning
from analogsim.studies.twins.fitting.estimates import Estimates, curves, rounded_up
from analogsim.studies.twins.fitting.misfit import FEWEST_CELLS, Residuals, judged
from analogsim.studies.twins.fitting.model import Domain, Model, Size, Terms
from analogsim.studies.twins.fitting.rows import Rows, gathered
from analogsim.studies.twins.fitting.search import Choice, Search
from analogsim.studies.twins.fitting.stuck import without_stuck
from analogsim.studies.twins.measurements import Readings, Values

MAPPINGS = ("pair", "offset")
_MOST_ROUNDS = 3
_POINT_GAP, _ROW_GAP = 0.005, 0.2  # the least, in size and in the logarithm of the age
_WRITE_KEYS = {"write": "noise.write", "write_shift": "cells.write_shift"}
_AGEING_TERMS = ("drift", "drift_spread", "start_s", "leak_s")


def fit_cells(
    readings: Sequence[Readings],
    *,
    full_scale: float | None = None,
    mapping: str | None = None,
    seed: int = 0,
) -> Findings:
    """`full_scale` is a cell's largest value, in the readings' unit: by default the largest target.

    With no `mapping`, the profile has one of these cells for each weight.
    """
    if mapping is not None:
        checks.choice("mapping", mapping, MAPPINGS)
    rows, scale = gathered(readings, full_scale)
    if mapping and (lowest := rows.targets[rows.baselines == 0].min(initial=0)) < 0:
        raise AnalogsimError(
            f"mapping is {mapping!r}, which needs conductances, and a target is "
            f"{lowest * scale:g}; omit it for signed cells"
        )
    step, unit = _step(rows.values), f" {readings[0].unit}".rstrip()
    rows, stuck = without_stuck(rows, step)
    fit = CellFit(rows, checks.seed_number(seed), has_floor=mapping is not None)
    found = Findings(notes=[_range_note(rows, scale, unit)])
    for part in fit.writing(), stuck, fit.ageing(), fit.quality([r.source for r in readings], step):
        found.add(part)
    found.add(_mapped(fit, mapping, found))
    if step:
        found.unresolved.append(
            f"The readings come in steps of {step * scale:.3g}{unit}. That rounding, "
            f"{step / np.sqrt(12):.2g} of full scale, cannot be told from the cells' own noise, "
            "and is counted in it."
        )
    return found


class CellFit:
    def __init__(self, rows: Rows, seed: int, *, has_floor: bool = False) -> None:
        self.rows, self._binning = rows, Binning(rows, seed)
        self._domain = replace(_domain(self._binning), has_floor=has_floor)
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
            for name, key in _WRITE_KEYS.items():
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
                "for age 0, so those readings say nothing of write error or stuck cells."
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
            found.unresolved.append(
                f"The first readings are at {domain.ages_s[0]:.3g} s, so relaxation before then "
                "is counted as write error, and younger cells are extrapolated."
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
        binning = self._binning
        search = Search(binning.of_visits(read_variances), self._domain)
        terms = search.opening()
        for round_number in range(_MOST_ROUNDS):
            before, terms = terms, search.improved(terms)
            if not binning.is_exact:
                self._carry(Estimates(Model(terms, self._domain), search.bins))
                search.use(binning.of_visits(self._fit_reads()))
            if round_number and terms == before:
                break
        self._choices |= search.choices
        self._terms: Terms = terms
        self._fit = Estimates(Model(terms, self._domain), search.bins)

    def _carry(self, fit: Estimates) -> None:
        binning = self._binning
        own = fit.model.predict(fit.numbers, binning.row_places)[0]
        binning.carry(fit.mean[binning.row_bins] - own)

    def _bound(self, name: str, key: str) -> dict[str, float]:
        """The most that a term could be, had it been put in as one number."""
        assert self._fit is not None
        terms = {**self._terms, name: Size()}
        if name == "drift" and self.rows.baselines.min() == 0:
            terms.setdefault("write_shift", Size())
        ends = Estimates(Model(terms, self._domain), self._fit.bins).at(name, np.ones(1))
        return {key: float(np.abs(ends).max())} if len(ends) > 1 else {}


def _domain(binning: Binning) -> Domain:
    """The outermost points and rows lie at the ends of the readings, and not of the bins."""
    rows, (targets, ages_s, written) = binning.rows, binning.places
    sizes, aged = np.abs(rows.targets), rows.ages_s[rows.ages_s > 0]
    sizes = np.minimum([sizes.min(), sizes.max(), *np.abs(targets)], 1)
    if aged.size:
        aged = np.r_[aged.min(), aged.max(), ages_s[ages_s > 0]]
        aged = aged[_thinned_places(np.log(aged), _ROW_GAP)]
    is_anchored = bool(written.any() and ages_s[written].all())
    return Domain(_thinned(sizes, _POINT_GAP), aged, is_anchored)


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


def _step(values: Values) -> float:
    """That of the grid that the readings lie on, or 0 if it is too fine to matter."""
    gaps = np.diff(distinct := np.unique(values))
    if not 2 < distinct.size < values.size / 2 or gaps.min() < 1e-4:
        return 0.0
    steps = gaps / gaps.min()
    is_grid = np.abs(steps - steps.round()).max() < 0.05 and np.median(steps) < 1.5
    return float(gaps.min()) if is_grid else 0.0


def _range_note(rows: Rows, scale: float, unit: str) -> str:
    least, most = (each * scale for each in np.quantile(np.abs(rows.targets), [0, 1]))
    if least == most:
        extent = f"Only {most:.3g}{unit} was measured, and other targets are taken to be alike."
    else:
        extent = f"The cells run from {least:.3g} to {most:.3g}{unit}; curves are level beyond."
    return f"Full scale is {scale:.5g}{unit}. {extent}"


def _mapped(fit: CellFit, mapping: str | None, so_far: Findings) -> Findings:
    """The keys that build a weight from these cells."""
    found, lowest = Findings(), float(fit.rows.targets.min())
    if mapping is None:
        if lowest >= 0:
            found.unresolved.append(
                "Single cells do not show how a chip makes signed weights of them, so the profile "
                "has one cell a weight. For a chip that subtracts a second cell, with errors of "
                "its own, fit again with the mapping pair or offset."
            )
        return found
    found.keys["cells.mapping"] = Finding(mapping, kind="assumed", source="chosen for the fit")
    has_errors = any(key.startswith(("ageing.", *_WRITE_KEYS.values())) for key in so_far.keys)
    if has_errors and 1e-9 < lowest < 0.9:
        source = "full scale over the lowest target"
        found.keys["cells.on_off_ratio"] = Finding(1 / lowest, kind="derived", source=source)
    else:
        lowest = 0
    if fit.read is not None and fit.read.model.count:
        # The profile's read noise is that of a whole weight, on the weight's scale.
        points = fit.read.model.points["write"].size
        sizes, is_pair = np.linspace(0, 1, 2 * points - 1), mapping == "pair"
        span = (1 - lowest) / (1 if is_pair else 2)
        zero = lowest if is_pair else lowest + span
        levels = zero + span * sizes, zero + span * sizes * (1 if is_pair else -1), zero + 0 * sizes
        up, down, idle = (fit.read.at("write", each) ** 2 for each in levels)
        sigmas = np.minimum(np.sqrt((up + down) / 2 + idle) / span, 1)
        found.keys["noise.read"] = Finding(*curves(sizes, sigmas))
    return found
