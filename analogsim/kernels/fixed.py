"""Products on a grid of fixed-point tiles.

Each tile adds its products in input order to a two's-complement accumulator, which saturates or
wraps at every addition. Its output is the accumulator shifted right, rounded, and saturated or
wrapped to the output's width. The outputs of the tiles in a column of the grid are added exactly.

Where the accumulator cannot overflow and sums stay under 2^24, float32 gives the same integers
several times faster.
"""

import numpy as np

from analogsim.kernels.converters import (
    CONVERTER,
    NOT_FINITE,
    RangingFields,
    decode_rows,
    encode_rows,
)
from analogsim.kernels.jit import Scalar, Values, kernel, loop, scalar
from analogsim.kernels.maths import clamp, fill
from analogsim.kernels.matmul import BATCH_ROWS, PANEL, multiply_panels, padded
from analogsim.kernels.streams import Source, fill_uniform

DATAPATH = np.dtype(
    [
        ("dac", CONVERTER),
        ("seed", np.int64),
        ("depth", np.int64),  # inputs summed at a time: a tile's, or more if `sums_pass_through`
        ("tile_outputs", np.int64),
        ("accumulator_low", np.int64),
        ("accumulator_high", np.int64),
        ("output_low", np.int64),
        ("output_high", np.int64),
        ("shift", np.int64),
        ("addend", np.int64),  # added before the shift: half a step to round, zero to truncate
        ("stochastic", np.bool_),
        ("wraps", np.bool_),
        ("exact_in_float", np.bool_),
        ("sums_pass_through", np.bool_),  # exact in float, and the output stage changes nothing
    ],
    align=True,
)


@scalar
def _limit(value: Scalar, low: Scalar, high: Scalar, wraps: Scalar) -> Scalar:
    """To wrap, the range must hold a power of two of values."""
    return ((value - low) & (high - low)) + low if wraps else clamp(value, low, high)


@loop
def _accumulate(
    drive: Values, weights: Values, span: Scalar, chip: Scalar, sums: Values, overflowed: Values
) -> None:
    low, high, wraps = chip.accumulator_low, chip.accumulator_high, chip.wraps
    for panel in range(sums.size // PANEL):
        own, flags = sums[panel * PANEL :], overflowed[panel * PANEL :]
        for index in range(span[0], span[1]):
            code, cells = np.int32(drive[index]), weights[panel, index]
            for column in range(PANEL):
                exact = own[column] + np.int64(code) * np.int32(cells[column])
                # Wrapping once at the end equals wrapping at each step, and overflows that cancel
                # are then not counted.
                own[column] = exact if wraps else clamp(exact, low, high)
                flags[column] |= own[column] != exact
    for column in range(sums.size):
        held = _limit(sums[column], low, high, wraps)
        overflowed[column] |= held != sums[column]
        sums[column] = held


@loop
def _add_outputs(
    sums: Values, overflowed: Values, draws: Values, chip: Scalar, totals: Values
) -> Scalar:
    """Shift, round and limit one vector's sums, and add them on. Returns how many overflowed."""
    shift, half_step, clipped = chip.shift, 2.0 ** (chip.shift - 1), 0
    for column in range(totals.size):
        addend = np.int64((draws[column] + 1.0) * half_step) if chip.stochastic else chip.addend
        shifted = (sums[column] + addend) >> shift
        code = _limit(shifted, chip.output_low, chip.output_high, chip.wraps)
        totals[column] += code
        clipped += (code != shifted) | overflowed[column]
    return clipped


@loop
def _draw_rounding(draws: Values, chip: Scalar, grid: Values, tile_row: Scalar, at: Scalar) -> None:
    sample, turn_stride = at
    for left in range(0, draws.size, chip.tile_outputs):
        own, place = draws[left : left + chip.tile_outputs], left // chip.tile_outputs
        stream = chip.seed, Source.OUTPUT_ROUNDING.value, grid[0, tile_row, place], own.size
        fill_uniform(own, stream, (sample + grid[1, tile_row, place] * turn_stride) * own.size)


@kernel
def multiply(
    x: Values,
    ranging: RangingFields,
    output_steps: Values,
    first_sample: int,
    turn_stride: int,
    out: Values,
    clipped: Values,
    datapath: Values,
    grid: Values,
    weights: Values,
) -> tuple[int, int]:
    """See `Block.multiply`. `weights` holds packed codes."""
    chip = datapath[0]
    inputs, outputs = x.shape[1], out.shape[1]
    rows, wide = min(BATCH_ROWS, x.shape[0]), padded(outputs)
    drive, float_sums = (
        np.empty((rows, inputs + PANEL), np.float32),
        np.empty((rows, wide), np.float32),
    )
    ranges, totals = np.empty(rows), np.empty((rows, outputs))
    sums, overflowed = np.empty(wide, np.int64), np.empty(wide, np.int64)
    encoding = drive, ranges, np.empty(rows, np.float32), np.zeros(inputs + PANEL, np.float32)
    draws = np.zeros(outputs, np.float32)
    inputs_clipped = outputs_clipped = 0

    for start in range(0, x.shape[0], BATCH_ROWS):
        batch, sample = x[start : start + BATCH_ROWS], first_sample + start
        rows, rounding = batch.shape[0], (chip.seed, grid[0, 0, 0], sample)
        count = encode_rows(batch, ranging, chip.dac, rounding, encoding)
        if count == NOT_FINITE:
            return NOT_FINITE, 0
        inputs_clipped += count
        for first in range(0, inputs, chip.depth):
            stop = min(first + chip.depth, inputs)
            if chip.exact_in_float:
                multiply_panels(drive[:rows], weights, first, stop, float_sums)
            for row in range(rows):
                total, float_sum = totals[row], float_sums[row]
                if first == 0:
                    fill(total, np.float64(0))
                if chip.sums_pass_through:
                    for column in range(outputs):
                        total[column] += float_sum[column]
                    continue
                for column in range(wide):
                    sums[column] = np.int32(float_sum[column]) if chip.exact_in_float else 0
                    overflowed[column] = 0
                if not chip.exact_in_float:
                    _accumulate(drive[row], weights, (first, stop), chip, sums, overflowed)
                if chip.stochastic:
                    at = sample + row, turn_stride
                    _draw_rounding(draws, chip, grid, first // chip.depth, at)
                count = _add_outputs(sums, overflowed, draws, chip, total)
                clipped[start + row] += count
                outputs_clipped += count
        decode_rows(totals, ranges, output_steps, out[start : start + BATCH_ROWS])
    return inputs_clipped, outputs_clipped
