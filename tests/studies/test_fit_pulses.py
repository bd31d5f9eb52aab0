import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, profile, raw_array, refused

import analogsim as asim
from analogsim.studies.twins.files.ramps import ramps_in, tamed
from analogsim.studies.twins.files.reading import read_measurements
from analogsim.studies.twins.findings import Finding, Findings
from analogsim.studies.twins.fitting import pulse_estimates
from analogsim.studies.twins.fitting.pulse_paths import Response, path
from analogsim.studies.twins.fitting.pulse_report import Comparison
from analogsim.studies.twins.fitting.pulses import fit_pulses
from analogsim.studies.twins.measurements import Traces
from analogsim.studies.twins.probing.pulses import measure_pulses, work
from analogsim.studies.twins.twin import Twin

MEASURED = ROOT.parent / "shared" / "data" / "measurements"
TABLE = {"up": [0.4, 1, 0.5], "down": [0.3, 1, 2]}
QUICK = {"pulse.step": 0.08, "pulse.noise": 0.3, "noise.read": 0.01}
SOFT = {"pulse.response": "soft-bounds"}
LINE = np.linspace(-1, 1, 200)


def ramps(array, readings, pulses=1):
    levels = [array(np.ones(1))]
    for _ in range(readings - 1):
        array.pulse(np.full(array.shape, pulses))
        levels.append(array(np.ones(1)))
    return np.array(levels, float).T


def simulated(keys, cells, readings, seed=0):
    array = raw_array(keys, -np.ones((cells, 1)), seed)
    return Traces("sim", "", *(tuple(ramps(array, readings, way)) for way in (1, -1)))


def mirrored(curve, noise=0.02):
    rng = np.random.default_rng(0)
    up, down = (way * curve + rng.normal(0, noise, len(curve)) for way in (1, -1))
    return Traces("made", "", (up,), (down,))


def ends(found):
    stated = re.search(r"pulse readings of (\S+)(?: S)? and (\S+?)(?: S)?:", " ".join(found.notes))
    return list(map(float, stated.groups()))


@pytest.fixture
def hasty(monkeypatch):
    """Fewer simulated copies, for tests that are not about intervals."""
    monkeypatch.setattr(pulse_estimates, "_COPIES", 6)


def assert_recovered(found, truth, share):
    """Within the share, and within twice the interval, which chance all but never breaks."""
    assert not found.problems
    for key, true in truth.items():
        value, low, high = found.keys[key][:3]
        assert value == pytest.approx(true, rel=share), key
        assert 2 * low - value <= true <= 2 * high - value, key


@settings(max_examples=15)
@given(st.lists(st.floats(0.1, 3), min_size=2, max_size=9), st.floats(-1, 0.9), st.booleans())
def test_paths_follow_the_simulator(table, start, is_soft):
    response = "soft-bounds" if is_soft else {"up": table, "down": table[::-1]}
    array = raw_array({"pulse.step": 5e-4, "pulse.response": response}, np.full((1, 1), start))
    steps, ones = 5e-4 * np.array([[1] if is_soft else table] * 2), np.ones((1, 2, 1))
    shape = Response(steps.shape[1], is_soft)
    levels, _ = path(shape, steps, start * ones, ones, ones, 300 * np.arange(8) * ones)
    assert np.minimum(levels[0, 0], 1) == pytest.approx(ramps(array, 8, 300)[0], abs=0.01)


