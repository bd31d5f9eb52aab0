"""Characterisation, of simulated chips and of stand-ins for boards."""

import re
import runpy
import time
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import RAW, ROOT, attempt, call, call_json, posix_only, profile, refused, uniform

import analogsim as asim
from analogsim.chips.boards.backend import BoardBackend
from analogsim.chips.boards.emulated import SimulatedDevice
from analogsim.studies.twins.probing.declared import Declared
from analogsim.studies.twins.probing.patterns import WIDTHS, Bridge
from firmware_bridge.board import LocalBoard
from firmware_bridge.calls import Sums
from firmware_bridge.device import Feature
from firmware_bridge.messages import Limits
from firmware_bridge.responder import Responder
from firmware_bridge.server import Server
from firmware_bridge.services import FrameService

BENCHMARK = runpy.run_path(str(ROOT / "benchmarks/twins.py"))
SMALL = {"array.inputs": 64, "array.outputs": 64, "array.tiles": 1}
NOISES = BENCHMARK["NOISES"]


def small(keys=None):
    return profile(SMALL | (keys or {}), "generic")


def board(device):
    return asim.Chip(BoardBackend(LocalBoard(device), 0), "a test's device", 0, None)


def assert_recovered(twin, truth, keys, within=0.1):
    found, stated = twin.profile.stated(), truth.stated()
    assert not twin.is_poor, twin.findings.problems
    assert {key: found.get(key) for key in keys} == pytest.approx(
        {key: stated[key] for key in keys}, rel=within
    )


def test_twenty_served_profiles_are_recovered_blind():
    results = [BENCHMARK["recovered"](seed) for seed in range(20)]
    assert max(abs(error) for each in results for error in each.errors.values()) < 0.1
    covered = [hit for each in results for hit in each.covered.values()]
    assert len(covered) > 150 and 0.89 < np.mean(covered) < 0.995
    assert sum(each.stuck for each in results) > 300
    assert not any(each.stuck_missed or each.is_poor for each in results)
    assert sum(each.invented for each in results) <= 3
    assert max(each.live_taken_for_stuck for each in results) < 0.005 * 4096


@pytest.mark.parametrize(
    "keys",
    [
        {"weights.coding": "unsigned"},
        {"dac.coding": "unsigned", "dac.bits": 1, "multiplier.input_compression": None},
        {"adc.coding": "unsigned"},
        dict.fromkeys(("weights.coding", "dac.coding", "adc.coding"), "twos-complement"),
        {"weights.bits": 1, "adc.rounding": "truncate"},
        {"adc.rounding": "stochastic", "array.inputs": 65},
        {"dac.serial": True, "multiplier.input_compression": None},
        {"adc.full_scale": 1.0, "noise.output": 0.005},
        {"adc.bits": None, "adc.full_scale": None},
        {"faults.stuck_off": 0.5, "faults.stuck_on": 0.1},
    ],
    ids=str,
)
def test_the_noises_are_separated_whatever_the_converters(keys):
    truth = small(keys)
    twin = asim.characterize(asim.connect(truth, 3))
    assert_recovered(twin, truth, NOISES)
    for section in "array", "weights", "dac", "adc":
        assert getattr(twin.profile, section) == getattr(truth, section)


@pytest.mark.parametrize(
    "keys",
    [
        {"neurons.gain_error": -0.2, "neurons.offset": 0.5, "adc.nonlinearity": 0.03},
        {"multiplier.input_compression": 2.5, "multiplier.weight_compression": 1.5},
        {"cells.nonlinearity": 1.5},
        {"dac.nonlinearity": -0.1},
    ],
    ids=str,
)
def test_gain_offset_and_each_curve_are_told_apart(keys):
    truth = small({"multiplier.input_compression": None} | keys)
    twin = asim.characterize(asim.connect(truth, 4))
    assert_recovered(twin, truth, [*keys, *NOISES])
    assert twin.profile.stated().keys() <= truth.stated().keys()


