"""What a write and then time do to a cell that is held as a conductance.

With t its target, p what the write left, and each z an independent standard normal:

    relaxed = p + shift(t) + spread(t) z
    drifted = relaxed exp(-|drift(t) + drift_spread(t) z| DRIFT_TERM)
    present = drifted max(0, 1 + flicker(p) FLICKER_TERM z)

The first two draws belong to the write, so a cell keeps to one path. The third is new at each wait.
"""

import numpy as np

from analogsim.kernels.cells import PLANE_LANES, DrawsAt, draw_row, write_row
from analogsim.kernels.curves import TABLE_SIZES, SigmaCurve, look_up, read_curve, table_places
from analogsim.kernels.jit import Scalar, Values, lane_loop, lean_kernel, loop, scalar
from analogsim.kernels.lanes import WIDTH, multiply_add, select, whole_part
from analogsim.kernels.maths import ONE, ZERO, at_least, at_most, exp
from analogsim.kernels.rows import copy_row, put, take
from analogsim.kernels.streams import Source

DRIFT_TERM, FLICKER_TERM, RELAXATION_TERM = range(3)
"""Functions of a cell's age. The last is a fractional row of the relaxation tables."""

Mapping = tuple[np.float32, np.float32, np.float32, np.float32]
"""(slope, zero, floor, lowest): a level's target is `max(slope level + zero, floor) + lowest`.

A pair's second cell has the opposite slope. A floor below zero marks a cell that has a sign.
"""

Writing = tuple[Mapping, SigmaCurve, SigmaCurve, DrawsAt]
"""With the curves of write noise and write shift, and the first plane's draws."""

Ageing = tuple[tuple[bool, ...], Values, np.float32, tuple[SigmaCurve, ...], tuple[Values, Values]]
"""Which of the three terms apply; their values, as (term, each row or one for all, column); the
least that a cell may hold; the curves of drift, its spread and flicker; and relaxation's shift and
spread, each with the tables of all ages end to end."""

_TABLE_SIZE = TABLE_SIZES.size


@scalar
def _of_plane(draws_at: DrawsAt, index: Scalar, plane: Scalar) -> DrawsAt:
    seed, _, tile_inputs, tile_outputs, first_lane = draws_at
    return seed, index, tile_inputs, tile_outputs, first_lane + plane * PLANE_LANES


@scalar
def _shift(shifts: Scalar, targets: Scalar, floor: Scalar) -> Scalar:
    """Of a signed cell's size, which shrinks no further than zero."""
    if floor < ZERO:
        shifts = at_least(shifts, -abs(targets))
    return select(targets < ZERO, -shifts, shifts)


@lane_loop
def _aim(aims: Values, step: Scalar, mapping: Mapping, plane: Scalar, targets: Values) -> None:
    slope, zero, floor, lowest = mapping
    slope = -slope if plane else slope
    for start in range(0, targets.size, WIDTH):
        put(targets, start, at_least(take(aims, start) * step * slope + zero, floor) + lowest)


@lane_loop
def _add_shift(cells: Values, shifts: Values, targets: Values, floor: Scalar) -> None:
    for start in range(0, cells.size, WIDTH):
        shift = _shift(take(shifts, start), take(targets, start), floor)
        put(cells, start, take(cells, start) + shift)


