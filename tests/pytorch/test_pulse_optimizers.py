"""The pulse rules as PyTorch optimisers."""

import gc
import io
import tracemalloc
from copy import deepcopy

import numpy as np
import pytest
import torch
from models import randn
from support import profile, refused
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

import analogsim as asim
import analogsim.torch as at
from analogsim.torch.conversion import stay_of

RULES = [at.PulsedSGD, at.TikiTaka, at.MixedPrecision]
each_rule = pytest.mark.parametrize("rule", RULES)
FINE = profile({"pulse.step": 1e-4})
X, Y = randn(24, 6), torch.arange(24) % 3


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def mlp(inputs=6, hidden=5, outputs=3, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, outputs))


def started(rule, chip="soft-bounds", lr=0.5, **options):
    model = at.convert(mlp(), chip)
    return model, rule(model, lr, **options)


def loss(model, rows=slice(None)):
    return functional.cross_entropy(model(X[rows]), Y[rows])


def train(model, optimizer, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()


def flat(model):
    return torch.cat([each.detach().ravel() for each in model.parameters()])


def counts(model):
    return at.chip_of(model).counts


def cells(model):
    return [np.vstack([array.read() for array in each.arrays]) for each in stay_of(model).matrices]


def assert_follows(model):
    weights = [each.rows(each.parameter).detach().numpy() for each in stay_of(model).matrices]
    np.testing.assert_equal(weights, cells(model))


def assert_steps_as_sgd(model, work, rule=at.PulsedSGD, lr=0.05, **options):
    """`work(model, optimizer)` moves each parameter alike, on cells whose steps are tiny."""
    analog, plain, start = at.convert(model, FINE), deepcopy(model), list(model.parameters())
    longer = {"train_length": 1024} if rule is at.PulsedSGD else {}
    work(analog, rule(analog, lr, weight_range=2, **longer, **options))
    work(plain, torch.optim.SGD(plain.parameters(), lr, **options))
    for old, found, expected in zip(start, analog.parameters(), plain.parameters(), strict=True):
        assert (found - expected).norm() <= 0.3 * (expected - old).norm() + 1e-6
    assert counts(analog).pulses and not torch.equal(flat(plain), flat(model))
    assert_follows(analog)


def test_the_mean_update_is_that_of_sgd_within_its_standard_errors():
    model = at.convert(mlp(), profile({"pulse.step": 1e-3}))
    optimizer, start = at.PulsedSGD(model, 0.1, weight_range=1), deepcopy(model.state_dict())
    before, moves = flat(model), []
    for _ in range(150):
        model.load_state_dict(start)
        train(model, optimizer, 1)
        moves.append(flat(model) - before)
    expected = -0.1 * torch.cat([each.grad.ravel() for each in model.parameters()])
    mean, errors = torch.stack(moves).mean(0), torch.stack(moves).std(0) / 150**0.5
    scores = ((mean - expected) / errors)[errors > 1e-6]
    assert len(scores) == 45 and abs(scores.mean()) < 0.6 and 0.6 < scores.std() < 1.4
    assert (mean - expected).norm() < 0.1 * expected.norm()


def test_each_rule_learns_digits_and_tiki_taka_beats_pulsed_sgd_on_soft_bounds(digits):
    x, y = torch.tensor(digits.x_train / 8).float() - 0.6, torch.tensor(digits.y_train).long()

    def accuracy(rule, chip, lr):
        model = at.convert(mlp(64, 32, 10), chip)
        optimizer = rule(model, lr)
        for rows in (torch.randperm(len(x) * 4) % (len(x) - 300)).split(64):
            optimizer.zero_grad()
            functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        return float((model(x[-300:]).argmax(1) == y[-300:]).float().mean())

    assert accuracy(at.PulsedSGD, "rpu", 0.5) > 0.88
    assert accuracy(at.MixedPrecision, "soft-bounds", 0.5) > 0.88
    best = max(accuracy(at.PulsedSGD, "soft-bounds", lr) for lr in (0.1, 0.3, 1))
    assert accuracy(at.TikiTaka, "soft-bounds", 0.5) > max(0.88, best + 0.02)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.second.weight = self.first.weight

    def forward(self, x):
        return functional.linear(self.second(self.first(x).tanh()), self.first.weight.t())


class Conv1D(nn.Module):
    """Stands in for GPT-2's, whose weights are (inputs, outputs)."""

    __module__ = "transformers.stand_in"

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(randn(6, 3) / 3), nn.Parameter(torch.zeros(3))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


LAYERS = {
    "channels last": (
        lambda: nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last),
        (2, 2, 3, 3),
    ),
    "turned": (Conv1D, (4, 6)),
    "groups": (
        lambda: nn.Sequential(nn.Conv2d(2, 4, 2), nn.Conv2d(4, 6, 2, groups=2)),
        (2, 2, 4, 4),
    ),
    "lstm": (lambda: nn.LSTM(3, 4, bidirectional=True), (4, 2, 3)),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 6, dropout=0), (3, 2, 4)),
    "tied": (Tied, (4, 6)),
}


