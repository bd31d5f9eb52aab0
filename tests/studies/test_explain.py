import json
from html import escape

import numpy as np
import pytest
from support import profile, refused, uniform
from test_profiles import EVERY_KEY
from typer.testing import CliRunner

import analogsim as asim
from analogsim import explain
from analogsim.chips.boards.backend import BoardBackend
from analogsim.chips.boards.emulated import SimulatedBoard
from analogsim.cli.main import app
from analogsim.studies.explain.attribution import Measure, attribute, choices
from analogsim.studies.explain.sources import CONVERSIONS, DESIGN, EFFECTS, sources_of, varies
from analogsim.studies.explain.variants import variant
from device_profiles import shipped_names

SOURCE_OF = {key: source for source in (*CONVERSIONS, *EFFECTS) for key in source.keys}
TILES = {"array.inputs": 80, "array.outputs": 32}
SLICED = {"weights.bits": 4, "cells.slices": 3, "dac.bits": 3, "dac.serial": True}
FIXED = {"weights.bits": 3, "dac.bits": 3, "adc.bits": 4, "adc.coding": "twos-complement"}
FIXED |= {"fixed_point.accumulator_bits": 5, "fixed_point.overflow": "wrap", "array.inputs": 8}
CHAINED = {"neurons.chained": True, "dac.bits": 5, "adc.bits": 5, "noise.output": 0.05}
DESIGNS = {name: profile({}, name) for name in shipped_names()} | {
    "sliced": profile(SLICED | {"adc.bits": 4, "adc.full_scale": 2.0, "noise.write": 0.1}),
    "fixed": profile(FIXED | {"fixed_point.output_shift": 1, "faults.stuck_on": 0.1}),
    "chained": profile(CHAINED, "kakadu"),
    "signs": profile({"weights.bits": 1, "dac.bits": 1, "adc.bits": 1, "adc.full_scale": 2.0}),
}
DESIGNS |= {key: profile(needs | {key: value}) for key, (value, needs) in EVERY_KEY.items()}


def board(design, seed=0):
    return asim.Chip(BoardBackend(SimulatedBoard(design, seed), 0), "serial:test", 0, None)


def outputs(chip, later=False):
    """Weights and inputs go past a neuron chip's full scale, and have both signs."""
    chip.counters = (1000, 1000) if later else (0, 0)
    w, x = weights_and_inputs(chip.spec)
    array = chip.program(w)
    array.holding.forward.warns = False
    chip.wait(1.0, compensate=False)
    return chip.chain([array], x) if chip.profile.neurons.chained else array(x)


def weights_and_inputs(spec):
    return 1.2 * spec.neuron_gain * uniform(6, 10), 1.2 * uniform(40, 10, seed=1)


def test_every_key_belongs_to_one_source_or_causes_no_error():
    assert [key for key in EVERY_KEY if (key in SOURCE_OF) == key.startswith(DESIGN)] == []
    assert set(SOURCE_OF) <= set(EVERY_KEY)


@pytest.mark.parametrize("name", DESIGNS)
def test_the_sources_are_all_that_separates_a_chip_from_ideal_arithmetic(name):
    design = DESIGNS[name]
    sources, real = sources_of(design, aged=True), outputs(asim.connect(design, 3))
    np.testing.assert_array_equal(outputs(variant(design, 3, ())), real)
    w, x = weights_and_inputs((quiet := variant(design, 3, sources)).spec)
    curves = {None: lambda z: z, "tanh": np.tanh, "sigmoid": lambda z: (1 + np.tanh(z / 2)) / 2}
    np.testing.assert_allclose(outputs(quiet), curves[design.neurons.curve](x @ w.T), atol=1e-4)
    assert name not in SOURCE_OF or SOURCE_OF[name] in sources
    # One trial is enough for the sources that are not marked as random.
    random = [source for source in sources if varies(design, [source])]
    steady = [outputs(variant(design, 3, random), later) for later in (False, True)]
    np.testing.assert_array_equal(*steady)


