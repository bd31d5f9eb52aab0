"""On `ideal`, each kind of layer gives the original's outputs and gradients, from the chip."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Borrowing, Standardised, assert_same, pruned, randn
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence

from analogsim.torch import chip_of, convert

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


@pytest.mark.parametrize("shape", [(7,), (3, 7), (2, 3, 7), (0, 7)])
@pytest.mark.parametrize("bias", [True, False])
def test_linear(shape, bias):
    assert_same(nn.Linear(7, 5, bias), randn(*shape))


@settings(max_examples=40)
@given(st.data(), st.integers(1, 3), st.integers(1, 3), st.booleans(), st.booleans())
def test_a_convolution_of_any_geometry(data, axes, groups, bias, batched):
    def sizes(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * axes))

    padding = data.draw(st.sampled_from(["same", "valid", sizes(0, 2)]))
    layer = [nn.Conv1d, nn.Conv2d, nn.Conv3d][axes - 1](
        2 * groups,
        3 * groups,
        sizes(1, 3),
        1 if padding == "same" else sizes(1, 3),
        padding,
        sizes(1, 2),
        groups,
        bias,
        data.draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"])),
    )
    assert_same(layer, randn(*[2] * batched, 2 * groups, *sizes(5, 7)))


def test_a_convolution_larger_than_one_helping_of_windows():
    assert_same(nn.Conv2d(8, 4, 5, padding=2), randn(3, 8, 40, 40), atol=2e-3)
    assert_same(nn.Conv2d(8, 4, 5), randn(1, 8, 90, 70), atol=2e-3)
    assert_same(nn.Conv2d(2, 4, 3), randn(0, 2, 5, 5))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolutions_result_is_laid_out_as_the_originals(layout):
    layer, x = nn.Conv2d(3, 4, 3).to(memory_format=layout), randn(2, 3, 6, 6)
    assert assert_same(layer, x)(x).stride() == layer(x).stride()


@settings(max_examples=40)
@given(
    st.sampled_from(["tanh", "relu", "lstm", "projected", "gru"]),
    st.integers(1, 2),
    st.fixed_dictionaries(dict.fromkeys(["bias", "batch_first", "bidirectional"], st.booleans())),
    st.sampled_from(["batch", "lone", "packed", "with a state"]),
)
def test_a_recurrent_layer_with_any_options(kind, layers, options, form):
    if kind in ("tanh", "relu"):
        layer = nn.RNN(3, 5, layers, kind, **options)
    else:
        options |= {"proj_size": 2} if kind == "projected" else {}
        layer = (nn.GRU if kind == "gru" else nn.LSTM)(3, 5, layers, **options)
    inputs = [randn(4, 3) if form == "lone" else randn(4, 4, 3)]
    if form == "with a state":
        state = layer(*inputs)[1]
        is_pair = isinstance(state, tuple)
        inputs.append(tuple(randn(*s.shape) for s in state) if is_pair else randn(*state.shape))
    if form == "packed":
        inputs = [pack_padded_sequence(inputs[0], [2, 4, 1, 4], enforce_sorted=False)]
    assert_same(layer, *inputs)


def test_dropout_between_recurrent_layers_acts_only_in_training():
    layer, x = nn.GRU(3, 20, 2, dropout=0.5), randn(4, 2, 3)
    analog = assert_same(layer.eval(), x)
    assert not torch.equal(analog.train()(x)[0], analog(x)[0])


@pytest.mark.parametrize("kind", [nn.RNNCell, nn.LSTMCell, nn.GRUCell])
@pytest.mark.parametrize("bias", [True, False])
def test_a_cell(kind, bias):
    assert_same(kind(3, 5, bias), randn(2, 3))
    assert_same(kind(3, 5, bias), randn(3))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"batch_first": True}, {"bias": False}, {"add_bias_kv": True, "add_zero_attn": True}],
)
def test_attention(options, training):
    layer = nn.MultiheadAttention(8, 2, **options).train(training)
    q, k, v = randn(3, 3, 8), randn(3, 3, 8, seed=1), randn(3, 3, 8, seed=2)
    hidden = torch.tensor([[False, False, True]] * 3)
    for inputs in (q, q, q), (q, k, k), (q, k, v), (q[0], k[0], v[0]):
        assert_same(layer, *inputs)
    assert_same(layer, q, k, k, key_padding_mask=hidden, need_weights=False)


def test_attention_to_keys_of_another_size():
    assert_same(nn.MultiheadAttention(8, 2, kdim=3, vdim=5), *(randn(4, 2, n) for n in (8, 3, 5)))


@pytest.mark.parametrize("norm_first", [True, False])
def test_a_whole_transformer(norm_first):
    model = nn.Transformer(8, 2, 2, 1, 16, dropout=0, batch_first=True, norm_first=norm_first)
    mask = nn.Transformer.generate_square_subsequent_mask(3)
    assert_same(model, randn(2, 4, 8), randn(2, 3, 8, seed=1), tgt_mask=mask)


@pytest.mark.parametrize("quiet", [torch.no_grad, torch.inference_mode])
def test_no_fused_path_gets_round_the_chip(quiet):
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    analog, x = convert(nn.TransformerEncoder(block, 2).eval(), "ideal"), randn(2, 4, 8)
    hidden = torch.tensor([[False] * 4, [False, False, True, True]])
    first, attention, block_weights = analog.layers[0], 4 * 8 * 8, 4 * 8 * 8 + 2 * 8 * 16
    for run, weights in [
        (lambda: analog(x, src_key_padding_mask=hidden), 2 * block_weights),
        (lambda: first(x), block_weights),
        (lambda: first.self_attn(x, x, x), attention),
        (lambda: first.self_attn.forward(x, x + 1, x + 2, need_weights=False), attention),
    ]:
        before = chip_of(analog).counts
        with quiet():
            run()
        assert (chip_of(analog).counts - before).multiplies == 8 * weights


def test_weights_that_a_layer_works_out():
    x = randn(2, 4, 5, 5)
    assert_same(Standardised(4, 3, 2), x)
    assert_same(pruned(nn.Conv2d(4, 3, 2)), x)
    assert_same(parametrizations.weight_norm(nn.Linear(5, 3)), x)
    assert_same(parametrizations.spectral_norm(nn.Linear(5, 3)).eval(), x)
    assert_same(nn.Sequential(nn.utils.spectral_norm(nn.Linear(5, 3))).eval(), x)
    assert_same(parametrizations.orthogonal(nn.Linear(5, 3)), x)
    assert_same(pruned(nn.LSTM(5, 3), "weight_hh_l0"), x[0])
    attention = pruned(nn.MultiheadAttention(5, 1), "in_proj_weight")
    parametrizations.weight_norm(attention.out_proj)
    assert_same(attention, x[0], x[1], x[1])


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w, b: nn.functional.linear(input=x, weight=w, bias=b),
        lambda x, w, b: x @ w.T + b,
        lambda x, w, b: w @ x.T[None] + b[:, None],
        lambda x, w, b: torch.addmm(b, x, w.t()),
        lambda x, w, b: nn.functional.linear(x, w.t(), b),
        lambda x, w, b: x.matmul(w) + b + (w @ w.T).sum(),
    ],
)
def test_a_parent_may_use_its_layers_weights_directly(use):
    assert_same(Borrowing(use), randn(3, 4))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_detached_weights_run_on_the_chip_and_get_no_gradient(mode):
    model, x = Borrowing(lambda x, w, b: x @ w.data.T @ w.detach().T + b), randn(3, 4)
    with mode():
        y = (analog := convert(model, "ideal"))(x)
    torch.testing.assert_close(y, model(x))
    assert chip_of(analog).counts.multiplies == 2 * 3 * 16
    if y.requires_grad:
        y.sum().backward()
    assert analog.fc.weight.grad is None


def test_a_weight_that_changes_within_a_pass():
    def twice(x, w, b):
        first = x @ w.T
        w.mul_(2)
        return first + x @ w.T

    model, x = Borrowing(twice), randn(3, 4)
    with torch.no_grad():
        torch.testing.assert_close(convert(model, "ideal")(x), model(x))


def test_sizes_may_be_numpys_integers():
    assert_same(nn.Conv2d(1, 2, 5, np.int64(2), np.int64(1)), randn(1, 1, 6, 6))


def test_gpt_style_layers_keep_their_weights_the_other_way_round():
    class Conv1D(nn.Module):
        __module__ = "transformers.pytorch_utils"

        def __init__(self):
            super().__init__()
            self.weight, self.bias = nn.Parameter(randn(4, 6)), nn.Parameter(randn(6))

        def forward(self, x):
            return torch.addmm(self.bias, x, self.weight)

    assert_same(Conv1D(), randn(3, 4))


def test_gradients_of_gradients():
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Linear(4, 2))
    found = []
    for each in model, convert(model, "ideal"):
        x = randn(2, 2, 5).requires_grad_()
        (slope,) = torch.autograd.grad(each(x).square().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), list(each.parameters())))
    torch.testing.assert_close(*found)


def test_results_may_be_changed_in_place():
    layers = nn.Conv2d(2, 3, 2), nn.ReLU(inplace=True), nn.Linear(4, 2), nn.ReLU(inplace=True)
    assert_same(nn.Sequential(*layers), randn(2, 2, 5, 5))
