"""Training and scoring on chips with neurons, transposed products, faults, wires and age."""

import json
from copy import deepcopy

import numpy as np
import pytest
from support import attempt, call_json, profile, refused, uniform

import analogsim as asim

ROWS = uniform(40, 5), np.arange(40) % 3
STRINGS = ["", "0", "1", "01", "110", "1011"], [1, 0, 1, 0, 0, 1]
FAULTS = {"noise.mismatch": 0.3, "faults.stuck_off": 0.1}


def neurons(curve="tanh", gain=8.0, chained=False, **more):
    return profile(
        {"neurons.curve": curve, "neurons.gain": gain, "neurons.chained": chained} | more
    )


def trained_copy(start, data, chip, **settings):
    net = deepcopy(start)
    asim.train(net, data, chip, **{"epochs": 3} | settings)
    return np.concatenate([layer.ravel() for layer in net.layers])


@pytest.mark.parametrize(
    ("net", "data", "noise"),
    [
        (asim.MLP([5, 6, 4, 3]), ROWS, None),
        (asim.SecondOrderRNN(3), STRINGS, None),
        (asim.SecondOrderRNN(3), STRINGS, asim.WeightNoise(0.3)),
    ],
)
def test_the_transposed_product_stands_in_for_the_hosts(net, data, noise):
    rules = asim.Backprop(), asim.Backprop(transposed=True)
    for keys, alike in ({}, True), ({"noise.mismatch": 0.3}, False):
        host, chip = (trained_copy(net, data, profile(keys), rule=r, noise=noise) for r in rules)
        assert np.allclose(host, chip, atol=1e-4) == alike


def test_the_transposed_product_is_refused_where_there_is_none(tmp_path):
    rule, chip = asim.Backprop(transposed=True), asim.connect(profile({"array.transposes": False}))
    with refused("needs a transposed product, which ideal lacks; leave out transposed"):
        asim.train(asim.MLP([5, 6, 3]), ROWS, chip, rule=rule, out=tmp_path / "run")
    assert not chip.counts.writes and not (tmp_path / "run").exists()
    with refused("no backward product"):
        asim.train(asim.MLP([5, 3]), ROWS, rule=rule)


@pytest.mark.parametrize(
    ("net", "data", "rule"),
    [
        (asim.MLP([5, 6, 3], "tanh", "tanh"), ROWS, "backprop"),
        (asim.MLP([5, 6, 3], "sigmoid", "sigmoid"), ROWS, "virtual-targets"),
        (asim.SecondOrderRNN(3), STRINGS, "backprop"),
    ],
)
def test_perfect_neurons_on_the_chip_train_as_the_hosts_do(net, data, rule):
    host, chip = (trained_copy(net, data, c, rule=rule) for c in ("ideal", neurons(net.output)))
    np.testing.assert_allclose(chip, host, atol=1e-4)


@pytest.mark.parametrize("chained", [False, True])
def test_scores_and_sweeps_are_the_same_through_perfect_neurons(chained):
    net, chip = asim.MLP([5, 6, 3], "tanh", "tanh"), neurons(chained=chained)
    asim.train(net, ROWS, epochs=5)
    assert asim.evaluate(net, ROWS, chip) == asim.evaluate(net, ROWS)
    assert (asim.predict(net, ROWS[0], chip) == asim.predict(net, ROWS[0])).all()
    host, there = (asim.fault_sweep(net, ROWS, c, trials=2) for c in ("ideal", chip))
    assert host["mean"].tolist() == there["mean"].tolist()


def test_weights_and_inputs_are_kept_within_a_neuron_chips_ranges():
    net = asim.MLP([5, 6, 3], "sigmoid", "sigmoid")
    chip = neurons("sigmoid", 1.0, **{"dac.bits": 8, "dac.coding": "unsigned", "noise.output": 0.3})
    history = asim.train(net, ROWS, chip, optimizer=asim.Adam(0.1), epochs=20)
    assert max(np.abs(layer).max() for layer in net.layers) == 1
    assert history.clipped[:2] == (0, 0)


