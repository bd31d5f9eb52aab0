import json
from collections import OrderedDict
from html import escape

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import randn
from support import profile, refused
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.utils.data import DataLoader

import analogsim as asim
import analogsim.torch as at
from analogsim.torch.conversion import stay_of

X = randn(32, 2, 8)[:, 0]  # strided, as a first token is
BOARD = profile({"array.inputs": 16, "array.outputs": 8, "noise.mismatch": 0.3}, "generic")


def seeded(make):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return make()


def small():
    return seeded(lambda: nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 4)))


def distance_from(model, x=X):
    """A metric for which lower is better."""
    expected = model.eval()(x).detach()
    return lambda other: (other(x) - expected).square().mean()


def explained(model, chip, x=X, **options):
    analog = at.convert(model, chip)
    options = {"higher_is_better": False, "trials": 2} | options
    return at.explain(analog, distance_from(model, x), **options)


def cells(model):
    return [array.read() for matrix in stay_of(model).matrices for array in matrix.arrays]


class Twin(nn.Module):
    """An `MLP`, whose biases are weights on an input of one."""

    def __init__(self, net):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*each.shape, bias=False) for each in net.layers)
        for own, each in zip(self.layers, net.layers, strict=True):
            own.weight.data = torch.tensor(each.T).contiguous()

    def forward(self, x):
        return self.layers[1](functional.pad(self.layers[0](x).relu(), (0, 1), value=1))


@pytest.fixture
def accuracy(trained, digits):
    x, y = torch.tensor(trained.encoding.inputs(digits.x_test)), torch.tensor(digits.y_test)
    return lambda model: (model(x).argmax(1) == y).double().mean()


def test_a_sweep_equals_that_of_an_equal_network(trained, digits, accuracy):
    options = {"fractions": [0.3, 0, 0.1], "trials": 3, "seed": 5}
    found = at.fault_sweep(at.convert(Twin(trained), "generic"), accuracy, **options)
    expected = asim.fault_sweep(trained, digits, "generic", **options)
    assert list(found) == list(expected)
    pd.testing.assert_frame_equal(*(t.drop(columns=["metric", "split"]) for t in (found, expected)))
    assert asim.plot_faults(found).axes[0].get_ylabel() == "Metric"


@pytest.mark.parametrize("age_s", [None, 1e5])
def test_an_explanation_equals_that_of_an_equal_network(trained, digits, accuracy, age_s):
    net, design = asim.remove_weights(trained, 0.1), "pcm" if age_s else "generic"
    analog = at.remove_weights(at.convert(Twin(trained), design), 0.1)
    found = at.explain(analog, accuracy, trials=2, age_s=age_s)
    expected = asim.explain(net, digits, design, trials=2, age_s=age_s)
    assert list(found.layers.values()) == list(expected.layers.values())
    assert list(found.sources.parts) == list(expected.sources.parts)
    for key in "sources", "by_layer":
        parts = (getattr(each, key).parts.values() for each in (found, expected))
        for own, other in zip(*parts, strict=True):
            assert own.won_back["metric"] == pytest.approx(other.won_back["accuracy"])
            assert own.alone["error"] == pytest.approx(other.alone["error"])


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(7, 4), nn.Conv1d(4, 4, 3, groups=2)
        self.norm, self.gru = nn.BatchNorm1d(4), nn.GRU(4, 4)
        self.attention, self.digital = nn.MultiheadAttention(4, 2), nn.Linear(4, 4)
        self.first, self.again, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 7)
        self.again.weight, self.head.weight = self.first.weight, self.table.weight

    def forward(self, tokens):
        x = self.gru(self.norm(self.conv(self.table(tokens).mT)).mT)[0]
        x = self.digital(self.attention(x, x, x)[0])
        return {"logits": self.head(self.again(self.first(x))), "tokens": tokens}


TOKENS = torch.arange(15).view(3, 5) % 7


def mixed(chip, **options):
    return at.convert(seeded(Mixed), chip, exclude="digital", **options)


def size(model):
    return model(TOKENS)["logits"].square().mean()


@settings(max_examples=8)
@given(st.floats(0, 1), st.integers(0, 2**63 - 1))
def test_an_exact_share_of_the_weights_on_the_chip_goes(fraction, seed):
    analog, seen = mixed("ideal"), []

    def metric(model):
        seen.append(np.concatenate(cells(model), axis=None) == 0)
        return size(model)

    row = at.fault_sweep(analog, metric, fractions=[fraction], trials=1, seed=seed).iloc[0]
    assert row.weights == 24 + 96 + 64 + 16 + 28
    assert row.removed == seen[0].sum() == round(fraction * row.weights)
    damaged = at.remove_weights(analog, fraction, seed).eval()
    assert metric(damaged).item() == pytest.approx(row["mean"], 1e-4)
    assert np.array_equal(*seen)
    assert torch.equal(damaged.table.weight, analog.table.weight)
    assert all(each.all() for each in cells(analog))


