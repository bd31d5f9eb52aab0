"""The rules that write by pulses."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
from support import call_json, profile, refused

import analogsim as asim
from analogsim.learning.rules.pulsed_transfer import _FastArray

RULES = ["pulsed-sgd", "tiki-taka", "mixed-precision"]
AGEING = {"cells.mapping": "pair", "ageing.drift": 0.1}
each_rule = pytest.mark.parametrize("rule", RULES)


@pytest.fixture(scope="module")
def few(digits):
    return replace(digits, x_train=digits.x_train[:192], y_train=digits.y_train[:192])


def fresh(seed=2):
    return asim.MLP([64, 12, 10], seed=seed)


def cells(net, chip):
    return [array.read().T for array in chip.residents[net].arrays]


def score(data, chip, rule, seed=0, net=None, **options):
    net = net or asim.MLP([64, 32, 10], seed=seed)
    with asim.connect(chip, seed) as connected:
        asim.train(net, data, connected, rule=rule, seed=seed, **{"epochs": 12} | options)
        return asim.evaluate(net, data, connected).accuracy


@each_rule
@pytest.mark.parametrize("chip", ["rpu", "soft-bounds", "generic", "fixed8"])
@pytest.mark.filterwarnings("ignore:.*near their bounds")  # Tiki-Taka swings on constant steps
def test_defaults_learn_digits(digits, rule, chip):
    assert score(digits, chip, rule) > (
        0.6 if (rule, chip) == ("pulsed-sgd", "soft-bounds") else 0.88
    )


def test_tiki_taka_beats_pulsed_sgd_on_soft_bounds_with_each_rate_tuned(digits):
    x, y = digits.x_train, digits.y_train
    tuning = replace(digits, x_train=x[300:], y_train=y[300:], x_test=x[:300], y_test=y[:300])
    scores = {}
    for rule in RULES[:2]:
        grid = [asim.SGD(rate, 0) for rate in (0.03, 0.1, 0.3)]
        best = max(grid, key=lambda sgd, r=rule: score(tuning, "soft-bounds", r, optimizer=sgd))
        scores[rule] = [score(digits, "soft-bounds", rule, seed, optimizer=best) for seed in (1, 2)]
    assert min(scores["tiki-taka"]) > max(scores["pulsed-sgd"]) + 0.03


def test_pulsed_sgd_on_rpu_comes_close_to_float(digits):
    pulsed = score(digits, "rpu", "pulsed-sgd", epochs=40)
    assert pulsed > score(digits, "ideal", "backprop", epochs=40) - 0.02


def test_tiki_taka_measures_each_cells_symmetry_point(digits):
    keys = {"pulse.asymmetry": 0.2, "pulse.asymmetry_spread": 0.2}
    design = profile(keys | {"pulse.bound_spread": 0.0}, "soft-bounds")
    fast = _FastArray(asim.connect(design), (40, 50))
    fast.find_symmetry_points(0.01)
    quiet, moves = asim.connect(profile({"pulse.noise": 0.0}, design)), []
    for sign in 1, -1:
        array = quiet.program(np.zeros((50, 40)), weight_range=1)
        array.pulse(np.full((50, 40), sign))
        moves.append(array.read().T)
        array.release()
    errors = fast.reference - (moves[0] + moves[1]) / (moves[0] - moves[1])
    assert errors.std() < 0.015 and abs(errors.mean()) < 0.003
    assert score(digits, profile(keys, "soft-bounds"), "tiki-taka") > 0.88


@each_rule
def test_the_weights_stay_in_the_cells_and_age_there(digits, rule):
    net, chip = fresh(), asim.connect(profile(AGEING, "generic"))
    history = asim.train(net, digits, chip, rule=rule, epochs=1)
    first_writes = 2 * net.weight_count * (2 if rule == "tiki-taka" else 1)
    assert history.counts.writes == first_writes and history.counts.pulses > 0
    assert asim.evaluate(net, digits, chip).counts.writes == 0
    np.testing.assert_equal(cells(net, chip), net.layers)
    assert asim.evaluate(net, digits, chip, age_s=999).counts.writes == 0
    shares = np.divide(*(np.abs(layers[0]).sum() for layers in (cells(net, chip), net.layers)))
    assert shares == pytest.approx(1000**-0.1, rel=0.02)


@pytest.mark.parametrize(("chip", "on_chip"), [("rpu", True), ("fixed8", False)])
def test_the_backward_product_runs_on_the_chip_where_it_can(few, chip, on_chip):
    history = asim.train(fresh(), few, chip, rule="pulsed-sgd", epochs=1)
    assert history.counts.vectors == 192 * (2 + on_chip)


@each_rule
@pytest.mark.parametrize(
    "chip", ["soft-bounds", profile(AGEING, "generic")], ids=["plain", "pairs"]
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, few, rule, chip):
    def session(**more):
        net = fresh()
        with asim.connect(chip, 7) as connected:
            history = asim.train(net, few, connected, rule=rule, batch_size=50, **more)
            return history, asim.evaluate(net, few, connected).predictions.tolist()

    def stop(_what, done, _total):
        if done == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        session(epochs=3, out=tmp_path, progress=stop)
    assert session(out=tmp_path, resume=True) == session(epochs=3)


def test_a_saved_run_meets_its_own_cells_and_is_written_to_any_other_chip(tmp_path, few):
    asim.train(fresh(), few, "generic", rule="pulsed-sgd", epochs=2, out=tmp_path)
    run = asim.load_run(tmp_path)
    for seed, same in (None, True), (5, False):
        asim.evaluate(run.net, few, chip := run.connect(seed=seed))
        assert np.array_equal(cells(run.net, chip)[0], run.net.layers[0]) == same


def test_the_commands_train_resume_and_evaluate(tmp_path):
    command = "train", "digits", "--out", tmp_path
    call_json(*command, "--chip", "fixed8", "--rule", "tiki-taka", "--epochs", 1)
    trained = call_json(*command, "--resume", "--epochs", 3)
    assert call_json("evaluate", tmp_path)["test_accuracy"] == trained["test_accuracy"] > 0.7


@each_rule
def test_a_served_board_trains_as_the_simulator_does(tmp_path, few, rule):
    options = {"rule": rule, "epochs": 2, "batch_size": 96}
    expected = asim.train(fresh(), few, "fixed8", **options)
    with asim.serve("fixed8") as board:
        asim.train(fresh(), few, board.address, **options | {"epochs": 1}, out=tmp_path)
        assert (
            asim.train(fresh(), few, board.address, **options, out=tmp_path, resume=True)
            == expected
        )
    design = profile({"array.inputs": 40, "array.outputs": 8}, "soft-bounds")
    with asim.serve(design) as board:
        served = asim.train(net := fresh(), few, board.address, **options)
    simulated = asim.train(own := fresh(), few, design, **options)
    assert served.losses[0] == simulated.losses[0]
    assert np.isclose(net.layers[0], own.layers[0], atol=1e-6).mean() > 0.99


@each_rule
def test_removed_weights_stay_removed(few, rule):
    net, chip = asim.remove_weights(fresh(), 0.3), asim.connect("rpu")
    before = deepcopy(net.layers)
    asim.train(net, few, chip, rule=rule, epochs=2)
    for held, layer, gone, old in zip(
        cells(net, chip), net.layers, net.removed, before, strict=True
    ):
        assert not held[gone].any() and not layer[gone].any() and (layer != old).any()


def test_a_damaged_copy_meets_the_same_cells_unless_they_have_aged(few):
    net, chip = fresh(), asim.connect(profile(AGEING, "generic"))
    asim.train(net, few, chip, rule="pulsed-sgd", epochs=1)
    damaged = asim.remove_weights(net, 0.2)
    for each in damaged, net:
        asim.evaluate(each, few, chip)
        np.testing.assert_equal(cells(each, chip), each.layers)
    chip.wait(10)
    with refused("aged or pulsed weights; release"):
        asim.evaluate(damaged, few, chip)


@pytest.mark.filterwarnings("ignore:.*near their bounds")
def test_training_goes_on_from_the_cells_and_other_rules_get_their_ranges_back(few):
    net, chip = fresh(), asim.connect("rpu")
    asim.train(net, few, chip, rule=asim.PulsedSGD(weight_range=0.35), epochs=1)
    assert asim.train(net, few, chip, rule="mixed-precision", epochs=1).counts.writes == 0
    history = asim.train(net, few, chip, optimizer=asim.Adam(0.05), epochs=5)
    assert np.abs(net.layers[0]).max() > 0.7 and history.clipped.weights == 0
    np.testing.assert_allclose(cells(net, chip)[0], net.layers[0], atol=1e-6)
    assert net.home.pulsed is None


@each_rule
def test_chips_with_neurons_learn(digits, rule):
    chip = profile({"pulse.step": 0.004}, "epsilon")
    assert (
        score(digits, chip, rule, net=asim.MLP([64, 30, 10], "sigmoid", "sigmoid"), epochs=25)
        > 0.85
    )


@each_rule
def test_the_recurrent_network_moves_as_backprop_moves_it(rule):
    data, moves = asim.load_dataset("dual-parity"), []
    for each in rule, "backprop":
        net, chip = (
            asim.SecondOrderRNN(4),
            profile({"pulse.step": 2e-3 if each == "tiki-taka" else 1e-4}),
        )
        sgd = asim.SGD(3 if each == "tiki-taka" else 0.1, 0)
        asim.train(net, data, chip, rule=each, epochs=3, optimizer=sgd)
        moves.append((net.layers[0] - asim.SecondOrderRNN(4).layers[0]).ravel())
    assert np.corrcoef(moves)[0, 1] > (0.5 if rule == "tiki-taka" else 0.9)


@pytest.mark.parametrize(
    "option",
    [
        {"step": 0.02},
        {"weight_range": 3},
        {"train_length": 4},
        {"fast_pulses": 1},
        {"transfer_every": 3},
    ],
)
def test_every_option_changes_the_run(few, option):
    rules = asim.TikiTaka(), asim.TikiTaka(**option)
    usual, changed = (asim.train(fresh(), few, "soft-bounds", rule=r, epochs=1) for r in rules)
    assert usual.weights_sha256 != changed.weights_sha256


def test_trains_that_are_too_short_are_reported(few):
    with pytest.warns(UserWarning, match="too short.*lower the learning rate from 50"):
        asim.train(fresh(), few, "rpu", rule="pulsed-sgd", optimizer=asim.SGD(50, 0), epochs=1)


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({"pulse.step": None}, {}, "needs cells that take pulses"),
        ({"array.tiles": 3}, {}, "needs 4 tiles.*has 3.*cannot take turns"),
        ({"weights.coding": "unsigned"}, {}, "one signed cell"),
        ({}, {"noise": asim.WeightNoise(0.1)}, "no noise can be injected"),
        ({}, {"optimizer": "adam"}, "cannot use Adam.*mixed-precision"),
        ({}, {"optimizer": asim.SGD(0.1)}, "momentum=0"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_any_write(few, keys, options, message):
    chip = asim.connect(profile(keys, "generic"))
    with refused(message):
        asim.train(fresh(), few, chip, rule="tiki-taka", **options)
    assert chip.counts.writes == 0


@each_rule
def test_tiles_that_hold_something_else_are_refused(few, rule):
    chip = asim.connect(profile({"array.tiles": 4}, "generic"))
    others = [chip.program(np.ones((2, 2))) for _ in range(3)]
    with refused("too few tiles"):
        asim.train(fresh(), few, chip, rule=rule)
    others.clear()
    asim.train(fresh(), few, chip, rule=rule, epochs=1)


@pytest.mark.parametrize("option", [{"step": 0}, {"train_length": 0.5}, {"fast_pulses": 40}])
def test_bad_options_are_named(option):
    with refused(next(iter(option))):
        asim.TikiTaka(**option)


def test_a_board_does_not_resume_over_a_simulated_runs_cells(few, tmp_path):
    settings = {"rule": "mixed-precision", "out": tmp_path, "epochs": 1}
    asim.train(fresh(), few, "generic", **settings)
    before = (tmp_path / "checkpoint.safetensors").read_bytes()
    with asim.serve("generic") as board, refused("a board cannot take over"):
        asim.train(fresh(), few, board.address, resume=True, **settings)
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == before


def test_weights_pulsed_after_compensated_drift_are_those_that_products_use(few):
    net, chip = fresh(), asim.connect(profile({"pulse.step": 0.002} | AGEING))
    asim.train(net, few, chip, rule="mixed-precision", epochs=2)
    asim.evaluate(net, few, chip, age_s=1e6)
    asim.train(net, few, chip, rule="mixed-precision", epochs=1)
    last = chip.residents[net].arrays[-1]
    np.testing.assert_allclose(last(np.eye(13)), net.layers[-1], atol=1e-5)


def test_pulsed_cells_come_back_when_only_their_reading_differs(few):
    keys, net = {"pulse.step": 0.002, "noise.mismatch": 0.3}, fresh()
    asim.train(net, few, profile(keys), rule="mixed-precision", epochs=1)
    chip = asim.connect(profile(keys | {"noise.output": 0.01, "costs.time_s": {"vectors": 1e-6}}))
    asim.evaluate(net, few, chip)
    assert all(map(np.array_equal, cells(net, chip), net.layers))


def test_cells_that_end_at_their_bounds_are_reported(few):
    with pytest.warns(UserWarning, match="cells are near their bounds"):
        asim.train(fresh(), few, "rpu", rule=asim.MixedPrecision(weight_range=0.05), epochs=2)
