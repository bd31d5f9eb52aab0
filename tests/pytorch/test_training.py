"""A converted model in an ordinary loop: following, noise, copies, ageing, threads and boards."""

import gc
import io
import threading
import tracemalloc
from copy import deepcopy

import numpy as np
import pytest
import torch
from models import Everything, Standardised, mlp, pruned, randn
from support import ROOT, assert_spread, posix_only, profile, refused, run_python
from torch import nn
from torch.utils.checkpoint import checkpoint

import analogsim as asim
from analogsim import WeightNoise
from analogsim.kernels import threads
from analogsim.torch import chip_of, convert, remove_weights, set_noise, summary
from analogsim.torch.threads import torch_threads

X = randn(5, 6)
MISMATCHED = {"array.inputs": 8, "array.outputs": 8, "noise.mismatch": 0.2}
DRIFTING = {"ageing.drift": 0.1, "ageing.start_s": 1.0}
HALF_LIFE_S = 2**10 - 1


def fit(model, optimizer, x=X, steps=4, scheduler=None):
    def loss():
        optimizer.zero_grad()
        value = (model(x) - 1).square().mean()
        value.backward()
        return value

    for _ in range(steps):
        optimizer.step(loss)
        if scheduler:
            scheduler.step()
    return model


def ones(inputs, outputs):
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.ones_(layer.weight)
    return layer


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: torch.optim.SGD(weights, 0.1, 0.9, weight_decay=0.01),
        lambda weights: torch.optim.AdamW(weights, 0.01, fused=True),
        lambda weights: torch.optim.RMSprop(weights, foreach=True),
        lambda weights: torch.optim.LBFGS(weights, 0.1, max_iter=2),
    ],
)
def test_ordinary_optimisers_and_schedulers_take_the_same_steps(make):
    found = []
    for model in mlp(), convert(mlp(), "ideal"):
        optimizer = make(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        found.append(fit(model, optimizer, scheduler=scheduler).state_dict())
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: layer.weight.detach().numpy().__imul__(2),
        lambda layer: setattr(layer.weight, "data", 2 * layer.weight.data),
        lambda layer: setattr(layer, "weight", nn.Parameter(2 * layer.weight.data)),
        lambda layer: layer.load_state_dict({"weight": 2 * layer.weight.data}, assign=True),
        lambda layer: setattr(layer.weight, "data", layer.weight.data.t()),
    ],
)
def test_the_chip_follows_any_change_and_is_written_only_then(change):
    analog = convert(nn.Linear(6, 6, bias=False), "ideal")
    writes = chip_of(analog).counters[1]
    analog(X)
    change(analog)
    for _ in range(2):
        torch.testing.assert_close(analog(X), X @ analog.weight.T)
    assert chip_of(analog).counters[1] == writes + 1


def test_weights_load_back_into_the_original_and_hold_no_noise():
    model, analog = mlp(), convert(mlp(), "generic", noise=WeightNoise(0.4))
    analog(X).sum().backward()
    torch.testing.assert_close(analog.state_dict(), model.state_dict(), rtol=0, atol=0)
    fit(analog, torch.optim.SGD(analog.parameters(), 0.1))
    torch.save(analog.state_dict(), file := io.BytesIO())
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(model[0].weight, analog[0].weight)


def test_eval_keeps_the_chips_noise_and_drops_the_injected():
    noisy = profile({"noise.output": 0.1})
    analog, x = (
        convert(ones(1, 4000), noisy, noise=WeightNoise(0.3, distribution="normal")),
        torch.ones(1),
    )
    with torch.no_grad():
        assert analog(x).std() > 0.3
        assert_spread(analog.eval()(x), 1, 0.1)
        assert not torch.equal(analog(x), analog(x))


def test_a_layer_gives_just_what_an_array_does():
    layer = nn.Linear(6, 4, bias=False)
    with asim.connect("pcm", seed=3) as one, asim.connect("pcm", seed=3) as other:
        analog, array = convert(layer, one), other.program(layer.weight.detach())
        for _ in range(2):
            assert np.array_equal(analog(X).detach(), array(X))
            one.wait(1e4), other.wait(1e4)


