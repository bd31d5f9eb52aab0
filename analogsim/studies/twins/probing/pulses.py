"""How a chip's cells answer pulses: in bursts from the lowest level to the top, and back."""

import math

import numpy as np

from analogsim.chips.backend import ChipSpec
from analogsim.errors import AnalogsimError
from analogsim.studies.twins.findings import Findings
from analogsim.studies.twins.fitting.pulses import fit_pulses
from analogsim.studies.twins.measurements import Traces, Values
from analogsim.studies.twins.probing.cells import CellProbe, Work
from firmware_bridge.messages import PULSE_COUNTS

_BURSTS, _MOST_BURSTS = 40, 96
"""Each way. The first many cross the range three times, as slow cells and soft bounds need."""
_CROSSINGS = 3
_SETTLED = 0.02  # of the way that the cells have come, over the last quarter of the bursts
_TRIAL_BURSTS, _TRIAL_MOVE = 13, 0.2
_LEAST_STEP = _TRIAL_MOVE / 2 ** (_TRIAL_BURSTS - 1)


def work(spec: ChipSpec) -> Work:
    pulses = 2 * _MOST_BURSTS * _burst(spec.pulse_step or _LEAST_STEP, 2)
    if spec.pulse_step:
        return Work(1, 2 * _MOST_BURSTS + 1, pulses)
    return Work(2, 2 * _MOST_BURSTS + _TRIAL_BURSTS + 2, pulses + 2**_TRIAL_BURSTS)


def measure_pulses(probe: CellProbe, seed: int) -> Findings:
    if not probe.live.any():
        return _failed("every cell of the sample is stuck")
    step = probe.spec.pulse_step or _trial_step(probe)
    if step is None:
        return _failed(f"{2**_TRIAL_BURSTS - 1:,} up pulses did not raise the cells")
    burst = _burst(step, 1 - probe.lowest)
    probe.write(probe.lowest)
    up = _ramps(probe, probe.measure()[probe.live], burst)
    down = _ramps(probe, up[:, -1], -burst)
    traces = Traces(probe.spec.name, "", tuple(up), tuple(down), burst)
    try:
        return fit_pulses([traces], seed=seed, lowest=probe.lowest)
    except AnalogsimError as error:  # the rest of the chip's measurements are still worth having
        return _failed(str(error).partition(";")[0])


def _failed(reason: str) -> Findings:
    return Findings(problems=[f"The response to pulses could not be fitted: {reason}."])


def _burst(step: float, span: float) -> int:
    return min(math.ceil(_CROSSINGS * span / step / _BURSTS), PULSE_COUNTS.high)


def _trial_step(probe: CellProbe) -> float | None:
    """For a board that does not say: from the middle, in bursts that double until cells move."""
    probe.write((1 + probe.lowest) / 2)
    start = probe.measure()
    for doublings in range(_TRIAL_BURSTS):
        probe.pulse(2**doublings)
        moved = float(np.median((probe.measure() - start)[probe.live]))
        if moved > _TRIAL_MOVE:
            return max(moved / ((2 << doublings) - 1), _LEAST_STEP)
    return None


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
