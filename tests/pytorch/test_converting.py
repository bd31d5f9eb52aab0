"""What goes on the chip, what the summary says of it, and what is refused."""

import inspect
import pickle
import warnings

import pytest
import torch
from models import Borrowing, assert_same, mlp, randn
from support import profile, refused, run_python
from torch import nn

import analogsim as asim
from analogsim.torch import (
    calibrate,
    chip_of,
    convert,
    input_ranges,
    remove_weights,
    set_noise,
    summary,
)
from analogsim.torch.routing import Router

TILED = profile({"array.inputs": 4, "array.outputs": 4})


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(9, 6), nn.LayerNorm(6)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(2))
        self.head = nn.Linear(6, 9, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, scale=1.0):
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + block(x)
        return scale * self.head(self.norm(x))


def names(model):
    return [row.name.removesuffix(".weight") for row in summary(model).on_chip]


def test_the_original_is_untouched_and_the_copy_keeps_its_classes():
    model = Reader()
    analog, tokens = convert(model, "generic"), torch.arange(5)
    before = chip_of(analog).counts
    assert torch.equal(model(tokens), model(tokens))
    assert chip_of(analog).counts == before
    assert list(map(type, analog.modules())) == list(map(type, model.modules()))
    assert not set(analog.parameters()) & set(model.parameters())
    assert inspect.signature(analog.forward) == inspect.signature(model.forward)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["blocks.0.0", "blocks.1.0", "head"]),
        ({"exclude": "head"}, ["blocks.0.0", "blocks.1.0"]),
        ({"exclude": ["blocks"]}, ["head"]),
        ({"exclude": ["embed"]}, ["blocks.0.0", "blocks.1.0", "head"]),
        ({"exclude": ["*.1.0.weight", nn.Conv2d]}, ["blocks.0.0", "head"]),
        ({"include": ["blocks.*"], "exclude": ["blocks.0"]}, ["blocks.1.0"]),
        ({"include": nn.Sequential}, ["blocks.0.0", "blocks.1.0"]),
    ],
)
def test_layers_are_chosen_by_name_or_class(options, expected):
    model, tokens = Reader(), torch.arange(5)
    analog = convert(model, "ideal", **options)
    torch.testing.assert_close(analog(tokens), model(tokens))
    assert names(analog) == expected
    assert chip_of(analog).counts.multiplies == 5 * summary(analog).weights


@pytest.mark.parametrize("part", ["out_proj", "in_proj_weight"])
def test_one_projection_of_attention_may_stay_digital(part):
    layer, x = nn.MultiheadAttention(4, 2), randn(3, 4)
    analog = convert(layer, "ideal", exclude=part)
    torch.testing.assert_close(analog(x, x + 1, x), layer(x, x + 1, x))
    assert chip_of(analog).counts.multiplies == 3 * (48 if part == "out_proj" else 16)


def test_tied_weights_stay_tied_and_share_their_tiles():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    analog = assert_same(model, randn(3, 4))
    assert analog[2].weight is analog[0].weight
    assert [(row.name, row.tied) for row in summary(analog).on_chip] == [("0.weight", ["2.weight"])]
    half = convert(model, "ideal", exclude="2")
    half(randn(3, 4))
    assert chip_of(half).counts.multiplies == 3 * 16
    reader = assert_same(Reader(), torch.arange(5))
    assert reader.head.weight is reader.embed.weight


def test_the_summary_lists_tiles_and_what_stayed_digital():
    found = summary(convert(Reader(), TILED, exclude="blocks.1"))
    assert [(row.outputs, row.inputs, row.tiles) for row in found.on_chip] == [
        (6, 6, [0, 1, 2, 3]),
        (9, 6, [4, 5, 6, 7, 8, 9]),
    ]
    assert [(row.name, row.parameters, row.why) for row in found.digital] == [
        ("embed", 54, "a table that is looked up; tied to head.weight"),
        ("norm", 12, "no product a chip takes"),
        ("blocks.1.0", 42, "excluded"),
    ]
    assert "90 weights on 10 tiles\n" in str(found)
    assert "114 parameters, of which 6 are" in str(found)