def test_a_noise_that_depends_on_the_weight_gets_a_curve():
    truth = small(
        {"noise.write": {"polynomial": [0.01, 0.03]}, "noise.read": {"formula": "0.03*x"}}
    )
    noise = asim.characterize(asim.connect(truth)).profile.noise
    x = np.array([0.3, 0.6, 1])
    np.testing.assert_allclose(noise.write.at(x), 0.01 + 0.03 * x, rtol=0.1)
    np.testing.assert_allclose(noise.read.at(x), 0.03 * x, rtol=0.1)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("etann", ["noise.write", "multiplier.weight_compression", "neurons.height_mismatch"]),
        ("epsilon", ["noise.output", "neurons.offset_mismatch"]),
        ("kakadu", ["noise.output", "neurons.offset_mismatch"]),
    ],
)
def test_a_chip_is_seen_through_its_neurons(name, keys):
    truth = profile({"neurons.chained": name == "kakadu"}, name)
    twin = asim.characterize(asim.connect(truth), tiles=range(16 if name == "kakadu" else 3))
    assert_recovered(twin, truth, keys, within=0.25)
    assert (twin.profile.neurons.curve, twin.profile.neurons.chained) == (
        truth.neurons.curve,
        truth.neurons.chained,
    )


@pytest.mark.parametrize(
    "keys", [{}, {"adc.bits": 8}, {"fixed_point.accumulator_bits": 16}], ids=str
)
def test_a_digital_chips_twin_equals_it_to_the_bit(keys):
    truth = profile(keys | {"faults.stuck_off": 0.02, "faults.stuck_on": 0.01}, "fixed8")
    twin = asim.characterize(asim.connect(truth, 5), layers=[31, 32])
    w, x = uniform(32, 32), uniform(20, 32, seed=1)
    np.testing.assert_array_equal(
        asim.connect(twin.profile, 9).program(w)(x), asim.connect(truth, 5).program(w)(x)
    )


def test_an_ideal_chip_gets_an_ideal_twin():
    twin = asim.characterize("ideal", layers=[20, 20])
    assert twin.profile.stated() == {} and not twin.is_poor
    assert twin.findings.bounds["noise.write"] < 1e-4


class WriteOnly(SimulatedDevice):
    def __init__(self, design):
        super().__init__(design, 0)
        features = self.description.features & ~Feature.READ
        self.description = replace(self.description, features=features)

    def read(self, *_):
        raise AssertionError("it cannot read its weights back")


class Coarse(WriteOnly):
    """It drops bits that it claims to have."""

    def write(self, patch, write_index):
        values = np.rint(np.rint(patch.values / 31 * 7) / 7 * 31).astype(np.int64)
        super().write(patch._replace(values=values), write_index)

    def multiply(self, *call):
        codes, clipped = super().multiply(*call)
        return Sums(np.rint(codes / 4).astype(np.int64).clip(-31, 31) * 4, clipped)


def test_bits_that_a_board_claims_and_lacks_are_found_without_readback():
    twin = asim.characterize(board(Coarse(small({"noise.output": 0.2}))))
    assert (twin.profile.weights.bits, twin.profile.adc.bits) == (4, 6)
    assert twin.profile.noise.output == pytest.approx(0.2, rel=0.1)
    effective = twin.summary()["derived"]["effective bits of an output"]
    assert effective["value"] == pytest.approx(
        np.log2(24 / np.hypot(12**0.5 * 0.2, 24 / 63)), abs=0.1
    )


def beside(codes):
    return np.roll(codes, 1, 1) + np.roll(codes, -1, 1)


class Unmodelled(WriteOnly):
    def __init__(self, on_inputs, on_outputs):
        super().__init__(small())
        self._on_inputs, self._on_outputs = on_inputs, on_outputs

    def multiply(self, tile, codes, *rest):
        sums, clipped = super().multiply(tile, self._on_inputs(codes).clip(-127, 127), *rest)
        return Sums(np.rint(self._on_outputs(sums)).astype(np.int64).clip(-127, 127), clipped)


OUTSIDE_THE_SCHEMA = {
    "neighbouring outputs": (np.array, lambda y: y + 0.03 * beside(y)),
    "neighbouring inputs": (lambda x: 0.9 * x + 0.04 * beside(x), np.array),
    "vector before": (np.array, lambda y: 0.93 * y + 0.07 * np.roll(y, 1, 0)),
    "inputs' size": (lambda x: np.where(x < 0, 0.85 * x, x), np.array),
    "square of the sums": (np.array, lambda y: y - y**2 / 800),
}


