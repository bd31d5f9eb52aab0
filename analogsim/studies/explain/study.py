"""`explain`: measure a network on a chip, then take the chip, or a board's twin, apart."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from analogsim import checks
from analogsim.chips.address import ChipOrAddress, opened
from analogsim.chips.chip import Chip
from analogsim.chips.profiles import load_profile
from analogsim.chips.simulator.ageing import AgeingModel
from analogsim.chips.simulator.circuit import specification
from analogsim.errors import AnalogsimError
from analogsim.learning.data.dataset import Data
from analogsim.learning.evaluation import checked_age
from analogsim.learning.network import Network
from analogsim.learning.neurons import check_fits
from analogsim.learning.placement import Placement, clear_for_ageing, place
from analogsim.progress import Progress, silent
from analogsim.studies.explain.attribution import (
    Scores,
    attribute,
    estimates,
    harm,
    variant_count,
)
from analogsim.studies.explain.explanation import Explanation, Layer, TwinCheck
from analogsim.studies.explain.layers import Outputs, gaps, squared_distances, unwarned
from analogsim.studies.explain.networks import Age, Seat, Simulation, Subject
from analogsim.studies.twins.twin import Twin
from device_profiles import Profile
from firmware_bridge.device import Feature

DEFAULT_TRIALS, MAX_TRIALS = 20, 1000

_BOARD_PASSES = 5
_FEWEST_TWIN_RUNS = 10
_DRIFT_SHARES, _SHORTEST_AGE_S = (0.01, 0.1, 1), 1e-9

Announce = Callable[[object], object]


def explain(
    net: Network,
    data: Data,
    chip: ChipOrAddress,
    *,
    twin: str | Path | Profile | Twin | None = None,
    trials: int = DEFAULT_TRIALS,
    tolerance: float | None = None,
    age_s: float | None = None,
    compensate: bool = True,
    announce: Announce = lambda _: None,
    progress: Progress = silent,
) -> Explanation:
    """Why the network does worse on this chip than in ideal arithmetic, by source and by layer.

    A board's sources come from its `twin`. Without one, the cells under the network are
    characterised, if that harms nothing; `announce` is given the plan first, and may raise to stop
    there. `tolerance`, `age_s` and `compensate` are as for `evaluate`.
    """
    trials = checks.whole_number("trials", trials, 2, MAX_TRIALS)
    age_s = checked_age(age_s, compensate)
    age = None if age_s is None else Age(age_s, compensate)
    given = None if twin is None else load_profile(twin.profile if isinstance(twin, Twin) else twin)
    subject = Subject(net, data, tolerance)
    with opened(chip) as connected:
        if connected.profile is None:
            return _on_board(subject, connected, given, age, trials, announce, progress)
        if given is not None:
            raise AnalogsimError(
                f"{connected.spec.name} is simulated, so its sources are known and it needs no "
                "twin; leave that out, or name a board as the chip"
            )
        return _simulated(subject, connected, connected.profile, age, trials, progress)


def _simulated(
    subject: Subject, chip: Chip, profile: Profile, age: Age | None, trials: int, progress: Progress
) -> Explanation:
    net = subject.net
    visiting, placement = net not in chip.residents, place(net, chip)
    if placement.weight_ranges is None and not placement.is_replaceable(net):
        raise AnalogsimError(
            f"the network has aged on {chip.spec.name}, and each trial writes it afresh; pass a "
            "newly connected chip, and the age as age_s"
        )
    simulation = Simulation(subject, profile, Seat.of(net, placement), age, trials)
    if visiting:
        chip.release(net)
    for first in simulation.placements(trials=1):
        found, _ = _measured(subject, chip, first, 1, age)
    found = _taken_apart(found, subject, simulation, progress)
    assert found.sources is not None
    return replace(found, score=found.sources.score, lost=found.sources.lost)


def _on_board(
    subject: Subject,
    chip: Chip,
    profile: Profile | None,
    age: Age | None,
    trials: int,
    announce: Announce,
    progress: Progress,
) -> Explanation:
    net, made = subject.net, None
    if profile is not None:
        _check_twin(net, chip, profile, age)
    obstacle = _obstacle(net, chip) if profile is None else None
    visiting = net not in chip.residents
    placement = place(net, chip)
    seat = Seat.of(net, placement)
    if age is not None:
        clear_for_ageing(net, chip)
        chip.wait(age.seconds, compensate=age.compensate)
    with unwarned(placement.arrays):
        found, seen = _measured(subject, chip, placement, min(trials, _BOARD_PASSES), age, progress)
    if net.pulsed_on(chip.spec.name) and seat.weight_ranges is None:
        found.notes.append(
            "The network was trained by pulses, and has been written again as it was last read."
        )
    if visiting or (profile is None and not obstacle):
        chip.release(net)
    if profile is None and not obstacle:
        try:
            made = _characterised(seat.taken_by(net, chip.spec.name), chip, age, announce, progress)
        except AnalogsimError as error:  # the board's own figures still stand
            obstacle = str(error)
    if made is not None:
        profile = made.profile
        found.notes.append("The twin was made just now, from the cells under the network.")
        found.notes.extend(made.findings.unresolved)
    if profile is None:
        found.notes.append(f"No twin was made, so the sources are not known: {obstacle}.")
        return found
    if profile.caution:
        found.notes.append(f"The twin {profile.name}: {profile.caution}")
    simulation = Simulation(subject, profile, seat, age, trials)
    runs = map(subject.layer_outputs, simulation.placements(trials=max(trials, _FEWEST_TWIN_RUNS)))
    layer_gaps = gaps(seen, runs, subject.ideal_layer_outputs(chip))
    check = TwinCheck(profile, dict(zip(subject.layer_names, layer_gaps, strict=True)), made)
    return replace(_taken_apart(found, subject, simulation, progress), twin=check)


def _measured(
    subject: Subject,
    chip: Chip,
    placement: Placement,
    passes: int,
    age: Age | None,
    progress: Progress = silent,
) -> tuple[Explanation, Outputs]:
    """What any chip shows of one write of the weights, and each layer's outputs."""
    first, clipping = subject.metered(placement)
    scores = [first]
    while len(scores) < passes:
        progress("scoring on the board", len(scores), passes)
        scores.append(subject.score(placement))
    seen, ideal = subject.layer_outputs(placement), subject.ideal_layer_outputs(chip)
    errors, arrays = np.sqrt(squared_distances(seen, ideal, ideal)).tolist(), placement.arrays
    layers = {
        name: Layer(*array.shape, array.tiles, error, clipped)
        for name, array, error, clipped in zip(
            subject.layer_names, arrays, errors, clipping, strict=True
        )
    }
    measures, home = subject.measures, subject.net.home
    found = Explanation(
        chip=chip.description,
        split=subject.scorer.split,
        rows=len(subject.scorer.inputs),
        measures=measures,
        ideal={name: each.mean for name, each in estimates(measures, subject.ideal).items()},
        score=estimates(measures, np.array(scores)),
        lost=harm(measures, np.array(scores) - subject.ideal),
        layers=layers,
        board_passes=passes if chip.profile is None else None,
        age_s=age and age.seconds,
        trained_here=home is not None and home.chip_name == chip.spec.name,
    )
    if age is not None and not chip.spec.ages:
        found.notes.append(f"{chip.spec.name} does not age, so the age changes nothing.")
    return found, seen


