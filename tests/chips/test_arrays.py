import tracemalloc
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba.core.config import NUMBA_NUM_THREADS
from support import profile, raw_array, refused, run_python, uniform

import analogsim as asim

CONVERTERS = {"dac.bits": 10, "adc.bits": 10, "adc.full_scale": 12.0}


def relative_error(array, w, x):
    exact = np.asarray(x, float) @ np.asarray(w, float).T
    return np.linalg.norm(array(x) - exact) / np.linalg.norm(exact)


@given(*[st.integers(1, 90)] * 2, *[st.none() | st.integers(1, 40)] * 2, st.integers(0, 60))
def test_any_matrix_on_any_tiles(outputs, inputs, tile_inputs, tile_outputs, batch):
    chip = asim.connect(profile({"array.inputs": tile_inputs, "array.outputs": tile_outputs}))
    w, x = uniform(outputs, inputs), uniform(batch, inputs, seed=1)
    array = chip.program(w)
    np.testing.assert_allclose(array(x), x @ w.T, atol=2e-5)
    np.testing.assert_allclose(array.read(), w, atol=1e-6)
    assert array(np.ones(inputs)).shape == (outputs,)


@pytest.mark.parametrize("w_scale", [1e-12, 1, 1e9])
@pytest.mark.parametrize("x_scale", [1e-20, 1e-6, 255, 1e22])
@pytest.mark.parametrize("offset", [0, 1])
def test_unscaled_data_is_not_clipped(w_scale, x_scale, offset):
    w, x = (uniform(40, 500) + offset) * w_scale, (uniform(30, 500, seed=1) + offset) * x_scale
    array = asim.connect(profile(CONVERTERS)).program(w)
    assert relative_error(array, w, x) < 0.02
    assert array.clipped == (0, 0, 0)


@pytest.mark.parametrize("inputs", [200, 450, 512])
def test_equal_inputs_get_no_gain_error_from_attenuation(inputs):
    array = asim.connect(profile(CONVERTERS | {"dac.bits": 8})).program(np.ones((5, inputs)))
    np.testing.assert_allclose(array(np.ones(inputs)), inputs, rtol=0.005)


def test_an_interrupted_write_is_never_computed_on(monkeypatch):
    array = asim.connect("ideal").program([[1, 2]])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("analogsim.kernels.cells.expose", Mock(side_effect=KeyboardInterrupt))
        array.write([[-10, -20]])
    with refused("did not finish; write it again"):
        array([1, 1])
    array.write([[-10, -20]])
    assert array([1, 1]).tolist() == [-30]


def test_a_vector_that_matches_a_row_is_run_again_smaller():
    w = uniform(40, 500)
    array = asim.connect(profile(CONVERTERS)).program(w)
    assert relative_error(array, w, w) < 0.05
    assert array.clipped == (0, 0, 0)


def test_clipping_that_ranging_cannot_avoid_is_counted_and_shown():
    array = asim.connect(profile(CONVERTERS | {"dac.bits": 2})).program(np.ones((3, 100)))
    with pytest.warns(UserWarning, match="outputs clip"):
        array(np.ones(100))
    assert array.clipped.outputs == 3


def test_fixed_ranges_clip_and_count():
    array = raw_array({"adc.full_scale": 1.5}, [[3, 1], [0.5, -0.5]])
    assert array([[2, 1], [1, -4]]).tolist() == [[1.5, 0], [0, 1]]
    assert array.clipped == (1, 2, 1)


@pytest.mark.parametrize("coding", ["unsigned", "twos-complement"])
@pytest.mark.parametrize("part", ["weights", "dac", "adc"])
def test_signed_data_works_on_any_coding(part, coding):
    keys = CONVERTERS | {"weights.bits": 10, f"{part}.coding": coding}
    w, x = uniform(30, 200), uniform(20, 200, seed=1)
    array = asim.connect(profile(keys)).program(w)
    assert relative_error(array, w, x) < 0.02
    assert array.clipped == (0, 0, 0)
    array.set_removed(w > 0)
    np.testing.assert_allclose(array.read(), np.minimum(w, 0), atol=2e-3)


@pytest.mark.parametrize("name", ["ideal", "fixed8", "generic"])
def test_degenerate_values_give_finite_results(name):
    chip, w = asim.connect(name), uniform(5, 7)
    w[2] = 0
    assert not chip.program(w)(np.zeros(7)).any()
    assert np.abs(chip.program(w)(np.ones(7))[2]) < 0.5
    assert np.abs(chip.program(0 * w)(np.ones(7))).max() < 0.5
    assert chip.program(w)(np.empty((0, 7))).shape == (0, 5)


def test_inputs_may_be_strided_read_only_or_lists_and_are_left_alone():
    w, x = uniform(5, 6), uniform(8, 12, seed=1)[::2, ::-2]
    w.flags.writeable, original = False, x.copy()
    array = asim.connect("ideal").program(w)
    assert np.array_equal(array(x), array(x.tolist()))
    assert np.array_equal(x, original)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ones(4), r"x has shape \(4,\); this array takes \(3,\) or \(batch, 3\)"),
        (np.ones((2, 2, 3)), r"x has shape \(2, 2, 3\)"),
        ([[1, 2, 3], [1, np.nan, 3]], r"x\[1, 1\] is nan"),
        ([1, 2, 1e39], r"x\[2\] is 1e\+39"),
        (["a", "b", "c"], "use real numbers"),
        ([1j, 0, 0], "use real numbers"),
        ([[1, 2, 3], [1]], "not a rectangular array"),
    ],
)
@pytest.mark.parametrize("name", ["generic", "fixed8"])
def test_bad_inputs_are_named(name, x, message):
    with refused(message):
        asim.connect(name).program(np.ones((2, 3)))(x)


