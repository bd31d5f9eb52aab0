"""Time a PyTorch training step with injected noise, beside aihwkit and aihwkit-lightning.

Every side has an 8-bit DAC and ADC, output noise and Gaussian injected noise, and trains by SGD.
Ours adds read noise, and on `pcm` the cells' write and 1/f noise too, which the peers leave out.
"""

from timing import duration, print_header, print_row, side_by_side  # isort: skip

import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import nn

import analogsim as asim
from analogsim.torch import convert

NOISE, OUTPUT_NOISE, FULL_SCALE = 0.05, 0.06, 12.0
KEYS = {"dac.bits": 8, "adc.bits": 8, "adc.full_scale": FULL_SCALE, "noise.output": OUTPUT_NOISE}
NOISY = asim.load_profile("ideal", KEYS | {"noise.read": 0.02})
STEPS = 5


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


def convolutional() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def ours(chip: object, model: nn.Module) -> nn.Module:
    return convert(model, chip, noise=asim.WeightNoise(NOISE, "additive", "normal"))


def lightning(model: nn.Module) -> nn.Module:
    """With its cheapest ranging, and no layer cut into tiles."""
    from aihwkit_lightning.nn.conversion import convert_to_analog
    from aihwkit_lightning.simulator import configs

    config = configs.TorchInferenceRPUConfig()
    config.forward.inp_res = config.forward.out_res = 254
    config.forward.out_bound, config.forward.out_noise = FULL_SCALE, OUTPUT_NOISE
    config.modifier.noise_type = configs.WeightNoiseInjectionType.ADD_NORMAL
    config.modifier.std_dev, config.mapping.max_input_size = NOISE, -1
    ranging = config.pre_post.input_range
    ranging.enable, ranging.dynamic, ranging.learn_input_range = True, True, False
    ranging.init_from_data = 0
    return convert_to_analog(model, config)


def aihwkit(tile: str, model: nn.Module) -> nn.Module:
    from aihwkit.nn.conversion import convert_to_analog
    from aihwkit.simulator import configs

    config = getattr(configs, tile)()
    config.forward.inp_res = config.forward.out_res = 1 / 254
    config.forward.out_bound, config.forward.out_noise = FULL_SCALE, OUTPUT_NOISE
    config.forward.bound_management = configs.BoundManagementType.NONE
    config.modifier.type, config.modifier.std_dev = configs.WeightModifierType.ADD_NORMAL, NOISE
    config.mapping.max_input_size = config.mapping.max_output_size = 0
    return convert_to_analog(model, config)


def steps(model: nn.Module, batch: int) -> Callable[[], None]:
    kind = torch.optim.SGD
    if hasattr(model, "analog_tiles"):
        from aihwkit.optim import AnalogSGD as kind
    optimizer = kind(model.parameters(), lr=1e-3)
    x, y = torch.rand(STEPS, batch, 1, 28, 28), torch.randint(10, (STEPS, batch))

    def run() -> None:
        for images, labels in zip(x, y, strict=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()

    return run


PEERS = {
    "lightning": ("aihwkit_lightning", lightning),
    "aihwkit, C++": ("aihwkit", partial(aihwkit, "InferenceRPUConfig")),
    "aihwkit, PyTorch": ("aihwkit", partial(aihwkit, "TorchInferenceRPUConfig")),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    peers = {name: make for name, (package, make) in PEERS.items() if find_spec(package)}
    sides = [lambda model: model, partial(ours, NOISY), partial(ours, "pcm"), *peers.values()]
    print_header("Network", "Batch", "PyTorch", "noisy", "`pcm`", *PEERS, "Faster by")
    for network, batch in (mlp, 64), (mlp, 1), (convolutional, 64), (convolutional, 7):
        jobs = [steps(side(network()), batch) for side in sides]
        times = [seconds / STEPS for seconds in side_by_side(*jobs)]
        theirs = dict(zip(peers, times[3:], strict=True))
        print_row(
            network.__name__,
            str(batch),
            *map(duration, times[:3]),
            *(duration(theirs[name]) if name in theirs else "not installed" for name in PEERS),
            ", ".join(f"{min(times[3:]) / own:.1f}x" for own in times[1:3]) if peers else "",
        )
