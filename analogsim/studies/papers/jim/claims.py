"""The paper's claims. Any choice of model or amplitude is made on the pilot runs."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import pandas as pd

from analogsim.studies.papers.claims import (
    CONTRADICTED,
    FALLS,
    INCONCLUSIVE,
    REPRODUCED,
    RISES,
    Claim,
    judged,
)
from analogsim.studies.papers.curves import failures_text, lowest_at
from analogsim.studies.papers.jim.runs import CONFIDENCE, EPOCHS, ERROR, Series
from analogsim.studies.papers.jim.trials import (
    BEST_PREDICTED,
    NEVER_CONVERGE,
    PLOTTED,
    RANDOM,
    TIGHT_TOLERANCE,
    TOLERANCE,
)
from analogsim.studies.statistics import paired_contrast, paired_difference, share_interval

_CONVERGED = "converged_percent"
_UNITS = {ERROR: "percent error", EPOCHS: "epochs", _CONVERGED: "percent converged"}

type Point = tuple[Series, float]


def judge(results: pd.DataFrame) -> list[Claim]:
    parts = _each_model, _other_effects, _between_models, _between_sizes
    return [claim for part in parts for claim in part(results)]


def _compared(
    claim: str, source: str, measure: str, first: Point, second: Point, sign: int
) -> Claim:
    (one, at), (other, other_at) = first, second
    estimate = paired_difference(
        one.values(measure, at), other.values(measure, other_at), CONFIDENCE
    )
    if one is other:
        sides = f"amplitude {at:g} minus {other_at:g}"
    else:
        sides = f"{one.model} at {at:g} minus {other.model} at {other_at:g}"
    failed = failures_text(one.values("converged", at), other.values("converged", other_at))
    words = f"{_UNITS.get(measure, measure)}, {one.neurons} neurons: {sides} {failed}"
    return judged(claim, source, words, estimate, sign)


def _improves(claim: str, source: str, measure: str, series: Series) -> Claim:
    return _compared(claim, source, measure, (series, series.best(measure)), (series, 0), FALLS)


def _each_model(results: pd.DataFrame) -> Iterator[Claim]:
    for measure, tolerance, effect, figures in (
        (ERROR, TOLERANCE, "lowers generalisation error", {4: 3, 3: 4}),
        (EPOCHS, TOLERANCE, "speeds convergence", {4: 5, 3: 6}),
        (EPOCHS, TIGHT_TOLERANCE, f"speeds convergence to within {TIGHT_TOLERANCE}", {4: 5, 3: 6}),
    ):
        for (neurons, figure), model in product(figures.items(), PLOTTED):
            claim = f"Noise {effect} on dual parity: {model}, {neurons} neurons"
            series = Series.of(results, model, neurons, tolerance=tolerance)
            yield _improves(claim, f"figure {figure}", measure, series)
        series = Series.of(results, BEST_PREDICTED, 10, RANDOM, tolerance)
        yield _improves(f"Noise {effect} on the six-state automaton", "figure 10", measure, series)


def _other_effects(results: pd.DataFrame) -> Iterator[Claim]:
    for model in NEVER_CONVERGE:
        series = Series.of(results, model, 4)
        converged = series.values("converged", amplitude := series.amplitudes[0])
        yield Claim(
            f"No run converges under {model} noise",
            "section 4.2",
            f"share converged, 4 neurons: amplitude {amplitude:g}",
            share_interval(int(converged.sum()), len(converged), CONFIDENCE),
            CONTRADICTED if converged.any() else REPRODUCED,
        )
    series = Series.of(results, BEST_PREDICTED, 4)
    claim, points = "Noise saturates the neurons", ((series, series.best(ERROR)), (series, 0))
    yield _compared(claim, "section 3.1", "saturation", *points, RISES)
    series = Series.of(results, "multiplicative per step", 4)
    points = (series, series.amplitudes[-1]), (series, 0)
    for measure, effect, section in (ERROR, "generalises worse", 2), (EPOCHS, "converges later", 3):
        claim = f"Strong enough noise {effect} than none: {series.model}"
        found = _compared(claim, f"section 4.{section}", measure, *points, RISES)
        if found.verdict == CONTRADICTED:
            reason = "; inconclusive, since stronger noise than was tried might bear it out"
            found = found._replace(verdict=INCONCLUSIVE, measure=found.measure + reason)
        yield found
    series = Series.of(results, BEST_PREDICTED, 3)
    means = pd.DataFrame({measure: series.pilot_means(measure) for measure in (ERROR, EPOCHS)})
    amplitude = lowest_at((means / means.iloc[0]).max(axis=1))
    for measure, half in (ERROR, "the error"), (EPOCHS, "the time"):
        claim = f"One amplitude lowers both error and time, as to {half}: {series.model}"
        yield _compared(claim, "figure 9", measure, (series, amplitude), (series, 0), FALLS)


def _between_models(results: pd.DataFrame) -> Iterator[Claim]:
    of = partial(Series.of, results)

    def at_best(measure: str, neurons: int, *models: str) -> Point:
        points = [(series, series.best(measure)) for series in (of(m, neurons) for m in models)]
        return min(points, key=lambda point: point[0].pilot_means(measure)[point[1]])

    def at_strongest_shared(*models: str) -> list[Point]:
        several = [of(model, 3) for model in models]
        amplitude = max(set.intersection(*(set(series.amplitudes) for series in several)))
        return [(series, amplitude) for series in several]

    additive, multiplicative = PLOTTED[:3], PLOTTED[3:]
    for measure, neurons, effect in (
        (ERROR, 4, "generalises better"),
        (EPOCHS, 3, "converges sooner"),
    ):
        points = [at_best(measure, neurons, *models) for models in (additive, multiplicative)]
        claim = f"Additive noise {effect} than multiplicative"
        yield _compared(claim, "figure 7", measure, points[0], points[1], FALLS)
    for kind in "additive", "multiplicative":
        points = [at_best(EPOCHS, 3, f"{kind} per {each}") for each in ("step", "string")]
        claim = f"Noise per step converges sooner than per string: {kind}"
        yield _compared(claim, "section 4.4", EPOCHS, points[0], points[1], FALLS)
    points = [at_best(ERROR, 4, model) for model in additive[:2]]
    claim = "Additive noise per step generalises better than per string"
    yield _compared(claim, "figure 8", ERROR, points[0], points[1], FALLS)
    plain, cumulative = of(BEST_PREDICTED, 4), of("cumulative additive per step", 4)
    weakest = min(set(plain.amplitudes) & set(cumulative.amplitudes))
    claim = "Cumulative noise helps at lower amplitudes"
    yield _compared(claim, "figure 8", ERROR, (cumulative, weakest), (plain, weakest), FALLS)
    for claim, source, other in (
        ("Additive noise is better tolerated than multiplicative", "figure 7", multiplicative[0]),
        ("Noise that does not build up has a wider useful range", "figure 8", cumulative.model),
        ("Additive noise is better tolerated per step than per string", "figure 8", additive[1]),
    ):
        points = at_strongest_shared(BEST_PREDICTED, other)
        yield _compared(claim, source, _CONVERGED, points[0], points[1], RISES)
    *others, harshest = at_strongest_shared(*PLOTTED)
    rival = min(others, key=lambda point: point[0].pilot_means(_CONVERGED, 0)[point[1]])
    claim = "Cumulative multiplicative noise does the most harm when strong"
    yield _compared(claim, "section 5", _CONVERGED, harshest, rival, FALLS)


def _between_sizes(results: pd.DataFrame) -> Iterator[Claim]:
    four, three = (Series.of(results, BEST_PREDICTED, neurons) for neurons in (4, 3))
    for measure, what, more, less in (
        (ERROR, "Generalisation", four, three),
        (EPOCHS, "Convergence", three, four),
    ):
        samples = [s.values(measure, at) for s in (more, less) for at in (0, s.best(measure))]
        failed = failures_text(*(s.values("converged", s.best(measure)) for s in (more, less)))
        yield judged(
            f"{what} gains more with {more.neurons} neurons than with {less.neurons}",
            "section 4.4",
            f"{_UNITS[measure]} saved by {BEST_PREDICTED} noise at each size's best amplitude: "
            f"{more.neurons} neurons minus {less.neurons} {failed}",
            paired_contrast(samples, [1, -1, -1, 1], CONFIDENCE),
            RISES,
        )
