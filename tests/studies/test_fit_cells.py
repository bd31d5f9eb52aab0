"""Fits to readings of cells: of simulated chips, of arrays made here, and of EMBER's."""

import runpy
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import RAW, ROOT, profile, raw_array, refused

import analogsim as asim
from analogsim.studies.twins.fitting import selection
from analogsim.studies.twins.fitting.bins import Places
from analogsim.studies.twins.fitting.cells import fit_cells
from analogsim.studies.twins.fitting.model import Domain, Model, Size
from analogsim.studies.twins.fitting.wild import screened
from analogsim.studies.twins.measurements import Readings
from analogsim.studies.twins.probing import drift
from analogsim.studies.twins.twin import Twin

BENCHMARK = runpy.run_path(str(ROOT / "benchmarks/fitting.py"))
simulated, readings_of = BENCHMARK["simulated"], BENCHMARK["readings_of"]
LONE_CELLS, PUBLISHED = BENCHMARK["LONE_CELLS"], BENCHMARK["PUBLISHED"]
EMBER = ROOT.parent / "shared/data/measurements/ember_retention_excerpt.csv"
LEVELS = np.array([0.2, 0.5, 1.0])


def measured(keys, ages_s=(0,), cells=600, repeats=0, levels=LEVELS, seed=0):
    targets = np.resize(levels, cells)
    return readings_of(simulated(profile(keys), targets, ages_s, seed, repeats), targets, ages_s)


def written(errors, levels=LEVELS):
    targets = np.resize(levels, len(errors))
    return readings_of((targets + errors)[None, None], targets, [0])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def twin(found):
    return Twin("twin", "a test", found)


def says(sentences, words):
    return any(words in each for each in sentences)


def assert_recovered(found, truth, others=()):
    """No other key is found, and each is within twice its interval's reach."""
    assert set(found.keys) == {*truth, *others}
    assert not found.problems
    for key, true in truth.items():
        value, low, high = found.keys[key][:3]
        assert 2 * low - value < true < 2 * high - value, key
        assert high - low < 1.5 * abs(true), key


def assert_alike(truth, fitted, ages_s, levels):
    """The RMS misses, over the levels and ages, of two simulated chips."""
    many = np.repeat(levels, 4000)
    real, got = (
        simulated(each, many, ages_s, 50).reshape(len(ages_s), len(levels), -1)
        for each in (truth, fitted)
    )
    assert np.mean(((got.mean(2) - real.mean(2)) / real.std(2)) ** 2) < 0.15**2
    assert np.mean((got.std(2) / real.std(2) - 1) ** 2) < 0.08**2


def test_a_mean_write_error_acts_on_a_signed_cells_size_and_on_each_cell_of_a_pair():
    weights, keys = [[-0.5, -0.01, 0, 0.01, 1]], {"cells.write_shift": {"polynomial": [0.03, -0.1]}}
    np.testing.assert_allclose(
        raw_array(keys, weights).read(), [[-0.48, -0.039, 0.03, 0.039, 0.93]], atol=1e-5
    )
    pairs = raw_array(keys | {"cells.mapping": "pair"}, weights).read()
    np.testing.assert_allclose(pairs, 0.9 * np.array(weights), atol=1e-5)
    shrunk = raw_array({"cells.write_shift": -0.1}, weights).read()
    np.testing.assert_allclose(shrunk, [[-0.4, 0, 0, 0, 0.9]], atol=1e-6)


@pytest.mark.parametrize("is_pair", [False, True])
def test_a_models_moments_are_the_simulators(is_pair):
    rows = [{"age_s": 1.0, "shift": 0.01}, {"age_s": 1e3, "shift": -0.06, "spread": 0.05}]
    keys = {"noise.write": 0.03, "cells.write_shift": 0.01, "ageing.relaxation": rows}
    keys |= {"ageing.drift": 0.03, "ageing.drift_spread": 0.03, "ageing.start_s": 5.0}
    keys |= {"ageing.leak_s": 2e3, "cells.mapping": "pair" if is_pair else None}
    terms = dict.fromkeys(
        ["write", "write_shift", "drift", "drift_spread", "start_s", "leak_s"], Size()
    )
    terms |= dict.fromkeys(["shift", "spread"], Size(1, 2))
    model = Model(terms, Domain(np.ones(1), np.array([1, 1e3]), has_floor=is_pair))
    numbers = np.r_[0.03, 0.01, 0.03, 0.03, np.log([5, 2e3]), 0.01, -0.06, 0, 0.05]
    levels, ages_s, count = (
        np.array([0, 0.03, 0.8] if is_pair else [-0.6, 0.03, 0.8]),
        (0, 0.5, 30, 1e3),
        20_000,
    )
    values = simulated(profile(keys), np.repeat(levels, count), ages_s, 0)
    for age_s, cells in zip(ages_s, values.reshape(4, 3, count), strict=True):
        mean, variance = model.predict(numbers, Places(levels, np.full(3, age_s), np.ones(3, bool)))
        if is_pair:
            mean, variance = mean - mean[0], variance + variance[0]
        assert (abs(cells.mean(1) - levels - mean) < 4.5 * np.sqrt(variance / count)).all()
        np.testing.assert_allclose(cells.std(1), np.sqrt(variance), rtol=0.03)


