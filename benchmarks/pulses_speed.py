"""Time pulsed training beside aihwkit's C++, on a 784-256-10 network and Fashion-MNIST.

It needs PyTorch. Without aihwkit as well, only analogsim's two columns are shown.

All sides get the same cells, converters, initial weights, rows, rate and pulses a sample, with
weights from -1 to 1. Each is timed from making its arrays to the end of one pass. That includes
analogsim's search for the symmetry points, which aihwkit works out from its model. Through
analogsim.torch the biases are digital.
"""

from timing import duration, print_header, print_row  # isort: skip

import statistics
import time
from importlib.util import find_spec

import numpy as np
import torch

import analogsim as asim
import analogsim.torch as at

HAS_PEER = find_spec("aihwkit") is not None
if HAS_PEER:
    from aihwkit.nn import AnalogLinear, AnalogSequential
    from aihwkit.optim import AnalogSGD
    from aihwkit.simulator import configs, presets

SIZES = [784, 256, 10]
REPEATS = 3
SGD_RULE, TIKI_TAKA = asim.PulsedSGD(weight_range=1), asim.TikiTaka(weight_range=1)
# rule, chip, rate, batch, samples, and how many times as fast as aihwkit it should be
ROWS = [
    (SGD_RULE, "rpu", 0.1, 64, 10_000, 2),
    (TIKI_TAKA, "soft-bounds", 0.1, 64, 10_000, 3),
    (SGD_RULE, "rpu", 0.01, 1, 2000, None),
    (TIKI_TAKA, "soft-bounds", 0.1, 1, 2000, None),
]


def peer_cells(chip: str, **more):
    keys = asim.load_profile(chip).pulse
    kind = configs.SoftBoundsReferenceDevice if more else configs.ConstantStepDevice
    steps = {"dw_min": keys.step, "dw_min_dtod": keys.step_spread, "dw_min_std": keys.noise}
    bounds = {"w_max_dtod": keys.bound_spread, "w_min_dtod": keys.bound_spread}
    return kind(w_max=1, w_min=-1, up_down_dtod=keys.asymmetry_spread, **steps, **bounds, **more)


def peer_config(rule, chip: str):
    """The presets' converters and pulse trains are those of both profiles."""
    if rule is SGD_RULE:
        config = presets.GokmenVlasovPreset(device=peer_cells(chip))
    else:
        config = presets.TTv2ReRamSBPreset()
        fast, slow = (peer_cells(chip, subtract_symmetry_point=on) for on in (True, False))
        config.device.unit_cell_devices = [fast, slow]
        config.device.fast_lr = rule.fast_pulses / rule.train_length
    config.mapping = configs.MappingParameter(digital_bias=False, max_input_size=0)
    return config


def theirs(rule, chip: str, rate: float, batch: int, x, y):
    net, config = asim.MLP(SIZES), peer_config(rule, chip)
    layers = [AnalogLinear(*w.T.shape, rpu_config=config) for w in net.weights]
    for layer, w, bias in zip(layers, net.weights, net.biases, strict=True):
        layer.set_weights(torch.tensor(w), torch.tensor(bias))
    model = AnalogSequential(layers[0], torch.nn.ReLU(), layers[1])
    return torch_loop(model, AnalogSGD(model.parameters(), lr=rate), batch, x, y)


def through_torch(rule, chip: str, rate: float, batch: int, x, y):
    net = asim.MLP(SIZES)
    layers = [torch.nn.Linear(*w.T.shape) for w in net.weights]
    for layer, w, bias in zip(layers, net.weights, net.biases, strict=True):
        layer.load_state_dict({"weight": torch.tensor(w), "bias": torch.tensor(bias)})
    model = at.convert(torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1]), chip)
    kind = at.PulsedSGD if rule is SGD_RULE else at.TikiTaka
    return torch_loop(model, kind(model, rate, weight_range=rule.weight_range), batch, x, y)


def torch_loop(model, optimizer, batch: int, x, y):
    x, y = torch.from_numpy(x), torch.from_numpy(y)
    for first in range(0, len(x), batch):
        optimizer.zero_grad()
        rows = slice(first, first + batch)
        torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return lambda x: model.eval()(torch.from_numpy(x)).argmax(1).numpy()


def ours(rule, chip: str, rate: float, batch: int, x, y):
    net, connected, optimizer = asim.MLP(SIZES), asim.connect(chip), asim.SGD(rate, momentum=0)
    options = {"rule": rule, "optimizer": optimizer, "batch_size": batch, "shuffle": False}
    asim.train(net, (x, y), connected, epochs=1, **options)
    return lambda x: asim.predict(net, x, connected)


def time_row(rule, chip: str, rate: float, batch: int, samples: int, target: int | None) -> None:
    sides = [ours, through_torch] + [theirs] * HAS_PEER
    times, scores = {side: [] for side in sides}, {}
    for _ in range(REPEATS + 1):
        for side in sides:
            start = time.process_time()
            predict = side(rule, chip, rate, batch, X[:samples], Y[:samples])
            times[side].append(time.process_time() - start)
            scores[side] = np.mean(predict(X[-5000:]) == Y[-5000:])
    seconds = [statistics.median(own[1:]) for own in times.values()]
    cells = [f"{duration(s)} ({scores[side]:.1%})" for s, side in zip(seconds, sides, strict=True)]
    if HAS_PEER:
        for own in seconds[:2]:
            ratio = seconds[2] / own
            verdict = f" ({target}x: {'met' if ratio >= target else 'MISSED'})" if target else ""
            cells.append(f"{ratio:.1f}x{verdict}")
    print_row(rule.name, chip, str(batch), f"{samples:,}", *cells)


data = asim.load_dataset("/usr/share/datasets/fashion-mnist")
X, Y = np.float32(data.x_train / 255), np.int64(data.y_train)
if not HAS_PEER:
    print("aihwkit is not installed, so there is nothing to compare with.\n")
columns = ["`train`", "`analogsim.torch`"] + ["aihwkit", "Ratio", "Through PyTorch"] * HAS_PEER
print_header("Rule", "Chip", "Batch", "Samples", *columns)
for row in ROWS:
    time_row(*row)