def test_what_neurons_cannot_run_is_refused_with_what_they_can():
    tanh = asim.MLP([5, 6, 3], "tanh", "tanh")
    for call in asim.train, asim.evaluate:
        with refused(r'uses relu and linear; train MLP\(\[5, 6, 3\], "tanh", "tanh"\)'):
            call(asim.MLP([5, 6, 3]), ROWS, neurons())
    with refused("use one of weight-perturbation, node-perturbation, spsa"):
        asim.train(tanh, ROWS, neurons(chained=True))
    with refused("layer 1 has 7 inputs.*at most 6"):
        asim.train(tanh, ROWS, neurons(**{"array.inputs": 6}))
    with refused("recurrent network needs sigmoid"):
        asim.train(asim.SecondOrderRNN(2), STRINGS, neurons())
    with refused("goes back through the host"):
        asim.train(asim.SecondOrderRNN(2), STRINGS, neurons("sigmoid", chained=True), rule="spsa")


def test_training_in_the_loop_wins_back_what_faults_cost(digits):
    """Over two chips. benchmarks/rules.py has more, behind a serial port."""
    scores = np.zeros(4)
    for seed in range(2):
        moved, fresh = (asim.MLP([64, 64, 10], seed=seed) for _ in range(2))
        chip = asim.connect(profile(FAULTS, "generic"), seed)
        asim.train(moved, digits, seed=seed)
        scores[:2] += [asim.evaluate(moved, digits, each).accuracy for each in ("ideal", chip)]
        for place, net in enumerate([moved, fresh], 2):
            asim.train(net, digits, chip, seed=seed)
            scores[place] += asim.evaluate(net, digits, chip).accuracy
            chip.release(net)
    ideal, moved = scores[:2]
    assert ideal - moved > 0.1 and ((scores[2:] - moved) / (ideal - moved)).min() > 0.9


def test_dead_synapses_are_found_and_held_at_zero_through_a_resume(digits, tmp_path):
    design, whole = profile({"faults.stuck_off": 0.1}, "generic"), asim.MLP([64, 8, 10])
    asim.train(whole, digits, design, epochs=30)
    assert asim.evaluate(whole, digits, design).accuracy > 0.85
    for epochs in 5, 30:
        settings = {"epochs": epochs, "out": tmp_path, "resume": epochs > 5}
        history = asim.train(asim.MLP([64, 8, 10]), digits, design, **settings)
    assert history.weights_sha256 == whole.weights_sha256
    state, chip = asim.load_run(tmp_path).checkpoint.state, asim.connect(design)
    arrays = [chip.program(np.ones(layer.T.shape)) for layer in whole.layers]
    for index, layer in enumerate(whole.layers):
        found, dead = state[f"silent.{index}"], arrays[index].read().T == 0
        assert found.any() and dead[found].all() and not layer[found].any()


def test_scoring_can_wait_for_drift_with_or_without_compensation():
    x, net = uniform(200, 30), asim.MLP([30, 1])
    data = x, x @ net.weights[0][0]
    new, aged, compensated = (
        asim.evaluate(net, data, "pcm", **waiting).rmse
        for waiting in ({}, {"age_s": 1e7, "compensate": False}, {"age_s": 1e7})
    )
    assert max(new, compensated) < 0.6 * aged
    with refused("give an age too"):
        asim.evaluate(net, data, "pcm", compensate=False)
    with refused("age_s is -1"):
        asim.evaluate(net, data, "pcm", age_s=-1)


def test_each_call_counts_its_own_work():
    net, chip = asim.MLP([5, 6, 3]), asim.connect("ideal")
    history, result = asim.train(net, ROWS, chip, epochs=2), asim.evaluate(net, ROWS, chip)
    assert history.counts.multiplies == 2 * result.counts.multiplies == 80 * net.weight_count
    assert history.counts.writes == (1 + 4 + 1) * net.weight_count and not result.counts.writes
    assert history.wire_error is None