@pytest.mark.parametrize(
    "keys",
    [
        {"cells.write_shift": -0.02},
        {"ageing.drift": 0.05, "ageing.drift_spread": 0.01, "ageing.start_s": 20.0},
        {"ageing.leak_s": 2e4, "faults.stuck_off": 0.03, "faults.stuck_on": 0.05},
    ],
)
def test_simple_chips_are_recovered_key_by_key(keys):
    truth, ages_s = {"noise.write": 0.02, "noise.read": 0.03} | keys, (0, 10, 300, 12345.4)
    found = fit_cells([measured(truth, ages_s, 1200, repeats=3, levels=[-0.7, 0.2, 0.7, 1])])
    ages = any(key.startswith("ageing") for key in keys)
    assert_recovered(found, truth, ["ageing.longest_s"] * ages)
    assert not says(found.unresolved, "read noise is counted")
    chip = asim.connect(twin(found).profile)
    array = chip.program(np.ones((2, 2)), **RAW)
    chip.wait(ages_s[-1])
    if ages:
        with refused("is known for"):
            chip.wait(10)
    else:
        assert says(found.notes, "No ageing was seen")
        assert 0 < found.bounds["ageing.drift"] < 1e-3
    assert array.read().shape == (2, 2)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_cells_are_recovered_in_the_simulator(name):
    truth, ages_s, levels = profile(LONE_CELLS, name), PUBLISHED[name][:5], [0.1, 0.3, 0.6, 1]
    targets = np.resize(levels, 4000)
    found = fit_cells([readings_of(simulated(truth, targets, ages_s, 0), targets, ages_s)])
    assert not found.problems
    assert not any(key.startswith("faults") for key in found.keys)
    assert ("ageing.drift" in found.keys) == (name == "pcm")
    assert says(found.unresolved, "read noise is counted in noise.write")
    assert says(found.unresolved, "Mismatch")
    assert_alike(truth, twin(found).profile, ages_s, levels)


@pytest.mark.parametrize(("mapping", "lowest"), [("pair", 0), ("offset", 0.2)])
def test_a_mapping_builds_weights_from_the_cells(mapping, lowest):
    targets = np.resize([lowest, 0.6, 1], 3000)
    values = np.maximum(targets + 0.03 * normal(3000), 0) + 0.01 * normal(1, 3, 3000, seed=1)
    found = fit_cells([readings_of(values, targets, [0])], mapping=mapping)
    span = 0.4 if lowest else 1
    truth = {"noise.write": 0.03, "noise.read": 0.01 * np.sqrt(2) / span}
    assert_recovered(found, truth, ["cells.mapping", *["cells.on_off_ratio"] * bool(lowest)])
    keys = {"cells.mapping": mapping, "cells.on_off_ratio": 5.0 if lowest else None}
    assert_alike(profile(truth | keys), twin(found).profile, [0], [-1, 0, 0.5])


def test_each_row_may_have_its_own_target_and_age():
    rng, cells = np.random.default_rng(0), np.arange(6000) // 3
    targets, ages_s = rng.uniform(1e-6, 25e-6, 2000)[cells], rng.uniform(0, 100, 6000)
    values = (targets + 25e-6 * 0.004 * normal(2000)[cells]) * np.exp(-ages_s / 80)
    values += 25e-6 * 0.002 * normal(6000, seed=1)
    order = rng.permutation(6000)
    readings = Readings("", "S", cells[order], values[order], targets[order], ages_s[order])
    found = fit_cells([readings], full_scale=25e-6)
    truth = {"noise.write": 0.004, "noise.read": 0.002, "ageing.leak_s": 80}
    assert_recovered(found, truth, ["ageing.longest_s"])
    assert says(found.notes, "Full scale is 2.5e-05 S")


