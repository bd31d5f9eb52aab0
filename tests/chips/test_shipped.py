"""The shipped profiles against their sources, and the page and plots made from them."""

import runpy
import subprocess
import sys

import numpy as np
import pytest
from numpy.polynomial.polynomial import polyval
from support import RAW, ROOT, assert_spread, attempt, profile, refused, uniform

import analogsim as asim
from analogsim.studies.portrait import plot_profile
from device_profiles import shipped_names

HOUR, DAY, YEAR = 3600, 86400, 365 * 86400
CELLS = 50_000
ANY_SIZE = {"array.tiles": None, "array.writes_wear": None}
LONE_CELLS = {"cells.mapping": None, "cells.on_off_ratio": None}

# Measured by running aihwkit 1.2.0's PCMLikeNoiseModel on 200,000 single devices. Each row is a
# target, as a share of 25 µS, and then the mean and spread in µS at each of these ages.
PCM_AGES_S, PCM_DEVICES = (0, 25, HOUR, DAY, YEAR), 200_000
PCM_REFERENCE = np.array([
    (0.1, 2.5011, 0.4496, 2.3820, 0.5867, 1.8414, 0.5287, 1.5377, 0.5130, 1.1153, 0.4971),
    (0.2, 5.0002, 0.6089, 4.8041, 0.7804, 3.8805, 0.7245, 3.3332, 0.7124, 2.5252, 0.7067),
    (0.3, 7.5000, 0.7489, 7.2082, 0.9327, 5.8205, 0.8359, 4.9907, 0.7978, 3.7601, 0.7448),
    (0.4, 10.0021, 0.8607, 9.6164, 1.0565, 7.7576, 0.9474, 6.6509, 0.9070, 5.0019, 0.8494),
    (0.5, 12.5009, 0.9523, 12.0133, 1.1606, 9.6980, 1.0574, 8.3106, 1.0264, 6.2512, 0.9922),
    (0.6, 14.9970, 1.0196, 14.4122, 1.2419, 11.6332, 1.1500, 9.9696, 1.1383, 7.4992, 1.1313),
    (0.7, 17.5048, 1.0625, 16.8248, 1.3034, 13.5826, 1.2299, 11.6424, 1.2414, 8.7554, 1.2648),
    (0.8, 19.9979, 1.0863, 19.2196, 1.3419, 15.5138, 1.2998, 13.3036, 1.3407, 10.0024, 1.3936),
    (0.9, 22.4980, 1.0831, 21.6200, 1.3648, 17.4502, 1.3601, 14.9585, 1.4274, 11.2508, 1.5205),
    (1.0, 25.0026, 1.0551, 24.0269, 1.3665, 19.3941, 1.4106, 16.6268, 1.5182, 12.5078, 1.6515),
])  # fmt: skip

# CrossSim's SONOS model, for days 1 to 5: A and B, then the drift's polynomial. Currents are in nA.
SONOS_DAYS = np.fromstring("""
25.59102 186.85544
  1.72684e-01 5.72552e-02 -6.85715e-04 3.50271e-06 -9.37682e-09 1.40575e-11
  -1.19803e-14 5.41293e-18 -8.85448e-22 -1.66869e-25 5.95180e-29
28.72753 193.56834
  2.50712e-01 6.62195e-02 -6.83218e-04 2.99442e-06 -6.78255e-09 7.70482e-12
  -3.04983e-15 -2.15919e-18 2.94617e-21 -1.23359e-24 1.85329e-28
31.04318 198.90332
  -1.75300e-02 9.76883e-02 -9.63791e-04 4.55551e-06 -1.22391e-08 1.93786e-11
  -1.85899e-14 1.07659e-17 -3.58211e-21 5.96785e-25 -3.30410e-29
33.76214 204.77023
  4.03338e-02 1.03111e-01 -1.04740e-03 4.83961e-06 -1.28132e-08 1.99484e-11
  -1.85139e-14 1.00008e-17 -2.84944e-21 3.01008e-25 1.18747e-29
34.57909 207.34309
  3.19927e-01 1.06596e-01 -1.04054e-03 4.50290e-06 -1.10352e-08 1.56477e-11
  -1.27592e-14 5.45513e-18 -7.26841e-22 -2.43893e-25 7.14608e-29
""", sep=" ").reshape(5, 13)  # fmt: skip