def test_a_small_chips_tiles_are_used_in_turn_unless_writes_wear_them():
    model, x, keys = mlp(), randn(3, 6), {"array.tiles": 3}
    analog = convert(model, profile(keys, TILED))
    torch.testing.assert_close(analog(x), model(x))
    assert "on 3 tiles, used in turn for 6" in str(summary(analog))
    with asim.connect(profile(keys | {"array.writes_wear": True}, TILED)) as chip:
        with refused("the model needs 6 tiles"):
            convert(model, chip)
        assert not chip.counts.writes


def test_a_converted_model_converts_again_for_another_chip():
    first, x = convert(mlp(), "generic"), randn(3, 6)
    second, before = convert(first, "ideal", exclude="0"), chip_of(first).counts
    plain = mlp()
    torch.testing.assert_close(second(x), plain(x))
    assert names(second) == ["2"]
    assert chip_of(first).counts == before


def test_parts_may_be_on_different_chips():
    inner, outer = convert(nn.Linear(6, 6), "ideal"), convert(mlp(), "ideal")
    outer.insert(0, inner)
    outer(randn(1, 6))
    assert (chip_of(inner).counts.multiplies, chip_of(outer[1]).counts.multiplies) == (36, 72)
    with refused("converted separately"):
        summary(outer)


def test_a_layer_converted_alone_is_not_fused_away():
    block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    block.linear1 = convert(block.linear1, "ideal")
    with torch.no_grad():
        block(randn(1, 3, 4))
    assert chip_of(block).counts.multiplies == 3 * 32


def replaced_forward():
    layer = nn.Linear(2, 2)
    layer.forward = lambda x: x
    return layer


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: nn.Sequential(nn.ConvTranspose2d(1, 1, 1)), {}, r'cannot run.*exclude=\["0"\]'),
        (lambda: nn.Bilinear(2, 2, 2), {}, r"the model \(Bilinear\) cannot run"),
        (lambda: nn.LazyLinear(2), {}, "run the model once"),
        (lambda: nn.DataParallel(mlp()), {}, r"convert its \.module"),
        (lambda: torch.compile(mlp(), backend="eager"), {}, "is compiled"),
        (lambda: torch.ao.nn.quantized.dynamic.Linear(2, 2), {}, "is quantised"),
        (replaced_forward, {}, "forward replaced"),
        (lambda: mlp().double(), {}, r"0.weight is torch.float64.*\.float\(\)"),
        (lambda: mlp().bfloat16(), {}, "torch.bfloat16"),
        (lambda: mlp().to("meta"), {}, "meta device"),
        (nn.ReLU, {}, "nothing in this ReLU"),
        (mlp, {"include": []}, "nothing in this Sequential"),
        (Reader, {"exclude": ["haed"]}, "matches nothing in the model; try head"),
        (mlp, {"exclude": [0]}, "exclude holds a int"),
        (lambda: asim.MLP([2, 2]), {}, "use a torch.nn.Module"),
        (mlp, {"noise": 0.1}, "use a WeightNoise"),
        (mlp, {"noise": asim.WeightNoise(0.1, anneal=True)}, "call set_noise"),
        (mlp, {"noise": asim.WeightNoise(0.1, cumulative=True)}, "one draw for a batch"),
        (lambda: nn.GRU(2, 2), {"noise": asim.WeightNoise(0.1, draw="sample")}, "batches of one"),
    ],
)
@pytest.mark.filterwarnings("ignore:::torch")
def test_what_cannot_go_on_a_chip_is_refused(make, options, message):
    with refused(message):
        convert(make(), "ideal", **options)


