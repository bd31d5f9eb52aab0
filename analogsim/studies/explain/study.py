"""Measure a network on a chip, then take the chip, or a board's twin, apart."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from analogsim import checks
from analogsim.chips.address import ChipOrAddress, opened
from analogsim.chips.array import Array
from analogsim.chips.chip import Chip
from analogsim.chips.profiles import load_profile
from analogsim.chips.simulator.ageing import AgeingModel
from analogsim.chips.simulator.circuit import specification
from analogsim.errors import AnalogsimError
from analogsim.learning.evaluation import checked_age
from analogsim.progress import Progress
from analogsim.studies.explain.attribution import attribute, choices, estimates, harm, worst_first
from analogsim.studies.explain.explanation import Explanation, Layer, TwinCheck
from analogsim.studies.explain.layers import Outputs, gaps, squared_distances, unwarned
from analogsim.studies.explain.simulation import Age, Seat, Simulation
from analogsim.studies.explain.subject import Reference, Seated, Subject, Weights
from analogsim.studies.twins.probing.regions import Footprint
from analogsim.studies.twins.twin import Twin
from device_profiles import Profile
from firmware_bridge.device import Feature

MAX_TRIALS, MAX_LAYERS = 1000, 10**6

_BOARD_PASSES = 5
_FEWEST_TWIN_RUNS = 10
_UNMOVED = 1e-4
_DRIFT_SHARES, _SHORTEST_AGE_S = (0.01, 0.1, 1), 1e-9

type Announce = Callable[[object], object]


class Study:
    """The options of `explain`, checked. Only the worst `top_layers` are given every trial."""

    def __init__(
        self,
        twin: str | Path | Profile | Twin | None,
        trials: int,
        age_s: float | None,
        compensate: bool,
        top_layers: int,
        announce: Announce,
        progress: Progress,
    ) -> None:
        self._trials = checks.whole_number("trials", trials, 2, MAX_TRIALS)
        self._top_layers = checks.whole_number("top_layers", top_layers, 1, MAX_LAYERS)
        age_s = checked_age(age_s, compensate)
        self._age = None if age_s is None else Age(age_s, compensate)
        twin = twin.profile if isinstance(twin, Twin) else twin
        self._twin = None if twin is None else load_profile(twin)
        self._announce, self._progress = announce, progress

    def run(self, subject: Subject, chip: ChipOrAddress) -> Explanation:
        with opened(chip) as connected:
            if connected.profile is None:
                return self._on_board(subject, connected)
            if self._twin is not None:
                raise AnalogsimError(
                    f"{connected.spec.name} is simulated, so its sources are known and it needs no "
                    "twin; leave that out, or name a board as the chip"
                )
            return self._simulated(subject, connected, connected.profile)

    def _simulated(self, subject: Subject, chip: Chip, profile: Profile) -> Explanation:
        AgeingModel(profile).check(self._age.seconds if self._age else 0)
        with subject.visit(chip) as seated:
            if _is_pinned(seated.arrays) and not seated.is_pulsed:
                raise AnalogsimError(
                    f"the network has aged on {chip.spec.name}, and each trial writes it afresh; "
                    "start afresh with chip.release, and pass the age as age_s"
                )
            if seated.is_pulsed and _have_moved(seated.arrays, subject.weights()):
                raise AnalogsimError(
                    f"the cells of {chip.spec.name} have aged since they were pulsed, so the "
                    "weights no longer say what they hold; explain straight after the last "
                    "pulses, and pass the age as age_s"
                )
            seat = Seat.of(seated, chip)
        reference = Reference(subject)
        simulation = Simulation(reference, profile, seat, self._age, self._trials)
        for variant, arrays in simulation.placements(1):
            found, _ = self._measured(reference, variant, seated._replace(arrays=arrays), 1)
        found = self._taken_apart(replace(found, chip=chip.description), reference, simulation)
        assert found.sources is not None
        return replace(found, score=found.sources.score, lost=found.sources.lost)

    def _on_board(self, subject: Subject, chip: Chip) -> Explanation:
        profile, age, made = self._twin, self._age, None
        if profile is not None:
            _check_twin(subject, chip, profile, age)
        reference = Reference(subject)
        with subject.visit(chip, to_age=age is not None and chip.spec.ages) as seated:
            seat, obstacle = Seat.of(seated, chip), _obstacle(chip, seated.arrays)
            if age is not None:
                chip.wait(age.seconds, compensate=age.compensate)
            passes = min(self._trials, _BOARD_PASSES)
            with unwarned(seated.arrays):
                found, seen = self._measured(reference, chip, seated, passes)
            if profile is None and not obstacle:
                footprint = Footprint.of(seated.arrays)
                subject.release(chip)
                try:
                    made = self._characterised(footprint, chip)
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
        simulation = Simulation(reference, profile, seat, age, self._trials)
        placements = simulation.placements(max(self._trials, _FEWEST_TWIN_RUNS))
        runs = (reference.layer_outputs(*each) for each in placements)
        layer_gaps = gaps(seen, runs, reference.ideal_layer_outputs(chip))
        check = TwinCheck(profile, dict(zip(reference.layers, layer_gaps, strict=True)), made)
        return replace(self._taken_apart(found, reference, simulation), twin=check)

    def _measured(
        self, reference: Reference, chip: Chip, seated: Seated, passes: int
    ) -> tuple[Explanation, Outputs]:
        """What any chip shows of one write of the weights, and each layer's outputs."""
        arrays, age, measures = seated.arrays, self._age, reference.measures
        first, clipping = reference.metered(chip, arrays)
        scores = [first]
        while len(scores) < passes:
            self._progress("scoring on the board", len(scores), passes)
            scores.append(reference.score(chip, arrays))
        seen, ideal = reference.layer_outputs(chip, arrays), reference.ideal_layer_outputs(chip)
        errors, layers = np.sqrt(squared_distances(seen, ideal, ideal)).tolist(), {}
        for (name, own), error, clipped in zip(
            reference.layers.items(), errors, clipping, strict=True
        ):
            outputs, inputs = arrays[own[0]].shape
            tiles = [tile for index in own for tile in arrays[index].tiles]
            layers[name] = Layer(len(own) * outputs, inputs, tiles, error, clipped)
        found = Explanation(
            chip=chip.description,
            split=reference.subject.split,
            rows=reference.subject.rows,
            measures=measures,
            ideal={name: each.mean for name, each in estimates(measures, reference.ideal).items()},
            score=estimates(measures, np.array(scores)),
            lost=harm(measures, np.array(scores) - reference.ideal),
            layers=layers,
            board_passes=passes if chip.profile is None else None,
            age_s=age and age.seconds,
            trained_here=seated.trained_here,
            notes=[*reference.notes, *seated.notes],
        )
        if age is not None and not chip.spec.ages:
            found.notes.append(f"{chip.spec.name} does not age, so the age changes nothing.")
        return found, seen

    def _taken_apart(
        self, found: Explanation, reference: Reference, simulation: Simulation
    ) -> Explanation:
        sources, layers = list(simulation.sources), list(reference.layers)
        screens = len(layers) > self._top_layers + 1  # the rest take a place of their own
        top, measures, done = self._top_layers + (not screens), reference.measures, count(1)
        total = sum(map(simulation.trials_with, choices(sources))) + screens * len(layers)
        total += len(choices(layers[:top], layers[top:])) * simulation.trials_with(sources)
        doing = "turning sources and layers off"
        simulation.on_score = lambda: self._progress(doing, next(done), total)
        ideal = np.repeat(reference.ideal, simulation.trials, 0)
        by_source = attribute(sources, measures, ideal, simulation.with_sources)
        if screens:
            screened = worst_first(measures, reference.ideal, simulation.screened())
            found, layers = replace(found, screened=screened), list(screened)
        wanted = choices(layers[:top], layers[top:])
        scores = dict(zip(wanted, simulation.with_layers(wanted), strict=True))
        by_layer = attribute(layers[:top], measures, ideal, scores.__getitem__, layers[top:])
        if simulation.held:
            found.notes.append(
                "The weights were set by pulses and read back from the cells, so ideal arithmetic "
                f"already has these in it: {', '.join(each.name for each in simulation.held)}."
            )
        return replace(found, sources=by_source, by_layer=by_layer, trials=simulation.trials)

    def _characterised(self, footprint: Footprint, chip: Chip) -> Twin:
        from analogsim.studies.twins.characterize import characterize

        age_s = self._age.seconds if self._age and chip.spec.ages else 0
        ages_s = [age_s * share for share in _DRIFT_SHARES if age_s * share >= _SHORTEST_AGE_S]
        return characterize(
            chip, layers=footprint, drift_s=ages_s, announce=self._announce, progress=self._progress
        )