@pytest.mark.parametrize("study", [at.fault_sweep, at.explain])
@pytest.mark.parametrize("stop", [None, KeyboardInterrupt])
def test_a_model_is_left_as_it_was(study, stop):
    chip = asim.connect(profile({"noise.write": 0.1, "ageing.drift": 0.05}))
    analog = at.remove_weights(mixed(chip, noise=asim.WeightNoise(0.5)), 0.1)
    analog.gru.eval()
    chip.wait(1e4 if study is at.fault_sweep else 0)

    def state():
        modes = [each.training for each in analog.modules()]
        gains = [a.compensation for each in stay_of(analog).matrices for a in each.arrays]
        return analog.state_dict(), modes, cells(analog), gains, torch.get_rng_state()

    def metric(model):
        calls.append(torch.rand(1).item())
        assert not (torch.is_grad_enabled() or any(each.training for each in model.modules()))
        score = size(model)
        model.train()  # as many a scoring function does
        if stop and len(calls) == 5:
            raise stop
        return score

    before, calls = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, state()), []
    with pytest.raises(stop) if stop else torch.enable_grad():
        study(analog, metric, trials=2, **({"top_layers": 1} if study is at.explain else {}))
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert len(set(calls)) == 1
    assert not analog._forward_hooks
    assert not any(matrix.through for matrix in stay_of(analog).matrices)


def test_a_sweep_meets_the_chips_age_and_is_not_clipped():
    chip = asim.connect(profile({"ageing.drift": 0.1}))
    analog = at.convert(small(), chip)
    chip.wait(1e6, compensate=False)

    def metric(model):
        return -1000 * model(X).square().mean().item()

    table = at.fault_sweep(analog, metric, fractions=[0, 0.5], trials=3)
    assert table["mean"][0] == metric(analog) != pytest.approx(metric(small()), 0.05)
    assert table.low[1] < table["mean"][1] < table.high[1] < -1


def test_several_models_count_once_each_and_a_part_can_be_swept():
    models = [at.convert(small(), asim.connect("generic", seed)) for seed in (3, 4)]
    row = at.fault_sweep(models, distance_from(small()), fractions=[0.2], trials=2).iloc[0]
    assert (row.varied, row.networks, row.chip_seed) == ("networks", 2, "3, 4")
    part = at.fault_sweep(
        models[0][2], lambda _: models[0](X).std(0).sum(), fractions=[1], trials=1
    )
    assert part.weights[0] == 24
    with refused("several of the same sizes"):
        at.fault_sweep([models[0], mixed("ideal")], size)


def test_removed_weights_stay_gone_through_training_and_ageing():
    chip = asim.connect("pcm")
    damaged = at.convert(small(), chip, noise=asim.WeightNoise(0.1, "additive"))
    damaged = at.remove_weights(at.remove_weights(damaged, 0.25), 0.5, seed=1)
    gone, start = [damaged[i].weight == 0 for i in (0, 2)], damaged[0].weight.clone()
    assert sum(each.sum() for each in gone) == 18 + 27
    optimizer = torch.optim.AdamW(damaged.parameters(), 0.1)
    for _ in range(3):
        damaged(X).square().sum().backward()
        optimizer.step()
    assert torch.equal(damaged[0].weight == start, gone[0])
    damaged.load_state_dict(small().state_dict())
    chip.wait(1e5)
    for held, mask in zip(cells(damaged), gone, strict=True):
        assert not held[mask].any() and held[~mask].any()


def test_both_studies_run_on_a_served_board():
    model, options = small(), {"fractions": [0.3, 0], "trials": 2}
    metric = distance_from(model)
    with asim.serve("fixed8") as served, asim.connect(served.address) as chip:
        analog = at.convert(model, chip)
        table = at.fault_sweep(analog, metric, **options)
        found = at.explain(analog, metric, higher_is_better=False, twin="fixed8", trials=2)
    expected = at.fault_sweep(at.convert(model, "fixed8"), metric, **options)
    assert table.removal[0] == "written to zero"
    assert table.drop(columns="removal").equals(expected.drop(columns="removal"))
    assert found.twin.is_trusted
    assert found.score["metric"].mean == found.sources.score["metric"].mean == table["mean"][1] > 0