@pytest.mark.parametrize("rule", [at.PulsedSGD, at.MixedPrecision])
@pytest.mark.parametrize(("make", "shape"), LAYERS.values(), ids=LAYERS)
def test_every_kind_of_layer_steps_as_under_sgd(rule, make, shape):
    def work(model, optimizer):
        y = model(randn(*shape))
        y = y[0] if isinstance(y, tuple) else y
        (y * randn(*y.shape, seed=1)).sum().backward()
        optimizer.step()

    assert_steps_as_sgd(make(), work, rule)


def accumulates(model, optimizer):
    batch = torch.empty(12, 6)
    for rows in slice(12), slice(12, None):
        functional.cross_entropy(model(batch.copy_(X[rows])), Y[rows]).backward()
    optimizer.step()


def clears(model, optimizer):
    for clear in optimizer.zero_grad, model.zero_grad, lambda: model.zero_grad(set_to_none=False):
        (-3 * loss(model)).backward()
        clear()
        optimizer.step()
        (-3 * loss(model)).backward()
        clear()
        loss(model).backward()
        optimizer.step()


def asks_for_other_gradients(model, optimizer):
    x = X.clone().requires_grad_()
    torch.autograd.grad(model(x).sum(), x)
    loss(model).backward()
    torch.autograd.grad(-9 * loss(model), list(model.parameters()))
    optimizer.step()


def clips_the_norm(model, optimizer):
    (20 * loss(model)).backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 0.3) > 1
    optimizer.step()


def uses_a_closure_and_a_scheduler(model, optimizer):
    def closure():
        optimizer.zero_grad()
        (value := loss(model)).backward()
        return value

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [0, 2, 0.2, 0].__getitem__)
    for _ in range(3):
        with torch.no_grad():
            assert optimizer.step(closure) > 0.5
        scheduler.step()


@pytest.mark.parametrize("rule", [at.PulsedSGD, at.MixedPrecision])
@pytest.mark.parametrize(
    "work",
    [accumulates, clears, asks_for_other_gradients, clips_the_norm, uses_a_closure_and_a_scheduler],
)
def test_a_loop_does_what_it_does_under_sgd(rule, work):
    assert_steps_as_sgd(mlp(), work, rule, lr=0.5)


def test_options_of_sgd_apply():
    assert_steps_as_sgd(mlp(), train, lr=0.5, maximize=True)
    assert_steps_as_sgd(mlp(), train, at.MixedPrecision, momentum=0.9, weight_decay=0.1)


def test_mixed_precision_adds_up_any_optimizers_updates_however_small():
    model, plain = at.convert(mlp(), profile({"pulse.step": 0.004})), mlp()
    adam = torch.optim.Adam(model.parameters(), 1e-3)
    optimizer = at.MixedPrecision(model, optimizer=adam, weight_range=1)
    train(model, optimizer, 3)
    assert counts(model).pulses == 0
    train(model, optimizer, 27)
    train(plain, torch.optim.Adam(plain.parameters(), 1e-3), 30)
    assert (
        (flat(model) - flat(plain)).abs().max() < 0.006 < (flat(mlp()) - flat(plain)).abs().mean()
    )


