"""Products on a grid of analog tiles, from the user's inputs to the user's outputs in one pass.

For each tile and output, with u the inputs after the DAC and the curves that follow it:

    y = ADC(neuron(gain * (u . w + sqrt(u^2 . read_variance) * z1) + offset) + output_sigma * z2)

Independent Gaussian noise on each weight sums to one Gaussian, so z1 stands for all of a column's
read noise exactly. The codes of the tiles in a column of the grid are then added.
"""

import math

import numpy as np

from analogsim.kernels.cells import compress
from analogsim.kernels.converters import (
    CONVERTER,
    NOT_FINITE,
    RangingFields,
    clips,
    convert,
    decode_rows,
    encode_rows,
    refresh_dither,
    unpacked,
)
from analogsim.kernels.jit import Scalar, Values, kernel, lane_loop, loop, scalar
from analogsim.kernels.lanes import WIDTH, multiply_add, select
from analogsim.kernels.maths import ONE, sinh, tanh, within
from analogsim.kernels.matmul import BATCH_ROWS, copy_rows, multiply_panels, padded
from analogsim.kernels.rows import count_first, first_lanes, measure, put, take
from analogsim.kernels.streams import Source, fill_normal

CIRCUIT = np.dtype(
    [
        ("dac", CONVERTER),
        ("adc", CONVERTER),
        ("seed", np.int64),
        ("tile_inputs", np.int64),
        ("tile_outputs", np.int64),
        ("input_bow", np.float32),  # these five are zero for none
        ("input_compression", np.float32),
        ("cell_nonlinearity", np.float32),
        ("neuron_scale", np.float32),  # the neuron gives 1 - scale + scale * tanh(scale * sum)
        ("output_bow", np.float32),
        ("read_sigma", np.float32),  # used where no variances are given
        ("has_output_noise", np.bool_),
        ("sums_given", np.bool_),
    ],
    align=True,
)

GAIN, OFFSET, OUTPUT_SIGMA, HEIGHT = range(4)
"""Planes of `neurons`, each (tile rows, columns). They take sums of DAC codes to ADC codes.

With a neuron, gain and offset give its input, and the height takes its output to ADC codes.
"""

_PEAK_OF_BOW = np.float32(2 / 27**0.5)


@scalar
def _bowed(codes: Scalar, full_scale: Scalar, peak: Scalar) -> Scalar:
    """A converter's integral nonlinearity: a cubic that is right at zero and at both ends."""
    step, depth = ONE / full_scale, peak * full_scale / _PEAK_OF_BOW
    share = within(codes * step, -ONE, ONE)
    return codes + depth * share * (ONE - share * share)


@lane_loop
def _drive_rows(drive: Values, inputs: Scalar, chip: Scalar) -> None:
    """From DAC codes to the voltages on the rows, still in codes."""
    full_scale, strength = chip.dac.full_scale, chip.input_compression
    step = ONE / full_scale
    for row in range(drive.shape[0]):
        own = drive[row]
        for start in range(0, inputs if chip.input_bow else 0, WIDTH):
            put(own, start, _bowed(take(own, start), full_scale, chip.input_bow))
        for start in range(0, inputs if strength else 0, WIDTH):
            put(own, start, compress(take(own, start) * step, strength) * full_scale)


@kernel
def drive_rows(drive: Values, circuit: Values) -> None:
    _drive_rows(drive, drive.shape[1], circuit[0])


@loop
def _conduct(drive: Values, inputs: Scalar, chip: Scalar) -> None:
    """From a row's voltage to the current in a nonlinear cell, with full scale kept."""
    step = chip.cell_nonlinearity / chip.dac.full_scale
    scale = chip.dac.full_scale / sinh(chip.cell_nonlinearity)
    for row in range(drive.shape[0]):
        for index in range(inputs):
            drive[row, index] = sinh(drive[row, index] * step) * scale


@scalar
def _fired(sums: Scalar, scale: Scalar) -> Scalar:
    return multiply_add(scale, tanh(scale * sums), ONE - scale)


@lane_loop
def _spread_by_cell(
    drive: Values, span: Scalar, variances: Values, squares: Values, spreads: Values
) -> None:
    first, stop = span
    for row in range(drive.shape[0]):
        for start in range(first, stop, WIDTH):
            put(squares[row], start, take(drive[row], start) * take(drive[row], start))
    multiply_panels(squares, variances, first, stop, spreads)


