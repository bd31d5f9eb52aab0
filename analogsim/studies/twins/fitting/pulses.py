"""A profile's `[pulse]` keys, from ramps of up and down pulses."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from analogsim import checks
from analogsim.errors import AnalogsimError
from analogsim.studies.statistics import variance_factors
from analogsim.studies.tables import Table
from analogsim.studies.twins.findings import Findings
from analogsim.studies.twins.fitting import pulse_estimates as estimating
from analogsim.studies.twins.fitting.pulse_estimates import HALF, MIDDLE, WALK
from analogsim.studies.twins.fitting.pulse_likelihood import (
    held_out_losses,
    holds_out_cells,
    refined,
    refitted,
)
from analogsim.studies.twins.fitting.pulse_model import BOUNDS, Fit, as_table, first_guess
from analogsim.studies.twins.fitting.pulse_noise import StepNoise, step_noise
from analogsim.studies.twins.fitting.pulse_paths import Response
from analogsim.studies.twins.fitting.pulse_ramps import Blocks, Ramps, gather
from analogsim.studies.twins.fitting.pulse_report import Comparison, sections, step_problems
from analogsim.studies.twins.fitting.selection import Candidate, score_rows, simplest
from analogsim.studies.twins.measurements import Traces, Values

_TABLE_POINTS, _ALWAYS_TRIED = (2, 3, 5, 9, 17), 5
_CELLS_TO_CHOOSE_ON = 96
_CELLS_CHECKED, _FEWEST_COPIES, _MOST_COPIES = 128, 16, 64
_MOST_UNSEEN = 0.25  # from the furthest reading to a soft bound, or the range would be a guess
_CLEAR_LOSS = 3.0  # odds of 20 to 1
_LOSS_A_PARAMETER = 0.25
_CHANCE, _LOPSIDED, _LEAST_SPREAD, _MOST_SPREAD = 1e-3, 4.0, 0.03, 0.5  # of the cells' bounds


def fit_pulses(
    traces: Sequence[Traces],
    *,
    seed: int = 0,
    lowest: float | None = None,
    gain_errors: tuple[float, float] = (0, 0),
) -> Findings:
    """The measured range becomes weights from -1 to 1.

    With `lowest`, the readings are a chip's own levels, from that to 1. They are then not rescaled,
    and their noise is not taken for `noise.read`. `gain_errors` is the variance of the error in
    the gains that they were read with, and that variance's 95% margin.
    """
    seed = checks.seed_number(seed)
    ramps = gather(traces, seed, lowest)
    if (step := first_guess(Response(), _sample(ramps)).step) < estimating.LEAST_STEP:
        raise AnalogsimError(
            f"pulse.step would be about {step:.2g}, and a profile's least is "
            f"{estimating.LEAST_STEP:g}; check the number of pulses between readings"
        )
    chosen = _chosen(_sample(ramps), ramps.are_paired)

    @cache
    def fitted(is_aligned: bool) -> Findings:
        own = gather(traces, seed, lowest, aligned=True) if is_aligned else ramps
        fit, scores = _chosen(_sample(own), own.are_paired) if is_aligned else chosen
        return _fitted(own, fit, scores, seed, gain_errors)

    are_cells = ramps.are_paired and len(ramps.cells) > 1 and ramps.blocks.ends().sum(1).min() > 0
    if lowest is None and are_cells and (_ranges_differ(chosen[0]) or fitted(False).problems):
        return fitted(False) if fitted(True).problems else fitted(True)
    return fitted(False)


def _sample(ramps: Ramps) -> Blocks:
    return ramps.blocks.of(slice(_CELLS_TO_CHOOSE_ON))


def _ranges_differ(fit: Fit) -> bool:
    """Otherwise than a profile's do, whose two bounds are independent and have one spread."""
    less, more = np.linalg.eigvalsh(np.cov(fit.own[:, BOUNDS].T))
    if more < _LEAST_SPREAD**2:
        return False
    chance = (4 * max(less, 0) * more / (less + more) ** 2) ** (len(fit.own) / 2 - 1)  # Mauchly's
    return bool((chance < _CHANCE and more > _LOPSIDED * less) or fit.spreads[2] > _MOST_SPREAD**2)