@pytest.mark.parametrize("name", ["sliced", "fixed"])
@pytest.mark.parametrize("section", ["weights", "dac"])
def test_a_converter_alone_rounds_as_it_would_on_a_plain_chip(name, section):
    design, key = DESIGNS[name], f"{section}.bits"
    design = profile(
        {"fixed_point.accumulator_bits": 16, "adc.bits": 12} if name == "fixed" else {}, design
    )
    off = set(sources_of(design, aged=False)) - {SOURCE_OF[key]}
    plain = asim.connect(profile({key: design.stated()[key]}))
    np.testing.assert_allclose(outputs(variant(design, 0, off)), outputs(plain), atol=1e-4)


def test_turning_a_source_off_leaves_the_draws_of_the_others():
    keys = {
        "dac.bits": 3,
        "dac.coding": "unsigned",
        "weights.bits": 3,
        "weights.coding": "unsigned",
    }
    design = profile(keys | {"noise.output": 0.5})
    every, noise = set(sources_of(design, aged=False)), {SOURCE_OF["noise.output"]}
    whole, rounded, noisy, quiet = (
        outputs(variant(design, 0, off)) for off in ((), noise, every - noise, every)
    )
    assert (noisy - quiet).std() > 0.5
    np.testing.assert_allclose(whole - rounded, noisy - quiet, atol=1e-4)


def test_a_loss_is_shared_out_with_intervals_that_cover_the_truth():
    measures, rng, covered = [Measure("score", higher_is_better=True)], np.random.default_rng(0), []
    for _ in range(200):
        costs = {
            name: rng.normal(mean, 1, (8, 1)) for name, mean in zip("abc", (1, 5, 0), strict=True)
        }
        calls = []

        def score(on, costs=costs, calls=calls):
            calls.append(on)
            return 100 - sum(costs[name] for name in on) - 2 * ({"a", "b"} <= on)

        found = attribute("abc", measures, np.full((8, 1), 100.0), score)
        assert next(iter(found.parts)) == "b"
        assert sorted(map(sorted, calls)) == sorted(map(sorted, choices("abc")))
        assert found.interaction["score"].mean == pytest.approx(2)
        for view, truth in zip(found.parts["a"], (1, 3), strict=True):
            covered.append(view["score"].low < truth < view["score"].high)
    assert 0.91 < np.mean(covered) < 0.99


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"noise.read": 0.3}, "read noise"),
        ({"faults.stuck_on": 0.1}, "cells stuck on"),
        ({"weights.bits": 2}, "weight rounding"),
        ({"neurons.offset_mismatch": 2.0}, "neuron offset"),
    ],
)
def test_a_planted_source_is_the_one_found(trained, digits, keys, cause):
    found = explain(trained, digits, profile(keys, "generic"), trials=3)
    assert (found.cause, found.sources.ranked_by) == (cause, "accuracy")
    assert f"The largest cause is {cause}" in found.answer
    alone = sum(part.alone["accuracy"].mean for part in found.sources.parts.values())
    lost = found.ideal["accuracy"] - found.score["accuracy"].mean
    assert alone + found.sources.interaction["accuracy"].mean == pytest.approx(lost)


def test_a_few_unlucky_rows_do_not_decide_the_ranking():
    measures = Measure("accuracy", higher_is_better=True, least=0.01), Measure("error")
    scores = {"a": [0.989, 0.01], "b": [1.0, 0.05], "ab": [1.0, 0.051]}
    ideal = np.array([[1.0, 0.0]] * 2)
    found = attribute("ab", measures, ideal, lambda on: np.array([scores["".join(sorted(on))]] * 2))
    assert (found.ranked_by, list(found.parts)) == ("error", ["b", "a"])


def test_causes_that_mask_each_other_are_both_named(trained, digits):
    keys = {"faults.stuck_on": 0.7, "neurons.offset_mismatch": 50.0, "weights.bits": 6}
    found = explain(trained, digits, profile(keys), trials=2)
    assert list(found.sources.parts)[-1] == "weight rounding"
    assert found.sources.helpful == []
    assert found.sources.interaction["accuracy"].mean < -0.5
    assert "cells stuck on" in found.answer
    assert "neuron offset" in found.answer


