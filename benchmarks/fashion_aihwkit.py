"""The Fashion-MNIST example beside aihwkit 1.2.0: is our accuracy on `pcm` as good at each age?

It needs a Python that has aihwkit as well, and takes the example's options. Both sides start from
one float model, and go through the example's own loop with the same batches. The optimiser is plain
SGD, the one that takes the same step in both: aihwkit's others act on the rescaled weights.

aihwkit has no write or 1/f noise in training, and its read noise makes a step five times as slow,
so both sides fine-tune without the three. Both then score with all of `pcm`'s physics.

Scoring is slow in aihwkit too, so each trial has a quarter of the scored rows. The two sides of a
trial have the same rows, and the intervals are of their paired differences.
"""

import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch
from aihwkit.nn.conversion import convert_to_analog, convert_to_digital
from aihwkit.optim import AnalogSGD
from aihwkit.simulator import configs
from aihwkit.simulator.presets import StandardHWATrainingPreset
from torch.utils.data import Subset

import analogsim as asim
from analogsim.studies.statistics import paired_difference

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import fashion_on_pcm as example

CELL_NOISES = "noise.write", "noise.read", "ageing.flicker", "ageing.read_s"
QUIET_CELLS = asim.load_profile("pcm", dict.fromkeys(CELL_NOISES))
SHARES = 4


def peer_config():
    """`pcm`'s physics, and the nearest that aihwkit has to analogsim's automatic ranges."""
    config = StandardHWATrainingPreset()
    config.forward.ir_drop = 0.0
    config.forward.noise_management = configs.NoiseManagementType.ABS_MAX
    config.forward.bound_management = configs.BoundManagementType.ITERATIVE
    config.forward.nm_thres = 0.0
    config.pre_post.input_range.enable = config.mapping.learn_out_scaling = False
    config.clip.type = configs.WeightClipType.NONE
    return config


def clip(analog: torch.nn.Module) -> None:
    """The example's clipping. It ignores an output's scale, so it suits the rescaled weights."""
    for tile in analog.analog_tiles():
        tile.tile.set_weights(example.clipped(tile.tile.get_weights()))
        tile.post_update_step()  # rescales them, and draws the next step's noise on top


def fine_tuned_in_aihwkit(model, train, options, seed: int, is_perfect=False):
    config = peer_config()
    config.forward.is_perfect = is_perfect
    config.forward.w_noise, config.forward.w_noise_type = 0.0, configs.WeightNoiseType.NONE
    if options.noise:
        config.modifier.type = configs.WeightModifierType.MULT_NORMAL
        config.modifier.std_dev = options.noise
    analog = convert_to_analog(model, config)
    for tile in analog.analog_tiles():
        # Or no gradient flows back from a sum past out_bound, though bound management saved it.
        tile.handle_output_bound = False
    optimizer = AnalogSGD(analog.parameters(), options.rate)
    example.fit(analog, optimizer, train, options.steps, seed, clip)
    return convert_to_digital(analog)


def on_aihwkit(model: torch.nn.Module, scored, seed: int) -> list[float]:
    torch.manual_seed(seed)
    analog = convert_to_analog(model, peer_config()).eval()
    analog.program_analog_weights()
    accuracies = []
    for age_s in example.AGES_S.values():
        analog.drift_analog_weights(age_s)
        accuracies.append(example.accuracy(analog, scored))
    return accuracies


def check_same_steps(model, train, options) -> None:
    """With perfect products, the two fine-tunings must move every parameter alike."""
    brief = Namespace(steps=3, rate=options.rate, noise=0)
    ours = example.fine_tuned(model, train, brief, options.seed, "ideal")
    theirs = fine_tuned_in_aihwkit(model, train, brief, options.seed, is_perfect=True)
    parameters = zip(ours.parameters(), theirs.parameters(), model.parameters(), strict=True)
    gap = max(((a - b).norm() / (a - start).norm()).item() for a, b, start in parameters)
    print(f"With perfect products, the two sides' steps differ by {gap:.0e}", flush=True)
    if gap > 0.01:
        sys.exit("They should be the same, so the comparison would be unfair")


def trial(model, train, scored, options, seed: int) -> list[list[float]]:
    """For ours and theirs, the accuracy off the chip and then at each age."""
    ours = example.fine_tuned(model, train, options, seed, QUIET_CELLS, options.noise)
    theirs = fine_tuned_in_aihwkit(model, train, options, seed)
    rows = Subset(scored, range(seed % SHARES, len(scored), SHARES))
    sides = [
        [example.accuracy(tuned, scored), *example.over_chips(tuned, rows, seed, on_chip)]
        for tuned, on_chip in ((ours, example.on_pcm), (theirs, on_aihwkit))
    ]
    print(f"Seed {seed}: {np.round(sides, 2).tolist()}", flush=True)
    return sides


if __name__ == "__main__":
    example.parser.description = __doc__
    example.parser.set_defaults(trials=16, seed=101)
    options = example.parser.parse_args()
    train, scored = example.load(options.folder, options.validate)
    model = example.float_model(train, options.float_steps)
    print(f"Float model: {example.accuracy(model, scored):.2f}%")
    check_same_steps(model, train, options)
    seeds = range(options.seed, options.seed + options.trials)
    results = np.transpose([trial(model, train, scored, options, seed) for seed in seeds])
    table = dict(zip(["off the chip", *example.AGES_S], results, strict=True))
    table["mean of the ages"] = results[1:].mean(0)
    print("\n| Accuracy, % | analogsim | aihwkit | Difference (95% interval) |\n|---|---|---|---|")
    for name, (ours, theirs) in table.items():
        gap = "{:+.2f} ({:+.2f} to {:+.2f})".format(*paired_difference(ours, theirs, 0.95))
        print(f"| {name} | {ours.mean():.2f} | {theirs.mean():.2f} | {gap} |")