@each_rule
def test_the_weights_stay_in_the_cells_and_age_there(rule):
    chip = profile({"cells.mapping": "pair", "ageing.drift": 0.1, "pulse.step": 0.002})
    model, optimizer = started(rule, chip)
    writes = counts(model).writes
    train(model, optimizer)
    assert_follows(model)
    (original := mlp()).load_state_dict(model.state_dict())
    torch.testing.assert_close(model.eval()(X), original(X))
    before = cells(model)[0]
    at.chip_of(model).wait(999)
    assert abs(cells(model)[0]).sum() / abs(before).sum() == pytest.approx(1000**-0.1, rel=0.03)
    train(model.train(), optimizer, 1)
    assert_follows(model)
    assert all(each.arrays[0].compensation == 1 for each in stay_of(model).matrices)
    assert counts(model).writes == writes and counts(model).pulses > 0


@pytest.mark.parametrize(("chip", "on_chip"), [("rpu", True), ("fixed8", False)])
def test_backward_products_run_on_the_chip_where_it_can_and_frozen_layers_stay(chip, on_chip):
    model = at.convert(mlp(), chip)
    model[2].requires_grad_(False)
    frozen, optimizer = cells(model)[1], at.PulsedSGD(model, 0.5)
    train(model, optimizer, 1)
    assert counts(model).vectors == len(X) * (2 + on_chip)
    assert np.array_equal(cells(model)[1], frozen) and torch.equal(model[2].weight, mlp()[2].weight)
    model[2].requires_grad_(True)
    train(model, optimizer)
    assert (model[2].weight - mlp()[2].weight).abs().max() > 0.03
    assert_follows(model)


def test_groups_have_their_own_rates_and_digital_layers_get_sgd():
    model = at.convert(mlp(), "rpu", exclude=["2"])
    groups = [{"params": model[0].parameters(), "lr": 0}]
    optimizer = at.PulsedSGD(model, 0.5, params=groups)
    optimizer.add_param_group({"params": model[2].parameters(), "momentum": 0.9})
    train(model, optimizer, 1)
    assert counts(model).pulses == 0
    torch.testing.assert_close(model[2].weight, mlp()[2].weight - 0.5 * model[2].weight.grad)


@each_rule
def test_removed_weights_stay_removed(rule):
    model, optimizer = started(rule)
    removed = randn(5, 6).numpy() > 0.3
    stay_of(model).matrices[0].set_removed(removed)
    train(model, optimizer, 6)
    assert not cells(model)[0][removed].any() and not model[0].weight[removed].any()
    assert (model[0].weight != mlp()[0].weight)[~removed].any()


def with_adam(model, lr):
    return at.MixedPrecision(model, optimizer=torch.optim.Adam(model.parameters(), lr / 10))


def saved(model, optimizer):
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("rule", [at.PulsedSGD, at.TikiTaka, with_adam])
@pytest.mark.parametrize("order", [1, -1])
def test_a_resumed_run_equals_an_unbroken_one(rule, order):
    chip = profile({"noise.mismatch": 0.1, "noise.write": 0.02}, "soft-bounds")
    unbroken, resumed = started(rule, chip), started(rule, chip, lr=0.01)
    train(*unbroken)
    for each, state in list(zip(resumed, saved(*unbroken), strict=True))[::order]:
        each.load_state_dict(state)
    train(*unbroken)
    train(*resumed)
    assert torch.equal(flat(unbroken[0]), flat(resumed[0]))


def test_another_chip_resumes_from_the_weights_and_another_rule_or_model_does_not():
    train(*(first := started(at.TikiTaka)))
    states, (model, optimizer) = saved(*first), started(at.TikiTaka, "rpu", lr=0.01)
    model.load_state_dict(states[0])
    optimizer.load_state_dict(states[1])
    train(model, optimizer, 1)
    assert optimizer.param_groups[0]["lr"] == 0.5
    assert (flat(model) - flat(first[0])).abs().max() < 0.1
    with refused("not the state of a PulsedSGD"):
        at.PulsedSGD(model).load_state_dict(states[1])
    with refused(r"has 0.weight on the chip, as \(5, 6\)"):
        at.TikiTaka(at.convert(mlp(hidden=4), "rpu")).load_state_dict(states[1])