def test_a_boards_twin_is_made_unless_its_cells_have_aged():
    model, plans = small(), []
    metric = distance_from(model)
    design = profile({"ageing.drift": 0.01}, BOARD)
    with asim.serve(design, 2) as served, asim.connect(served.address) as chip:
        analog = at.convert(model, chip)
        before = metric(analog).item()
        found = at.explain(analog, metric, higher_is_better=False, trials=2, announce=plans.append)
        assert (found.cause, found.twin.is_trusted, len(plans)) == ("mismatch", True, 1)
        assert metric(analog).item() == pytest.approx(before, 0.3)
        chip.wait(100)
        written = chip.counts.writes
        with refused("holds aged or pulsed weights"):
            at.fault_sweep(analog, metric)
        assert "pulsed or aged weights" in at.explain(analog, metric, trials=2).notes[0]
        assert chip.counts.writes == written


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"noise.read": 0.4}, "read noise"), ({"faults.stuck_on": 0.3}, "cells stuck on")],
)
def test_a_planted_source_is_the_one_found(keys, cause):
    model = seeded(lambda: nn.Sequential(nn.Conv2d(2, 4, 3, groups=2), nn.Flatten()))
    found = explained(model, profile(keys, "generic"), randn(8, 2, 6, 6), trials=4)
    assert found.answer.startswith("The metric rises from")
    assert f"The largest cause is {cause}" in found.answer
    assert found.layers["0.weight"][:3] == (4, 9, [0, 1])


@pytest.mark.parametrize(
    "keys",
    [
        {"weights.bits": 8, "dac.bits": 8, "dac.coding": "unsigned"},
        {"weights.bits": 8, "cells.slices": 2, "dac.bits": 8, "dac.serial": True},
        asim.load_profile("fixed8").stated(),
    ],
)
def test_calibrated_ranges_are_kept_and_their_clipping_is_a_source(keys):
    model = small()
    analog, metric = at.convert(model, profile(keys)), distance_from(model)
    at.set_input_ranges(analog, {"0.weight": 0.5})
    found = at.explain(analog, metric, higher_is_better=False)
    assert found.cause == "input clipping"
    assert found.score["metric"].mean == metric(analog).item()
    assert found.layers["0.weight"].clipped.inputs == pytest.approx(
        (X.abs() > 0.5).sum().item() / 256, 0.02
    )
    alone = {name: part.alone["metric"].mean for name, part in found.sources.parts.items()}
    assert alone["input rounding"] < 1e-5 > alone["weight rounding"]
    assert alone["input clipping"] == pytest.approx(
        metric(lambda x: model(x.clamp(-0.5, 0.5))).item(), 0.02
    )


def test_pulsed_weights_stay_in_their_cells():
    chip = asim.connect(profile({"ageing.drift": 0.05, "pulse.step": 0.01, "noise.mismatch": 0.2}))
    analog, metric = at.convert(small(), chip), distance_from(small())

    def pulse(**options):
        optimizer = at.PulsedSGD(analog, 0.1, **options)
        analog(X).square().mean().backward()
        optimizer.step()
        analog.zero_grad()

    pulse(params=analog[0].parameters())
    with refused("0.weight was set by pulses and 2.weight was written"):
        at.explain(analog, metric)
    pulse()
    before, written = cells(analog), chip.counts.writes
    at.fault_sweep(analog, metric, fractions=[0.5], trials=1)
    found = at.explain(
        analog, metric, higher_is_better=False, trials=2, age_s=1e4, compensate=False
    )
    assert list(found.sources.parts) == ["drift"]
    assert "already has these in it: mismatch" in found.notes[0]
    assert found.ideal["metric"] == pytest.approx(metric(analog).item(), 1e-3)
    torch.testing.assert_close(
        (cells(analog), chip.counts.writes), (before, written), rtol=0, atol=0
    )
    chip.wait(1e4, compensate=False)
    assert found.score["metric"].mean == pytest.approx(metric(analog).item(), 1e-3)
    with refused("aged since they were pulsed"):
        at.explain(analog, metric)