def test_a_chip_that_hides_its_sums_is_refused():
    with refused("only after a .*analogsim.MLP"):
        convert(mlp(), "etann")


def test_an_unsupported_layer_may_be_excluded():
    model = nn.Sequential(nn.Conv1d(2, 2, 2), nn.ConvTranspose1d(2, 2, 2))
    analog, x = convert(model, "ideal", exclude=nn.ConvTranspose1d), randn(1, 2, 4)
    torch.testing.assert_close(analog(x), model(x))


def test_bad_input_is_refused_with_the_layers_name():
    analog, x = convert(mlp(), "ideal"), randn(3, 6)
    for given, message in [
        (x.double(), "input of 0.weight is torch.float64"),
        (x.to("meta"), "meta device"),
        (x.to_sparse(), "sparse tensor"),
        (x[:, :5], r"0.weight takes 6 inputs, and was given shape \(3, 5\)"),
        (x / 0, r"0.weight: x\[0, 0\] is -?inf"),
    ]:
        with refused(message):
            analog(given)
    convolution = convert(nn.Conv2d(2, 2, 3), "ideal")
    for shape in (1, 3, 5, 5), (1, 2, 2, 5), (5, 5):
        with refused("takes 2 channels of at least 3 by 3"):
            convolution(randn(*shape))
    analog[2].weight.data[1, 2] = torch.nan
    with refused(r"2.weight: w\[1, 2\] is nan"):
        analog(x)
    with refused("0.weight is torch.float16"):
        analog.half()(x)


def test_autocast_leaves_the_chips_layers_in_float32():
    model, x = mlp(), randn(3, 6)
    analog = convert(model, "ideal", exclude="0")
    with torch.autocast("cpu"):
        y = analog(x)
    y.sum().backward()
    torch.testing.assert_close(y, model(x), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w, b: torch.einsum("bi,oi->bo", x, w),
        lambda x, w, b: nn.functional.linear(x, w[:2]),
        lambda x, w, b: nn.functional.linear(x, 2 * w),
        lambda x, w, b: nn.functional.linear(x, torch.cat([w, w])),
        lambda x, w, b: (x[:, None] * w).sum(-1),
        lambda x, w, b: x @ w.T @ w.T.contiguous(),
        lambda x, w, b: x @ w.T @ nn.functional.normalize(w.T, dim=0),
        lambda x, w, b: nn.functional.linear(x @ w.T, torch.mul(input=w, other=2)),
        lambda x, w, b: nn.functional.linear(x, w[torch.tensor([0, 2])]),
        lambda x, w, b: torch.mv(w, x[0]),
    ],
)
def test_a_product_that_would_miss_the_chip_is_refused(use):
    with refused(r'fc.weight is on the chip.*exclude=\["fc.weight"\]'):
        convert(Borrowing(use), "ideal")(randn(3, 4))
    model = nn.Sequential(nn.Linear(4, 4), Borrowing(use))
    torch.testing.assert_close(
        convert(model, "ideal", exclude="1.fc")(randn(4, 4)), model(randn(4, 4))
    )


