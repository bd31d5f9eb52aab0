"""Input ranges from data."""

import json
import tracemalloc
from copy import deepcopy

import numpy as np
import pytest
import torch
from models import randn
from support import profile, refused
from torch import nn

import analogsim as asim
import analogsim.torch as at
from analogsim.torch.conversion import stay_of

X = randn(64, 36)
UNSIGNED = profile({"dac.coding": "unsigned"}, "generic")
COARSE = profile({"dac.bits": 5, "adc.bits": 6, "adc.full_scale": 2.0, "array.inputs": 16})


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(36, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 8)).eval()


def cnn():
    layers = nn.Conv2d(1, 6, 3), nn.ReLU(), nn.Conv2d(6, 8, 3, groups=2)
    return nn.Sequential(nn.Unflatten(1, (1, 6, 6)), *layers)


def transformer():
    layer = nn.TransformerEncoderLayer(12, 2, 16, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (3, 12)), layer).eval()


@torch.no_grad()
def error(analog, model, x):
    return float((analog(x) - model(x)).norm() / model(x).norm())


def arrays(model):
    return [array for matrix in stay_of(model).matrices for array in matrix.arrays]


@pytest.mark.parametrize("chip", ["pcm", "generic", "fixed8", UNSIGNED])
@pytest.mark.parametrize("make", [mlp, cnn, transformer])
def test_new_inputs_of_both_signs_are_nearly_as_exact_as_with_automatic_ranges(make, chip):
    analog, new = at.convert(model := make(), chip), randn(64, 36, seed=1)
    automatic = error(analog, model, new)
    at.calibrate(analog, randn(256, 36).split(64))
    assert error(analog, model, new) < max(2 * automatic, 0.02)


@pytest.mark.parametrize("scale", [1e-6, 1e4])
def test_the_range_beats_others_where_a_tiles_sums_clip_and_the_total_would_not(scale):
    model, x = nn.Linear(32, 4, bias=False), scale * (1 + 0.2 * randn(300, 32))
    model.weight.data = (1 + 0.1 * randn(4, 32)) * torch.tensor([1, -0.8]).repeat_interleave(16)
    analog = at.convert(model, COARSE)
    ((name, found),) = at.calibrate(analog, [x]).items()
    assert found > 3 * x.max() and arrays(analog)[0].clipped == (0, 0, 0)
    least = error(analog, model, x)
    for factor in 0.5, 2:
        at.set_input_ranges(analog, {name: factor * found})
        assert error(analog, model, x) > 1.3 * least


def test_a_rare_large_input_is_weighed_against_all_the_others():
    x, found = randn(20_000, 4), []
    x[777] = 30
    for bits in 16, 4:
        analog = at.convert(nn.Linear(4, 8), profile({"dac.bits": bits}))
        found.append(at.calibrate(analog, x.split(1000))["weight"])
    assert found[0] >= 30 and found[1] < 8


@pytest.mark.parametrize("share", [0.001, 0.05])
def test_huge_vectors_do_not_take_the_resolution_of_the_others(share):
    analog, x = at.convert(model := nn.Linear(4, 8, bias=False), "fixed8"), randn(20_000, 4)
    at.calibrate(analog, torch.cat([1000 * x[: int(share * len(x))], x]).split(1000))
    assert error(analog, model, x) < 0.1


def test_a_layer_that_starts_at_zero_gets_room_for_its_inputs():
    nn.init.zeros_((model := nn.Linear(36, 4)).weight)
    assert 1 <= at.calibrate(at.convert(model, "pcm"), [X])["weight"] / X.abs().max() <= 3


def test_a_prediction_does_not_depend_on_its_batch_and_nothing_is_run_again():
    analog = at.convert(mlp(), COARSE)
    at.calibrate(analog, [X])
    before = at.chip_of(analog).counts
    mixed = analog(torch.cat([100 * X, X[:1]]))
    assert (at.chip_of(analog).counts - before).vectors == 2 * 65
    assert torch.equal(mixed[-1:], analog(X[:1])) and all(arrays(analog)[0].clipped[1:])


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = nn.Linear(36, 4), nn.Linear(4, 4)

    def forward(self, x, gain=1):
        return self.used(gain * x)


def test_batches_may_be_of_any_kind_and_layers_without_data_are_reported():
    analog = at.convert(Keywords(), "fixed8")

    def found(loader, **options):
        with pytest.warns(UserWarning, match="saw no data.*: spare.weight$"):
            return at.calibrate(analog, loader, **options)

    expected = found(X)
    assert list(expected) == ["used.weight"]
    assert found(torch.utils.data.DataLoader(list(zip(X, range(64), strict=True)), 10)) == expected
    assert found([{"x": X / 2, "gain": 2}]) == found([({"x": X}, "label")]) == expected
    assert found([X, 9 * X], batches=1) == expected
    assert found([2], run=lambda model, gain: model(X / 2, gain)) == expected