@lane_loop
def _run_tile(
    chip: Scalar, place: Scalar, sums: Values, work: Scalar, neurons: Values, clipped: Values
) -> None:
    """Add one tile's noise to its part of `sums`, and replace that by ADC codes."""
    tile, first_sample, tile_row, first, width = place
    norms, variances, read_draws, output_draws, dither = work
    rows, position = clipped.size, first_sample * width
    if variances.size or chip.read_sigma:
        stream = chip.seed, Source.READ.value, tile, width
        fill_normal(read_draws[: rows * width], stream, position)
    if chip.has_output_noise:
        stream = chip.seed, Source.OUTPUT.value, tile, width
        fill_normal(output_draws[: rows * width], stream, position)
    stream = chip.seed, Source.OUTPUT_ROUNDING.value, tile, width
    refresh_dither(dither[: rows * width], chip.adc, stream, position)
    adc, read_sigma = unpacked(chip.adc), chip.read_sigma
    neuron_scale, bow, full_scale = chip.neuron_scale, chip.output_bow, chip.adc.full_scale
    for start in range(0, width, WIDTH):
        column, left = first + start, width - start
        gains = take(neurons[GAIN, tile_row], column)
        offsets = take(neurons[OFFSET, tile_row], column)
        sigmas = take(neurons[OUTPUT_SIGMA, tile_row], column)
        heights = take(neurons[HEIGHT, tile_row], column)
        for row in range(rows):
            at, totals = row * width + start, take(sums[row], column)
            noise, spread = take(read_draws, at), read_sigma * norms[row]
            if variances.size:
                noise, spread = noise * math.sqrt(take(variances[row], column)), ONE
            values = multiply_add(multiply_add(spread, noise, totals), gains, offsets)
            if neuron_scale:
                values = heights * _fired(values, neuron_scale)
            values = multiply_add(sigmas, take(output_draws, at), values)
            if bow:
                values = _bowed(values, full_scale, bow)
            codes = convert(values, take(dither, at), adc)
            put(sums[row], column, select(first_lanes(left), codes, totals))
            clipped[row] += count_first(clips(values, adc), left)


@loop
def _add_to(totals: Values, codes: Values, rows: Scalar) -> None:
    for row in range(rows):
        for column in range(totals.shape[1]):
            totals[row, column] += codes[row, column]


@kernel
def multiply(
    x: Values,
    ranging: RangingFields,
    output_steps: Values,
    first_sample: int,
    turn_stride: int,
    out: Values,
    clipped: Values,
    circuit: Values,
    grid: Values,
    weights: Values,
    variances: Values,
    neurons: Values,
) -> tuple[int, int]:
    """See `Block.multiply`. `weights` and `variances` (which may be empty) are packed.

    With `sums_given`, `weights` holds each tile's noiseless sums: (tile rows, vectors, outputs).
    """
    chip = circuit[0]
    inputs, outputs = x.shape[1], out.shape[1]
    rows, wide = min(BATCH_ROWS, x.shape[0]), padded(outputs)
    by_cell = rows if variances.size else 0
    # The spare columns keep rows that are a power of two long from sharing cache sets, and save
    # `take` and `put` their masks.
    drive = np.empty((rows, inputs + WIDTH), np.float32)
    squares = np.empty((by_cell, inputs + WIDTH), np.float32)
    totals, later_sums = np.empty((rows, wide), np.float32), np.empty((rows, wide), np.float32)
    sum_variances = np.empty((by_cell, wide), np.float32)
    ranges, norms = np.empty(rows), np.zeros(rows, np.float32)
    encoding = drive, ranges, np.empty(rows, np.float32), np.zeros(inputs + WIDTH, np.float32)
    draws = np.zeros((3, rows * min(outputs, chip.tile_outputs) + WIDTH), np.float32)
    work = norms, sum_variances, draws[0], draws[1], draws[2]
    inputs_clipped = outputs_clipped = 0

    for start in range(0, x.shape[0], BATCH_ROWS):
        batch, sample = x[start : start + BATCH_ROWS], first_sample + start
        rows, counts = batch.shape[0], clipped[start : start + BATCH_ROWS]
        rounding = chip.seed, grid[0, 0, 0], sample
        count = encode_rows(batch, ranging, chip.dac, rounding, encoding)
        if count == NOT_FINITE:
            return NOT_FINITE, 0
        inputs_clipped += count
        if chip.input_bow or chip.input_compression:
            _drive_rows(drive[:rows], inputs, chip)
        if chip.cell_nonlinearity:
            _conduct(drive[:rows], inputs, chip)
        for first in range(0, inputs, chip.tile_inputs):
            stop, tile_row = min(first + chip.tile_inputs, inputs), first // chip.tile_inputs
            sums = later_sums if first else totals
            if chip.sums_given:
                copy_rows(weights[tile_row, start : start + rows], sums, rows, outputs)
            else:
                multiply_panels(drive[:rows], weights, first, stop, sums)
            if by_cell:
                _spread_by_cell(
                    drive[:rows], (first, stop), variances, squares[:rows], sum_variances
                )
            elif chip.read_sigma:
                for row in range(rows):
                    norms[row] = measure(drive[row, first:stop], ONE)[2]
            for left in range(0, outputs, chip.tile_outputs):
                tile = grid[0, tile_row, left // chip.tile_outputs]
                turn = grid[1, tile_row, left // chip.tile_outputs]
                width = min(chip.tile_outputs, outputs - left)
                place = tile, sample + turn * turn_stride, tile_row, left, width
                _run_tile(chip, place, sums, work, neurons, counts)
            if first:
                _add_to(totals, sums, rows)
        decode_rows(totals, ranges, output_steps, out[start : start + BATCH_ROWS])
        for row in range(rows):
            outputs_clipped += counts[row]
    return inputs_clipped, outputs_clipped