def test_steps_use_the_quick_wire_model_and_scores_the_exact_one():
    design = profile({"cells.mapping": "pair", "wires.segment_ohms": 300.0, "wires.cell_ohms": 1e4})
    data, net, chip = (ROWS[0], uniform(40, 3, seed=1)), asim.MLP([5, 20, 3]), asim.connect(design)
    history = asim.train(net, data, chip, epochs=1, batch_size=40, optimizer=asim.SGD(1e-12))
    exact = asim.evaluate(net, data, design).predictions
    assert (asim.evaluate(net, data, chip).predictions == exact).all()
    exact_loss = np.square((exact - data[1]) / net.encoding.target_scale[1]).sum(1).mean() / 2
    assert 1e-5 < abs(history.losses[0] / exact_loss - 1) < 0.01 and 0 < history.wire_error < 0.1


def test_the_command_suits_the_network_to_the_chip(tmp_path):
    result = call_json("train", "digits", "--chip", "etann", "--out", tmp_path)
    assert result["test_accuracy"] > 0.93 and not result["clipped"]["weights"]
    assert result["counts"]["multiplies"] == 60 * 1438 * (65 * 64 + 65 * 10)


def test_a_rules_options_are_kept_on_resuming(tmp_path):
    command = "train", "parity-3", "--out", tmp_path, "--epochs"
    call_json(*command, 2, "--chip", "kakadu", "--rule", "spsa", "--rule-option", "size=0.25")
    saved = json.loads((tmp_path / "run.json").read_text())
    net, rule = asim.MLP(**saved["network"]), asim.SPSA(0.25)
    history = asim.train(net, asim.load_dataset("parity-3"), "kakadu", rule=rule, epochs=5)
    assert call_json(*command, 5, "--resume")["weights_sha256"] == history.weights_sha256
    assert "a setting of backprop" in attempt(*command, 6, "--resume", "--transposed").stderr


@pytest.mark.parametrize("keys", [{"weights.bits": 2}, {"noise.output": 0.4}, FAULTS])
def test_only_dead_synapses_are_held_at_zero(digits, keys):
    history = asim.train(asim.MLP([64, 16, 10]), digits, profile(keys), epochs=8)
    assert (history.dead_synapses > 0) == (keys is FAULTS)


def test_a_tolerance_that_a_wrong_class_could_meet_is_refused():
    net = asim.MLP([5, 4, 3], "sigmoid", "sigmoid")
    for call in asim.train, asim.evaluate:
        with refused("could meet with the wrong class; use at most 0.5"):
            call(net, ROWS, tolerance=0.7)


def test_a_damaged_copy_ages_on_the_tiles_of_its_original():
    net, chip = asim.MLP([5, 4, 3]), asim.connect("pcm")
    asim.train(net, ROWS, chip, epochs=1)
    asim.evaluate(damaged := asim.remove_weights(net, 0.1), ROWS, chip, age_s=1e5)
    assert chip.residents[damaged].arrays[0].compensation > 1.2


def test_a_resume_does_not_bring_removed_weights_back(tmp_path):
    asim.train(net := asim.MLP([5, 4, 3]), ROWS, epochs=1, out=tmp_path)
    with refused("they would come back"):
        asim.train(asim.remove_weights(net, 0.5), ROWS, epochs=2, out=tmp_path, resume=True)


def test_the_default_rate_suits_a_batch_of_one(digits):
    asim.train(net := asim.MLP([64, 32, 10]), digits, batch_size=1, epochs=2)
    assert asim.evaluate(net, digits).accuracy > 0.9


def test_weight_perturbation_warns_of_its_cost_on_a_large_network():
    def stop(*_):
        raise KeyboardInterrupt

    with pytest.warns(UserWarning, match="2,023 times a step"), pytest.raises(KeyboardInterrupt):
        asim.train(asim.MLP([5, 112, 3]), ROWS, rule="weight-perturbation", progress=stop)