def test_modes_statistics_and_gradients_are_left_as_they_were():
    analog = at.convert(mlp().train(), "pcm", noise=asim.WeightNoise(0.5))
    analog[3].eval()
    state, writes = deepcopy(analog.state_dict()), at.chip_of(analog).counts.writes
    at.calibrate(analog, [X], run=lambda model, x: model(x).numpy())
    assert [each.training for each in analog] == [True, True, True, False]
    assert at.chip_of(analog).counts.writes == writes
    torch.testing.assert_close(analog.state_dict(), state, rtol=0, atol=0)


def test_ranges_can_be_saved_given_to_another_model_copied_and_undone():
    analog, other = at.convert(mlp(), COARSE), at.convert(mlp(), COARSE)
    automatic, ranges = analog(X), at.calibrate(analog, [X])
    assert {type(each) for each in ranges.values()} == {float} and at.input_ranges(analog) == ranges
    at.set_input_ranges(other, json.loads(json.dumps(ranges)))
    frozen = analog(X)
    assert torch.equal(other(X), frozen) and torch.equal(deepcopy(analog)(X), frozen)
    assert at.calibrate(analog, [100 * X])["3.weight"] > 50 * ranges["3.weight"]
    at.set_input_ranges(analog, None)
    assert torch.equal(analog(X), automatic) and not torch.equal(frozen, automatic)


def test_cells_keep_their_pulses_and_age_and_are_still_compensated():
    chip = asim.connect(profile({"cells.mapping": "pair", "ageing.drift": 0.1, "pulse.step": 1e-3}))
    analog = at.convert(mlp(), chip)
    optimizer = at.PulsedSGD(analog)
    analog(X).square().mean().backward()
    optimizer.step()
    fresh = analog(X)
    chip.wait(100)
    before, writes = [array.read() for array in arrays(analog)], chip.counts.writes
    at.calibrate(analog, [X])
    np.testing.assert_equal([array.read() for array in arrays(analog)], before)
    chip.wait(1e6)
    torch.testing.assert_close(analog(X), fresh, atol=1e-3, rtol=0)
    assert chip.counts.writes == writes


@pytest.mark.parametrize("rule", [at.PulsedSGD, lambda m, lr: torch.optim.SGD(m.parameters(), lr)])
def test_training_goes_on_under_the_same_ranges(rule):
    analog, labels = at.convert(mlp(), "rpu"), X[:, :8].argmax(1)
    ranges, optimizer, losses = at.calibrate(analog, [X]), rule(analog, 0.5), []
    for _ in range(25):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(analog(X), labels))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    assert [array.holding.forward.frozen for array in arrays(analog)] == list(ranges.values())


def test_memory_does_not_grow_with_the_batches():
    analog, held = at.convert(nn.Linear(36, 4), "fixed8"), []

    def loader():
        for seed in range(60):
            held.append(tracemalloc.get_traced_memory()[0])
            yield randn(200, 36, seed=seed)

    tracemalloc.start()
    try:
        at.calibrate(analog, loader())
    finally:
        tracemalloc.stop()
    assert held[-1] < held[5] + 200 * 36 * 4


def test_a_served_board_gets_the_simulators_ranges():
    with asim.serve("fixed8") as board, asim.connect(board.address) as chip:
        served = at.calibrate(at.convert(mlp(), chip), [X[:8]])
    assert served == at.calibrate(at.convert(mlp(), "fixed8"), [X[:8]])


def test_a_mistake_is_named_and_leaves_the_ranges_alone():
    analog = at.convert(mlp().train(), "fixed8")
    ranges = at.calibrate(analog, [X])
    for attempt, message in [
        (lambda: at.calibrate(analog, []), "no data reached the chip"),
        (lambda: at.calibrate(analog, 3), "loader is a int"),
        (lambda: at.calibrate(analog, [X.numpy()]), "gives a ndarray.*run="),
        (lambda: at.calibrate(analog, [X], batches=0), "batches is 0"),
        (lambda: at.calibrate(analog, [X], run=1), "run is 1"),
        (lambda: at.calibrate(analog, [X, X / 0]), r"0.weight: x\[0, 0\] is -?inf"),
        (lambda: at.calibrate(mlp(), [X]), "is on no chip"),
        (lambda: at.set_input_ranges(analog, {"0": 1.0}), "use one of 0.weight, 3.weight"),
        (lambda: at.set_input_ranges(analog, {"0.weight": 1, "3.weight": 0}), "3.weight is 0"),
        (lambda: at.set_input_ranges(analog, [1.0]), "ranges is a list"),
    ]:
        with refused(message):
            attempt()
        assert at.input_ranges(analog) == ranges and analog.training
