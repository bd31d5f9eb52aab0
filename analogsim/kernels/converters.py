"""Between a user's numbers and a chip's codes: ranging, rounding and clipping.

Every back end goes through these functions, which is why a board and the simulator agree.
Codes are held as float32, which is exact for the 24 bits that a converter may have.
"""

from typing import NamedTuple

import numpy as np

from analogsim.kernels.jit import Scalar, Values, kernel, lane_loop, loop, scalar
from analogsim.kernels.lanes import WIDTH, multiply_add, nearest, select
from analogsim.kernels.maths import ONE, TWO, ZERO, at_least, at_most, clamp, fill, size_bits
from analogsim.kernels.rows import count_first, measure, put, take
from analogsim.kernels.streams import Source, Stream, fill_uniform
from analogsim.kernels.transpose import transpose
from firmware_bridge.device import CodeFormat, Rounding

NOT_FINITE = -1
"""Returned in place of a count of clipped values when a value is NaN or infinite."""
SMALLEST_RANGE = 1e-30
"""Automatic ranging treats anything smaller as zero, as its gain would overflow float32."""
WRITE_STRIDE = 2**24
"""Draws set aside for each write in the stream of a tile's row."""

_BAND_ROWS = 32  # weights are transposed so many rows at a time, which stay in cache

CONVERTER = np.dtype(
    [
        ("full_scale", np.float32),  # the code that stands for 1
        ("low", np.float32),
        ("high", np.float32),
        ("slack", np.float32),  # how far past the end codes a value may go without counting
        ("bias", np.float32),  # added before rounding to the nearest code
        ("dither", np.float32),  # times a uniform draw on (-1, 1), added likewise
        ("rounds", np.bool_),
        ("sign_only", np.bool_),
    ],
    align=True,
)


def converter(form: CodeFormat | None, *, clips: bool = True) -> Values:
    """A one-element array of `CONVERTER`. With no format, a code is any share of full scale."""
    if form is None:
        end = 1 if clips else np.inf
        return np.array([(1, -end, end, 1e-6, 0, 0, False, False)], CONVERTER)
    # Scaling in float32 can leave a whole code a hair low, which must not round it down.
    hair = min(form.full_scale * 2.0**-21, 2.0**-6)
    bias = hair - 0.5 if form.rounding is Rounding.TRUNCATE else 0
    dither = 0.5 - hair if form.rounding is Rounding.STOCHASTIC else 0
    fields = form.full_scale, form.low, form.high, 0.5, bias, dither, True, form.is_sign_only
    return np.array([fields], CONVERTER)


class InputRanging(NamedTuple):
    """How the input that maps to full scale is chosen, for each vector."""

    fixed_range: float
    """Used as it is unless zero, which asks for the vector's own largest value, attenuated."""
    norm_guard: float = 0.0
    sum_guard: float = 0.0
    """The attenuation is `norm_guard * |x| + sum_guard * |sum(x)|`, for x scaled to a peak of 1."""
    max_attenuation: float = 1.0
    extra_attenuation: float = 1.0


RangingFields = tuple[float, ...]
"""An `InputRanging` as a plain tuple, which numba takes from Python a microsecond sooner."""


@scalar
def convert(values: Scalar, draws: Scalar, form: Scalar) -> Scalar:
    """The codes for lanes given in codes. `form` is from `unpacked`."""
    low, high, _, bias, dither, rounds, sign_only = form
    nudges = multiply_add(draws, dither, bias)
    codes = nearest(values + nudges) if rounds else values
    if sign_only:
        codes = select(multiply_add(TWO, nudges, values) >= ZERO, ONE, -ONE)
    return at_most(at_least(codes, low), high)


@scalar
def clips(values: Scalar, form: Scalar) -> Scalar:
    low, high, slack = form[:3]
    return (values > high + slack) | (values < low - slack)


@scalar
def unpacked(form: Scalar) -> Scalar:
    """A converter's fields as plain values, which a loop can keep in registers."""
    return form.low, form.high, form.slack, form.bias, form.dither, form.rounds, form.sign_only