def reads(name, weights, ages_s, changes=None):
    """For each age, a row of independent cells for each weight."""
    chip = asim.connect(profile(ANY_SIZE | (changes or {}), name), seed=1)
    array = chip.program(np.repeat(np.array(weights)[:, None], CELLS, 1), **RAW)
    for seconds in np.diff(ages_s, prepend=0):
        chip.wait(seconds)
        yield array.read().astype(np.float64)


def assert_moments(values, mean, sigma, count):
    """Within 4.5 standard errors of the moments of another sample of `count`, Gaussian or not."""
    share = np.sqrt(1 / values.size + 1 / count)
    assert abs(values.mean() - mean) <= 4.5 * sigma * share + 1e-7
    fourth = np.square(values - values.mean()).std() / (2 * sigma + 1e-12)
    assert abs(values.std() - sigma) <= 4.5 * fourth * share + 1e-7


# The published equations. Each takes targets, an age and a source of normals, on a scale where 1 is
# the largest conductance.


def phase_change(written, exponent, flicker, age_s, start_s, read_s, z):
    t = age_s + start_s
    noise = flicker * np.sqrt(np.log((t + read_s) / (2 * read_s)))
    aged = written * (t / start_s) ** -np.abs(exponent) * (1 + noise * z())
    return np.maximum(aged, 0) if age_s else written


def ln(x):
    return np.log(np.maximum(x, 1e-7))


def pcm(x, age_s, z):
    g = np.maximum(x + polyval(x, [0.26348, 1.9650, -1.1731]) / 25 * z(), 0)
    nu = np.clip(-0.0155 * ln(x) + 0.0244, 0.049, 0.1)
    nu = nu + np.clip(-0.0125 * ln(x) - 0.0059, 0.008, 0.045) * z()
    q = np.minimum(0.0088 / np.maximum(g**0.65, 1e-3), 0.2)
    return phase_change(g, nu, q, age_s, 20, 250e-9, z)


def hermes(x, age_s, z):
    def branches(at, low, high):
        edge, slope, offset, *bounds = low
        return np.where(at < edge, np.clip(slope * ln(at) + offset, *bounds), polyval(at, high))

    sigma = polyval(x, [0.16603222, 4.71806468, -8.48101252, 4.68961419])
    g = np.maximum(x + sigma / 20.7 * z(), 0)
    mean = branches(x, (0.0945, -0.0387, -0.0182, 0.072, 0.13), [0.0736, -0.0126, -0.0436])
    spread = branches(x, (0.3055, -0.0117, -0.0057, 0.0091, 0.04), [0.0073, 0.0093, -0.0118])
    q = branches(g, (0.16, -0.0117, -0.0069, 0.015, 0.04), [0.0123, 0.0211, -0.0280, 0.0069])
    return phase_change(g, mean + spread * z(), q, age_s, 300, 512e-9, z)


def reram_wan(x, age_s, z):
    coefficients = {
        DAY: [0.701, 22.086, -50.773, 47.095, -16.458],
        2 * DAY: [0.782, 20.274, -43.507, 37.062, -11.934],
    }.get(age_s, [0.348, 16.030, -43.853, 45.393, -16.815])
    return np.maximum(x + polyval(x, coefficients) / 40 * z(), 0)


def reram_cmo(x, age_s, z):
    """Without aihwkit's last clip to 9 and 88.2 µS, which the profile says that it leaves out."""
    g = 88.2 * x + (0.01129027418 * 88.2 * x + 0.0112185391) * z()
    if age_s:
        g += -0.08900206 * np.log(age_s) + (0.04201137 * np.log(age_s) + 0.41183342) * z()
        g += 0.0277316483 * np.log10(g) * np.sqrt(np.log((age_s + 1e-6) / 2e-6)) * z()
    return g / 88.2