def test_a_table_is_recovered_in_siemens_and_reported(tmp_path, hasty):
    truth = {"pulse.step": 0.01, "pulse.asymmetry": 0.3, "pulse.noise": 0.3, "noise.read": 0.004}
    levels = simulated(truth | {"pulse.response": TABLE}, 1, 450)
    up, down = ((5e-5 + 2e-5 * own[0],) for own in (levels.up, levels.down))
    found = fit_pulses([Traces("set", "S", up, ()), Traces("reset", "S", (), down)])
    assert_recovered(found, truth, 0.25)
    for way, steps in found.keys["pulse.response"].value.items():
        assert steps == pytest.approx(TABLE[way], abs=0.2)
    assert ends(found) == pytest.approx([3e-5, 7e-5], rel=0.01)
    assert "says nothing of how cells differ" in found.unresolved[-1]
    page = Twin("cell", "ramps", found).save(tmp_path / "cell.toml")["report"].read_text("utf-8")
    for words in "Pulse ramps", "Steps against state", "table of 3 points", "held-out stretches":
        assert words in page


def test_soft_bounds_and_their_spreads_are_recovered():
    truth = {"pulse.step": 0.03, "pulse.noise": 0.3, "noise.read": 0.01}
    truth |= {"pulse.step_spread": 0.2, "pulse.bound_spread": 0.15}
    cells = simulated(truth | {"pulse.response": "soft-bounds"}, 24, 140)
    found = fit_pulses([cells, mirrored(np.zeros(140), noise=0.01)])
    assert "1 of 25 cells did not answer pulses" in found.notes[0]
    assert found.keys["pulse.response"].value == "soft-bounds"
    assert_recovered(found, truth, 0.35)
    assert "Cycles of one cell cannot be told from many cells" in found.unresolved[0]


def test_cells_of_unequal_range_are_each_taken_about_their_own_middle(hasty):
    cells, factors = simulated(QUICK | SOFT, 6, 40), np.exp(np.linspace(-0.4, 0.4, 6))[:, None]
    up, down = (tuple(factors * (1.5 + np.array(own))) for own in (cells.up, cells.down))
    found = fit_pulses([Traces("scaled", "", up, down)])
    truth = QUICK | {"noise.mismatch": factors.std(ddof=1) / factors.mean()}
    del truth["noise.read"]  # which steps as large as these hide
    assert_recovered(found, truth, 0.2)
    assert "pulse.bound_spread" not in found.keys
    assert "each is taken about its own middle" in found.notes[0]


def test_a_large_miss_or_a_capped_estimate_is_poor_however_the_copies_scatter():
    weights = np.random.default_rng(0).normal(0, 0.5, (17, 1, 1)) + np.zeros((17, 20, 8))
    weights[0] = weights[1:].mean() + 0.4
    missed = Comparison(0, np.arange(8.0), weights).misfits().problems
    assert missed == ["The mean up ramp is missed by 20% of the range."]
    found = Findings({"pulse.bound_spread": Finding(1.0), "pulse.noise": Finding(2.0)})
    assert [each.split()[0] for each in pulse_estimates.capped(found)] == ["pulse.bound_spread"]


def test_a_missed_spread_is_given_as_a_ratio():
    weights = np.outer([0.02] + [0.08] * 16, [-1, 1])[..., None] * np.ones(8)
    (note,) = Comparison(0, np.arange(8.0), weights).misfits().notes
    assert re.search("4 times as widely .* 4.0% of the range, against 1.0%", note)


def cycled(cycles, pulses):
    array = raw_array(QUICK | SOFT, -np.ones((1, 1)))
    return np.concatenate([ramps(array, pulses + 1, way)[0, 1:] for way in (1, -1) * cycles])


@pytest.mark.parametrize("pulses", [20, 100])
def test_a_ramp_without_a_direction_starts_where_its_plateau_ends(pulses):
    series = cycled(10, pulses)
    found = ramps_in(series)
    assert [sign for sign, _ in found] == [1, -1] * 10
    places = np.array([[series.tolist().index(ramp[end]) for end in (0, -1)] for _, ramp in found])
    turns = pulses * np.arange(1, 20) - 1
    assert np.mean((places[:-1, 1] <= turns) & (turns <= places[1:, 0])) > 0.75
    assert np.abs(places[1:, 0] - turns).mean() < 0.5


