"""What a write leaves in a cell, and the weight that the cell then gives.

A block of cells spans a grid of tiles. `grid[0]` holds each place's tile. `grid[1]` holds its turn:
how many earlier places use the same tile. Draws are addressed by the physical cell, so a tile
behaves the same whichever matrix is on it.
"""

import numpy as np

from analogsim.kernels.converters import WRITE_STRIDE
from analogsim.kernels.curves import SigmaCurve, read_curve
from analogsim.kernels.jit import Scalar, Values, lane_loop, lean_kernel, loop, scalar
from analogsim.kernels.lanes import WIDTH, multiply_add
from analogsim.kernels.maths import ONE, ZERO, at_least, tanh
from analogsim.kernels.matmul import pack_row
from analogsim.kernels.rows import put, take
from analogsim.kernels.streams import Source, fill_normal
from device_profiles.chip_map import STUCK

STUCK_ON = STUCK["stuck_on"]

DrawsAt = tuple[int, int, int, int, int]
"""(seed, write index, tile inputs, tile outputs, a number added to each row's lane)."""
PLANE_LANES, TRY_LANES = 2**22, 2**23
"""What is added for a weight's second cell, and for each repeat of a verified write."""
Write = tuple[np.float32, SigmaCurve, DrawsAt]
"""What takes codes to levels: the level of one code, the write noise, and its draws."""


def scratch(columns: int) -> Values:
    """Room for any kernel that works on rows of cells, in whole lanes."""
    return np.zeros((8, -(-columns // WIDTH) * WIDTH), np.float32)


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


@lane_loop
def write_row(
    codes: Values, write: Write, grid: Values, row: Scalar, work: Values, levels: Values
) -> None:
    """It spoils the first three rows of `work`."""
    (step, noise, draws_at), aims, spreads, draws = write, work[0], work[1], work[2]
    if not noise[0].size:
        aims = levels
    for start in range(0, codes.size, WIDTH):
        put(aims, start, take(codes, start) * step)
    if noise[0].size:
        read_curve(noise, aims, spreads)
        draw_row(draws[: codes.size], Source.WRITE.value, draws_at, grid, row)
        for start in range(0, codes.size, WIDTH):
            level = multiply_add(take(spreads, start), take(draws, start), take(aims, start))
            put(levels, start, level)


@lean_kernel
def store(codes: Values, write: Write, grid: Values, work: Values, levels: Values) -> None:
    for row in range(codes.shape[0]):
        write_row(codes[row], write, grid, row, work, levels[row, : codes.shape[1]])


@lean_kernel
def expose(
    codes: Values,
    write: Write,
    first_row: int,
    rows: Values,
    columns: int,
    compression: np.float32,
    curves: tuple[SigmaCurve, SigmaCurve, SigmaCurve],
    defects: tuple[Values, Values, Values, Values],
    stuck_level: np.float32,
    grid: Values,
    work: Values,
    packed: tuple[Values, Values],
) -> None:
    """Work out the weights that inputs meet, and the variance of each one's read noise.

    It covers the listed `rows`, and `codes` begins at `first_row`. `curves` is (mismatch, gain
    from warming, read noise). `defects` is (normal draws for mismatch, further gains, stuck cells,
    removed cells), and `packed` is (weights, variances). Any of the defects, and the variances, may
    be empty.
    """
    mismatch, warming, read_noise = curves
    gain_draws, gains, stuck, removed = defects
    weights, variances = packed
    spreads, warmings, weight = work[0], work[1], work[3]
    for row in rows:
        write_row(codes[row - first_row, :columns], write, grid, row, work, weight)
        if gain_draws.size:
            read_curve(mismatch, weight, spreads)
        if warming[0].size:
            read_curve(warming, weight, warmings)
        for start in range(0, columns if compression else 0, WIDTH):
            put(weight, start, compress(take(weight, start), compression))
        for start in range(0, columns if gain_draws.size else 0, WIDTH):
            gain = multiply_add(take(spreads, start), take(gain_draws[row], start), ONE)
            put(weight, start, take(weight, start) * gain)
        for start in range(0, columns if gains.size else 0, WIDTH):
            put(weight, start, take(weight, start) * take(gains[row], start))
        for start in range(0, columns if warming[0].size else 0, WIDTH):
            put(weight, start, take(weight, start) * at_least(ONE + take(warmings, start), ZERO))
        if stuck.size:
            fault = stuck[row]
            for column in range(columns):
                held = stuck_level if fault[column] == STUCK_ON else ZERO
                weight[column] = held if fault[column] else weight[column]
        if variances.size:
            read_curve(read_noise, weight, spreads)
            for start in range(0, columns, WIDTH):
                put(spreads, start, take(spreads, start) * take(spreads, start))
            _pack(spreads, columns, removed, row, variances)
        _pack(weight, columns, removed, row, weights)


@loop
def _pack(values: Values, columns: Scalar, removed: Values, row: Scalar, panels: Values) -> None:
    if removed.size:
        gone = removed[row]
        for column in range(columns):
            values[column] = ZERO if gone[column] else values[column]
    pack_row(values[:columns], panels, row)
