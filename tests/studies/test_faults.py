import runpy
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import ROOT, refused, uniform

import analogsim as asim
from analogsim.kernels.orders import permutation
from analogsim.kernels.streams import Source
from analogsim.studies.faults import RemovalOrder
from analogsim.studies.report import Section, write_report
from analogsim.studies.statistics import mean_interval


def test_the_example_shows_digits_accuracy_and_the_gain_from_noise(digits, tmp_path, monkeypatch):
    """With the default settings, which were chosen on a split of the training rows."""
    monkeypatch.chdir(tmp_path)
    with patch.object(asim, "train", wraps=asim.train) as train:
        tables = runpy.run_path(str(ROOT / "examples/remove_weights.py"))["tables"]
    accuracies = [asim.evaluate(call.args[0], digits).accuracy for call in train.call_args_list]
    assert len(accuracies) == 10 and min(accuracies) >= 0.96
    assert (tmp_path / "faults.png").exists()
    plain, noisy = (
        tables[f"{amplitude} injected noise"].set_index("fraction").loc[0.2]
        for amplitude in ("0%", "40%")
    )
    assert noisy["mean"] - plain["mean"] >= 0.04
    assert noisy.low > plain.high


@given(st.floats(0, 1), st.integers(0, 2**63 - 1))
def test_an_exact_share_goes_and_the_original_is_untouched(fraction, seed):
    net = asim.MLP([9, 7, 3])
    for bias in net.biases:
        bias[:] = 1
    before = net.weights_sha256
    damaged = asim.remove_weights(net, fraction, seed)
    assert sum((layer == 0).sum() for layer in damaged.layers) == round(fraction * 94)
    assert (net.weights_sha256, net.removed) == (before, None)


def test_masks_follow_one_permutation_even_where_its_words_nearly_tie():
    shapes, index = [(700, 500), (3, 7)], 3 << 32 | 1
    before = [np.zeros(shape, np.bool_) for shape in shapes]
    before[0][::7] = True
    left = np.flatnonzero(~np.concatenate(before, axis=None))
    order = left[permutation(left.size, 2**63 - 1, Source.REMOVAL, index)]
    removal = RemovalOrder(shapes, before, 2**63 - 1, index)
    for fraction in 0, 1e-5, *np.random.default_rng(0).random(10), 1:
        expected = np.concatenate(before, axis=None)
        expected[order[: round(fraction * left.size)]] = True
        assert np.array_equal(np.concatenate(removal.masks(fraction), axis=None), expected)


def test_every_weight_and_bias_is_as_likely_to_go():
    net = asim.MLP([3, 4, 2])
    masks = [asim.remove_weights(net, 0.3, seed).removed for seed in range(1000)]
    counts = np.sum([np.concatenate([m.ravel() for m in mask]) for mask in masks], 0)
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("kind", ["multiplicative", "additive"])
def test_removed_weights_stay_gone_through_retraining(digits, trained, kind):
    damaged = asim.remove_weights(trained, 0.4)
    with asim.connect("generic") as chip:
        before = asim.evaluate(damaged, digits, chip).accuracy
        asim.train(damaged, digits, chip, noise=asim.WeightNoise(0.05, kind), epochs=5)
        assert before < 0.8 < 0.9 < asim.evaluate(damaged, digits, chip).accuracy
        on_chip = [array.read().T for array in chip.residents[damaged].arrays]
    for layer, cells, gone in zip(damaged.layers, on_chip, damaged.removed, strict=True):
        assert not layer[gone].any() and not cells[gone].any()


def test_the_sweep_equals_removing_by_hand(digits, trained):
    table = asim.fault_sweep(trained, digits, fractions=[0, 0.3, 1], trials=200)
    assert list(table.columns[:4]) == ["fraction", "mean", "low", "high"]
    assert table.removed.tolist() == [0, 723, 2410]
    clean, some, everything = (row for _, row in table.iterrows())
    assert clean.low == clean["mean"] == clean.high == asim.evaluate(trained, digits).accuracy
    assert everything["mean"] == np.mean(digits.y_test == 0)
    rng, scores = np.random.default_rng(0), []
    for _ in range(200):
        first, second = (layer * (rng.random(layer.shape) > 0.3) for layer in trained.layers)
        hidden = np.maximum(trained.encoding.inputs(digits.x_test) @ first, 0)
        scores.append(np.mean((hidden @ second[:-1] + second[-1]).argmax(1) == digits.y_test))
    error = stats.sem(scores)
    assert abs(some["mean"] - np.mean(scores)) < 5 * error
    assert some.high - some["mean"] == pytest.approx(1.97 * error, rel=0.25)