@scalar
def _may_clip(fixed_range: Scalar, form: Scalar) -> Scalar:
    """An automatic range fits the largest value. Looking for clips takes a pass."""
    return fixed_range != 0 or form.low > -form.high


@scalar
def refresh_dither(draws: Values, form: Scalar, stream: Stream, position: Scalar) -> None:
    if form.dither:
        fill_uniform(draws, stream, position)


@scalar
def _extent(x: Values, ranging: Scalar) -> tuple[Scalar, Scalar]:
    """A vector's largest size, NaN or infinite if any is, and the range that its guards ask for."""
    peak, total, norm = measure(x, ONE)
    needed = ranging.norm_guard * norm + ranging.sum_guard * abs(total)
    if SMALLEST_RANGE <= peak <= 1e-15 or peak >= 1e15:  # the squares were beyond float32
        _, total, norm = measure(x, ONE / peak)
        needed = (ranging.norm_guard * norm + ranging.sum_guard * abs(total)) * peak
    return peak, needed


@loop
def _set_ranges(ranging: Scalar, dac: Scalar, peaks: Values, ranges: Values) -> None:
    """From `_extent`'s results to the inputs that map to full scale, and the gains to codes."""
    high, full_scale, rounds = dac.high, np.float64(dac.full_scale), dac.rounds
    for row in range(peaks.size):
        peak = np.float64(peaks[row])
        attenuated = clamp(ranges[row], peak, np.inf) * ranging.extra_attenuation
        peak_code = peak * high / clamp(attenuated, 0.0, peak * ranging.max_attenuation)
        # Equal inputs, such as binary ones, would all round the same way unless the peak is a code.
        peak_code = np.floor(peak_code + 1e-6) if rounds else peak_code
        is_fixed = (ranging.fixed_range != 0) | (peak < SMALLEST_RANGE)
        ranges[row] = own = ranging.fixed_range if is_fixed else peak * full_scale / peak_code
        peaks[row] = full_scale / own if own else 0.0


@lane_loop
def encode_rows(
    x: Values, fields: RangingFields, dac: Scalar, rounding: Scalar, work: Scalar
) -> Scalar:
    """Turn input vectors into DAC codes. Returns how many inputs clipped, or `NOT_FINITE`.

    `rounding` is (seed, tile, first sample). `work` is (codes, each vector's range, a float32 for
    each vector, a zeroed row).
    """
    seed, tile, first_sample = rounding
    codes, ranges, gains, draws = work
    (rows, inputs), ranging, form, clipped = x.shape, InputRanging(*fields), unpacked(dac), 0
    stream = (seed, Source.INPUT_ROUNDING.value, tile, inputs)
    for row in range(rows):
        gains[row], ranges[row] = _extent(x[row], ranging)
        if not gains[row] < np.inf:
            return NOT_FINITE
    _set_ranges(ranging, dac, gains[:rows], ranges)
    may_clip = _may_clip(ranging.fixed_range, dac)
    for row in range(rows):
        refresh_dither(draws[:inputs], dac, stream, (first_sample + row) * inputs)
        gain = gains[row]
        for start in range(0, inputs, WIDTH):
            put(codes[row], start, convert(take(x[row], start) * gain, take(draws, start), form))
        for start in range(0, inputs if may_clip else 0, WIDTH):
            clipped += count_first(clips(take(x[row], start) * gain, form), inputs - start)
    return clipped


@loop
def decode_rows(totals: Values, ranges: Values, output_steps: Values, out: Values) -> None:
    """Turn sums of output codes into the user's units. In float64, so `out` rounds just once."""
    for row in range(out.shape[0]):
        input_range = ranges[row]
        for column in range(out.shape[1]):
            out[row, column] = totals[row, column] * (input_range * output_steps[column])


@kernel
def encode_inputs(
    x: Values,
    ranging: RangingFields,
    dac: Values,
    rounding: tuple[int, int, int],
    codes: Values,
    ranges: Values,
) -> int:
    work = codes, ranges, np.empty(len(x), np.float32), np.zeros(x.shape[1], np.float32)
    return int(encode_rows(x, ranging, dac[0], rounding, work))


