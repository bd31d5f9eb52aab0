"""The pulses that the pulsed rules give. Counts are of (rows, rounds, columns).

A sample's update is a train of slots. In each, every row and every column fires by chance, and a
cell gets a pulse where both do (Gokmen and Vlasov, 2016). Slots are kept as bits, 32 to a word, so
that one AND and one count of bits settle 32 of them for a cell.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from analogsim.kernels.jit import Scalar, Values, kernel, loop
from analogsim.kernels.maths import ONE, TWO, ZERO, clamp
from analogsim.kernels.rows import measure
from analogsim.kernels.streams import Source, fill_uniform

MAX_TRAIN_LENGTH = 1024

_MOST_COUNT = np.float32(2**15 - 1)
_MOST_SLOTS = 4096  # in one pair of rounds
_FIRED, _NEGATIVE = range(2)


def _emit_ones(_typing: Any, word: Any) -> Any:
    return types.uint32(types.uint32), lambda _c, builder, _s, values: builder.ctpop(values[0])


_ones = intrinsic(_emit_ones)


@kernel
def mean_peak(x: Values, d: Values) -> float:
    """Over the samples, of the largest product of an input and a delta."""
    total = 0.0
    for sample in range(len(x)):
        total += measure(x[sample], ONE)[0] * measure(d[sample], ONE)[0]
    return total / len(x)


@kernel
def coincidences(
    x: Values,
    d: Values,
    first: int,
    limits: tuple[float, int, float],
    draws_at: tuple[int, int, int, int],
    up_round: int,
    rows: Values,
    counts: Values,
) -> tuple[int, int, int]:
    """A round of up pulses and one of down, whose mean sum is -gain * x.T @ d.

    `limits` is (gain, the longest train, the most pulses that a cell should expect). Samples are
    taken from `first` on until the last is reached. `draws_at` is (seed, tile, lane, position).
    Returns the next sample, how many `rows` were listed, and how many trains were too short.
    """
    inputs, outputs = x.shape[1], d.shape[1]
    plan, loads = np.empty((len(x), 3), np.float32), np.zeros(outputs, np.float32)
    stop, slots, too_short = _plan(x, d, first, limits, plan, loads)
    words = (slots + 31) // 32
    x_bits = np.zeros((words, 2, inputs), np.uint32)
    d_bits = np.zeros((words, 2, outputs), np.uint32)
    draws, slot = np.empty(inputs + outputs, np.float32), 0
    seed, tile, lane, position = draws_at
    stream = seed, np.int64(Source.PULSE_TRAINS.value), tile, lane
    for sample in range(first, stop):
        for turn in range(int(plan[sample, 0])):
            fill_uniform(draws, stream, position + (sample * limits[1] + turn) * draws.size)
            bit = np.uint32(1 << (slot & 31))
            _fire(x[sample], plan[sample, 1], draws, bit, x_bits[slot >> 5])
            _fire(d[sample], plan[sample, 2], draws[inputs:], bit, d_bits[slot >> 5])
            slot += 1
    sums, listed = np.empty((2, outputs), np.uint32), 0
    for row in range(inputs):
        if _count_row(x_bits, row, d_bits, sums[0], sums[1]):
            _split(sums[0], sums[1], counts[listed, up_round], counts[listed, 1 - up_round])
            rows[listed] = row
            listed += 1
    return stop, listed, too_short


@loop
def _plan(
    x: Values, d: Values, first: Scalar, limits: Scalar, plan: Values, loads: Values
) -> tuple[int, int, int]:
    """Each train's length, and what turns its inputs and deltas into chances of firing.

    A train is as short as it can be, and its largest input and delta are equally likely to fire.
    """
    gain, longest, most_load = limits
    slots = too_short = 0
    for sample in range(first, len(x)):
        deltas = d[sample]
        x_peak, d_peak = measure(x[sample], ONE)[0], measure(deltas, ONE)[0]
        wanted = min(gain * x_peak * d_peak, 1e9)
        if not wanted > 1e-12:
            plan[sample, 0] = 0
            continue
        length = min(math.ceil(wanted), longest)
        per_delta, overloaded = np.float32(min(wanted, longest) / d_peak), np.int32(0)
        for column in range(loads.size):
            loads[column] += abs(deltas[column]) * per_delta
            overloaded = np.int32(overloaded | np.int32(loads[column] > np.float32(most_load)))
        if slots and (overloaded or slots + length > _MOST_SLOTS):
            return sample, slots, too_short
        chance = math.sqrt(wanted / length)
        plan[sample, 0], plan[sample, 1], plan[sample, 2] = length, chance / x_peak, chance / d_peak
        slots, too_short = slots + length, too_short + (wanted > longest)
    return len(x), slots, too_short


@loop
def _fire(values: Values, scale: Scalar, draws: Values, bit: Scalar, bits: Values) -> None:
    fired, negative, none = bits[_FIRED], bits[_NEGATIVE], np.uint32(0)
    for line in range(values.size):
        fired[line] |= bit if draws[line] + ONE < abs(values[line]) * (TWO * scale) else none
        negative[line] |= bit if values[line] < ZERO else none


@loop
def _count_row(x_bits: Values, row: Scalar, d_bits: Values, totals: Values, ups: Values) -> bool:
    """Returns whether the row fired at all. A pulse is up where the two signs differ."""
    any_fired = False
    for word in range(len(x_bits)):
        fired, negative = x_bits[word, _FIRED, row], x_bits[word, _NEGATIVE, row]
        if not fired:
            continue
        if not any_fired:
            for column in range(totals.size):
                totals[column] = ups[column] = 0
        any_fired = True
        columns_fired, columns_negative = d_bits[word, _FIRED], d_bits[word, _NEGATIVE]
        for column in range(totals.size):
            both = np.uint32(fired & columns_fired[column])
            totals[column] += _ones(both)
            ups[column] += _ones(np.uint32(both & (negative ^ columns_negative[column])))
    return any_fired


@loop
def _split(totals: Values, ups: Values, up_counts: Values, down_counts: Values) -> None:
    for column in range(totals.size):
        up_counts[column], down_counts[column] = ups[column], ups[column] - totals[column]


@kernel
def whole_steps(sums: Values, step: np.float32, rows: Values, counts: Values) -> int:
    """Take each sum's whole steps out of it, as one round. Returns how many `rows` were listed."""
    listed = 0
    for row in range(len(sums)):
        own, taken, found = sums[row], counts[listed, 0], np.int32(0)
        for column in range(own.size):
            count = np.int32(clamp(own[column] / step, -_MOST_COUNT, _MOST_COUNT))
            own[column] -= np.float32(count) * step
            taken[column], found = count, np.int32(found | count)
        rows[listed] = row
        listed += int(found != 0)
    return listed


@kernel
def filter_rows(
    readings: Values, gain: np.float32, rows: Values, sums: Values, counts: Values
) -> None:
    """Add readings to these rows' sums. One that reaches 1 or -1 gives a pulse, and is cleared."""
    for index in range(rows.size):
        own, reading, given = sums[rows[index]], readings[index], counts[index, 0]
        for column in range(own.size):
            total = own[column] + gain * reading[column]
            given[column] = np.int32(total >= ONE) - np.int32(total <= -ONE)
            own[column] = total if abs(total) < ONE else ZERO
