"""How a chip's cells age: one write at many levels, measured again and again."""

from collections.abc import Sequence

import numpy as np

from analogsim.studies.twins.findings import Findings
from analogsim.studies.twins.fitting.cell_fit import CellFit
from analogsim.studies.twins.fitting.rows import SHORTEST_S, Rows
from analogsim.studies.twins.measurements import Values
from analogsim.studies.twins.probing.cells import CellProbe, Work

_REPEATS = 4
_FEWEST_AGES = 4  # that can tell the models apart
# Closer together near zero, where curves bend; and with room above for a write's error.
_SIZES = 0.9 * np.linspace(0.1, 1, 10) ** 1.5


def work(ages_s: Sequence[float]) -> Work:
    return Work(writes=1, measures=_REPEATS * _schedule(ages_s).size)


def measure_drift(probe: CellProbe, ages_s: Sequence[float], seed: int) -> Findings:
    """Only `ageing` keys. The write's error and the measurements' noise are fitted and dropped."""
    if not probe.live.any():
        return Findings(problems=["No cell of the sample works, so drift was not measured."])
    rng, schedule = np.random.default_rng(seed), _schedule(ages_s)
    levels = rng.permutation(np.resize(_SIZES, probe.live.size)).reshape(probe.shape)
    if probe.lowest < -0.5:
        levels *= rng.choice([-1, 1], probe.shape)
    targets, measured = probe.write(levels)[probe.live], []
    for seconds in np.diff(schedule, prepend=0):
        probe.wait(float(seconds))
        measured += [probe.measure()[probe.live] for _ in range(_REPEATS)]
    # Ageing acts on a cell's size. Pooling the signs also averages out a write that favours one.
    values = (np.array(measured) * np.where(targets < 0, -1, 1)).T.ravel()
    cells, turns = np.divmod(np.arange(values.size), len(measured))
    none = np.zeros_like(cells)
    sizes, times_s = np.abs(targets)[cells], schedule[turns // _REPEATS]
    fit = CellFit(Rows(cells, none, values, sizes, times_s, none, none), seed)
    found, quality = fit.ageing(), fit.quality()
    found.problems += [f"In the drift probe: {problem}" for problem in quality.problems]
    found.sections += quality.sections
    return found


def _schedule(ages_s: Sequence[float]) -> Values:
    """Age 0 and those asked for. If they are few, some earlier ones, which take no longer."""
    asked = np.unique(ages_s)
    earlier = asked[0] / 10.0 ** np.arange(_FEWEST_AGES - asked.size, 0, -1)
    return np.asarray(np.r_[0, earlier[earlier >= SHORTEST_S], asked])
