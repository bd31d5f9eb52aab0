"""How a chip's cells answer pulses: in bursts from the lowest level to the top, and back."""

import math
from itertools import combinations

import numpy as np

from analogsim.chips.backend import ChipSpec
from analogsim.errors import AnalogsimError
from analogsim.studies.statistics import mean_interval
from analogsim.studies.twins.findings import Findings
from analogsim.studies.twins.fitting.pulses import fit_pulses
from analogsim.studies.twins.measurements import Traces, Values
from analogsim.studies.twins.probing.cells import CellProbe, Work
from firmware_bridge.messages import PULSE_COUNTS

_BURSTS, _MOST_BURSTS = 40, 96
"""Each way. The first many cross the range three times, as slow cells and soft bounds need."""
_CROSSINGS = 3
_SETTLED = 0.02  # of the way that the cells have come, over the last quarter of the bursts
_TRIAL_MOVE = 0.1  # of the range
_GAIN_LEVELS = 0.8, -0.8, 0.8, -0.8
_LEAST_STEP, _LEAST_SHARE = 5e-5, 0.25  # where the chip states no step; and of one that it states


def work(spec: ChipSpec) -> Work:
    trials = _trials(spec)
    pulses = 2**trials + _MOST_BURSTS * _burst(_least_step(spec), 2)
    checks = len(_GAIN_LEVELS)
    return Work(3 + checks, 2 * (1 + trials + _MOST_BURSTS) + 1 + checks, 2 * pulses)


def measure_pulses(probe: CellProbe, seed: int) -> Findings:
    if not probe.live.any():
        return _failed("every cell of the sample is stuck")
    steps = [_trial_step(probe, way) for way in (1, -1)]
    if max(steps) <= _least_step(probe.spec) / 4:
        return _failed(f"{2 ** _trials(probe.spec) - 1:,} pulses hardly moved the cells")
    rise, fall = (_burst(max(step, _least_step(probe.spec)), 1 - probe.lowest) for step in steps)
    gain_errors = _gain_errors(probe)
    probe.write(probe.lowest)
    up = _ramps(probe, probe.measure()[probe.live], rise)
    down = _ramps(probe, up[:, -1], -fall)
    name = probe.spec.name
    traces = [Traces(name, "", tuple(up), (), rise), Traces(name, "", (), tuple(down), fall)]
    try:
        return fit_pulses(traces, seed=seed, lowest=probe.lowest, gain_errors=gain_errors)
    except AnalogsimError as error:  # the rest of the chip's measurements are still worth having
        return _failed(str(error).partition(";")[0])


def _failed(reason: str) -> Findings:
    return Findings(problems=[f"The response to pulses could not be fitted: {reason}."])


def _gain_errors(probe: CellProbe) -> tuple[float, float]:
    """The variance of the map's error in a cell's gain, and its margin: what all writes share."""
    if probe.live.sum() < 2:
        return 0, 0
    shares = []
    for level in _GAIN_LEVELS:
        probe.write(level if level > probe.lowest else -level)
        levels = probe.measure()[probe.live]
        shares.append(levels / levels.mean() - 1)
    variance, _, high = mean_interval(np.mean([a * b for a, b in combinations(shares, 2)], 0))
    return max(variance, 0), high - variance


def _burst(step: float, span: float) -> int:
    return min(math.ceil(_CROSSINGS * span / step / _BURSTS), PULSE_COUNTS.high)


def _least_step(spec: ChipSpec) -> float:
    return _LEAST_SHARE * spec.pulse_step if spec.pulse_step else _LEAST_STEP


def _trials(spec: ChipSpec) -> int:
    doublings = math.ceil(math.log2(1 + 2 * _TRIAL_MOVE / _least_step(spec)))
    return min(doublings, PULSE_COUNTS.high.bit_length())


def _trial_step(probe: CellProbe, way: int) -> float:
    """From the middle, in bursts that double. A stated step is no guide to lopsided cells."""
    probe.write((1 + probe.lowest) / 2)
    start, given, moved = probe.measure(), 0, 0.0
    for doublings in range(_trials(probe.spec)):
        probe.pulse(way * 2**doublings)
        given += 2**doublings
        moved = way * float(np.median((probe.measure() - start)[probe.live]))
        if moved > _TRIAL_MOVE * (1 - probe.lowest):
            break
    return moved / given


def _ramps(probe: CellProbe, start: Values, burst: int) -> Values:
    """A row for each live cell. They go on while the cells still move."""
    levels = [start]
    for done in range(1, _MOST_BURSTS + 1):
        probe.pulse(burst)
        levels.append(probe.measure()[probe.live])
        first, earlier, now = (levels[place].mean() for place in (0, done * 3 // 4, done))
        if done >= _BURSTS and abs(now - earlier) < _SETTLED * abs(now - first):
            break
    return np.array(levels).T