def sonos(x, age_s, z):
    a, b, *drift = SONOS_DAYS[age_s // DAY - 1] if age_s else (19.88665, 176.3115, 0)
    current = 1600 * x + polyval(1600 * x, drift)
    return np.maximum(current + max(a * (1 - np.exp(-current / b)), 0) * z(), 0) / 1600


def twin(cell, age_s):
    rng = np.random.default_rng(age_s)
    return lambda x: cell(x, age_s, lambda: rng.standard_normal(CELLS))


def test_single_pcm_cells_match_aihwkits_own():
    targets, moments = PCM_REFERENCE[:, 0], PCM_REFERENCE[:, 1:].reshape(10, 5, 2)
    for age, rows in enumerate(reads("pcm", targets, PCM_AGES_S, LONE_CELLS)):
        for cells, (mean, sigma) in zip(rows, moments[:, age], strict=True):
            assert_moments(25 * cells, mean, sigma, PCM_DEVICES)


def test_a_pcm_pair_is_aihwkits_cell_less_an_idle_one():
    targets, moments = PCM_REFERENCE[:, 0], PCM_REFERENCE[:, 1:].reshape(10, 5, 2)
    for age, rows in enumerate(reads("pcm", -targets, PCM_AGES_S)):
        idle = 25 * twin(pcm, PCM_AGES_S[age])(0.0)
        for pairs, (mean, sigma) in zip(rows, moments[:, age], strict=True):
            assert_moments(
                -25 * pairs, mean - idle.mean(), np.hypot(sigma, idle.std()), PCM_DEVICES
            )


@pytest.mark.parametrize(
    ("name", "cell", "ages_s"),
    [
        ("pcm", pcm, (0, 25, DAY, YEAR)),
        ("hermes", hermes, (0, 60, DAY, YEAR)),
        ("reram-wan", reram_wan, (0, 1, DAY, 2 * DAY)),
        ("sonos", sonos, range(0, 6 * DAY, DAY)),
    ],
)
def test_pairs_follow_their_published_equations(name, cell, ages_s):
    weights = -0.7, 0.0, 0.02, 0.07, 0.2, 0.45, 1.0
    for age_s, rows in zip(ages_s, reads(name, weights, ages_s), strict=True):
        aged = twin(cell, age_s)
        for weight, pairs in zip(weights, rows, strict=True):
            expected = aged(max(weight, 0.0)) - aged(max(-weight, 0.0))
            assert_moments(pairs, expected.mean(), expected.std(), CELLS)


def test_cmo_cells_follow_their_published_equations_alone_and_against_a_reference():
    ages_s, weights = (0, 1, 100, DAY, YEAR), np.array([-0.9, -0.3, 0.0, 0.6, 1.0])
    middle, span = (88.2 + 9) / 2 / 88.2, (88.2 - 9) / 2 / 88.2
    targets = middle + span * weights
    both = reads("reram-cmo", targets, ages_s, LONE_CELLS), reads("reram-cmo", weights, ages_s)
    for age_s, *rows in zip(ages_s, *both, strict=True):
        aged = twin(reram_cmo, age_s)
        for target, cells, offset in zip(targets, *rows, strict=True):
            alone, against = aged(target), (aged(target) - aged(middle)) / span
            assert_moments(cells, alone.mean(), alone.std(), CELLS)
            assert_moments(offset, against.mean(), against.std(), CELLS)


def test_ember_cells_have_the_measured_mean_and_spread():
    """Of 1,080 cells in Anjiang-Wei/PBA, in levels, with targets spread evenly from 2 to 61."""
    ages_s = 0, 0.1, 1, 10, 100, 1e3, 1e4, 1e5
    means = 0.48, 0.43, 0.22, 0.07, -0.32, -0.46, -0.83, -1.15
    spreads = 1.19, 1.39, 1.71, 2.06, 2.45, 2.51, 2.87, 3.13
    targets = np.tile(np.arange(2, 62), (500, 1))
    chip = asim.connect(profile(LONE_CELLS, "reram-ember"))
    array = chip.program(targets / 61, **RAW)
    for seconds, mean, spread in zip(np.diff(ages_s, prepend=0), means, spreads, strict=True):
        chip.wait(seconds)
        errors = 61 * array.read() - targets
        assert errors.mean() == pytest.approx(mean, abs=0.2)
        assert errors.std() == pytest.approx(spread, rel=0.1)


@pytest.mark.parametrize("weight", [0.05, 0.3, -1.0])
def test_sonos_has_its_published_read_noise(weight):
    quiet = dict.fromkeys(["adc.bits", "noise.output", "noise.write"])
    array = asim.connect(profile(quiet, "sonos")).program([[weight]], **RAW)
    sigma = 12.58037 * (1 - np.exp(-1600 * abs(weight) / 215.36557)) / 1600
    assert_spread(array(np.ones((CELLS, 1))), weight, sigma)


# From benchmarks/aihwkit_pcm.py: aihwkit 1.2.0's standard preset without IR drop, on these same
# matrices. Each mean has a standard error of 0.0003. With its cells kept as written, and without
# compensation, the physics is equal. As it comes, it rescales its cells before they drift; and it
# always compensates by another method.
@pytest.mark.parametrize(
    ("age_s", "compensate", "reference", "tolerance"),
    [
        pytest.param(0, False, 0.1316, 0.0015, id="cells kept, fresh"),
        pytest.param(YEAR, False, 0.5137, 0.0015, id="cells kept, a year"),
        pytest.param(0, True, 0.1337, 0.005, id="fresh"),
        pytest.param(HOUR, True, 0.1398, 0.005, id="an hour"),
        pytest.param(DAY, True, 0.1562, 0.005, id="a day"),
        pytest.param(YEAR, True, 0.1962, 0.005, id="a year"),
    ],
)
def test_a_pcm_products_error_matches_aihwkits(age_s, compensate, reference, tolerance):
    errors = []
    for seed in range(8):
        rng, chip = np.random.default_rng(seed), asim.connect("pcm", seed)
        w, x = rng.normal(0, 0.246, (512, 512)), rng.uniform(-1, 1, (200, 512))
        array, exact = chip.program(w, input_range=1), x @ w.T
        chip.wait(age_s, compensate=compensate)
        lengths = np.linalg.norm([array(x) - exact, exact], axis=2).mean(1)
        errors.append(lengths[0] / lengths[1])
    assert np.mean(errors) == pytest.approx(reference, abs=tolerance)


@pytest.mark.parametrize(
    ("name", "limit_s"),
    [
        ("pcm", 3.2e7),
        ("hermes", 3.2e7),
        ("reram-cmo", 3.2e7),
        ("reram-ember", 1e5),
        ("reram-wan", 2 * DAY),
        ("sonos", 5 * DAY),
    ],
)
def test_an_age_beyond_the_fit_is_refused_and_changes_nothing(name, limit_s):
    chip = asim.connect(name)
    array = chip.program(uniform(8, 8))
    chip.wait(limit_s)
    oldest = array.read()
    with refused(f"that the ageing of {name} is known for"):
        chip.wait(1)
    np.testing.assert_array_equal(array.read(), oldest)


@pytest.mark.parametrize(
    "name", ["pcm", "hermes", "reram-wan", "reram-cmo", "reram-ember", "sonos"]
)
def test_no_cell_is_aimed_beyond_the_conductances_of_the_fit(name):
    beyond, full = (asim.connect(name).program(np.full((4, 4), w), **RAW) for w in (3.0, 1.0))
    np.testing.assert_array_equal(beyond.read(), full.read())
    assert beyond.clipped.weights == 16


def brainscales2_codes(w, x, changes=None):
    chip = asim.connect(profile(changes, "brainscales2"))
    return np.round(0.002 * chip.program(w, weight_range=63, input_range=31)(x).astype(np.float64))


def test_brainscales2_follows_the_mocks_equation():
    rng = np.random.default_rng(0)
    w = np.clip(rng.integers(-63, 64, (256, 128)) + rng.integers(-50, 50, (256, 1)), -63, 63)
    x = rng.integers(0, 32, (100, 128))
    sums = x @ w.T
    expected = np.clip(sums // 500, -128, 127)
    assert (expected.min(), expected.max()) == (-128, 127)
    clear = (sums + 1) % 500 > 2  # float32 may put a sum on the edge of a code on either side
    quiet = brainscales2_codes(w, x, {"noise.output": None})
    np.testing.assert_array_equal(quiet[clear], expected[clear])
    # Flooring takes off half a code, and adds a twelfth to the variance of 2 squared.
    errors = (brainscales2_codes(w, x) - 0.002 * sums)[np.abs(expected) < 110]
    assert_spread(errors, -0.5, np.sqrt(4 + 1 / 12))


@pytest.mark.parametrize("name", shipped_names())
def test_a_profile_multiplies_as_it_comes(name):
    chip = asim.connect(name)
    w, x = uniform(40, 9), np.abs(uniform(200, 9, seed=1))
    sums = x @ w.T
    exact = {None: sums, "tanh": np.tanh(sums), "sigmoid": 1 / (1 + np.exp(-sums))}
    agreement = np.corrcoef(chip.program(w)(x).ravel(), exact[chip.spec.neuron].ravel())[0, 1]
    assert agreement > {"anna": 0.6, "brainscales2": 0.6}.get(name, 0.95)  # ADCs for longer sums


@pytest.mark.parametrize("name", ["hermes", "sonos", "anna", "brainscales2", "etann"])
def test_a_one_way_chip_has_no_transposed_product(name):
    with refused("has no transposed product"):
        asim.connect(name).program(uniform(4, 4)).transposed(np.ones(4))


def test_the_devices_page_is_up_to_date():
    generator = runpy.run_path(str(ROOT / "docs/devices/generate.py"))
    measured, advice = generator["read_measured"](), "run: make devices"
    digests = {name: row["digest"] for name, row in measured.items()}
    assert digests == {name: generator["digest"](name) for name in shipped_names()}, advice
    assert generator["page"](measured) == (ROOT / "docs/devices.md").read_text("utf-8"), advice


def test_a_plot_shows_what_the_profile_says():
    keys = {"noise.write": 0.03, "ageing.drift": 0.05, "ageing.longest_s": 100.0}
    spread, mean, transfer = plot_profile(profile(keys | {"adc.full_scale": 2.0})).axes
    assert [line.get_label() for line in spread.lines] == ["new", "1 ms", "1 s", "100 s"]
    np.testing.assert_allclose(spread.lines[0].get_ydata(), 3, rtol=0.04)
    weights, percent = mean.lines[-1].get_data()
    np.testing.assert_allclose(percent, 100 * weights * (101**-0.05 - 1), atol=0.15)
    assert np.abs(transfer.lines[0].get_ydata()).max() == pytest.approx(2)


@pytest.mark.parametrize(
    ("keys", "panels"),
    [
        ({}, 1),
        ({"neurons.curve": "sigmoid", "neurons.chained": True, "noise.write": 0.1}, 1),
        ({"array.inputs": 1, "array.outputs": 1, "array.tiles": 1, "pulse.step": 1.0}, 2),
        (
            {"weights.bits": 4, "weights.coding": "unsigned", "dac.bits": 1, "ageing.leak_s": 1e-6},
            3,
        ),
    ],
)
def test_a_plot_has_the_panels_that_apply(keys, panels):
    figure = plot_profile(profile(keys))
    assert len(figure.axes) == panels
    assert all(np.isfinite(line.get_xydata()).all() for axes in figure.axes for line in axes.lines)


def test_the_command_plots_a_users_own_file(tmp_path):
    (tmp_path / "mine.toml").write_text("format = 1\n[noise]\nwrite = 0.02\n")
    done = attempt("profiles", "show", "mine.toml", "--plot", "mine.png", cwd=tmp_path)
    assert "noise.write" in done.stdout, done.stderr
    assert (tmp_path / "mine.png").read_bytes().startswith(b"\x89PNG")
    with refused("the plot's suffix"):
        plot_profile("ideal", tmp_path / "mine.txt")


def test_the_ageing_example_runs(tmp_path):
    command = [sys.executable, ROOT / "examples/accuracy_against_age.py", "2"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.stdout.count(": new 9") == 8, done.stdout + done.stderr
    assert (tmp_path / "ageing.png").exists()