@pytest.mark.parametrize("kind", ["multiplicative", "additive"])
@pytest.mark.parametrize("distribution", ["uniform", "normal"])
def test_both_passes_see_one_draw_and_the_gradient_is_the_noisy_losss(kind, distribution):
    noise = WeightNoise(0.3, kind, distribution)
    analog, x = convert(ones(60, 60), "ideal", noise=noise), torch.eye(60, requires_grad=True)
    with torch.no_grad():
        analog.weight.mul_(2)
    met, d = analog(x).T, randn(60, 60)
    (met * d).sum().backward()
    factors = met.detach() / 2 if kind == "multiplicative" else 1
    assert_spread(met.detach(), 2, noise.variance**0.5 * (2 if kind == "multiplicative" else 1))
    torch.testing.assert_close(analog.weight.grad, d * factors, atol=1e-5, rtol=0)
    torch.testing.assert_close(x.grad, d.T @ met.detach(), atol=1e-4, rtol=0)
    assert abs(np.corrcoef(met.detach().ravel(), analog(x).detach().T.ravel())[0, 1]) < 0.1


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = ones(1, 2000)

    def forward(self, x):
        with torch.no_grad():
            first = self.fc(x)
        return first, self.fc(x)


def test_a_pass_or_a_sample_gets_one_draw():
    analog, x = (
        convert(Twice(), "ideal", noise=WeightNoise(0.1, "additive", "normal")),
        torch.ones(4, 1),
    )
    first, second = analog(x)
    assert torch.equal(first[0], second[3])
    assert second.requires_grad
    set_noise(analog, WeightNoise(0.1, "additive", "normal", draw="sample"))
    assert_spread(analog.fc(x).detach().mean(0), 1, 0.1 / 2)
    set_noise(analog, WeightNoise(0.1, "additive", "normal", draw="sample", cumulative=True))
    assert_spread(analog.fc(x).detach()[3], 1, 0.1 * 2)
    set_noise(analog, None)
    assert torch.equal(analog.fc(x), torch.ones(4, 2000))


@pytest.mark.parametrize(
    ("options", "growth", "correlation"),
    [
        ({}, 1, 0),
        ({"per": "sequence"}, 1, 1),
        ({"cumulative": True}, 2, 0.5),
        ({"per": "sequence", "cumulative": True}, 4, 1),
    ],
)
def test_noise_over_recurrent_time(options, growth, correlation):
    layer = nn.RNN(1, 500, nonlinearity="relu", bias=False)
    nn.init.ones_(layer.weight_ih_l0), nn.init.zeros_(layer.weight_hh_l0)
    noise = WeightNoise(0.05, "additive", "normal", **options)
    analog = convert(layer, "ideal", noise=noise, exclude="weight_hh_l0")
    steps = analog(torch.ones(4, 1))[0].detach()
    assert_spread(steps[3], 1, 0.05 * growth)
    assert np.corrcoef(steps[0], steps[3])[0, 1] == pytest.approx(correlation, abs=0.2)


def test_checkpointing_works_unless_it_would_change_the_injected_draw():
    analog = convert(mlp(), "ideal")
    checkpoint(analog, X, use_reentrant=False).sum().backward()
    assert analog[0].weight.grad.any()
    set_noise(analog, WeightNoise(0.1))
    with refused("turn off activation checkpointing"):
        checkpoint(analog, X, use_reentrant=False).sum().backward()


def test_a_resumed_run_equals_an_unbroken_one():
    def start():
        analog = convert(mlp(), asim.connect("generic", seed=5), noise=WeightNoise(0.2))
        return analog, torch.optim.SGD(analog.parameters(), 0.1)

    whole, first = fit(*start(), steps=4), fit(*start(), steps=2)
    second, optimizer = start()
    second.load_state_dict(first.state_dict())
    chip_of(second).counters = chip_of(first).counters
    assert torch.equal(fit(second, optimizer, steps=2)[0].weight, whole[0].weight)