def test_a_source_too_small_to_move_the_accuracy_is_still_ranked(trained, digits):
    keys = {"noise.mismatch": 0.004, "noise.write": 0.0005, "weights.bits": 12}
    found = explain(trained, digits, profile(keys), trials=3)
    assert list(found.sources.parts) == ["mismatch", "write noise", "weight rounding"]
    assert found.sources.ranked_by == "error"
    assert "little or no loss" in found.answer


@pytest.mark.parametrize("layer", [0, 1])
def test_a_planted_layer_is_the_one_found(digits, layer):
    """One huge weight to each output, from an input that is always zero, squeezes the others."""
    net = asim.MLP([64, 32, 10])
    asim.train(net, digits, epochs=3)
    net.layers[0][:, 0] = 0
    net.layers[layer][0] = 30
    found = explain(net, digits, profile({"noise.write": 0.01}), trials=10)
    assert found.worst_layer == max(found.layers, key=lambda name: found.layers[name].error)
    assert f"Layer {layer} does the most harm" in found.answer
    assert abs(found.by_layer.parts[f"layer {1 - layer}"].alone["accuracy"].mean) < 0.02


@pytest.mark.filterwarnings("ignore:outputs clip")
def test_planted_clipping_is_found_and_counted(trained, digits):
    design = profile({"dac.bits": 8, "dac.serial": True, "adc.full_scale": 0.5})
    found = explain(trained, digits, design, trials=2)
    assert found.cause == "ADC clipping"
    assert "of the outputs clip" in found.answer
    counted = sum(each.clipped.outputs * 7 * each.outputs for each in found.layers.values())
    assert counted * found.rows == pytest.approx(
        asim.evaluate(trained, digits, design).clipped.outputs
    )


def test_a_neuron_chips_fixed_ranges_clip_weights_and_inputs():
    net, x = asim.MLP([4, 2], "tanh", "tanh"), np.float32([[2, 0, 0, 0.5], [0, 0.5, 0, 0]])
    net.layers[0][:] = 0.25
    net.layers[0][1] = 3, -3
    found = explain(net, (x, np.array([1, 0])), profile({"neurons.curve": "tanh"}), trials=2)
    assert found.layers["layer 0"].clipped[:3] == (2 / 10, 1 / 10, 0)
    for name, (weight, first) in {"weight clipping": (1, 2), "input clipping": (3, 1)}.items():
        ideal = np.tanh([[0.875] * 2, [1.75, -1.25]])
        clipped = np.tanh([[0.375 + first / 4] * 2, [0.25 + weight / 2, 0.25 - weight / 2]])
        error = np.linalg.norm(clipped - ideal) / np.linalg.norm(ideal)
        assert found.sources.parts[name].alone["error"].mean == pytest.approx(error, 1e-4)


def test_a_narrow_adc_is_seen_in_the_small_inputs_that_it_forces(trained, digits):
    found = explain(
        trained, digits, profile({"adc.full_scale": 0.5, "noise.output": 0.06}), trials=2
    )
    assert found.cause == "output noise"
    assert "of full scale, which magnifies" in found.answer


@pytest.mark.parametrize("compensate", [True, False])
def test_age_is_a_source_and_the_chip_is_the_one_that_evaluate_meets(trained, digits, compensate):
    design = profile({"ageing.drift_spread": 0.2, "noise.output": 0.01, "noise.mismatch": 0.05})
    options = {"age_s": 86400, "compensate": compensate}
    found = explain(trained, digits, asim.connect(design, 5), trials=2, **options)
    assert found.cause == "drift"
    chip = asim.connect(design, 5)
    first = asim.evaluate(trained, digits, chip, **options).accuracy
    with refused("has aged on ideal.*age_s"):
        explain(trained, digits, chip)
    chip.release(trained)
    second = asim.evaluate(trained, digits, chip, **options).accuracy
    assert found.score["accuracy"].mean == pytest.approx((first + second) / 2)
    assert "drift" not in explain(trained, digits, design, trials=2).sources.parts