def test_with_no_age_zero_the_profile_holds_from_the_first_reading():
    rows = [
        {"age_s": 1.0, "shift": -0.02, "spread": 0.02},
        {"age_s": 1e4, "shift": -0.05, "spread": 0.05},
    ]
    keys, ages_s = {"noise.write": 0.01, "ageing.relaxation": rows}, (1, 100, 1e4)
    found = fit_cells([measured(keys, ages_s, 3000)])
    assert says(found.unresolved, "The first readings are at 1 s")
    assert says(found.unresolved, "Later times in the file are the profile's ages")
    assert_alike(profile(keys), twin(found).profile, ages_s, LEVELS)


def textbook(cells=200, times_s=(1, 10, 1e3, 1e5)):
    """On target at the first read, and a power of the time since the write."""
    targets, powers = np.resize(LEVELS, cells), 0.05 + 0.01 * normal(cells, seed=1)
    values = (targets + 0.02 * normal(cells)) * (np.array(times_s)[:, None] / times_s[0]) ** -powers
    return readings_of(values[:, None], targets, times_s)


TEXTBOOK = {"ageing.drift": 0.05, "ageing.drift_spread": 0.01, "ageing.start_s": 1.0}


@pytest.mark.parametrize("has_targets", [True, False])
def test_new_cells_are_as_first_read_and_may_wait_for_the_files_last_time(has_targets):
    found = fit_cells([textbook() if has_targets else replace(textbook(), targets=None)])
    writing = {"noise.write": 0.02} if has_targets else {}
    assert_recovered(found, TEXTBOOK | writing, ["ageing.longest_s"])
    assert says(found.unresolved, "is an age of t - 1 s") == has_targets
    new, old = simulated(twin(found).profile, np.ones(2000), (0, 1e5), 0).mean((1, 2))
    assert (new, old) == pytest.approx((1, 0.566), abs=0.01)


def test_a_few_wild_readings_are_named_and_change_nothing():
    clean = textbook()
    values = clean.values.copy()
    values[[7, 201, 402, 603, 799]] = -999, 0, 0, 0, 10 * values[799]
    with pytest.warns(UserWarning, match="left out 5 rows far from the same cell's.*at row 8"):
        found = fit_cells([replace(clean, values=values)])
    assert_recovered(found, TEXTBOOK | {"noise.write": 0.02}, ["ageing.longest_s"])
    assert says(found.notes, "left out 5 rows")


@pytest.mark.parametrize(
    ("column", "value", "words"),
    [
        ("targets", 5, "whose target is far above"),
        ("targets", 0.05, "far from those of like"),
        ("values", -999, "far from those of like"),
    ],
)
def test_a_stray_row_sets_neither_the_scale_nor_the_noise(column, value, words):
    readings = written(0.01 * normal(300))
    getattr(readings, column)[4] = value
    with pytest.warns(UserWarning, match=f"left out 1 row {words}.*at row 5"):
        found = fit_cells([readings])
    assert_recovered(found, {"noise.write": 0.01})
    assert says(found.notes, "Full scale is 1.")


def test_stuck_cells_failures_real_tails_and_a_true_high_target_are_not_wild():
    readings, notes = textbook(), []
    readings.values[readings.cells == 2] = 0
    readings.values[readings.cells == 3] = 1
    readings.values[(readings.cells == 5) & (readings.ages_s > 10)] = 0
    tailed = written(0.005 * np.random.default_rng(0).standard_t(4, 3000))
    high = written(0.01 * normal(100), [3, *np.resize(LEVELS, 99)])
    for each in readings, tailed, high:
        assert len(screened(each, notes).values) == len(each.values)
    assert len(notes) == 1
    assert says(notes, "kept 1 row whose target is over twice the others'")


def test_sources_with_no_targets_and_no_times_each_give_what_they_can():
    ageing = {"noise.read": 0.005, "ageing.drift": 0.04, "ageing.start_s": 10.0}
    keys = ageing | {"noise.write": 0.02}
    retention = replace(measured(keys, (0, 10, 100, 1e4), repeats=2), targets=None)
    writes = replace(measured(keys, seed=1, repeats=1), ages_s=None)
    alone = fit_cells([retention], full_scale=1)
    assert_recovered(alone, ageing, ["ageing.longest_s"])
    assert says(alone.unresolved, "no targets")
    assert_recovered(fit_cells([writes, retention]), keys, ["ageing.longest_s"])