@pytest.mark.parametrize("cause", OUTSIDE_THE_SCHEMA)
def test_physics_outside_the_schema_is_a_poor_fit_and_is_named(cause):
    twin = asim.characterize(board(Unmodelled(*OUTSIDE_THE_SCHEMA[cause])), max_reads=5000)
    assert twin.is_poor and cause in " ".join(twin.findings.problems)
    assert all(origin.low is None for origin in twin.profile.provenance.values())
    with pytest.warns(UserWarning, match="poor fit"):
        asim.connect(twin.profile)


class Uneven(WriteOnly):
    """Its second tile, which has a network's last layer, is unlike the first."""

    def __init__(self, on_outputs):
        super().__init__(small({"array.inputs": 128, "array.tiles": 2}))
        self._on_outputs = on_outputs

    def multiply(self, tile, *call):
        sums, clipped = super().multiply(tile, *call)
        sums = self._on_outputs(sums) if tile else sums
        return Sums(np.rint(sums).astype(np.int64).clip(-127, 127), clipped)


def loud_third(y):
    return y + np.random.default_rng(y.size).normal(0, 30, y.shape) * (np.arange(y.shape[1]) == 3)


@pytest.mark.parametrize(
    ("fault", "named"),
    [(loud_third, "Output 3 of tile 1"), (lambda y: y + 0.2 * beside(y), "On tile 1.*crosstalk")],
)
def test_a_fault_in_a_few_outputs_is_a_poor_fit_and_is_placed(fault, named):
    twin = asim.characterize(board(Uneven(fault)), layers=[64, 64, 10], max_reads=4000)
    assert re.search(named, " ".join(twin.findings.problems))


@pytest.mark.parametrize("gains", [0.3, np.r_[-1, 0.3, np.ones(8)]], ids=["weak", "reversed"])
def test_weak_and_reversed_outputs_are_mapped_and_are_not_dead(gains):
    chip = board(Uneven(lambda y: y * gains))
    twin = asim.characterize(chip, layers=[64, 64, 10], max_reads=4000)
    assert np.count_nonzero(twin.chip_map.tiles[1]["stuck"]) < 5
    w, x = uniform(10, 65) / 3, np.tile(uniform(8, 65, seed=1), (20, 1, 1)).reshape(-1, 65)
    real, modelled = (
        each.program(w, **RAW, tiles=[1])(x).reshape(20, 8, 10).mean(0)
        for each in (chip, asim.connect(twin.profile))
    )
    assert (real - modelled).std() < 0.2 * real.std()


def test_a_dead_first_tile_is_not_the_sample():
    class FirstDead(WriteOnly):
        def write(self, patch, write_index):
            super().write(patch._replace(values=patch.values * patch.tile), write_index)

    twin = asim.characterize(board(FirstDead(truth := small({"array.tiles": 2}))))
    assert_recovered(twin, truth, NOISES)
    assert twin.facts["reads"] < 10_000


def test_a_large_mismatch_is_not_cut_short_by_cells_that_pass_for_dead():
    truth = profile({"noise.mismatch": 0.4, "noise.write": 0.05}, "generic")
    twin = asim.characterize(truth, max_reads=3000)
    assert twin.profile.noise.mismatch == pytest.approx(0.4, rel=0.015)
    assert twin.profile.provenance["faults.stuck_off"].low < 0.002
    assert "may be live" in " ".join(twin.findings.unresolved)


def test_a_failed_or_interrupted_wait_keeps_the_twin(monkeypatch):
    chip = asim.connect("reram-ember")
    twin = asim.characterize(chip, layers=[31, 32], drift_s=[1e7], max_reads=3000)
    assert "Measuring drift failed" in twin.findings.problems[-1] and twin.profile.noise.write

    def interrupt(_seconds):
        raise KeyboardInterrupt

    monkeypatch.setattr(chip, "wait", interrupt)
    with pytest.raises(KeyboardInterrupt) as stop:
        asim.characterize(chip, layers=[31, 32], drift_s=[10], max_reads=3000)
    assert stop.value.twin.profile.noise.write


@contextmanager
def on_a_port(device):
    responder = Responder(LocalBoard(device), Limits(), time.monotonic)
    with closing(Server(FrameService(responder), tcp=False)) as server:
        yield f"serial:{server.port}"