def _taken_apart(
    found: Explanation, subject: Subject, simulation: Simulation, progress: Progress
) -> Explanation:
    sources, layers, done = list(simulation.sources), subject.layer_names, count(1)
    total = variant_count(len(sources)) + variant_count(len(layers))

    def counted(score: Callable[[frozenset[str]], Scores], on: frozenset[str]) -> Scores:
        scores = score(on)
        progress("turning sources and layers off", next(done), total)
        return scores

    shared = subject.measures, np.repeat(subject.ideal, simulation.trials, 0)
    by_source = attribute(sources, *shared, partial(counted, simulation.with_sources))
    by_layer = attribute(layers, *shared, partial(counted, simulation.with_layers))
    if simulation.held:
        found.notes.append(
            "The weights were set by pulses and read back from the cells, so ideal arithmetic "
            f"already has these in it: {', '.join(each.name for each in simulation.held)}."
        )
    return replace(found, sources=by_source, by_layer=by_layer, trials=simulation.trials)


def _check_twin(net: Network, chip: Chip, profile: Profile, age: Age | None) -> None:
    """Before the board is touched."""
    if profile.neurons.curve != chip.spec.neuron:
        raise AnalogsimError(
            f"{chip.spec.name} has {chip.spec.neuron or 'no'} neurons and the twin {profile.name} "
            f"has {profile.neurons.curve or 'no'} neurons, so their layers cannot be compared; "
            "name this board's own twin"
        )
    check_fits(net, specification(profile))
    AgeingModel(profile).check(age.seconds if age else 0)


def _obstacle(net: Network, chip: Chip) -> str | None:
    """Why the cells should not be characterised unasked."""
    way_out = "run characterize when you can spare them, and give its profile as the twin"
    if Feature.WRITES_WEAR in chip.spec.features:
        return f"characterising writes the cells many times, and writes wear them; {way_out}"
    resident = chip.residents.get(net)
    if resident and Feature.EXACT not in chip.spec.features and not resident.is_replaceable(net):
        return f"the cells hold pulsed or aged weights, which would be lost; {way_out}"
    return None


def _characterised(
    net: Network, chip: Chip, age: Age | None, announce: Announce, progress: Progress
) -> Twin:
    from analogsim.studies.twins.characterize import characterize

    ages_s = [age.seconds * share for share in _DRIFT_SHARES] if age and chip.spec.ages else []
    ages_s = [each for each in ages_s if each >= _SHORTEST_AGE_S]
    return characterize(chip, layers=net, drift_s=ages_s, announce=announce, progress=progress)