def test_reads_in_quick_succession_are_repeats():
    readings = measured({"noise.read": 0.01, "noise.write": 0.02}, repeats=5, levels=[0.5])
    quick = replace(readings, ages_s=100 + 0.1 * (np.arange(3000) // 600))
    found = fit_cells([quick], full_scale=1)
    assert_recovered(found, {"noise.read": 0.01, "noise.write": 0.02})
    assert says(found.notes, "Only 0.5 was measured")


def test_noiseless_cells_get_no_noise_and_rounding_is_named():
    assert not fit_cells([measured({}, (0, 10), 30, repeats=2)]).keys
    readings = written(0.02 * normal(600))
    rounded = replace(readings, values=np.round(64 * readings.values) / 64)
    assert says(fit_cells([rounded]).unresolved, "steps of 0.0156")
    assert not says(fit_cells([readings]).unresolved, "steps of")


def test_intervals_cover_as_often_as_they_claim_and_good_data_is_not_called_poor():
    truth, held = {"noise.write": 0.02, "noise.read": 0.02, "cells.write_shift": 0.05}, []
    for seed in range(70):
        values = 1.05 + 0.02 * (normal(60, seed=seed) + normal(1, 3, 60, seed=seed + 100))
        found = fit_cells([readings_of(values, np.ones(60), [0])], seed=seed)
        held += [found.keys[key].low < true < found.keys[key].high for key, true in truth.items()]
        assert not found.problems
    assert 0.9 < np.mean(held) < 0.99  # three standard errors


@pytest.mark.parametrize(
    ("errors", "words"),
    [
        (normal(6), "Too few cells were measured, 6"),
        (normal(900) + np.resize([-3, 3], 900), "two populations"),
        (normal(900) - 8 * (np.arange(900) % 10 == 0), "two populations"),
        (normal(3000) * np.where(np.arange(3000) % 50, 1, 15), "heavy tails"),
        (normal(200_000), None),
        (normal(12), None),
        (np.random.default_rng(0).uniform(-2, 2, 50_000), None),
        (np.random.default_rng(0).standard_t(6, 50_000), None),
    ],
)
def test_a_fit_is_poor_only_when_it_matters(errors, words):
    problems = fit_cells([written(0.003 * errors)]).problems
    assert says(problems, words) if words else not problems


def test_one_cell_is_stuck_only_if_it_is_far_from_the_others():
    for sigma, is_stuck in (0.1, False), (0.02, True):
        found = fit_cells([written(np.r_[0.5, sigma * normal(999)], [0.5])], full_scale=1)
        assert ("faults.stuck_on" in found.keys) == is_stuck
        assert found.keys["noise.write"].value == pytest.approx(sigma, rel=0.08)


def test_a_cell_that_is_stuck_at_its_target_shows_once_a_few_others_leak():
    targets, ages_s = np.linspace(0.1, 1, 40), np.array([0, 1e4])
    values = (targets + 0.02 * normal(40)) * np.exp(-ages_s / 2e4)[:, None, None]
    values[..., -1] = 1
    found = fit_cells([readings_of(values, targets, ages_s)])
    truth = {"noise.write": 0.02, "ageing.leak_s": 2e4}
    assert_recovered(found, truth, ["faults.stuck_on", "ageing.longest_s"])


def test_a_shape_that_no_model_has_is_poor():
    targets = np.resize(LEVELS, 900)
    healing = targets + np.reshape([0.03, 0.01], (2, 1, 1)) * normal(900)
    lopsided = written(0.01 * (normal(900) + 2), [-1, -0.5, 0.5, 1])
    for readings in readings_of(healing, targets, [0, 10]), lopsided:
        assert says(fit_cells([readings]).problems, "No model has the readings' shape")
    narrow, wide = written(0.01 * normal(600)), written(0.02 * normal(600, seed=1))
    assert says(fit_cells([narrow, replace(wide, source="b.csv")]).problems, "sources disagree")


def test_a_model_is_chosen_on_whole_cells_that_it_was_not_fitted_to():
    """Twenty ages of each cell would make its chance error look like a curve, row by row."""
    targets = np.resize(np.linspace(0.1, 1, 10), 40)
    values = np.tile(targets + 0.02 * normal(40), (20, 1, 1))
    found = fit_cells([readings_of(values, targets, np.arange(20))])
    assert_recovered(found, {"noise.write": 0.02})
    assert (selection.held_out(selection.GROUPS).sum(0) == 1).all()


def test_the_simplest_model_is_kept_unless_another_is_clearly_better():
    plain, curved = (
        selection.Candidate(name, count, gain + 0.1 * normal(40, seed=count))
        for name, count, gain in [("plain", 1, 0), ("curved", 3, -0.2)]
    )
    erratic = selection.Candidate("erratic", 9, np.resize([-9.3, 8.7], 40))
    assert selection.simplest([erratic, curved, plain]) is curved
    assert selection.simplest([erratic, plain]) is plain
    assert selection.simplest([curved, plain], negligible=0.3) is plain


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        ({"targets": None}, {}, "has no targets, and one reading of each cell"),
        ({"ages_s": np.full(30, -1.0)}, {}, "an age in a simulation, in seconds, is -1"),
        ({"targets": np.zeros(30)}, {}, "every target is 0"),
        ({"targets": np.full(30, -1.0)}, {"mapping": "pair"}, "needs conductances"),
        ({}, {"mapping": "triple"}, "use one of pair, offset"),
        ({}, {"full_scale": 0.5}, "full_scale is 0.5, and the cells reach 1"),
        ({}, {"full_scale": 1e6}, "in that unit"),
    ],
)
def test_what_cannot_be_fitted_is_refused(change, options, words):
    with refused(words):
        fit_cells([replace(written(0.01 * normal(30)), **change)], **options)


