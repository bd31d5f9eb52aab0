import numpy as np
import pytest
import twins
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from analogsim.kernels.learning import perturb
from analogsim.kernels.orders import permutation
from analogsim.kernels.streams import Source, draw


@pytest.mark.parametrize(
    ("words", "expected"),
    [  # the known answers for philox4x32 with 7 rounds, published with Random123
        ("0 0 0 0 0 0", "5f6fb709 0d893f64 4f121f81 4f730a48"),
        ("ffffffff " * 6, "5207ddc2 45165e59 4d8ee751 8c52f662"),
        (
            "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0",
            "4dfccaba 190a87f0 c47362ba b6b5242a",
        ),
    ],
)
def test_the_twin_is_the_published_generator(words, expected):
    words = [int(word, 16) for word in words.split()]
    assert twins.philox(words[:4], words[4:]) == tuple(int(word, 16) for word in expected.split())


@given(
    seed=st.integers(0, 2**63 - 1),
    source=st.sampled_from(Source),
    tile=st.integers(0, 2**24 - 1),
    start=st.integers(0, 2**62) | st.just(2**34 - 5),
    count=st.integers(1, 70),
)
def test_draws_equal_the_twins(seed, source, tile, start, count):
    places = [(lane, start + index) for lane in range(2) for index in range(count)]
    uniforms = draw((2, count), seed, source, tile, normal=False, start=start).ravel()
    assert uniforms.tolist() == [twins.uniform(seed, source, tile, *place) for place in places]
    normals = draw((2, count), seed, source, tile, normal=True, start=start).ravel()
    expected = [twins.normal(seed, source, tile, *place) for place in places]
    np.testing.assert_allclose(normals, expected, atol=5e-5)  # the cosine's 7e-6, at 6.6 sigma


@given(start=st.integers(0, 3000), count=st.integers(1, 2000), normal=st.booleans())
def test_a_draw_does_not_depend_on_where_the_reading_starts(start, count, normal):
    whole = draw((1, 5000), 1, Source.READ, 0, normal=normal)[:, start : start + count]
    assert np.array_equal(draw((1, count), 1, Source.READ, 0, normal=normal, start=start), whole)


def test_neighbouring_streams_are_uncorrelated():
    streams = [(0, Source.READ, 0), (1, Source.READ, 0), (2**32, Source.READ, 0)]
    streams += [(0, Source.OUTPUT, 0), (0, Source.READ, 1)]
    rows = np.vstack([draw((2, 200_000), *stream, normal=True) for stream in streams])
    rows = np.vstack([rows[:, 1:], rows[0, :-1], rows[0, :-1] ** 2])
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 5 / np.sqrt(200_000)


@pytest.mark.parametrize(("normal", "law"), [(True, stats.norm), (False, stats.uniform(-1, 2))])
def test_draws_follow_their_distribution(normal, law):
    values = draw((1, 1_000_000), 0, Source.READ, 0, normal=normal)[0]
    assert stats.kstest(values, law.cdf).pvalue > 1e-3


@given(st.integers(0, 50), st.integers(0, 2**63 - 1), st.integers(0, 2**63 - 1))
def test_permutations_follow_numpys_philox(count, seed, index):
    key, counter = np.array([seed, Source.SPLIT], np.uint64), np.array([0, index, 0, 0], np.uint64)
    words = np.random.Philox(key=key, counter=counter).random_raw(count)
    assert permutation(count, seed, Source.SPLIT, index).tolist() == np.argsort(words).tolist()


def test_permutations_are_whole_and_differ():
    first, second = (permutation(1000, 0, Source.SHUFFLE, index) for index in (0, 1))
    assert sorted(first) == list(range(1000))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.15


@pytest.mark.parametrize("multiplicative", [False, True])
def test_perturbed_weights_are_the_same_whether_or_not_the_noise_is_kept(multiplicative):
    weights, how = np.linspace(-1, 1, 2077, dtype=np.float32), (True, multiplicative, False)
    noise, kept, unkept = np.empty((3, weights.size), np.float32)
    for own, noisy in (noise, kept), (noise[:0], unkept):
        perturb(weights, (0, 1, 2, 3), np.float32(0.1), how, own, noisy)
    assert np.array_equal(kept, weights * noise if multiplicative else weights + noise)
    assert np.array_equal(unkept, kept)