def test_a_network_that_has_learnt_its_tiles_is_worse_without_their_errors(digits):
    design = profile(TILES | {"noise.mismatch": 0.6, "noise.output": 0.01})
    net, chip = asim.MLP([64, 32, 10]), asim.connect(design, 2)
    others = chip.program(uniform(4, 4))
    asim.train(net, digits, chip, epochs=5)
    found = explain(net, digits, asim.connect(design, 2), trials=2)
    assert others.tiles == [0]
    assert [layer.tiles for layer in found.layers.values()] == [[1], [2]]
    assert found.sources.helpful == ["mismatch"]
    assert found.sources.parts["mismatch"].won_back["accuracy"].mean < -0.05
    assert "better on the chip" in found.answer
    assert "learns its errors" in found.answer
    assert explain(net, digits, asim.connect(design, 3), trials=2).cause == "mismatch"


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("chained", {"array.inputs": 80, "array.outputs": 16}),
        ("etann", {}),
        ("sliced", {}),
        ("fixed8", {}),
        ("brainscales2", {}),
        ("generic", {"array.inputs": 40, "array.tiles": 2}),
    ],
)
@pytest.mark.filterwarnings("ignore:outputs clip")
def test_each_kind_of_chip_is_scored_as_evaluate_scores_it(name, changes):
    x, net = uniform(50, 64), asim.MLP([64, 8, 6, 2], "tanh", "tanh")
    data, design = (x, x[:, :2].astype(float) / 2), profile(changes, DESIGNS[name])
    found, chip = explain(net, data, design, trials=2), asim.connect(design)
    scores = [(asim.evaluate(net, data, chip).rmse, chip.release(net))[0] for _ in range(2)]
    assert found.score["rmse"].mean == pytest.approx(np.mean(scores))
    assert found.ideal["rmse"] == asim.evaluate(net, data).rmse
    errors = [part.alone["error"].mean for part in found.by_layer.parts.values()]
    assert 0 < min(errors) < max(errors) < 1.2 * found.score["error"].mean
    assert name == "sliced" or np.linalg.norm(errors) == pytest.approx(
        found.score["error"].mean, 0.3
    )


def test_a_recurrent_network_is_explained():
    net, strings = asim.SecondOrderRNN(4), [f"{n:b}" for n in range(40)]
    data = strings, [text.count("1") % 2 for text in strings]
    found = explain(net, data, profile({"noise.read": 0.5, "dac.bits": 8}), trials=3)
    assert found.cause == "read noise"
    assert found.by_layer.lost == found.sources.lost


@pytest.mark.parametrize("base", ["generic", "fixed8"])
def test_pulsed_weights_stay_in_their_cells(digits, base):
    design, net = profile(TILES, base), asim.MLP([64, 10])
    rule = asim.PulsedSGD()
    asim.train(net, digits, design, rule=rule, epochs=1)
    found, chip = explain(net, digits, design, trials=2), asim.connect(design)
    scores = [(asim.evaluate(net, digits, chip).accuracy, chip.release(net))[0] for _ in range(2)]
    assert found.score["accuracy"].mean == pytest.approx(np.mean(scores))
    assert not {"weight rounding", "mismatch", "write noise"} & set(found.sources.parts)
    assert "already has these in it: weight rounding" in found.notes[0]
    errors = [part.alone["error"].mean for part in found.sources.parts.values()]
    assert np.linalg.norm(errors) == pytest.approx(found.score["error"].mean, 0.2)


BOARD = profile(TILES | {"noise.mismatch": 0.4}, "generic")


def test_a_board_matches_its_own_profile_to_within_noise(trained, digits):
    with asim.serve(BOARD, 4) as served, asim.connect(served.address, 4) as chip:
        found = explain(trained, digits, chip, twin=BOARD, trials=3)
        assert chip.counts.writes == trained.weight_count
    assert found.twin.is_trusted
    assert found.cause == "mismatch"
    for name, gap in found.twin.gaps.items():
        assert gap.gap == pytest.approx(gap.noise, 0.15)
        assert gap.twin_error == pytest.approx(found.layers[name].error, 0.1)


