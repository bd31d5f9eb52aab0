"""From a chip, through its public interface alone, to a profile and a map that predict it."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

import numpy as np

from analogsim import checks
from analogsim.chips.address import ChipOrAddress, opened
from analogsim.chips.chip import Chip
from analogsim.errors import AnalogsimError
from analogsim.progress import Progress, silent
from analogsim.studies.twins.findings import Findings
from analogsim.studies.twins.probing import drift, figures, validation, verdict
from analogsim.studies.twins.probing import pulses as pulse_probe
from analogsim.studies.twins.probing.cells import CellProbe, Work
from analogsim.studies.twins.probing.declared import Declared
from analogsim.studies.twins.probing.meter import Effort, Meter
from analogsim.studies.twins.probing.plan import Plan, make_plan
from analogsim.studies.twins.probing.regions import Layers
from analogsim.studies.twins.probing.survey import Survey
from analogsim.studies.twins.twin import Twin
from device_profiles.synapses import MAX_AGE_S
from firmware_bridge.device import Feature

_MOST_AGES = 32

type Experiment = tuple[str, Work, Callable[[CellProbe], Findings]]


class Interrupted(KeyboardInterrupt):
    """During drift or pulses, with the twin as it was before them."""

    def __init__(self, twin: Twin) -> None:
        super().__init__()
        self.twin = twin


def characterize(
    chip: ChipOrAddress,
    *,
    layers: Layers | None = None,
    tiles: Sequence[int] | None = None,
    max_reads: int | None = None,
    max_writes: int | None = None,
    drift_s: Sequence[float] = (),
    pulses: bool = False,
    seed: int = 0,
    announce: Callable[[Plan], object] = lambda _: None,
    progress: Progress = silent,
) -> Twin:
    """Measure a chip, overwriting the cells that are measured.

    Those are the cells under `layers` (sizes, as for `MLP`, or a network), or whole `tiles`; by
    default, about 32,768 where a small network goes. Reads are input vectors, and writes are of one
    weight each. `drift_s` gives ages at which to measure drift, and `pulses` asks for the response
    to pulses. `announce` is given the plan before anything is written, and may raise to stop there.
    """
    ages_s, seed = _checked_ages(drift_s), checks.seed_number(seed)
    with opened(chip) as connected:
        experiments = _experiments(connected, ages_s, checks.flag("pulses", pulses), seed)
        works, limits = [work for _, work, _ in experiments], (max_reads, max_writes)
        plan = make_plan(connected, layers, tiles, limits, works, max(ages_s, default=0))
        announce(plan)

        def watch(spent: Effort) -> None:
            total = plan.first if spent.reads <= plan.first.reads else plan.budget
            progress(
                "probing" if total is plan.first else "probing again", spent.reads, total.reads
            )

        rng = np.random.default_rng(seed)
        with closing(Meter(connected, watch)) as meter:
            survey = Survey(meter, plan, rng)
            found, known, response = survey.findings(), survey.known, survey.response
            twin = partial(Twin, connected.spec.name, connected.description, found, known.chip_map)
            held_out = validation.held_out(
                meter, twin().profile, known, response, plan.checked, rng
            )
            found.add(verdict.judge(held_out, is_digital=survey.chip.is_digital))
            found.sections += figures.sections(survey, held_out)
            region = survey.sample[0]
            probe = CellProbe(meter, region, known.tile(region), response, rng)
            is_interrupted = _run(experiments, probe, found)
        found.notes += _left_out(connected, has_drift=bool(ages_s), has_pulses=pulses)
        found.notes.append(
            f"It took {meter.spent.reads:,} reads and {meter.spent.writes:,} writes, and maps "
            f"{plan.cells:,} cells."
        )
        made = twin(facts=meter.spent._asdict() | {"plan": plan.summary()})
        if is_interrupted:
            raise Interrupted(made)
        return made


def _run(experiments: list[Experiment], probe: CellProbe, found: Findings) -> bool:
    """Returns whether it was interrupted. Neither that nor a failure loses what is found so far."""
    for name, _, measure in experiments:
        try:
            found.add(measure(probe))
        except AnalogsimError as error:
            found.problems.append(f"Measuring {name} failed, so it is left out: {error}.")
        except KeyboardInterrupt:
            found.problems.append(f"Measuring {name} was interrupted, so it is left out.")
            return True
    return False


def _checked_ages(drift_s: Sequence[float]) -> list[float]:
    listed = checks.numbers("drift_s", drift_s).ravel().tolist()
    if len(listed) > _MOST_AGES:
        raise AnalogsimError(f"drift has {len(listed)} ages; use at most {_MOST_AGES}")
    return sorted({checks.number("an age, in seconds,", age, 1e-9, MAX_AGE_S) for age in listed})


def _experiments(chip: Chip, ages_s: list[float], has_pulses: bool, seed: int) -> list[Experiment]:
    """Drift comes last, as a chip that has waited is no longer as it was mapped."""
    experiments = list[Experiment]()
    if has_pulses:
        if Feature.PULSE not in chip.spec.features:
            raise AnalogsimError(f"{chip.spec.name} takes no pulses; leave pulses out")
        if Declared(chip.spec).is_digital:
            raise AnalogsimError(
                f"{chip.spec.name} is digital, and a pulse moves a weight by one code; leave "
                "pulses out"
            )
        experiments.append(
            (
                "the pulse response",
                pulse_probe.work(chip.spec),
                partial(pulse_probe.measure_pulses, seed=seed),
            )
        )
    if ages_s:
        experiments.append(
            ("drift", drift.work(ages_s), partial(drift.measure_drift, ages_s=ages_s, seed=seed))
        )
    return experiments


def _left_out(chip: Chip, *, has_drift: bool, has_pulses: bool) -> list[str]:
    if Declared(chip.spec).is_digital:
        return []
    skipped = {
        "drift": chip.spec.ages and not has_drift,
        "the response to pulses": Feature.PULSE in chip.spec.features and not has_pulses,
    }
    names = " and ".join(name for name, is_skipped in skipped.items() if is_skipped)
    return [f"Not asked for, and so not in the twin: {names}."] * bool(names)
