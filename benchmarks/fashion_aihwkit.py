"""The Fashion-MNIST example beside aihwkit 1.2.0: is our accuracy on `pcm` as good at each age?

It needs a Python that has aihwkit as well, and takes the example's options. Both sides start from
one float model, and go through the example's own loop with the same batches. The optimiser is plain
SGD, the one that takes the same step in both: aihwkit's others act on the rescaled weights.

Scoring is slow in aihwkit, so the scored rows are shared out among the trials. The two sides of a
trial have the same rows, and the intervals are of their paired differences.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from aihwkit.nn.conversion import convert_to_analog
from aihwkit.optim import AnalogSGD
from aihwkit.simulator import configs
from aihwkit.simulator.presets import StandardHWATrainingPreset
from torch.utils.data import Subset

from analogsim.studies.statistics import paired_difference

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import fashion_on_pcm as example


def peer_config(noise: float):
    """`pcm`'s physics, and the nearest that aihwkit has to analogsim's automatic ranges."""
    config = StandardHWATrainingPreset()
    config.forward.ir_drop = 0.0
    config.forward.noise_management = configs.NoiseManagementType.ABS_MAX
    config.forward.bound_management = configs.BoundManagementType.ITERATIVE
    config.forward.nm_thres = 0.0
    config.pre_post.input_range.enable = config.mapping.learn_out_scaling = False
    config.clip.type = configs.WeightClipType.NONE
    if noise:
        config.modifier.type = configs.WeightModifierType.MULT_NORMAL
        config.modifier.std_dev = noise
    return config


def in_aihwkit(model, train, scored, steps: int, rate: float, noise: float, seed: int):
    torch.manual_seed(seed)
    analog = convert_to_analog(model, peer_config(noise))
    if steps:
        example.fit(analog, AnalogSGD(analog.parameters(), rate), train, steps, seed)
    analog.eval().program_analog_weights()
    accuracies = []
    for age_s in example.AGES_S.values():
        analog.drift_analog_weights(age_s)
        accuracies.append(example.accuracy(analog, scored))
    return accuracies


def compare(model, train, scored, steps: int, rate: float, noise: float, trials: int) -> None:
    shares = [Subset(scored, range(trial, len(scored), trials)) for trial in range(trials)]
    ours, theirs = (
        np.array([run(model, train, s, steps, rate, noise, n) for n, s in enumerate(shares, 1)])
        for run in (example.on_pcm, in_aihwkit)
    )
    print(f"\n{steps} steps with {noise:.0%} injected noise, {trials} trials. Accuracy in %:\n")
    print("| Age | analogsim | aihwkit | Difference (95% interval) |\n|---|---|---|---|")
    ages = dict(zip(example.AGES_S, zip(ours.T, theirs.T, strict=True), strict=True))
    for age, (a, b) in (ages | {"mean": (ours.mean(1), theirs.mean(1))}).items():
        gap = "{:+.2f} ({:+.2f} to {:+.2f})".format(*paired_difference(a, b, 0.95))
        print(f"| {age} | {a.mean():.2f} | {b.mean():.2f} | {gap} |", flush=True)


if __name__ == "__main__":
    example.parser.description = __doc__
    options = example.parser.parse_args()
    train, scored = example.load(options.folder, options.validate)
    model = example.float_model(train, options.float_steps)
    print(f"Float model: {example.accuracy(model, scored):.2f}%")
    for noise in (options.noise, 0) if options.steps and options.noise else (0,):
        compare(model, train, scored, options.steps, options.rate, noise, options.trials)