@lane_loop
def _relax(
    cells: Values, targets: Values, draws: Values, ages: Values, tables: Scalar, floor: Scalar
) -> None:
    shifts, spreads = tables
    stride, last = np.float32(_TABLE_SIZE), np.float32(shifts.size // _TABLE_SIZE - 2)
    for start in range(0, cells.size, WIDTH):
        target, age = take(targets, start), take(ages, start)
        row, places = at_most(whole_part(age), last), table_places(target)
        later, before, after = age - row, row * stride, (row + ONE) * stride
        shift = (ONE - later) * look_up(shifts, places, before)
        shift += later * look_up(shifts, places, after)
        spread = (ONE - later) * look_up(spreads, places, before)
        spread += later * look_up(spreads, places, after)
        if floor < ZERO:  # a cell aimed at zero has no direction to shift in
            shift = select(target == ZERO, ZERO, _shift(shift, target, floor))
        put(cells, start, take(cells, start) + (spread * take(draws, start) + shift))


@lane_loop
def _floor(cells: Values, out: Values, floor: Scalar) -> None:
    for start in range(0, out.size, WIDTH):
        put(out, start, at_least(take(cells, start), floor))


@lane_loop
def _drift(cells: Values, means: Values, spreads: Values, draws: Values, terms: Values) -> None:
    for start in range(0, cells.size, WIDTH):
        exponent = abs(multiply_add(take(spreads, start), take(draws, start), take(means, start)))
        put(cells, start, take(cells, start) * exp(-exponent * take(terms, start)))


@lane_loop
def _flicker(cells: Values, spreads: Values, draws: Values, terms: Values) -> None:
    for start in range(0, cells.size, WIDTH):
        factor = multiply_add(take(spreads, start) * take(terms, start), take(draws, start), ONE)
        put(cells, start, take(cells, start) * at_least(factor, ZERO))


@loop
def _replace_finite(draws: Values, others: Values) -> None:
    for cell in range(others.size):
        if np.isfinite(others[cell]):
            draws[cell] = others[cell]


@lean_kernel
def conductances(
    aims: Values,
    step: np.float32,
    rows: Values,
    writing: Writing,
    changed: tuple[Values, Values],
    ageing: Ageing,
    wait_index: int,
    grid: Values,
    work: Values,
    out: Values,
) -> None:
    """Set `out`, of (planes, listed `rows`, columns), for cells whose levels are `aims * step`.

    `changed` is what writes and pulses left in each plane, in place of this write, and draws for
    relaxation that replace the write's where finite. Either may be empty. `wait_index` is that of
    the latest write or wait.
    """
    mapping, write_noise, write_shift, draws_at = writing
    effects, terms, least, (drift, drift_spread, flicker), relaxation = ageing
    (programmed, later_draws), floor = changed, mapping[2]
    # `write_row` spoils the first three, and drift's curves may be left out as zeros.
    spare, flickers, draws, targets = work[0], work[1], work[2], work[3]
    written, cells, exponents, spreads = work[4], work[5], work[6], work[7]
    drawn = draws[: out.shape[2]]
    for index, row in enumerate(rows):
        at = min(index, terms.shape[1] - 1)
        for plane in range(out.shape[0]):
            of_write = _of_plane(draws_at, draws_at[1], plane)
            _aim(aims[row], step, mapping, plane, targets)
            if programmed.size:
                copy_row(programmed[plane, row], written)
            else:
                write = ONE, write_noise, of_write
                write_row(targets[: drawn.size], write, grid, row, work, written)
                if write_shift[0].size:
                    read_curve(write_shift, targets, spare)
                    _add_shift(written, spare, targets, floor)
            _floor(written, cells, least)
            if effects[FLICKER_TERM]:
                read_curve(flicker, cells, flickers)
            if effects[RELAXATION_TERM]:
                draw_row(drawn, Source.RELAXATION.value, of_write, grid, row)
                if later_draws.size:
                    _replace_finite(draws, later_draws[plane, row])
                _relax(written, targets, draws, terms[RELAXATION_TERM, at], relaxation, floor)
                _floor(written, cells, least)
            if effects[DRIFT_TERM]:
                if drift[0].size:
                    read_curve(drift, targets, exponents)
                if drift_spread[0].size:
                    read_curve(drift_spread, targets, spreads)
                    draw_row(drawn, Source.DRIFT.value, of_write, grid, row)
                _drift(cells, exponents, spreads, draws, terms[DRIFT_TERM, at])
            if effects[FLICKER_TERM]:
                of_wait = _of_plane(draws_at, wait_index, plane)
                draw_row(drawn, Source.FLICKER.value, of_wait, grid, row)
                _flicker(cells, flickers, draws, terms[FLICKER_TERM, at])
            copy_row(cells, out[plane, index])