@settings(max_examples=12)
@given(
    st.integers(1, 12),
    st.sampled_from([(0,), (5,), (0, 1), (1, 1e3), (0, 1e-9, 1e10)]),
    st.integers(2, 3),
    st.sampled_from([0, 0.01, 0.3]),
    st.booleans(),
)
def test_any_small_table_gives_a_valid_profile(cells, ages_s, repeats, sigma, has_targets):
    targets = np.linspace(1, -0.5, cells)
    readings = readings_of(targets + sigma * normal(len(ages_s), repeats, cells), targets, ages_s)
    found = fit_cells([readings if has_targets else replace(readings, targets=None)])
    assert says(found.problems, "Too few cells") == (cells < 10)
    assert twin(replace(found, problems=[])).profile.stated().keys() == found.keys.keys()


def test_the_report_shows_the_curves_the_residuals_and_every_score():
    keys = {"noise.write": 0.02, "noise.read": 0.01, "ageing.leak_s": 50.0}
    reads, moments, residuals, choice = (
        draw() for draw in fit_cells([measured(keys, (0, 10), repeats=2)]).sections
    )
    assert [len(each.figure.axes) for each in (reads, moments, residuals)] == [1, 4, 3]
    _, counts, mean, modelled_mean, spread, modelled_spread = np.array(moments.table[1:], float).T
    assert (counts == 600).all()
    np.testing.assert_allclose([modelled_mean, modelled_spread], [mean, spread], atol=0.2)
    assert {row[1]: row[3] for row in choice.table}["leak"] == "chosen"
    assert [row[1] for row in choice.table].count("none") == 5  # offered for every question


@pytest.mark.skipif(not EMBER.exists(), reason="needs the EMBER retention data")
def test_half_of_embers_cells_predict_the_others():
    """One split, each way, so that chance mostly cancels. The benchmark averages 50."""
    ember = runpy.run_path(str(ROOT / "benchmarks/ember.py"))
    first, second = (ember["split"](ember["read"](EMBER), 0, half) for half in (0, 1))
    assert len(first) == 8
    assert not (first.poor | second.poor).any()
    assert ember["holds"]((first + second) / 2)


class SimulatedProbe:
    """Signed cells, of which one is dead, and whose measurements are noisier than their writes."""

    shape, lowest = (32, 32), -1

    def __init__(self, keys):
        self.chip, self.rng, self.work = (
            asim.connect(profile(keys)),
            np.random.default_rng(0),
            [0, 0],
        )
        self.live, self.wait = np.arange(1024).reshape(self.shape) > 0, self.chip.wait

    def write(self, levels):
        self.array = self.chip.program(levels, **RAW)
        self.work[0] += 1
        return levels

    def measure(self):
        self.work[1] += 1
        return np.where(self.live, self.array.read() + self.rng.normal(0, 0.03, self.shape), 9)


@pytest.mark.parametrize(
    "keys", [{}, {"ageing.drift": 0.05, "ageing.drift_spread": 0.02, "ageing.start_s": 5.0}]
)
def test_the_drift_probe_tells_ageing_from_its_own_noise(keys):
    probe = SimulatedProbe({"noise.write": 0.02} | keys)
    found = drift.measure_drift(probe, [1e4], 0)
    assert_recovered(found, keys, ["ageing.longest_s"] * bool(keys))
    assert probe.work == list(drift.work([1e4])[:2])
    assert list(found.bounds) == ["ageing.drift"] * (not keys)


def test_characterize_measures_a_leak():
    keys = {"array.inputs": 16, "array.outputs": 16, "array.tiles": 1, "noise.output": 0.02}
    chip = asim.connect(profile(keys | {"noise.mismatch": 0.05, "ageing.leak_s": 300.0}))
    ageing = asim.characterize(chip, drift_s=[100]).profile.ageing
    assert ageing.given() == ["leak_s", "longest_s"]
    assert ageing.leak_s == pytest.approx(300, rel=0.03)