def test_bad_weights_are_named_and_change_nothing():
    chip = asim.connect("ideal")
    with refused(r"w has shape \(3,\); use a matrix of \(outputs, inputs\)"):
        chip.program(np.ones(3))
    with refused("at most 1,073,741,824 weights"):
        chip.program(np.broadcast_to(1.0, (10**5, 10**5)))
    with refused("weight_range is 0"):
        chip.program([[1]], weight_range=0)
    with refused(r"w\[0, 1\] is inf"):
        chip.program([[1, np.inf]])
    array = chip.program([[1, 2]])
    with refused(r"w\[0, 0\] is nan"):
        array.write([[np.nan, 1]])
    with refused(r"w has shape \(2, 1\); this array is \(1, 2\)"):
        array.write([[1], [2]])
    assert (array.tiles, array([1, 1]).tolist()) == ([0], [3])


def test_a_released_array_and_a_closed_chip_say_so():
    with asim.connect("ideal") as chip:
        released, kept = chip.program([[1]]), chip.program([[1]])
        released.release()
        with refused("was released"):
            released([1])
    for use in kept.read, lambda: chip.program([[1]]):
        with refused("is closed"):
            use()


@pytest.mark.parametrize("shape", [(3072, 768), (512, 4608)])
def test_ageing_cells_take_little_more_than_codes_weights_and_variances(shape):
    chip, w = asim.connect("pcm"), uniform(*shape).astype(np.float32)

    def use(matrix):
        array = chip.program(matrix)
        array(matrix[:8]), chip.wait(86400), array(matrix[:8]), array.write(matrix)
        return array(matrix[:8])

    use(w[:9, :9].copy())  # loads the kernels
    tracemalloc.start()
    use(w)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * w.nbytes + 2**22 + 2**20 * NUMBA_NUM_THREADS


@given(*[st.integers(1, 70)] * 2, st.sampled_from([None, 0.5]))
def test_a_matrix_is_the_same_in_any_order_of_memory(outputs, inputs, weight_range):
    w = uniform(outputs, inputs).astype(np.float32)
    chip = profile({"weights.bits": 5, "weights.rounding": "stochastic"})
    first, *others = (
        asim.connect(chip).program(given, weight_range=weight_range)
        for given in (np.asfortranarray(w), w, np.repeat(w, 2, 1)[:, ::2], w.astype(float))
    )
    for array in others:
        assert np.array_equal(array.read(), first.read())
        assert array.clipped == first.clipped
    np.testing.assert_allclose(first.transposed(np.eye(outputs)), first.read(), rtol=1e-6)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("name", ["generic", "pcm"])
def test_cells_keep_nothing_of_the_callers_matrix_or_of_a_refused_one(name, order):
    w = np.array(uniform(20, 40), np.float32, order=order)
    expected, array = asim.connect(name).program(w).read(), asim.connect(name).program(w)
    w *= 2
    w[19, 39] = np.nan
    with refused(r"w\[19, 39\] is nan"):
        array.write(w)
    array.set_removed(None)  # works the cells out again
    assert np.array_equal(array.read(), expected)


@pytest.mark.parametrize("mapping", [None, "pair", "offset"])
def test_ageing_cells_are_the_same_in_bands_of_any_height(mapping, monkeypatch):
    keys = {"cells.mapping": mapping, "array.inputs": 16, "array.outputs": 8, "pulse.step": 0.01}

    def aged():
        chip = asim.connect(profile(keys | {"ageing.leak_s": 1e4}, "pcm"))
        array = chip.program(uniform(19, 37))
        chip.wait(100), array.pulse(uniform(19, 37, seed=1) > 0.9), chip.wait(10)
        return array.read()

    whole = aged()
    monkeypatch.setattr("analogsim.chips.simulator.cells._CELLS_A_BAND", 60)
    assert np.array_equal(aged(), whole)


def test_memory_for_a_large_matrix_and_for_many_batches():
    pytest.importorskip("resource", reason="measures memory as Unix does")
    code = """
import resource, sys, numpy as np, analogsim as asim
peak = lambda: resource.getrusage(0).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
curve = {"noise.read": {"polynomial": [0.01, 0.02]}}
chip, rng = asim.connect(asim.load_profile("generic", curve)), np.random.default_rng(0)
x = rng.standard_normal((256, 256), np.float32)
small = chip.program(x)
for _ in range(20):
    small(x), chip.program(x)
before = peak()
for _ in range(1000):
    small(x), chip.program(x)
print(peak() - before)
w = rng.standard_normal((4096, 4096), np.float32)
before = peak()
array = chip.program(w)
array(w[:64]), array.write(w), array.read()
print((peak() - before) / w.nbytes)
"""
    growth_bytes, times_the_matrix = map(float, run_python(code).split())
    assert growth_bytes < 4e6
    assert times_the_matrix < 8
