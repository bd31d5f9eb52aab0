import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, profile, raw_array, refused

import analogsim as asim
from analogsim.studies.twins.fitting import pulse_estimates
from analogsim.studies.twins.fitting.pulse_paths import Response, path
from analogsim.studies.twins.fitting.pulses import fit_pulses
from analogsim.studies.twins.measurements import Traces
from analogsim.studies.twins.probing.pulses import measure_pulses, work
from analogsim.studies.twins.twin import Twin

MEASURED = ROOT.parent / "shared" / "data" / "measurements"
TABLE = {"up": [0.4, 1, 0.5], "down": [0.3, 1, 2]}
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
    from analogsim.studies.twins.files.reading import read_measurements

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


def test_cells_that_ignore_pulses_are_a_problem_and_not_an_error():
    probe = SilentProbe({"pulse.step": 1e-6})
    assert "pulses hardly moved the cells" in measure_pulses(probe, 0).problems[0]
    assert (probe.spent <= work(probe.spec)).all()
