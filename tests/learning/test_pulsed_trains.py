"""The kernels that turn gradients into pulses, against plain twins."""

import numpy as np
import pytest
from support import RAW, profile, uniform

import analogsim as asim
from analogsim.kernels import trains
from analogsim.kernels.streams import Source, draw
from analogsim.learning.rules.pulsed import Moment
from analogsim.learning.rules.pulsed_sgd import Trains


def rounds(x, d, gain, length=31, lane=0):
    """The up and down counts of every cell, and how many trains were too short."""
    rows, counts = np.empty(x.shape[1], np.int64), np.empty((x.shape[1], 2, d.shape[1]), np.int16)
    limits, at = (gain, length, 1e9), (5, 1, lane, 7)
    done, listed, too_short = trains.coincidences(x, d, 0, limits, at, 0, rows, counts)
    assert done == len(x)
    whole = np.zeros_like(counts)
    whole[rows[:listed]] = counts[:listed]
    return whole[:, 0], whole[:, 1], too_short


def twin(x, d, gain, length):
    lines = x.shape[1] + d.shape[1]
    draws = draw((1, len(x) * length * lines), 5, Source.PULSE_TRAINS, 1, normal=False, start=7)
    up, down = np.zeros((2, x.shape[1], d.shape[1]), int)
    for inputs, deltas, chances in zip(
        x, d, (draws.reshape(-1, length, lines) + 1) / 2, strict=True
    ):
        wanted = gain * np.abs(inputs).max() * np.abs(deltas).max()
        slots = min(int(np.ceil(wanted)), length)
        for slot in chances[:slots]:
            rows, columns = (
                np.sign(v) * (u < np.abs(v) / np.abs(v).max() * np.sqrt(wanted / slots))
                for v, u in zip((inputs, deltas), np.split(slot, [len(inputs)]), strict=True)
            )
            up += np.outer(rows, columns) < 0
            down -= np.outer(rows, columns) > 0
    return up, down


@pytest.mark.parametrize(("gain", "length"), [(0.3, 31), (12.0, 31), (50.0, 7)])
def test_coincidences_equal_those_of_trains_played_slot_by_slot(gain, length):
    x, d = uniform(20, 37), uniform(20, 11, seed=1)
    x[3] = x[:, 5] = d[7] = 0
    up, down, too_short = rounds(x, d, gain, length)
    np.testing.assert_array_equal((up, down), twin(x, d, gain, length))
    assert up.any() and down.any() and too_short == (18 if length == 7 else 0)


def test_the_mean_update_is_the_gradient_and_both_signs_are_kept():
    x, d = uniform(16, 9), uniform(16, 5, seed=1)
    ups, downs = np.array([rounds(x, d, 3.0, lane=lane)[:2] for lane in range(2000)]).swapaxes(0, 1)
    products = -3 * x[:, :, None] * d[:, None]
    for counts, expected in (ups, products.clip(0).sum(0)), (downs, products.clip(None, 0).sum(0)):
        assert (np.abs(counts.mean(0) - expected) < 5 * counts.std(0) / np.sqrt(2000)).all()


def test_updates_that_cancel_pull_soft_bounds_in_as_if_given_in_order():
    chip = asim.connect(profile({"pulse.step": 0.002, "pulse.response": "soft-bounds"}))
    array = chip.program([[0.8]], **RAW)
    x, d = np.ones((100, 1), np.float32), np.float32([[1], [-1]] * 50)
    for step in range(2):
        Trains((1, 1), 31, 0.002, 0, 0).give(array, (x, d), 3.0, Moment(100, 0, 0, step))
    assert chip.counts.pulses == 600
    assert array.read()[0, 0] == pytest.approx(0.8 * 0.998**600, abs=0.04)


def test_whole_steps_leave_the_remainder():
    sums, step = uniform(6, 9), np.float32(0.3)
    sums[2] *= 0.2
    expected = np.trunc(sums / step)
    left, rows, counts = sums.copy(), np.empty(6, np.int64), np.empty((6, 1, 9), np.int16)
    assert trains.whole_steps(left, step, rows, counts) == 5
    np.testing.assert_array_equal(rows[:5], [0, 1, 3, 4, 5])
    np.testing.assert_array_equal(counts[:5, 0], expected[rows[:5]])
    np.testing.assert_allclose(left, sums - expected * step, atol=1e-7)


def test_the_filter_gives_one_pulse_at_its_threshold_and_starts_again():
    sums, counts = np.float32([[9] * 4, [0.5, 0.5, -0.5, 0]]), np.empty((1, 1, 4), np.int16)
    trains.filter_rows(
        np.float32([[0.1, 4, -0.25, -0.2]]), np.float32(2), np.array([1]), sums, counts
    )
    np.testing.assert_array_equal(counts, [[[0, 1, -1, 0]]])
    np.testing.assert_allclose(sums, [[9] * 4, [0.7, 0, 0, -0.4]])