def _check_twin(subject: Subject, chip: Chip, profile: Profile, age: Age | None) -> None:
    """Before the board is touched."""
    if profile.neurons.curve != chip.spec.neuron:
        raise AnalogsimError(
            f"{chip.spec.name} has {chip.spec.neuron or 'no'} neurons and the twin {profile.name} "
            f"has {profile.neurons.curve or 'no'} neurons, so their layers cannot be compared; "
            "name this board's own twin"
        )
    subject.check_fits(specification(profile))
    AgeingModel(profile).check(age.seconds if age else 0)


def _obstacle(chip: Chip, arrays: Sequence[Array]) -> str | None:
    """Why the cells should not be characterised unasked."""
    way_out = "run characterize when you can spare them, and give its profile as the twin"
    if Feature.WRITES_WEAR in chip.spec.features:
        return f"characterising writes the cells many times, and writes wear them; {way_out}"
    if Feature.EXACT not in chip.spec.features and _is_pinned(arrays):
        return f"the cells hold pulsed or aged weights, which would be lost; {way_out}"
    return None


def _have_moved(arrays: Sequence[Array], weights: Sequence[Weights]) -> bool:
    held = [array.read() for array in arrays]
    read = [
        each.values if each.removed is None else each.values * ~each.removed for each in weights
    ]
    return bool(squared_distances(held, read, read).max() > _UNMOVED**2)


def _is_pinned(arrays: Sequence[Array]) -> bool:
    return any(array.holding.is_pinned for array in arrays)