class Homemade(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.mix = nn.Linear(4, 4), nn.Parameter(randn(4, 4))

    def forward(self, x):
        return self.fc(x) @ self.mix


def test_a_homemade_layer_is_digital_only_by_choice():
    with pytest.warns(UserWarning, match="stay digital.*: mix"):
        analog = convert(Homemade(), "ideal")
    with refused("mix is used in .* naming it in exclude"):
        analog(randn(3, 4))
    with warnings.catch_warnings(action="error"):
        assert convert(Homemade(), "ideal", exclude="mix")(randn(3, 4)).shape == (3, 4)


class Cosine(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.classes = nn.Linear(4, 4), nn.Embedding(3, 4)

    def forward(self, x):
        found = self.fc(x) @ self.classes(torch.tensor([1])).T  # rows that are looked up are data
        return found, nn.functional.linear(x, nn.functional.normalize(self.classes.weight))


def test_a_table_that_is_multiplied_by_is_noticed():
    with refused("classes.weight is used in a product"):
        convert(Cosine(), "ideal")(randn(2, 4))
    assert convert(Cosine(), "ideal", exclude="classes")(randn(2, 4))[1].shape == (2, 3)


class Adapted(nn.Linear):
    def __init__(self, second):
        super().__init__(4, 4)
        self.down, self.up, self.second = (
            nn.Parameter(randn(2, 4)),
            nn.Parameter(randn(4, 2)),
            second,
        )

    def forward(self, x):
        return super().forward(x) + nn.functional.linear(x, self.second(self))


def test_only_one_matrix_is_taken_for_a_layers_weight():
    layer, x = Adapted(lambda layer: layer.up @ layer.down), randn(3, 4)
    analog = convert(layer, "ideal", exclude=["up", "down"])
    torch.testing.assert_close(analog(x), layer(x))
    assert chip_of(analog).counts.writes == 16
    with refused("two different matrices in its place"):
        convert(Adapted(lambda layer: layer.weight**2), "ideal", exclude=["up", "down"])(x)


def test_a_shared_layer_goes_by_all_of_its_names():
    model = nn.Sequential(shared := nn.Linear(4, 4), nn.Linear(4, 4), shared)
    assert names(convert(model, "ideal", exclude="2")) == ["1"]


def test_converting_again_keeps_the_setup():
    model = nn.Sequential(nn.ConvTranspose1d(3, 3, 1), *mlp())
    first = convert(model, TILED, exclude="0", noise=asim.WeightNoise(0.1))
    ranges = calibrate(first, [randn(3, 6)])
    first = remove_weights(first, 0.5)
    first[3] = nn.Linear(8, 2)
    second = convert(first, chip_of(first))
    assert input_ranges(second)["1.weight"] == ranges["1.weight"]
    assert summary(second).on_chip[0].tiles == [0, 1, 2, 3]
    for each in second, convert(first, "ideal"):
        (y := each(randn(3, 6))).sum().backward()
        assert not torch.equal(y, each(randn(3, 6)))
        assert torch.equal(each[1].weight.grad == 0, first[1].weight == 0)


def test_an_interrupted_call_leaves_other_models_alone(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    analog, x = convert(mlp(), "ideal"), randn(3, 6)
    expected = mlp()(x)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Router, "__exit__", interrupt)
        analog(x)
    try:
        torch.testing.assert_close([mlp()(x), analog(x)], [expected] * 2)
    finally:
        torch.overrides._pop_mode()


def test_a_layer_added_afterwards_is_noticed():
    analog = convert(mlp(), "ideal")
    analog[2] = nn.Linear(8, 2)
    assert summary(analog).digital[0].why == "added after convert"
    with refused("2.weight is used in .*convert the model again"):
        analog(randn(3, 6))


def test_what_needs_a_converted_model_says_so():
    for function in summary, chip_of, lambda model: set_noise(model, None):
        with refused("is on no chip"):
            function(mlp())
    with refused(r"save model.state_dict\(\)"):
        pickle.dumps(convert(mlp(), "ideal"))


def test_the_rest_of_the_package_does_without_pytorch():
    code = """
import sys
sys.modules["torch"] = None
import analogsim, analogsim.cli.main
try:
    import analogsim.torch
except ImportError as error:
    print(error)
"""
    assert 'pip install ".[torch]"' in run_python(code)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_no_graph_leaves_the_chip_out():
    analog, x = convert(mlp(), "ideal"), randn(3, 6)
    with refused("cannot be exported"):
        torch.export.export(analog, (x,))
    with refused("use torch.autograd"):
        torch.vmap(analog)(x)
    torch.testing.assert_close(torch.compile(analog, backend="eager")(x), mlp()(x))
    assert chip_of(analog).counts.multiplies == 3 * 72