def test_a_deep_copy_has_its_own_weights_and_meets_the_same_mismatch():
    analog = convert(mlp(), profile(MISMATCHED))
    expected, before = analog(X), chip_of(analog).counts
    copy, part = deepcopy(analog), deepcopy(analog[2])
    assert chip_of(analog).counts == before
    torch.testing.assert_close(part(randn(8)), analog[2](randn(8)))
    fit(analog, torch.optim.SGD(analog.parameters(), 0.1))
    assert torch.equal(copy(X), expected)
    assert not torch.allclose(analog(X), expected, atol=0.01)
    del analog
    assert torch.equal(copy(X), expected)


def test_a_dropped_or_released_model_frees_its_tiles():
    def tiles(model):
        return [row.tiles for row in summary(model).on_chip]

    with asim.connect(profile(MISMATCHED)) as chip:
        gc.disable()
        try:
            loss = convert(mlp(), chip, noise=WeightNoise(0.1))(X).sum()
            kept = convert(mlp(), chip)
        finally:
            gc.enable()
        assert tiles(kept) == [[0], [1]]
        loss.backward()
        chip.release(kept)
        assert chip.program(np.ones((1, 1))).tiles == [0]
        assert tiles(kept) == [[0], [1]]
    with refused("is closed"):
        kept(X)


@pytest.mark.parametrize(
    "prepare", [lambda layer: layer, pruned, nn.utils.parametrizations.weight_norm]
)
def test_a_wait_ages_the_weights_as_they_now_are(prepare):
    model = prepare(nn.Linear(6, 8, bias=False))
    analog = convert(model, profile(DRIFTING), noise=WeightNoise(0.4))
    fit(analog, torch.optim.SGD(analog.parameters(), 0.1))
    model.load_state_dict(analog.state_dict())
    chip_of(analog).wait(HALF_LIFE_S, compensate=False)
    assert analog.training
    torch.testing.assert_close(analog.eval()(X), model(X) / 2)
    chip_of(analog).wait(0)
    torch.testing.assert_close(analog(X), model(X))


def test_a_copy_and_its_original_age_together():
    analog = convert(ones(6, 2), profile(DRIFTING | {"array.inputs": 8, "array.outputs": 8}))
    fresh, copies = analog(X), [deepcopy(analog), deepcopy(analog)]
    copies[0](X), analog(X)
    chip_of(analog).wait(HALF_LIFE_S, compensate=False)
    for model in analog, *copies:
        torch.testing.assert_close(model(X), fresh / 2)
    assert summary(analog).on_chip[0].tiles == [0]


def test_a_copy_of_an_aged_model_is_as_old():
    analog = convert(ones(6, 2), profile(DRIFTING))
    fresh = analog(X)
    chip_of(analog).wait(HALF_LIFE_S, compensate=False)
    torch.testing.assert_close(deepcopy(analog)(X), fresh / 2)
    torch.testing.assert_close(analog(X), fresh / 2)
    changed = deepcopy(analog)
    changed.weight.data *= 2
    torch.testing.assert_close(changed(X), 2 * fresh)


def test_a_layer_that_is_written_again_takes_no_other_layers_age():
    analog = convert(nn.Sequential(ones(6, 2), ones(2, 2)), profile(DRIFTING))
    fresh, chip = analog[0](X), chip_of(analog)
    chip.wait(HALF_LIFE_S, compensate=False)
    analog[1].weight.data *= 2
    analog(X), (copy := deepcopy(analog))(X)
    chip.wait(1e-3, compensate=False)
    torch.testing.assert_close([analog[0](X), copy[0](X)], [fresh / 2] * 2)


def test_only_a_pass_that_can_train_writes_noise_over_aged_cells():
    analog = convert(ones(6, 2), profile(DRIFTING), noise=WeightNoise(0.01))
    fresh = analog.eval()(X)
    chip_of(analog).wait(HALF_LIFE_S, compensate=False)
    with torch.no_grad():
        torch.testing.assert_close(analog.train()(X), fresh / 2)
    with pytest.warns(UserWarning, match="written over aged cells"):
        torch.testing.assert_close(analog(X), fresh, atol=0.1, rtol=0)


