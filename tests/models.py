"""What the tests of analogsim.torch share."""

import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils._pytree import tree_leaves, tree_map

from analogsim.torch import chip_of, convert, summary


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def outputs_and_gradients(model, inputs, options):
    copies = {id(x): x.clone().requires_grad_() for x in tree_leaves(inputs) if is_float(x)}
    outputs = model(*tree_map(lambda x: copies.get(id(x), x), inputs), **options)
    outputs = list(filter(is_float, tree_leaves(outputs)))
    loss = sum((y * randn(*y.shape, seed=7)).sum() for y in outputs)
    return outputs, torch.autograd.grad(loss, [*copies.values(), *model.parameters()])


def assert_same(model, *inputs, atol=2e-5, **options):
    """On `ideal`, with every matrix used. Returns the converted model."""
    analog = convert(model, "ideal")
    found, expected = (outputs_and_gradients(each, inputs, options) for each in (analog, model))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=atol)
    if found[0][0].numel():
        assert chip_of(analog).counts.multiplies >= summary(analog).weights
    return analog


def mlp():
    """The same each time."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)


def pruned(layer, name="weight"):
    return prune.l1_unstructured(layer, name, 0.5)


class Borrowing(nn.Module):
    """It never calls its layer."""

    def __init__(self, use):
        super().__init__()
        self.fc, self.use = nn.Linear(4, 4), use

    def forward(self, x):
        return self.use(x, self.fc.weight, self.fc.bias)


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.recurrent = nn.Conv1d(2, 4, 2, groups=2), nn.GRU(4, 4)
        self.attention, self.last = nn.MultiheadAttention(4, 2), nn.Linear(4, 2)

    def forward(self, x):
        x = self.recurrent(self.convolution(x).permute(2, 0, 1))[0]
        return self.last(self.attention(x, x, x)[0])