def _fitted(
    ramps: Ramps, fit: Fit, scores: Table, seed: int, gain_errors: tuple[float, float]
) -> Findings:
    if len(ramps.cells) > _CELLS_TO_CHOOSE_ON:
        fit = refitted(fit, ramps.blocks, ramps.are_paired)
    estimates = estimating.estimated(fit, ramps, seed)
    noise = step_noise(fit, ramps, estimates)
    estimates[:, WALK], scale = noise.walk, estimates[0]
    found = estimating.findings(fit, ramps, estimating.less_gain_errors(estimates, *gain_errors))

    measured, *copies = _repeated(
        estimating.findings(fit, ramps, estimates), scale, fit, ramps, seed ^ 1
    )
    rows = [measured, *map(ramps.alike, copies)]
    comparisons = [Comparison.of(rows, way, scale[MIDDLE], scale[HALF]) for way in range(2)]
    found.problems += step_problems(fit, ramps, noise)
    for each in comparisons:
        found.add(each.misfits())
    found.notes += ramps.notes
    found.unresolved += _loose_noise(found)
    if ramps.widths is not None:
        found.add(_mismatch(ramps.widths, copies))
    if ramps.blocks.lowest is None:
        estimating.add_size(found, "noise.read", np.minimum(noise.reading / scale[HALF] ** 2, 1))
        found.notes += [_scale_note(fit, ramps, scale), *_lingering(fit, ramps.blocks, noise)]
        found.unresolved += _unresolved(ramps)
    found.problems += estimating.capped(found)
    held_out = "ramps" if holds_out_cells(_sample(ramps)) else "stretches of the ramps"
    found.sections += sections(comparisons, scores, held_out)
    return found


def _mismatch(widths: Values, copies: list[Blocks]) -> Findings:
    """The spread of the cells' ranges, less what noise and unfinished ramps give the copies'."""
    found, freedom = Findings(), len(widths) - 1
    variances = widths.var(ddof=1) * np.array([1, *variance_factors(freedom)])
    chance = np.mean([copy.widths().var(ddof=1) for copy in copies])
    estimating.add_size(found, "noise.mismatch", np.clip(variances - chance, 0, 1))
    found.notes.append(
        "The cells do not share one range, so each is taken about its own middle, and plotted on "
        "its own scale. noise.mismatch is the spread of their ranges, and stands in for "
        "pulse.bound_spread. How their middles differ is left out, as if each had a "
        "reference of its own."
    )
    return found


