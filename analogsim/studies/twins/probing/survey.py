"""Run the probes in order, and repeat those whose answers are still unclear."""

import math
from functools import partial

import numpy as np
from numpy.random import Generator

from analogsim.studies.twins.findings import Finding, Findings
from analogsim.studies.twins.probing import curves, mapping, noise
from analogsim.studies.twins.probing.estimates import WANTED_PRECISION, Spread
from analogsim.studies.twins.probing.fabrication import Fabrication
from analogsim.studies.twins.probing.meter import Effort, Meter
from analogsim.studies.twins.probing.patterns import widest_for
from analogsim.studies.twins.probing.plan import FIRST_PAIRS, MOST_PAIRS, MOST_ROUNDS, Plan
from analogsim.studies.twins.probing.regions import sample_of
from analogsim.studies.twins.probing.response import Response

_MOST_REFITS = 3
_FINE_GAIN_ERROR = 0.03
_MOST_DOUBTFUL = 0.005  # of the cells
_CLEAR_GAIN_ERROR = 0.08
"""At which a dead cell and a live one are each six standard errors from the line between them."""


class Survey:
    def __init__(self, meter: Meter, plan: Plan, rng: Generator) -> None:
        self._meter, self._plan, self._rng = meter, plan, rng
        self.chip, self.response = meter.declared, Response(meter.declared)
        self._gain, self._step = 1.0, self.chip.step
        self._mapper = mapping.Mapper(meter, plan.regions, plan.sample[0], rng)
        for _ in range(FIRST_PAIRS):
            self._mapper.add_pair()
        self.known = self._solve_map()
        # Roughly, so that the first tiles are kept unless they are clearly worse.
        self.sample = sample_of(
            plan.regions, lambda region: round(4 * np.mean(self.known.tile(region).stuck == 0))
        )
        self.curves: curves.CurveFit | None = None
        self.noises: noise.Noises | None = None
        if not self.chip.is_digital:
            self._find_curves()
            self._find_noises()

    def findings(self) -> Findings:
        chip, found = self.chip, Findings()
        greeting = partial(Finding, kind="published", source="the chip's own description")
        found.keys = {key: greeting(value) for key, value in chip.keys().items()}
        if self._step != chip.step:
            adc = chip.adc_with(self._step)
            found.keys |= {k: Finding(v, kind="measured") for k, v in chip.adc_keys(adc).items()}
            found.notes.append(f"adc.bits is {adc.bits}, which is fewer than the chip says.")
        for part in self.known, self.curves, self.noises:
            found.add(part.findings if part else Findings())
        if self.noises is not None:
            self._add_effective_bits(found, self.noises.output)
            self._add_doubts(found, self.noises)
        return found

    def _solve_map(self) -> Fabrication:
        measured = self._mapper.solve(self.response, self._gain)
        return Fabrication(
            measured, is_digital=self.chip.is_digital, has_neurons=bool(self.chip.neuron)
        )

    def _find_curves(self) -> None:
        rounds = self._plan.first_rounds
        sweeps = curves.sweep(self._meter, self.sample, rounds, self._rng)
        self._step = curves.real_step(self.chip, sweeps)
        fit = self._fit_curves(sweeps)
        more = min(curves.MOST_SWEEPS, int(rounds * (fit.shortfall - 1)))
        noises = noise.round_effort(self.sample, noise.FEWEST_REPEATS).times(rounds)
        # They may have a quarter of what is to spare.
        while more > 0 and not self._affords(
            curves.sweep_effort(self.sample).times(4 * more), noises
        ):
            more -= 1
        if more > 0:
            sweeps += curves.sweep(self._meter, self.sample, more, self._rng)
            fit = self._fit_curves(sweeps)
        # The map was solved as if the chip were straight, and the curves lean on the map.
        for _ in range(_MOST_REFITS):
            if fit.response.resembles(self.response):
                self._gain = fit.gain
                break
            self.response = fit.response
            self.known = self._solve_map()
            fit = self._fit_curves(sweeps)
        self.curves = fit
        if fit.response.keys or self.response.keys or self._gain != 1:
            self.response = fit.response
            self.known = self._solve_map()

    def _fit_curves(self, sweeps: list[curves.Sweep]) -> curves.CurveFit:
        return curves.CurveFit(sweeps, self.known, self.response, self._mapper.output_noise)

    def _find_noises(self) -> None:
        plan, mapper = self._plan, self._mapper
        # Wider than the map's, since this probe can leave out the few sums that clip.
        widest = widest_for(self.chip, mapper.cell_error, mapper.output_noise, sigmas=2.5)
        probe = noise.NoiseProbe(self._meter, self.response, self._step, widest, self._rng)
        for _ in range(plan.first_rounds):
            probe.add_round(self.sample, self.known, noise.FEWEST_REPEATS)
        pair = mapping.pair_effort(self.chip, plan.regions, mapper.widest)
        noises = probe.estimate()
        while True:
            spent, repeats = self._meter.spent, probe.best_repeats
            if not self._is_mapped(noises) and mapper.pairs < MOST_PAIRS and self._affords(pair):
                # Solving takes as long as all the pairs so far, so they come in growing batches.
                for _ in range(min(mapper.pairs // 2, MOST_PAIRS - mapper.pairs)):
                    if self._affords(pair):
                        mapper.add_pair()
                self.known = self._solve_map()
            while repeats and not self._affords(noise.round_effort(self.sample, repeats)):
                repeats //= 2
            has_rounds = probe.rounds < plan.first_rounds + MOST_ROUNDS
            if not noises.is_settled and has_rounds and repeats >= noise.FEWEST_REPEATS:
                probe.add_round(self.sample, self.known, repeats)
                noises = probe.estimate()
            if self._meter.spent == spent:
                break
        self.noises = noises

    def _affords(self, *efforts: Effort) -> bool:
        return self._meter.spent.plus(*efforts, self._plan.last).is_within(self._plan.budget)

    def _is_mapped(self, noises: noise.Noises) -> bool:
        """Whether more pairs would add little. They cannot make up for having few cells."""
        spread, error = self.known.mismatch
        is_sharp = spread.is_seen and error < 0.1 * spread.sigma**2
        _, gain_error, (doubtful, _), _ = self.known.mapping
        few_in_doubt = doubtful < _MOST_DOUBTFUL * self._plan.cells or gain_error < _FINE_GAIN_ERROR
        is_clear = gain_error < _CLEAR_GAIN_ERROR and few_in_doubt
        return is_clear and (is_sharp or spread.is_settled(noises.negligible))

    def _add_effective_bits(self, found: Findings, output: Spread) -> None:
        """Those of an ideal converter with the same range and the same error."""
        low, high = self.chip.rails
        if high < math.inf and (self._step or output.low):
            middle, most, least = (
                math.log2((high - low) / math.sqrt(12 * sigma**2 + self._step**2))
                for sigma in output[:3]
            )
            found.derived["effective bits of an output"] = Finding(middle, least, most, "measured")

    def _add_doubts(self, found: Findings, noises: noise.Noises) -> None:
        spreads = {
            "noise.mismatch": (self.known.mismatch.spread, noises.negligible),
            "noise.write": (noises.write, noises.negligible),
            "noise.read": (noises.read, noises.negligible),
            "noise.output": (noises.output, noises.negligible_output),
        }
        for key, (spread, negligible) in spreads.items():
            is_vague = spread.high - spread.low > 4 * WANTED_PRECISION * spread.sigma
            if not spread.is_settled(negligible) and (is_vague or not spread.is_seen):
                found.unresolved.append(
                    f"{key} and the other noises: it lies between {spread.low:.2g} and "
                    f"{spread.high:.2g}. More cells, or a larger budget, would narrow that."
                )
        if self.known.mapping.gain_error >= _CLEAR_GAIN_ERROR:
            found.unresolved.append(
                "Dead cells and weak ones: a cell's gain is known only to "
                f"{self.known.mapping.gain_error:.0%}. A larger budget would narrow that."
            )
        if self.chip.spec.slices > 1:
            found.unresolved.append(
                f"A weight's {self.chip.spec.slices} slices: the twin has one cell in their place."
            )