@pytest.mark.parametrize(
    ("changes", "seed"), [({}, 1), ({"noise.output": 0.3}, 0), ({"noise.read": None}, 0)]
)
def test_a_wrong_twin_shows_as_a_gap(trained, digits, changes, seed):
    design = profile({"noise.mismatch": 0.1, "noise.read": 0.04}, BOARD)
    found = explain(trained, digits, board(design, seed), twin=profile(changes, design), trials=2)
    assert found.twin.differing == ["layer 0", "layer 1"]
    assert "may hold for the twin alone" in found.answer


def test_a_poor_twin_is_said_to_be_one(trained, digits):
    design = profile(TILES | {"noise.read": 0.05})
    poor = design.model_copy(update={"caution": "this profile is a poor fit."})
    found = explain(trained, digits, board(design), twin=poor, trials=2)
    assert not found.twin.differing
    assert not found.summary()["twin"]["trusted"]
    assert "poor fit" in found.answer


def test_cells_that_wear_or_hold_pulses_are_not_characterised(trained, digits):
    chip = board(profile({"array.tiles": 2, "array.writes_wear": True}, BOARD))
    found = explain(trained, digits, chip, trials=2)
    assert (found.sources, chip.counts.writes) == (None, trained.weight_count)
    assert "writes wear them" in found.notes[0]
    assert "largest error" in found.answer
    net, chip = asim.MLP([64, 10]), board(BOARD)
    asim.train(net, digits, chip, rule=asim.PulsedSGD(), epochs=1)
    written = chip.counts.writes
    assert "pulsed or aged weights" in explain(net, digits, chip, trials=2).notes[0]
    assert explain(net, digits, chip, twin=BOARD, trials=2).twin.is_trusted
    assert chip.counts.writes == written
    assert "written again" in explain(net, digits, board(BOARD), twin=BOARD, trials=2).notes[0]


def test_mistakes_are_refused(trained, digits):
    with refused("needs no twin"):
        explain(trained, digits, "generic", twin="generic")
    with refused("trials is 1; use a whole number from 2"):
        explain(trained, digits, "generic", trials=1)
    with refused("give an age"):
        explain(trained, digits, "pcm", compensate=False)
    with refused("is past the"):
        explain(trained, digits, "pcm", age_s=1e9)
    with refused("has no neurons and the twin etann has tanh"):
        explain(trained, digits, chip := board(BOARD), twin="etann")
    with refused("is past the"):
        explain(trained, digits, chip, twin="pcm", age_s=1e9)
    assert chip.counts.writes == 0


def test_the_command_makes_a_boards_twin_and_overwrites_nothing(digits, tmp_path):
    asim.train(asim.MLP([64, 10]), digits, epochs=3, out=tmp_path)
    design = profile(TILES | {"noise.mismatch": 0.5, "noise.output": 0.02, "array.tiles": 1})
    design = design.model_copy(update={"name": "<b>$1$"})
    with asim.serve(design, 7) as served:
        arguments = ["explain", str(tmp_path), "--chip", served.address, "--trials", "2"]
        first = CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False)
        result = json.loads(first.stdout)
        second = CliRunner().invoke(app, [*arguments, "--twin", result["twin_profile"]])
    assert "No --twin was given" in first.stderr
    assert (result["cause"], result["twin"]["trusted"]) == ("mismatch", True)
    assert result["sources"]["parts"]["mismatch"]["won_back"]["accuracy"]["low"] > 0
    assert "The largest cause is mismatch" in " ".join(second.stdout.split())
    assert "explain-2.html" in second.stdout
    page = (tmp_path / "explain.html").read_text("utf-8")
    assert page.count("<img") == 2
    assert escape("<b>$1$") in page
    assert "<b>" not in page