def test_a_sweep_repeats_and_leaves_the_chip_as_it_was(digits, trained):
    with asim.connect(asim.load_profile("ideal", {"noise.write": 0.1})) as chip:
        before = asim.evaluate(trained, digits, chip).predictions
        first, again, other = (
            asim.fault_sweep(trained, digits, chip, fractions=[0.5], trials=3, seed=seed)
            for seed in (0, 0, 1)
        )
        assert first.equals(again) and not first.equals(other)
        assert np.array_equal(asim.evaluate(trained, digits, chip).predictions, before)


def test_a_board_gives_the_same_table_and_says_how_it_removed(digits, trained):
    settings = {"fractions": [0.2, 0], "trials": 2}
    with asim.serve("fixed8") as board:
        served = asim.fault_sweep(trained, digits, board.address, **settings)
    simulated = asim.fault_sweep(trained, digits, "fixed8", **settings)
    assert (served.removal[0], simulated.removal[0]) == ("written to zero", "disconnected")
    assert served.drop(columns="removal").equals(simulated.drop(columns="removal"))


def test_masks_within_a_network_are_not_counted_as_independent(digits, trained):
    nets = [trained, asim.MLP(trained.sizes)]
    row = asim.fault_sweep(nets, digits, fractions=[0.01], trials=30).iloc[0]
    assert (row.varied, row.low, row.high) == ("networks", 0, 1)


def test_regression_is_scored_by_its_error():
    data, net = (uniform(200, 3), uniform(200, 3).sum(1) * 100), asim.MLP([3, 16, 1])
    asim.train(net, data)
    table = asim.fault_sweep(net, data, fractions=[0, 0.5], trials=5)
    assert table.metric[0] == "rmse"
    assert table["mean"][0] < 10 < 30 < table["mean"][1]


def test_intervals_cover_at_their_stated_rate():
    samples = np.random.default_rng(0).normal(size=(4000, 4))
    covered = sum(low < 0 < high for _, low, high in map(mean_interval, samples))
    assert stats.binomtest(covered, 4000, 0.95).pvalue > 1e-3
    assert np.isnan(mean_interval([1.0]).low)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fractions": [0, 20]}, r"a fraction is 20; .*\(for 20%, write 0.2\)"),
        ({"fractions": [np.nan]}, "a fraction is nan"),
        ({"fractions": 0.2}, r"list some, as in \[0, 0.1, 0.2\]"),
        ({"trials": 0}, "trials is 0"),
        ({"trials": 10**9}, "trials is 1000000000"),
    ],
)
def test_mistakes_are_named(digits, trained, settings, message):
    with refused(message):
        asim.fault_sweep(trained, digits, **settings)


def test_users_text_stays_text_in_plots_and_reports(tmp_path, digits, trained):
    table, text = asim.fault_sweep(trained, digits, trials=2), r"<script>$\oops$"
    figure = asim.plot_faults({text: table}, tmp_path / "plot.png")
    assert figure.axes[0].lines[0].get_ydata().tolist() == table["mean"].tolist()
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    write_report(tmp_path / "page.html", text, [Section(text, [text], figure, [[text], [text]])])
    page = (tmp_path / "page.html").read_text()
    assert "<script>" not in page and page.count("&lt;script&gt;") == 7


def test_input_noise_costs_what_a_gaussian_should(tmp_path):
    net, data = asim.MLP([1, 1]), ([[0], [1]] * 500, [0, 1] * 500)
    net.layers[0][:, 0] = 1, 0
    table = asim.input_noise_sweep(net, data, sigmas=[0, 0.25, 0.5], trials=40)
    np.testing.assert_allclose(table["mean"], [1, 0.9772, 0.8413], atol=0.006)
    assert table.low[2] < table.high[2] and table.varied[0] == "draws"
    assert (
        asim.plot_faults(table, tmp_path / "a.png").axes[0].get_xlabel().startswith("Input noise")
    )
    with refused("these are strings"):
        asim.input_noise_sweep(asim.SecondOrderRNN(2), (["0", "1"], [0, 1]))