def test_a_wait_calls_none_of_the_users_hooks():
    analog = convert(pruned(ones(6, 2)), profile(DRIFTING))
    analog.register_forward_hook(lambda *_: pytest.fail("it saw blank inputs"))
    chip_of(analog).wait(1)
    assert summary(analog).weights == 12


def test_a_damaged_recurrent_layer_keeps_one_copy_of_its_weights():
    analog, saved = remove_weights(convert(nn.RNN(2, 30), "ideal"), 0.5), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        analog(randn(20, 2))
    assert len({each.data_ptr() for each in saved if each.shape == (30, 30)}) <= 2


def test_a_layer_pruned_after_conversion_ages_as_it_now_is():
    analog = convert(nn.Sequential(ones(6, 2)), profile(DRIFTING))
    pruned(analog[0]).weight_orig.data *= 2
    chip_of(analog).wait(HALF_LIFE_S, compensate=False)
    torch.testing.assert_close(analog(X), X @ analog[0].weight_mask.T)


def test_a_subclass_that_works_its_weights_out_never_loses_its_age():
    layer, x = Standardised(2, 2, 2, bias=False), randn(1, 2, 3, 3)
    unseen, seen = convert(layer, profile(DRIFTING)), convert(layer, profile(DRIFTING))
    seen(x)
    seen.weight.data *= 2
    for each in unseen, seen:
        chip_of(each).wait(HALF_LIFE_S, compensate=False)
    torch.testing.assert_close(seen(x), layer(x))
    with refused("run it once before chip.wait"):
        unseen(x)


def test_memory_is_flat_over_batches():
    analog = convert(nn.Linear(6, 10_000), "pcm", noise=WeightNoise(0.1))
    optimizer = torch.optim.SGD(analog.parameters(), 0.01)
    fit(analog, optimizer)
    tracemalloc.start()
    held = []
    for steps in 3, 30:
        fit(analog, optimizer, steps=steps)
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] - held[0] < analog.weight.nbytes


@pytest.fixture
def thread_count(monkeypatch):
    monkeypatch.setattr(threads.config, "NUMBA_NUM_THREADS", 4)
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_the_kernels_use_pytorchs_threads_and_give_the_same_bytes(thread_count, monkeypatch):
    monkeypatch.setattr(threads, "_pool", None)
    layer, x, found = nn.Linear(300, 300), randn(100, 300), []
    for count in 1, 2, 3:
        thread_count(count)
        found.append(convert(layer, "generic")(x))
        with torch_threads():
            assert threads.take_turns(lambda turn, _: turn, 9, 10**9) == list(range(count))
            with pytest.raises(ZeroDivisionError):
                threads.take_turns(lambda turn, turns: 1 / (turns - 1 - turn), 9, 10**9)
    assert torch.equal(found[0], found[1])
    assert torch.equal(found[0], found[2])


def test_models_on_two_chips_run_in_two_threads():
    expected, found = convert(mlp(), "generic")(X), []

    def work():
        found.extend(convert(mlp_copy, "generic")(X) for _ in range(10))

    mlp_copy, workers = mlp(), [threading.Thread(target=work) for _ in range(2)]
    for method in threading.Thread.start, threading.Thread.join:
        list(map(method, workers))
    assert [torch.equal(each, expected) for each in found] == [True] * 20


@posix_only
@pytest.mark.parametrize("link", ["serial", "visa"])
def test_the_same_script_trains_on_a_board(link):
    model, found = Everything(), []
    with asim.serve("fixed8", link=link) as board:
        for place in board.address, "fixed8":
            with asim.connect(place) as chip:
                analog = convert(model, chip, noise=WeightNoise(0.1, per="sequence"))
                fit(analog, torch.optim.Adam(analog.parameters(), 0.01), randn(2, 2, 4), steps=2)
                found.append([analog.eval()(randn(2, 2, 4)), *analog.parameters()])
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_model_on_another_device_goes_through_the_host():
    script = (ROOT / "tests/pytorch/other_device.py").read_text("utf-8")
    assert "is on away:0 and its input on cpu" in run_python(script, cwd=ROOT / "tests")
