"""A profile's model of time. Ages are one number for a block of cells, or one for each."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from analogsim.checks import Floats
from analogsim.chips.simulator.curves import curve_table, sigma_curve
from analogsim.chips.simulator.temperature import ageing_pace
from analogsim.errors import AnalogsimError
from analogsim.kernels import ageing
from device_profiles import Profile

Ages = NDArray[np.float64]
Rows = NDArray[np.int64]

_AGES_KEPT = 16
_NO_TABLE = np.empty(0, np.float32)
AS_PROGRAMMED: ageing.Ageing = (
    (False,) * 3,
    np.empty((3, 1, 0), np.float32),
    np.float32(-np.inf),
    (sigma_curve(0.0),) * 3,
    (_NO_TABLE, _NO_TABLE),
)
"""Leaves cells as their write did."""


class AgeingModel:
    def __init__(self, profile: Profile) -> None:
        self._name, self._tile_inputs = profile.name, profile.array.inputs
        self._keys, self._pace = profile.ageing, ageing_pace(profile)
        keys, rows = self._keys, profile.ageing.relaxation or ()
        self._curves = (
            sigma_curve(keys.drift),
            sigma_curve(keys.drift_spread),
            sigma_curve(keys.flicker, extended=True),  # a write may overshoot full scale
        )
        self._table_ages_s = np.array([row.age_s for row in rows])
        columns = [row.shift for row in rows], [row.spread for row in rows]
        shifts, spreads = (np.concatenate(list(map(curve_table, [0, *each]))) for each in columns)
        self._relaxation = shifts, spreads
        self._least = np.float32(-np.inf if profile.cells.mapping is None else 0)
        self._at_one_age = lru_cache(_AGES_KEPT)(self._at)
        self.fluctuates = bool(keys.flicker or keys.refresh_s)
        """Whether cells differ from their steady values even when new."""

    def check(self, age_s: float) -> None:
        limit_s = self._keys.limit_s
        if limit_s is not None and age_s * self._pace > limit_s * (1 + 1e-9):
            heat = " at this temperature" if self._pace != 1 else ""
            raise AnalogsimError(
                f"an age of {age_s:g} s is past the {limit_s / self._pace:g} s that the ageing of "
                f"{self._name} is known for{heat}; wait less, or write the weights again"
            )

    def at(self, ages_s: Ages | float, columns: int, *, steady: bool) -> ageing.Ageing:
        """Drift, relaxation and, unless `steady`, 1/f noise."""
        if isinstance(ages_s, float):
            return self._at_one_age(ages_s, columns, steady)
        return self._at(ages_s, columns, steady)

    def _at(self, given_s: Ages | float, columns: int, steady: bool) -> ageing.Ageing:
        keys, ages_s = self._keys, np.atleast_2d(given_s) * self._pace
        aged = bool(ages_s.any())
        effects = (
            aged and bool(keys.drift or keys.drift_spread),
            not steady and bool(keys.flicker),
            aged and bool(keys.relaxation),
        )
        terms = np.zeros((3, len(ages_s), columns), np.float32)
        if effects[ageing.DRIFT_TERM]:
            terms[ageing.DRIFT_TERM] = np.log1p(ages_s / keys.start_s)
        if effects[ageing.FLICKER_TERM]:
            band = (ages_s + keys.start_s + keys.read_s) / (2 * keys.read_s)
            terms[ageing.FLICKER_TERM] = np.sqrt(np.log(band))
        if effects[ageing.RELAXATION_TERM]:
            terms[ageing.RELAXATION_TERM] = relaxation_rows(ages_s, self._table_ages_s)
        return effects, terms, self._least, self._curves, self._relaxation

    def leak(
        self, cells: Floats, rows: Rows, ages_s: Ages | float, written_s: float, *, steady: bool
    ) -> None:
        """A steady cell has just been refreshed, if it ever is."""
        keys = self._keys
        if keys.leak_s is None or (steady and keys.refresh_s):
            return
        if keys.refresh_s and self._tile_inputs:
            turns = rows[:, None] / self._tile_inputs
            ages_s = (written_s / keys.refresh_s - turns) % 1 * keys.refresh_s
        cells *= np.exp(-ages_s * self._pace / keys.leak_s).astype(np.float32)


def relaxation_rows(ages_s: Ages, known_s: Ages) -> Ages:
    """From 0 at age 0: even in time up to the first known age, and in its logarithm after."""
    logs = np.log(np.maximum(ages_s, known_s[0]))
    rows = np.interp(logs, np.log(known_s), np.arange(known_s.size))
    return np.asarray(rows + np.minimum(ages_s / known_s[0], 1))