@each_rule
def test_weights_loaded_midway_are_written_whatever_their_size(rule):
    model, optimizer = started(rule, "rpu", lr=0.01)
    train(model, optimizer, 1)
    larger = {name: 30 * values for name, values in mlp(seed=1).state_dict().items()}
    model.load_state_dict(larger)
    train(model, optimizer, 1)
    assert (model[0].weight - larger["0.weight"]).abs().median() < 0.2
    assert_follows(model)


def test_a_copy_is_free_of_the_pulses_and_leaves_them_alone():
    model = at.convert(mlp(), "rpu")
    earlier = deepcopy(model)
    earlier(X)  # which puts it on the same tiles
    train(model, optimizer := at.TikiTaka(model, 0.5, weight_range=0.5))
    copy, before = deepcopy(model), cells(model)
    np.testing.assert_equal(cells(copy), before)
    assert stay_of(copy).matrices[0].weight_range == 0.5
    for each in earlier, copy:
        train(each, torch.optim.SGD(each.parameters(), 3), 5)
        stay_of(each).follow()
        np.testing.assert_allclose(cells(each)[0], each[0].weight.detach(), atol=1e-6)
    assert copy[0].weight.abs().max() > 0.5
    np.testing.assert_equal(cells(model), before)
    train(model, optimizer)


@pytest.mark.parametrize("is_dropped", [False, True])
def test_an_ordinary_optimizer_takes_over_with_free_ranges(is_dropped):
    model, optimizer = started(at.TikiTaka, "rpu", weight_range=0.5)
    train(model, optimizer)
    if is_dropped:
        del optimizer
        before = counts(model)
        assert at.chip_of(model).program([[1.0]]).tiles == [2]  # which a fast array had
        model(X)
        assert (counts(model) - before).writes == 1
    train(model, adam := torch.optim.Adam(model.parameters(), 0.2), 6)
    before = counts(model)
    train(model, adam, 1)
    assert (counts(model) - before).vectors == 2 * len(X) and counts(model).pulses == before.pulses
    model(X)
    assert model[0].weight.abs().max() > 1
    np.testing.assert_allclose(cells(model)[0], model[0].weight.detach(), atol=1e-6)


def test_a_newer_pulse_optimizer_carries_on_from_the_cells():
    chip = profile({"array.tiles": 4}, "generic")
    model, older = started(at.TikiTaka, chip)
    train(model, older)
    before = cells(model)
    newer = at.TikiTaka(model)
    np.testing.assert_equal(cells(model), before)
    train(model, newer)
    with refused("a newer pulse optimiser has taken 0.weight over"):
        older.step()


def test_memory_is_flat_with_steps_and_without():
    x, model = randn(150, 200), at.convert(nn.Linear(200, 3), FINE)
    optimizer, held = at.PulsedSGD(model, 1e-3, train_length=1024), []
    gc.disable()
    tracemalloc.start()
    try:
        for step in range(80):
            model(x).mean().backward()
            if step < 20:
                optimizer.step()
                optimizer.zero_grad()
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
        gc.enable()
    assert max(held[19], held[-1]) < held[3] + x.nbytes
    expected = model.weight.detach() - 1e-3 * model.weight.grad
    with pytest.warns(UserWarning, match="over 32 backward passes were added on the host"):
        optimizer.step()
    assert (model.weight - expected).norm() < 0.2e-3 * model.weight.grad.norm()


@each_rule
def test_a_served_board_trains_and_resumes_as_the_simulator_does(rule):
    train(*(simulated := started(rule, "fixed8")), 4)
    with asim.serve("fixed8") as board:
        with asim.connect(board.address) as chip:
            train(*(first := started(rule, chip)), 2)
            states = saved(*first)
        with asim.connect(board.address) as chip:
            for each, state in zip(second := started(rule, chip), states, strict=True):
                each.load_state_dict(state)
            train(*second, 2)
    torch.testing.assert_close(flat(second[0]), flat(simulated[0]))


@pytest.mark.parametrize(
    "option",
    [
        {"step": 0.02},
        {"weight_range": 3},
        {"train_length": 4},
        {"fast_pulses": 1},
        {"transfer_every": 5},
    ],
)
def test_every_option_changes_the_run(option):
    runs = started(at.TikiTaka), started(at.TikiTaka, **option)
    for each in runs:
        train(*each)
    assert not torch.equal(*(flat(model) for model, _ in runs))


