"""Check the conversions of docs/aihwkit.md against aihwkit 1.2.0, which this Python must have.

Each setting is switched on alone, on both sides. The exit status is 1 if any pair differs.
"""

import sys
import warnings

import numpy as np
import torch
from aihwkit.nn import AnalogLinear
from aihwkit.simulator import configs
from aihwkit.simulator.tiles import AnalogTile

import analogsim as asim

TOLERANCE = 0.03  # of the size of a product's error, or of the cells' mean move and its spread
W, X = (np.random.default_rng(n).uniform(-1, 1, (n, 256)).astype(np.float32) for n in (200, 500))
NOISE, SCALING = configs.WeightNoiseType, configs.NoiseManagementType

# aihwkit's `forward`, our keys, and our input range
PRODUCTS = [
    ({"inp_res": 1 / 62}, {"dac.bits": 6}, 1),
    ({"inp_res": 62.0, "inp_sto_round": True}, {"dac.bits": 6, "dac.rounding": "stochastic"}, 1),
    ({"out_res": 1 / 62, "out_bound": 12}, {"adc.bits": 6, "adc.full_scale": 12}, 1),
    ({"out_noise": 0.06}, {"noise.output": 0.06}, 1),
    ({"w_noise": 0.02, "w_noise_type": NOISE.ADDITIVE_CONSTANT}, {"noise.read": 0.02}, 1),
    (
        {"w_noise": 0.02, "w_noise_type": NOISE.PCM_READ},
        {"noise.read": {"formula": "0.02 * sqrt(x)"}},
        1,
    ),
    ({"inp_res": 62.0, "noise_management": SCALING.ABS_MAX}, {"dac.bits": 6}, None),
    ({"inp_res": 62.0, "noise_management": SCALING.CONSTANT, "nm_thres": 3}, {"dac.bits": 6}, 3),
]

W_MAX, DW_MIN = 0.6, 0.006
STEP, UP, DOWN = DW_MIN / W_MAX, [2, 1, 0.2], [0.4, 1, 1.5]
CONSTANT, SOFT = configs.ConstantStepDevice, configs.SoftBoundsReferenceDevice
# aihwkit's device and its settings, our keys under `pulse`, and how many pulses each way
CELLS = [
    (CONSTANT, {"dw_min_dtod": 0.3}, {"step_spread": 0.3}, 10),
    (CONSTANT, {"dw_min_std": 0.3}, {"noise": 0.3}, 10),
    (CONSTANT, {"up_down": 0.4}, {"step": STEP * (1 - 0.4 / 2), "asymmetry": 0.4 / (2 - 0.4)}, 10),
    (CONSTANT, {"up_down": -0.4}, {"step": STEP * 0.8, "asymmetry": -0.25}, 10),
    (CONSTANT, {"up_down_dtod": 0.1}, {"asymmetry_spread": 0.1}, 10),
    (CONSTANT, {"w_max_dtod": 0.2, "w_min_dtod": 0.2}, {"bound_spread": 0.2}, 200),
    (SOFT, {"dw_min_std": 0.3}, {"response": "soft-bounds", "noise": 0.3}, 60),
    (
        configs.PiecewiseStepDevice,
        {"piecewise_up": UP, "piecewise_down": DOWN},
        {"response": {"up": UP, "down": DOWN}},
        60,
    ),
]


def product_errors(forward: dict, keys: dict, input_range: float | None) -> list[float]:
    config = configs.InferenceRPUConfig()
    off = {"inp_res": -1, "out_res": -1, "out_bound": 1e4, "out_noise": 0}
    off |= {"noise_management": SCALING.NONE, "bound_management": configs.BoundManagementType.NONE}
    config.forward = configs.IOParameters(**off | forward)
    config.mapping.weight_scaling_omega, config.mapping.weight_scaling_columnwise = 1.0, True
    w, x = W * np.abs(W[:, :1]), X * np.abs(X[:, :1])  # rows of unequal size show up the scaling
    layer = AnalogLinear(*w.T.shape, False, config).eval()
    layer.set_weights(torch.tensor(w))
    array = asim.connect(asim.load_profile("ideal", keys)).program(w, input_range=input_range)
    return [np.std(y - x @ w.T) for y in (layer(torch.tensor(x)).detach().numpy(), array(x))]


def moves(kind: type, settings: dict, keys: dict, pulses: int) -> list[np.ndarray]:
    """The mean and spread of cells that started at zero."""
    off = dict.fromkeys(
        ["dw_min_dtod", "dw_min_std", "up_down_dtod", "w_max_dtod", "w_min_dtod"], 0
    )
    device = kind(dw_min=DW_MIN, w_max=W_MAX, w_min=-W_MAX, **off | settings)
    update = configs.UpdateParameters(desired_bl=1)
    tile = AnalogTile(200, 200, configs.SingleRPUConfig(device=device, update=update))
    tile.set_weights(torch.zeros(200, 200))
    tile.set_learning_rate(10.0)  # so that each update is one pulse for every cell
    for _ in range(abs(pulses)):
        tile.update(torch.ones(1, 200), -np.sign(pulses) * torch.ones(1, 200))
    keys = {f"pulse.{key}": value for key, value in ({"step": STEP} | keys).items()}
    chip = asim.connect(asim.load_profile("ideal", keys))
    array = chip.program(np.zeros((200, 200)), weight_range=W_MAX, input_range=1)
    array.pulse(np.full((200, 200), pulses))
    return [np.array([w.mean(), w.std()]) for w in (tile.get_weights()[0].numpy(), array.read())]


def agrees(settings: dict, theirs, ours) -> bool:
    same = np.allclose(ours, theirs, rtol=TOLERANCE, atol=1e-6)
    print(f"{'agrees' if same else 'DIFFERS'}: {settings}: aihwkit {theirs}, analogsim {ours}")
    return same


warnings.filterwarnings("ignore", ".*clip")
results = [agrees(row[0], *product_errors(*row)) for row in PRODUCTS]
for kind, settings, keys, pulses in CELLS:
    results += [agrees(settings, *moves(kind, settings, keys, n)) for n in (pulses, -pulses)]
sys.exit(0 if all(results) else 1)
