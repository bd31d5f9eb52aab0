"""A profile's curves, read for a row of cells at a time."""

import math

import numpy as np

from analogsim.kernels.jit import Scalar, Values, kernel, lane_loop, scalar
from analogsim.kernels.lanes import WIDTH, everywhere, multiply_add, whole_part
from analogsim.kernels.maths import ONE, ZERO, at_least, at_most
from analogsim.kernels.rows import neighbours, put, take

SigmaCurve = tuple[Values, Values, Values]
"""Float32 coefficients, highest first; rows of (corner, slope); and a table. All may be empty.

With a table, that is the curve. Otherwise it is polynomial(s) + sum of slope * max(0, s - corner),
floored at zero unless it is a constant. No coefficients means no curve.
"""

_STEPS = np.float32(1024)
_LAST = np.float32(1280)
TABLE_SIZES = (np.arange(int(_LAST) + 2) / float(_STEPS)) ** 2
"""Where a table is sampled: closely near zero, where logarithms bend, and on past full scale."""


@scalar
def table_places(weights: Scalar) -> Scalar:
    """Where the sizes of lanes fall among a table's entries."""
    return at_most(math.sqrt(abs(weights)) * _STEPS, _LAST)


@scalar
def look_up(table: Values, places: Scalar, offsets: Scalar) -> Scalar:
    """In the tables that begin at `offsets`, which are whole."""
    entries = whole_part(places)
    below, above = neighbours(table, entries + offsets)
    return multiply_add(above - below, places - entries, below)


@lane_loop
def read_curve(curve: SigmaCurve, weights: Values, out: Values) -> None:
    polynomial, corners, table = curve
    if table.size:
        for start in range(0, out.size, WIDTH):
            put(out, start, look_up(table, table_places(take(weights, start)), -ZERO))
        return
    least = ZERO if polynomial.size > 1 else np.float32(-np.inf)
    for start in range(0, out.size, WIDTH):
        size, value = at_most(abs(take(weights, start)), ONE), everywhere(polynomial[0])
        for term in range(1, polynomial.size):
            value = multiply_add(value, size, polynomial[term])
        for term in range(corners.shape[0]):
            value += corners[term, 1] * at_least(size - corners[term, 0], ZERO)
        put(out, start, at_least(value, least))


@kernel
def sigmas(curve: SigmaCurve, weights: Values, out: Values) -> None:
    read_curve(curve, weights, out)
