"""What a write leaves in a cell, and the weight that the cell then gives.

A block of cells spans a grid of tiles. `grid[0]` holds each place's tile. `grid[1]` holds its turn:
how many earlier places use the same tile. Draws are addressed by the physical cell, so a tile
behaves the same whichever matrix is on it.
"""

import numpy as np

from analogsim.kernels.converters import WRITE_STRIDE
from analogsim.kernels.curves import SigmaCurve, read_curve
from analogsim.kernels.jit import Scalar, Values, kernel, loop, scalar
from analogsim.kernels.lanes import multiply_add
from analogsim.kernels.maths import ONE, ZERO, tanh
from analogsim.kernels.matmul import pack_row
from analogsim.kernels.streams import Source, fill_normal
from device_profiles.chip_map import STUCK

STUCK_ON = STUCK["stuck_on"]

DrawsAt = tuple[int, int, int, int, int]
"""(seed, write index, tile inputs, tile outputs, a number added to each row's lane)."""
PLANE_LANES, TRY_LANES = 2**22, 2**23
"""What is added for a weight's second cell, and for each repeat of a verified write."""


@scalar
def compress(value: Scalar, strength: Scalar) -> Scalar:
    """A differential pair's transfer curve, scaled so that full scale stays full scale."""
    return tanh(strength * value) * (ONE / tanh(strength))


@loop
def draw_row(draws: Values, source: Scalar, draws_at: DrawsAt, grid: Values, row: Scalar) -> None:
    """A normal draw for each cell of a row."""
    seed, write_index, tile_inputs, tile_outputs, first_lane = draws_at
    for first in range(0, draws.size, tile_outputs):
        tile = grid[0, row // tile_inputs, first // tile_outputs]
        turn = grid[1, row // tile_inputs, first // tile_outputs]
        stream = (seed, np.int64(source), tile, first_lane + row % tile_inputs)
        position = (write_index + turn) * WRITE_STRIDE
        fill_normal(draws[first : first + tile_outputs], stream, position)


@kernel
def store(
    codes: Values,
    step: np.float32,
    write_noise: SigmaCurve,
    draws_at: DrawsAt,
    grid: Values,
    levels: Values,
) -> None:
    """Write codes into `levels`."""
    columns = codes.shape[1]
    draws, spreads = np.empty(columns, np.float32), np.empty(columns, np.float32)
    for row in range(codes.shape[0]):
        level = levels[row]
        for column in range(columns):
            level[column] = codes[row, column] * step
        if write_noise[0].size:
            read_curve(write_noise, level, spreads)
            draw_row(draws, Source.WRITE.value, draws_at, grid, row)
            for column in range(columns):
                level[column] = multiply_add(spreads[column], draws[column], level[column])


@kernel
def expose(
    levels: Values,
    rows: Values,
    columns: int,
    compression: np.float32,
    curves: tuple[SigmaCurve, SigmaCurve],
    defects: tuple[Values, Values, Values, Values],
    stuck_level: np.float32,
    packed: tuple[Values, Values],
) -> None:
    """Work out the weights that inputs meet, and the variance of each one's read noise.

    It covers the listed `rows`. `curves` is (mismatch, read noise). `defects` is
    (normal draws for mismatch, further gains, stuck cells, removed cells), and `packed` is
    (weights, variances). Any of the defects, and the variances, may be empty.
    """
    mismatch, read_noise = curves
    gain_draws, gains, stuck, removed = defects
    weights, variances = packed
    weight, spreads = np.empty(columns, np.float32), np.empty(columns, np.float32)
    for row in rows:
        level = levels[row]
        for column in range(columns):
            weight[column] = compress(level[column], compression) if compression else level[column]
        if gain_draws.size:
            gain_draw = gain_draws[row]
            read_curve(mismatch, level, spreads)
            for column in range(columns):
                weight[column] *= multiply_add(spreads[column], gain_draw[column], ONE)
        if gains.size:
            gain = gains[row]
            for column in range(columns):
                weight[column] *= gain[column]
        if stuck.size:
            fault = stuck[row]
            for column in range(columns):
                held = stuck_level if fault[column] == STUCK_ON else ZERO
                weight[column] = held if fault[column] else weight[column]
        if variances.size:
            read_curve(read_noise, weight, spreads)
            for column in range(columns):
                spreads[column] *= spreads[column]
            _silence(removed, row, spreads)
            pack_row(spreads, variances, row)
        _silence(removed, row, weight)
        pack_row(weight, weights, row)


@loop
def _silence(removed: Values, row: Scalar, values: Values) -> None:
    if removed.size:
        gone = removed[row]
        for column in range(values.size):
            values[column] = ZERO if gone[column] else values[column]