def test_wild_single_readings_are_named_and_turns_and_jumps_are_not(tmp_path):
    clean = 30 + 20 * cycled(3, 50)
    spoilt = clean.copy()
    spoilt[[30, 149, 299]] = 0, 400, 60
    np.savetxt(tmp_path / "lab.csv", spoilt, header="conductance (uS)", comments="")
    (found,) = read_measurements(tmp_path / "lab.csv")
    assert "wild readings, far from those on both sides: 3, the first at line 32" in found.notes[0]
    assert len(found.up) == len(found.down) == 3
    assert tamed(spoilt)[0] == pytest.approx(clean, abs=3)
    for curve in clean, np.abs(LINE[::10]), np.sign(LINE), np.append(0, 5 + LINE):
        assert not tamed(curve)[1].size


def test_intervals_cover_the_truth():
    truth = {"pulse.step": 0.02, "pulse.asymmetry": 0.2, "pulse.noise": 0.3, "noise.read": 0.01}
    hits = []
    for seed in range(5):
        found = fit_pulses([simulated(truth, 1, 150, seed)], seed=seed)
        assert not found.problems
        for key, true in truth.items():
            low, high = found.keys[key][1:3] if key in found.keys else (0, found.bounds[key])
            assert high - low < 2 * true
            hits.append(low <= true <= high)
    assert sum(hits) >= 17  # of 20, which 95% intervals fail to reach once in 60 times


def test_a_million_noisy_readings_give_the_step_without_bias():
    found = fit_pulses([mirrored(np.linspace(-1, 1, 500_000), noise=0.2)])
    assert found.keys["pulse.response"].value == "constant"
    assert_recovered(found, {"pulse.step": 4e-6, "noise.read": 0.2}, 0.01)
    assert "pulse.noise" not in found.keys
    assert "A step's own noise is hard to tell" in found.unresolved[0]


def test_clean_ramps_give_the_simplest_profile_however_long_they_rest(hasty):
    found = fit_pulses([mirrored(np.minimum(0.02 * np.arange(50_000) - 1, 1), noise=0)])
    assert found.values() == {"pulse.step": pytest.approx(0.02, 1e-3), "pulse.response": "constant"}
    assert "long after levelling off" in found.notes[0]


@pytest.mark.parametrize(
    ("curve", "words"),
    [(np.sign(LINE), "switch abruptly"), (2 * np.sin(1.2 * (LINE + 1)) - 1, "reverses|wander")],
)
def test_a_poor_fit_is_named(curve, words, hasty):
    found = fit_pulses([mirrored(curve[::4], noise=0.05)])
    assert re.search(words, " ".join(found.problems))
    assert Twin("cell", "ramps", found).profile.caution


@pytest.mark.parametrize(
    ("traces", "words"),
    [
        ([], "no up ramps"),
        ([replace(mirrored(LINE), down=())], "made has no down ramps"),
        ([mirrored(0 * LINE)], "up ramps of made are flat"),
        ([mirrored(0 * LINE, noise=0)], "are flat"),
        ([mirrored(-LINE)], "move the other way"),
        ([mirrored(LINE[::40])], "has 5 readings; a fit needs at least 10"),
        ([mirrored(LINE), replace(mirrored(LINE), unit="S")], "mix S and no unit"),
        ([replace(mirrored(LINE), pulses_per_reading=10**6)], "least is 1e-06"),
    ],
)
def test_ramps_that_cannot_be_fitted_are_refused(traces, words):
    with refused(words):
        fit_pulses(traces)