def _repeated(found: Findings, scale: Values, fit: Fit, ramps: Ramps, seed: int) -> list[Blocks]:
    """The measured ramps, and then copies from the profile as it is written."""
    measured = ramps.blocks.of(slice(_CELLS_CHECKED))
    # A smooth misfit may have passed for reading noise, but leaves neighbouring blocks alike.
    bends = (np.diff(measured.levels, 2) ** 2 * measured.samples)[measured.valid[..., 2:]]
    fit = replace(fit, reading=min(fit.reading, 1.3 * bends.mean() / 6))
    size = max(_FEWEST_COPIES, _MOST_COPIES // len(ramps.cells)), _CELLS_CHECKED
    return [measured, *estimating.simulated(found.values(), scale, fit, ramps, size, seed)]


def _chosen(blocks: Blocks, are_paired: bool) -> tuple[Fit, Table]:
    named = Response(), Response(is_soft=True)
    fits = [refined(first_guess(response, blocks), blocks, are_paired) for response in named]
    furthest = np.maximum(blocks.levels.max((0, 2)), 1)
    barred = [fits.pop()] if (fits[1].bounds > furthest + _MOST_UNSEEN).any() else []
    tried = _scored(fits, fits, blocks)
    for points in _TABLE_POINTS:
        best = int(np.argmin(list(map(_charged, tried))))
        is_done = points > _ALWAYS_TRIED and best < len(fits) - 1
        if is_done or 3 * points > blocks.valid.sum((0, 2)).min():
            break
        fits.append(refined(as_table(fits[best], points), blocks, are_paired))
        tried = _scored(fits, fits, blocks)
    leader = min(tried, key=_charged)
    fair = [each for each in tried if each.parameters <= leader.parameters]
    if not holds_out_cells(blocks):
        # A response fails in a few stretches only, which a test of the mean loss would forgive.
        fair = [each for each in fair if each.losses.sum() < leader.losses.sum() + _CLEAR_LOSS]
    chosen = simplest(fair)
    tried += [
        each._replace(name=f"{each.name} (ruled out: a bound is far off)")
        for each in _scored(barred, fits, blocks)
    ]
    return next(fit for fit in fits if fit.response.name == chosen.name), score_rows(tried, chosen)


def _scored(fits: list[Fit], rivals: list[Fit], blocks: Blocks) -> list[Candidate]:
    """A table could win by tracing a lone ramp's walk, so there all share the median noise."""
    if blocks.present.sum(0).min() <= 2:
        walk = np.median([fit.walk * fit.step**2 for fit in rivals])
        reading = float(np.median([fit.reading for fit in rivals]))
        fits = [replace(fit, walk=float(walk / fit.step**2), reading=reading) for fit in fits]
    return [
        Candidate(
            fit.response.name,
            2 * fit.response.points + fit.response.is_soft,
            held_out_losses(fit, blocks),
        )
        for fit in fits
    ]


def _charged(candidate: Candidate) -> float:
    """Where there is no noise, a gain may be steady and yet too small to matter."""
    return float(candidate.losses.sum() + _LOSS_A_PARAMETER * candidate.parameters)


def _scale_note(fit: Fit, ramps: Ramps, scale: Values) -> str:
    low, high = ramps.middle + ramps.half * (scale[MIDDLE] + scale[HALF] * np.array([-1, 1]))
    unit = f" {ramps.unit}" if ramps.unit else ""
    top, bottom = (
        "the level that ramps tend to" if is_bound else "the furthest that a ramp went"
        for is_bound in ramps.blocks.bounded | fit.response.is_soft
    )
    why = f"each {top}" if top == bottom else f"{bottom}, and {top}"
    return f"Weights of -1 and 1 are pulse readings of {low:.4g}{unit} and {high:.4g}{unit}: {why}."


def _lingering(fit: Fit, blocks: Blocks, noise: StepNoise) -> list[str]:
    width = np.median(blocks.samples[blocks.present])
    if fit.reading < 3 * noise.reading[2] + noise.accumulating * width**2 / 6 + 1e-6:
        return []
    return [
        "The readings' noise lingers over several readings. noise.read is new at each, and is "
        "sized to match the change from one to the next."
    ]


def _loose_noise(found: Findings) -> list[str]:
    noise, most = found.keys.get("pulse.noise"), found.bounds.get("pulse.noise", 0)
    if most > 0.1:
        size = f"may be anything up to {most:.2g} steps, and is left out"
    elif noise and noise.high > 2 * noise.low:
        size = f"may be anything from {noise.low:.2g} to {noise.high:.2g} steps"
    else:
        return []
    return [f"A step's own noise is hard to tell from the readings' and the response's: it {size}."]


def _unresolved(ramps: Ramps) -> list[str]:
    if len(ramps.cells) == 1:
        return ["One ramp each way says nothing of how cells differ, so there are no spreads."]
    sentences = [
        "Cycles of one cell cannot be told from many cells: what differs between ramps is given as "
        "spreads between cells, which a simulated cell keeps for life."
    ]
    if ramps.are_paired:
        sentences.append(
            "Each up ramp is taken to share a cell with the down ramp in the same place; only that "
            "tells pulse.step_spread from pulse.asymmetry_spread."
        )
    else:
        sentences.append(
            "The up and down ramps do not pair off, so pulse.step_spread includes any spread of "
            "asymmetry."
        )
    if not ramps.blocks.bounded.any():
        sentences.append("The ramps stop short of any bound, so the bounds' spread is unknown.")
    return sentences