@kernel
def decode_outputs(totals: Values, ranges: Values, output_steps: Values, out: Values) -> None:
    decode_rows(totals, ranges, output_steps, out)


@loop
def _column_peaks(weights: Values, turned: Scalar, peaks: Values) -> Scalar:
    """Set each column's largest size, and return the largest of all: NaN or infinite if any is."""
    fill(peaks, ZERO)
    for row in range(weights.shape[0]):
        if turned:
            peaks[row] = measure(weights[row], ONE)[0]
            continue
        for column in range(weights.shape[1]):
            size, peak = size_bits(weights[row, column]), size_bits(peaks[column])
            peaks[column] = np.int32(size if size > peak else peak).view(np.float32)
    return measure(peaks, ONE)[0]


@lane_loop
def _encode_weights(
    weights: Values, cell: Scalar, may_clip: Scalar, rounding: Scalar, room: Scalar, codes: Values
) -> Scalar:
    """Turned weights go through the `band`. Returns how many clipped."""
    (rows, columns), (seed, tile, write_index), (work, band) = codes.shape, rounding, room
    gains, draws, sums, squares = work[0], work[1], work[2], work[3]
    form, clipped = unpacked(cell), 0
    for row in range(rows):
        if band.size and row % _BAND_ROWS == 0:
            source = np.intp(weights.ctypes.data) + 4 * row, 4 * rows
            target = np.intp(band.ctypes.data), band.strides[0]
            transpose(source, target, columns, min(_BAND_ROWS, rows - row))
        stream = (seed, Source.WEIGHT_ROUNDING.value, tile, row)
        refresh_dither(draws[:columns], cell, stream, write_index * WRITE_STRIDE)
        own = band[row % _BAND_ROWS] if band.size else weights[row]
        for start in range(0, columns, WIDTH):
            code = convert(take(own, start) * take(gains, start), take(draws, start), form)
            put(codes[row], start, code)
            put(sums, start, take(sums, start) + code)
            put(squares, start, take(squares, start) + code * code)
        for start in range(0, columns if may_clip else 0, WIDTH):
            over = clips(take(own, start) * take(gains, start), form)
            clipped += count_first(over, columns - start)
    return clipped


@kernel
def encode_weights(
    weights: Values,
    turned: bool,
    fixed_range: float,
    cell: Values,
    rounding: tuple[int, int, int],
    codes: Values,
    ranges: Values,
) -> tuple[int, float, float]:
    """Set the codes and each column's range: `fixed_range`, or if that is zero its largest weight.

    `turned` weights have a row for each output. `rounding` is (seed, tile, write index). Returns
    how many weights clipped (or `NOT_FINITE`, with nothing set), and the largest RMS and largest
    mean of a column, as shares of full scale.
    """
    rows, columns = codes.shape
    full_scale = cell[0].full_scale
    work = np.zeros((4, columns + WIDTH), np.float32)
    gains = work[0, :columns]
    band = np.zeros((_BAND_ROWS if turned else 0, columns + WIDTH), np.float32)
    largest = _column_peaks(weights, turned, gains)
    if not largest < np.inf:
        return NOT_FINITE, 0.0, 0.0
    for column in range(columns):
        peak = gains[column] if gains[column] >= SMALLEST_RANGE else largest
        automatic = np.float64(peak) * full_scale / cell[0].high if peak >= SMALLEST_RANGE else 1.0
        ranges[column] = fixed_range if fixed_range else automatic
        gains[column] = full_scale / ranges[column]
    may_clip = _may_clip(fixed_range, cell[0])
    clipped = _encode_weights(weights, cell[0], may_clip, rounding, (work, band), codes)
    rms = np.sqrt(measure(work[3, :columns], ONE)[0] / rows)
    return clipped, rms / full_scale, measure(work[2, :columns], ONE)[0] / rows / full_scale