@posix_only
def test_the_command_stops_a_script_at_a_board_with_crosstalk(tmp_path):
    with on_a_port(Unmodelled(*OUTSIDE_THE_SCHEMA["neighbouring outputs"])) as address:
        done = attempt("characterize", address, "--out", tmp_path / "twin.toml")
    assert done.returncode == 3 and "POOR FIT" in done.stdout and "crosstalk" in done.stdout
    assert "reads (input vectors)" in done.stderr.splitlines()[0]
    assert "caution" in (text := (tmp_path / "twin.toml").read_text()) and "low =" not in text
    assert (tmp_path / "twin.html").read_text().count("<img") == 5


def test_noise_that_outputs_share_is_said_and_is_no_poor_fit():
    twin = asim.characterize(asim.connect(small({"cells.mapping": "offset"})))
    assert not twin.is_poor and "reference column" in " ".join(twin.findings.unresolved)


def test_the_twin_of_a_faulty_board_predicts_it_and_trains_for_it_with_little_traffic():
    data, plain, tuned = asim.load_dataset("digits"), *(asim.MLP([64, 64, 10]) for _ in range(2))
    accuracy, link_bytes = BENCHMARK["accuracy"], BENCHMARK["link_bytes"]
    asim.train(plain, data, epochs=20)
    with BENCHMARK["served"](BENCHMARK["bad_board"](0), 0) as chip:
        twin = asim.connect(asim.characterize(chip).profile, seed=77)
        probing = link_bytes(chip)
        asim.train(tuned, data, twin, epochs=20)
        twin.release(tuned)
        on_board, on_twin = (
            [accuracy(n, data, c, 8) for n in (plain, tuned)] for c in (chip, twin)
        )
        before = link_bytes(chip)
        asim.train(asim.MLP([64, 64, 10]), data, chip, epochs=1)
        assert 60 * (link_bytes(chip) - before) > 20 * probing
    assert on_board[0] < 85 and on_board[1] > 94
    np.testing.assert_allclose(on_twin, on_board, atol=1.5)


@pytest.mark.parametrize("limits", [{"max_reads": 2500}, {"max_writes": 30_000}, {}], ids=str)
def test_the_plan_comes_first_and_is_kept_to(limits):
    hard, plans = profile({"noise.read": 0.002, "noise.output": 0.3}, "generic"), []
    chip = asim.connect(hard)
    twin = asim.characterize(
        chip, announce=lambda plan: plans.append((plan, chip.counts)), **limits
    )
    ((plan, before),) = plans
    assert not any(before)
    assert (twin.facts["reads"], twin.facts["writes"]) == (chip.counts.vectors, chip.counts.writes)
    assert chip.counts.vectors <= plan.budget.reads <= limits.get("max_reads", 10**5)
    assert chip.counts.writes <= plan.budget.writes <= limits.get("max_writes", 10**6)
    assert f"{plan.first.reads:,} reads" in str(plan)
    if "max_reads" in limits:
        assert "noise.read and the other noises" in " ".join(twin.findings.unresolved)


def test_the_least_budget_that_is_asked_for_is_enough():
    plans = []
    options = {"layers": [70, 9], "drift_s": [100], "pulses": True, "announce": plans.append}
    with refused(r"takes up to [\d,]+ reads and [\d,]+ writes, which is past the budget"):
        asim.characterize("generic", max_reads=100, **options)
    with pytest.raises(ZeroDivisionError):
        asim.characterize(
            "generic", **options | {"announce": lambda plan: plans.append(plan) or 1 / 0}
        )
    reads, writes = plans[0].first
    chip = asim.connect("generic")
    twin = asim.characterize(chip, max_reads=reads, max_writes=writes, **options)
    assert chip.counts.vectors <= reads and chip.counts.writes <= writes
    assert chip.counts.pulses <= plans[0].pulses * plans[0].cells
    assert twin.profile.pulse.step == pytest.approx(0.002, rel=0.05)