class Block(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh() / 8


def test_one_fragile_layer_among_many_is_found_at_linear_cost(tmp_path):
    """Its own error is no larger than the others'. What follows it magnifies that."""
    name, calls, reports = "<b>$fragile$", [], []
    layers = seeded(lambda: [(f"block{n}", Block(8, 8)) for n in range(20)])
    layers[13] = name, seeded(lambda: nn.Linear(8, 8))
    model = nn.Sequential(OrderedDict(layers))
    analog, distance = at.convert(model, profile({"noise.write": 0.05})), distance_from(model)
    found = at.explain(
        analog,
        lambda m: calls.append(0) or 1 - 100 * distance(m),
        trials=2,
        top_layers=2,
        progress=lambda *report: reports.append(report[1:]),
    )
    assert found.worst_layer == next(iter(found.screened)) == f"{name}.weight"
    assert f"Layer {name}.weight does the most harm" in found.answer
    assert len(found.screened) == len(found.layers) == 20
    assert found.by_layer.lost == found.sources.lost
    assert 0 < found.by_layer.rest.alone["error"].mean < found.score["error"].mean
    assert len(calls) == 4 + 2 + 20 + 7 * 2
    assert reports == [(done + 1, 36) for done in range(36)]
    assert json.loads(json.dumps(found.summary()))["by_layer"]["rest"]["alone"]["metric"]
    page = found.save(tmp_path)["report"].read_text("utf-8")
    assert (page.count("<details>"), page.count("<img")) == (2, 3)
    assert "the other 18 layers" in page and escape(name) in page and "<b>" not in page


class Standardised(nn.Linear):
    def forward(self, x):
        return functional.linear(x, self.weight / self.weight.std(1, keepdim=True))


def test_computed_weights_are_explained_and_idle_layers_named():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
            pruned = prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5)
            self.used, self.idle = (
                nn.Sequential(normed, pruned, Standardised(8, 2)),
                nn.Linear(2, 2),
            )

        def forward(self, x):
            return self.used(x)

    found = explained(seeded(Model), profile({"weights.bits": 4}))
    assert found.ideal["metric"] < 1e-12 < 1e-4 < found.score["metric"].mean
    assert len(found.layers) == 3
    assert found.notes == ["These layers were never run, and are left out: idle.weight."]


def test_data_that_changes_from_call_to_call_is_noticed(tmp_path):
    analog = at.convert(small(), profile({"weights.bits": 3}))

    def first_batch(**options):
        loader = DataLoader(X, 16, shuffle=True, **options)
        return lambda model: model(next(iter(loader))).std()

    assert at.explain(analog, first_batch()).notes == []
    found = at.explain(analog, first_batch(generator=torch.Generator().manual_seed(0)))
    assert "does not repeat" in found.notes[0] and "no output error" in found.notes[1]
    assert list(found.score) == ["metric"]
    assert "output error alone" not in found.save(tmp_path)["report"].read_text("utf-8")


@pytest.mark.parametrize("study", [at.fault_sweep, at.explain])
def test_mistakes_are_named(study):
    analog, other = at.convert(small(), chip := asim.connect("generic")), at.convert(small(), chip)
    metrics = {
        "metric is a Tensor; use a function": X,
        "returned nan; return a finite": lambda model: model(X).sum() * torch.nan,
        "returned None; return one real": lambda model: print(end=""),
        r"returned torch.float32 of shape \(32, 4\)": lambda model: model(X),
        r"returned \(0.5, 0.9\)": lambda model: (0.5, 0.9),
        "never ran the model that it was given": lambda model: other(X).sum(),
    }
    for message, metric in metrics.items():
        with refused(message):
            study(analog, metric)
    with refused("is on no chip; pass the copy that analogsim.torch.convert"):
        study(small(), size)


def test_a_metric_that_seems_to_gain_points_to_its_direction():
    found = explained(small(), profile({"weights.bits": 3}), higher_is_better=True)
    assert "better on the chip, given higher_is_better=True" in found.answer


def test_what_cannot_be_explained_is_refused():
    class Tied(nn.Linear):
        def forward(self, x):
            return functional.linear(super().forward(x), self.weight.t())

    with refused("tied to another's transpose"):
        explained(Tied(8, 4), "generic")
    for options, message in [
        ({"top_layers": 0}, "top_layers is 0"),
        ({"higher_is_better": "no"}, "higher_is_better is 'no'"),
        ({"twin": "pcm"}, "needs no twin"),
    ]:
        with refused(message):
            explained(small(), "pcm", **options)
    analog = at.convert(small(), "pcm")
    at.chip_of(analog).wait(100)
    with refused("has aged on pcm.*chip.release.*age_s"):
        at.explain(analog, distance_from(small()))
    at.chip_of(analog).release(analog)
    assert "drift" in at.explain(analog, distance_from(small()), trials=2, age_s=100).sources.parts


@pytest.mark.parametrize(
    "function", [asim.fault_sweep, asim.explain, asim.train, asim.evaluate, asim.remove_weights]
)
def test_the_numpy_side_says_where_a_pytorch_model_goes(function):
    with refused("is a PyTorch model; .*analogsim.torch.convert.*fault_sweep"):
        function(small(), size)


def test_drift_is_compensated_in_every_variant_of_a_calibrated_model():
    layer, x = nn.Linear(16, 4), randn(64, 16)

    def drift_alone(*, calibrated):
        analog = at.convert(layer, "pcm")
        if calibrated:
            at.calibrate(analog, [x])
        found = at.explain(analog, lambda model: model(x).mean(), age_s=3e7, trials=2)
        return found.sources.parts["drift"].alone["error"].mean

    assert drift_alone(calibrated=True) == pytest.approx(drift_alone(calibrated=False), rel=0.2)
