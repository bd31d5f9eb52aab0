"""Does injected noise keep a convolutional network accurate as pcm ages? Writes fashion.png.

It needs PyTorch, and a folder with Fashion-MNIST's four IDX files, such as the one that Debian's
dataset-fashion-mnist installs.
"""

import argparse
from copy import deepcopy

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, Subset, TensorDataset

import analogsim as asim
import analogsim.torch as at
from analogsim.studies.statistics import mean_interval, paired_difference

AGES_S = {"new": 0, "1 hour": 3600, "1 day": 86400, "1 month": 30 * 86400, "1 year": 365 * 86400}
BATCH = 64
CHIPS = 10  # for each trial, since chips differ more than fine-tunings do
CLIP_RMS = 2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", default="/usr/share/datasets/fashion-mnist")
parser.add_argument("--float-steps", type=int, default=2600, help="batches of float training")
parser.add_argument("--steps", type=int, default=860, help="batches of fine-tuning")
parser.add_argument("--rate", type=float, default=0.1, help="of the fine-tuning")
parser.add_argument("--noise", type=float, default=0.15, help="each weight's relative spread")
parser.add_argument("--trials", type=int, default=5, help="each has its own fine-tuning and chips")
parser.add_argument("--seed", type=int, default=1, help="of the first trial")
parser.add_argument("--validate", action="store_true", help="score on held-out training rows")


def load(folder: str, validate: bool) -> tuple[TensorDataset, TensorDataset]:
    """Rows to train on, and rows to score. A twelfth of the training rows are kept to validate."""
    data = asim.load_dataset(folder)
    x, y = np.r_[data.x_train, data.x_test], np.r_[data.y_train, data.y_test]
    rows = TensorDataset(torch.tensor(x).view(-1, 1, 28, 28) / 255, torch.tensor(y))
    held_out, test = len(data.x_train) * 11 // 12, len(data.x_train)
    scored = rows[held_out:test] if validate else rows[test:]
    return TensorDataset(*rows[:held_out]), TensorDataset(*scored)


def fit(model: nn.Module, optimizer, rows: TensorDataset, steps: int, seed: int, clip=None) -> None:
    """An ordinary loop, which knows nothing of chips."""
    order = RandomSampler(rows, False, steps * BATCH, torch.Generator().manual_seed(seed))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    model.train()
    for x, y in DataLoader(rows, BATCH, sampler=order):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        schedule.step()
        if clip:
            clip(model)


def clipped(weights: torch.Tensor) -> torch.Tensor:
    """An output's largest weight sets its full scale, so a few large ones drown the rest."""
    limit = CLIP_RMS * weights.square().mean(tuple(range(1, weights.ndim)), keepdim=True).sqrt()
    return weights.clamp(-limit, limit)


@torch.no_grad()
def clip(model: nn.Module) -> None:
    for weights in model.parameters():
        if weights.ndim > 1:
            weights.copy_(clipped(weights))


@torch.no_grad()
def accuracy(model: nn.Module, rows: TensorDataset) -> float:
    """In percent."""
    model.eval()  # drops the injected noise, and keeps the chip's own
    right = sum((model(x).argmax(1) == y).sum().item() for x, y in DataLoader(rows, BATCH))
    return 100 * right / len(rows)


def float_model(rows: TensorDataset, steps: int) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
    fit(model, torch.optim.Adam(model.parameters(), 0.003), rows, steps, seed=0)
    return model


def fine_tuned(model, train, options, seed: int, profile=None, noise: float = 0) -> nn.Module:
    """A float copy, trained on a chip of that profile or, with none, in float."""
    tuned = deepcopy(model)
    with asim.connect(profile or "ideal", seed) as chip:
        injected = asim.WeightNoise(noise, distribution="normal") if noise else None
        trained = at.convert(model, chip, noise=injected) if profile else tuned
        optimizer = torch.optim.SGD(trained.parameters(), options.rate)
        fit(trained, optimizer, train, options.steps, seed, clip)
        tuned.load_state_dict(trained.state_dict())
    return tuned


def on_pcm(model: nn.Module, scored, seed: int) -> list[float]:
    """The accuracy at each age, on a new chip."""
    accuracies = []
    with asim.connect("pcm", seed) as chip:
        analog = at.convert(model, chip)
        for seconds in np.diff(list(AGES_S.values()), prepend=0):
            chip.wait(seconds)  # compensates for drift, too
            accuracies.append(accuracy(analog, scored))
    return accuracies


def over_chips(model: nn.Module, scored, seed: int, on_chip=on_pcm) -> np.ndarray:
    """The mean accuracy at each age, with the rows shared out among the chips."""
    shares = (Subset(scored, range(n, len(scored), CHIPS)) for n in range(CHIPS))
    return np.mean([on_chip(model, rows, 1000 * seed + n) for n, rows in enumerate(shares)], 0)


def plot(axes, label: str, trials: np.ndarray, style: str, colour: str) -> None:
    mean, low, high = np.transpose([mean_interval(age) for age in trials.T])
    print(f"{label}: {', '.join(map('{:.2f} ± {:.2f}'.format, mean, high - mean))}", flush=True)
    axes.plot(list(AGES_S), mean, style, color=colour, markersize=4, label=label)
    axes.fill_between(list(AGES_S), low, high, color=colour, alpha=0.12, linewidth=0)


def main(options: argparse.Namespace) -> None:
    train, scored = load(options.folder, options.validate)
    model = float_model(train, options.float_steps)
    in_float = accuracy(model, scored)
    print(f"Float model: {in_float:.2f}%. On pcm, at {', '.join(AGES_S)}:")

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.axhline(in_float, color="grey", linestyle="--", label="float model, off the chip")
    noisy, results = f"fine-tuned on pcm, {options.noise:.0%} injected noise", {}
    for label, how, style, colour in (
        (noisy, ("pcm", options.noise), "s-", "#0072B2"),
        ("fine-tuned on pcm, no injected noise", ("pcm", 0), "o-", "#D55E00"),
        ("fine-tuned in float", (None, 0), "v-.", "#009E73"),
        ("not fine-tuned", None, "^:", "black"),
    ):
        trials = []
        for seed in range(options.seed, options.seed + options.trials):
            tuned = fine_tuned(model, train, options, seed, *how) if how else model
            trials.append(over_chips(tuned, scored, seed))
        results[label] = np.array(trials)
        plot(axes, label, results[label], style, colour)

    with_noise = results.pop(noisy)
    print("With injected noise, less each of the others: new, and oldest (95% intervals)")
    for label, trials in results.items():
        gaps = (paired_difference(with_noise[:, age], trials[:, age], 0.95) for age in (0, -1))
        print(f"{label}: {', '.join('{:+.2f} ({:+.2f} to {:+.2f})'.format(*gap) for gap in gaps)}")

    axes.set_title(f"Fashion-MNIST on simulated pcm: mean and 95% interval, {len(trials)} trials")
    axes.set(xlabel="Age", ylabel=f"{'Validation' if options.validate else 'Test'} accuracy (%)")
    axes.legend(frameon=False, loc="lower left")
    figure.savefig("fashion.png", dpi=100)


if __name__ == "__main__":
    main(parser.parse_args())