@pytest.mark.skipif(not MEASURED.is_dir(), reason="the measurement files are not shipped")
@pytest.mark.parametrize(
    ("pattern", "most_error"), [("aihwkit_gong_et_al.csv", 0.08), ("crosssim_*.csv", 0.01)]
)
def test_real_ramps_are_reproduced_and_train_digits(pattern, most_error, digits, hasty):
    traces = read_measurements(sorted(MEASURED.glob(pattern)))
    found = fit_pulses(traces)
    assert not found.problems
    cell = Twin("cell", pattern, found).profile
    low, high = ends(found)
    for way, sign in ("up", 1), ("down", -1):
        own = [ramp for each in traces for ramp in getattr(each, way)]
        count = min(map(len, own)) * 9 // 200 * 20  # short of the bounds, in whole stretches
        measured = (np.array([ramp[:count] for ramp in own]) - low) / (high - low) * 2 - 1
        starts = np.resize(measured[:, 0], (200, 1)).clip(-1, 1)
        modelled = ramps(raw_array(cell.stated(), starts), count, sign)
        errors = (modelled.mean(0) - measured.mean(0)).reshape(-1, 20).mean(1)
        # Gong's own noise is 6% of the range, even in means of 20 readings.
        assert np.sqrt(np.mean(errors**2)) / 2 < most_error
        assert np.diff(modelled, 2).std() == pytest.approx(np.diff(measured, 2).std(), rel=0.15)
    net = asim.MLP([64, 32, 10])
    with asim.connect(cell) as chip:
        asim.train(net, digits, chip, rule=asim.PulsedSGD(), epochs=10)
        assert asim.evaluate(net, digits, chip).accuracy > 0.8


def test_a_served_rpu_is_recovered(hasty):
    with asim.serve("rpu") as board:
        found = asim.characterize(board.address, layers=[7, 12], pulses=True).findings
    assert found.keys["pulse.response"].value == "constant"
    truth = {key: v for key, v in asim.load_profile("rpu").stated().items() if "pulse." in key}
    del truth["pulse.asymmetry_spread"]  # which takes more cells than these
    assert_recovered(found, truth, 0.3)


class SilentProbe:
    """Of a board that does not say how far a pulse goes. It counts what is asked of it."""

    def __init__(self, keys, lowest=-1.0):
        self.spec = replace(asim.connect(profile(keys)).spec, pulse_step=None)
        self.array, self.lowest = raw_array(keys, np.zeros((12, 1))), lowest
        self.live = np.arange(12)[:, None] > 0
        self.spent = np.zeros(3, int)

    def write(self, level):
        self.array.write(np.full(self.live.shape, level))
        self.spent[0] += 1

    def measure(self):
        self.spent[1] += 1
        return self.array(np.ones(1))[:, None] * self.live

    def pulse(self, count):
        self.array.pulse(np.full(self.live.shape, count))
        self.spent[2] += abs(count)


def test_an_unstated_step_is_found_on_unsigned_cells_within_the_promised_work(hasty):
    truth = {"pulse.step": 0.004, "pulse.asymmetry": -0.3, "pulse.noise": 0.5}
    keys = {"weights.bits": 12, "weights.coding": "unsigned", "noise.read": 0.005}
    probe = SilentProbe(truth | keys | {"pulse.response": "soft-bounds"}, lowest=0.0)
    found = measure_pulses(probe, 0)
    assert found.keys["pulse.response"].value == "soft-bounds"
    assert_recovered(found, truth, 0.15)
    assert all(key.startswith("pulse.") for key in found.keys | found.bounds)
    assert (probe.spent <= work(probe.spec)).all()


def test_errors_in_the_maps_gains_are_no_spread_of_bounds(hasty):
    probe = SilentProbe(QUICK | SOFT | {"noise.mismatch": 0.1})  # which it does not correct
    found = measure_pulses(probe, 0)
    assert found.values().keys() == {"pulse.step", "pulse.response", "pulse.noise"}
    assert not found.problems


def test_cells_that_ignore_pulses_are_a_problem_and_not_an_error():
    probe = SilentProbe({"pulse.step": 1e-6})
    assert "pulses hardly moved the cells" in measure_pulses(probe, 0).problems[0]
    assert (probe.spent <= work(probe.spec)).all()