def test_short_trains_and_full_cells_are_reported_at_the_users_line():
    with pytest.warns(UserWarning) as caught:
        train(*started(at.PulsedSGD, "rpu", lr=9, weight_range=0.1), 8)
    short, full = (str(each.message) for each in caught)
    assert "learning rate from 9, or raise train_length" in short and "near their bounds" in full
    assert {each.filename for each in caught} == {__file__}


def pruned():
    prune.l1_unstructured((model := mlp())[0], "weight", 0.5)
    return model


@pytest.mark.parametrize(
    ("model", "chip", "options", "message"),
    [
        (mlp, "pcm", {}, "needs cells that take pulses"),
        (mlp, profile({"array.tiles": 3}, "generic"), {}, "needs 4 tiles"),
        (mlp, profile({"weights.coding": "unsigned"}, "generic"), {}, "an ordinary optimiser"),
        (mlp, "rpu", {"momentum": 0.9}, "momentum is 0.9 for 0.weight.*MixedPrecision"),
        (mlp, "rpu", {"weight_decay": 0.1}, "weight_decay is 0.1"),
        (mlp, "rpu", {"lr": -1}, "lr is -1"),
        (mlp, "rpu", {"params": mlp().parameters()}, "no weight on the chip to train"),
        (pruned, "rpu", {}, "0.weight is worked out from other parameters"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_any_write(model, chip, options, message):
    analog = at.convert(model(), chip)
    writes = counts(analog).writes
    with refused(message):
        at.TikiTaka(analog, **options)
    assert counts(analog).writes == writes


def test_mistaken_arguments_are_refused():
    model = at.convert(mlp(), "rpu")
    for attempt, message in [
        (lambda: at.PulsedSGD(model.parameters()), "use a torch.nn.Module"),
        (lambda: at.PulsedSGD(mlp()), "is on no chip"),
        (lambda: at.MixedPrecision(model, optimizer=torch.optim.Adam), "is Adam; use an ordinary"),
        (lambda: at.MixedPrecision(model, 1, optimizer=torch.optim.SGD(model.parameters())), "lr"),
        (
            lambda: at.MixedPrecision(model, optimizer=torch.optim.LBFGS(model.parameters())),
            "LBFGS",
        ),
        (lambda: deepcopy(at.PulsedSGD(model)), "use its state_dict"),
    ]:
        with refused(message):
            attempt()


@pytest.mark.parametrize(
    ("meddle", "message"),
    [
        (lambda m: (1e-4 * m[2].weight.square().sum()).backward(), "2.weight.*weight penalty"),
        (lambda m: m[2].weight.grad.data.clamp_(-0.01, 0.01), "2.weight.*clipping by value"),
        (lambda m: m[2].weight.grad.fill_(torch.nan), "2.weight is not finite"),
        (lambda m: at.set_noise(m, asim.WeightNoise(0.1)), "no noise can be injected"),
    ],
)
def test_what_trains_cannot_see_is_refused_before_anything_moves(meddle, message):
    model, optimizer = started(at.PulsedSGD)
    loss(model).backward()
    meddle(model)
    with refused(message):
        optimizer.step()
    assert counts(model).pulses == 0 and torch.equal(flat(model), flat(mlp()))


def test_a_penalty_on_gradients_needs_mixed_precision():
    def work(model, optimizer):
        x = X.clone().requires_grad_()
        torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean().backward()
        optimizer.step()

    assert_steps_as_sgd(mlp(), work, at.MixedPrecision, lr=0.5)
    with refused("has more in it than its products gave"):
        assert_steps_as_sgd(mlp(), work)


def test_a_tied_embedding_needs_mixed_precision():
    def work(model, optimizer):
        functional.cross_entropy(model(Y), Y.flip(0)).backward()
        optimizer.step()

    model = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 3))
    model[0].weight = model[1].weight
    assert_steps_as_sgd(model, work, at.MixedPrecision, lr=0.5)
    with refused("tied embedding"):
        assert_steps_as_sgd(model, work)