def test_the_cells_under_a_network_are_mapped_where_it_lies():
    chip, net = (
        asim.connect(profile({"array.inputs": 32, "array.outputs": 8}, "generic")),
        asim.MLP([40, 10, 3]),
    )
    other, x = chip.program(np.ones((2, 2))), np.ones((50, 40))
    before = asim.predict(net, x, chip), other.read()
    tiles = asim.characterize(chip, layers=net).chip_map.tiles
    shapes = {tile: planes["stuck"].shape for tile, planes in tiles.items()}
    assert shapes == {1: (8, 32), 2: (2, 32), 3: (8, 16), 4: (2, 16), 5: (3, 16)}
    np.testing.assert_array_equal(other.read(), before[1])
    np.testing.assert_allclose(asim.predict(net, x, chip).mean(0), before[0].mean(0), atol=0.2)


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({"dac.bits": 1}, {}, "probes need to turn inputs off"),
        ({"adc.bits": 1}, {}, "too few levels"),
        ({"faults.stuck_off": 1.0}, {}, "do not follow its weights"),
        ({"pulse.step": None}, {"pulses": True}, "takes no pulses"),
        ({}, {"layers": [64]}, "as in 64,64,10"),
        ({}, {"layers": [4, 4], "tiles": [0]}, "only one"),
        ({}, {"layers": [10**4, 10**4]}, "more than can be mapped"),
        ({}, {"tiles": [1]}, "a tile is 1"),
        ({}, {"drift_s": [-1]}, "an age"),
        ({}, {"max_reads": 0}, "max_reads is 0"),
    ],
)
def test_what_cannot_be_measured_is_refused(keys, options, message):
    with refused(message):
        asim.characterize(small(keys), **options)


def test_a_recorded_characterisation_replays(tmp_path):
    with asim.serve(small()) as served, asim.connect(served.address, record=tmp_path / "a") as chip:
        first = asim.characterize(chip, layers=[15, 8])
    again = asim.characterize(f"replay:{tmp_path / 'a'}", layers=[15, 8])
    assert (again.findings.keys, again.chip_map) == (first.findings.keys, first.chip_map)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.integers(1, 140),
    st.sampled_from(WIDTHS),
    st.sampled_from([0.5, 3.0, 12.0, 500.0]),
    st.sets(st.sampled_from(["weights.coding", "dac.coding", "adc.coding"])),
)
def test_a_bridge_recovers_any_weights_and_its_own_never_clip(inputs, widest, limit, unsigned):
    keys = {"adc.full_scale": limit, "adc.bits": 16} | dict.fromkeys(unsigned, "unsigned")
    chip, rng = Declared(asim.connect(profile(keys, "generic")).spec), np.random.default_rng(inputs)
    probe = Bridge(chip, inputs, widest).drawn(rng)
    vectors, w = probe.vectors(), rng.normal(size=(3, inputs))
    assert len(vectors) == probe.bridge.reads
    np.testing.assert_allclose(probe.solve(vectors @ w.T) / chip.amplitude, w, atol=1e-9)
    assert np.abs(vectors @ probe.weights(np.ones(3), rng).T).max() < 0.7 * limit


def test_the_command_writes_a_twin_that_is_the_chip_and_a_process_that_is_not(tmp_path):
    (tmp_path / "chip.toml").write_text(
        'format = 1\nname = "<b>chip"\nnoise = {mismatch = 0.2, output = 0.01}\n'
        "faults.stuck_on = 0.05"
    )
    command = (
        "characterize",
        "chip.toml",
        "--out",
        "out/twin.toml",
        "--layers",
        "15,16",
        "--seed",
        3,
    )
    assert "takes up to" in call(*command, "--dry-run", cwd=tmp_path)
    assert not (tmp_path / "out").exists()
    result = call_json(*command, cwd=tmp_path)
    assert result["verdict"] == "good" and result["reads"] <= result["plan"]["max_reads"]
    assert "<b>" not in (tmp_path / result["report"]).read_text()
    again = attempt(*command, cwd=tmp_path)
    assert again.returncode == 1 and "twin.toml exists" in again.stderr

    def cells(address, seed):
        return asim.connect(str(address), seed).program(uniform(16, 16), **RAW).read()

    real, twin = cells(tmp_path / "chip.toml", 3), tmp_path / "out/twin.toml"
    np.testing.assert_allclose(cells(twin, 8), real, atol=0.01)
    assert np.abs(cells(f"process:{twin}", 8) - real).std() > 0.1
