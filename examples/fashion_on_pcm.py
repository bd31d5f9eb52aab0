"""Does injected noise keep a convolutional network accurate as pcm ages? Writes fashion.png.

It needs PyTorch, and a folder with Fashion-MNIST's four IDX files, such as the one that Debian's
dataset-fashion-mnist installs.
"""

import argparse

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

import analogsim as asim
import analogsim.torch as at
from analogsim.studies.statistics import mean_interval

AGES_S = {"new": 0, "1 hour": 3600, "1 day": 86400, "1 month": 30 * 86400, "1 year": 365 * 86400}
BATCH = 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", default="/usr/share/datasets/fashion-mnist")
parser.add_argument("--float-steps", type=int, default=2600, help="batches of float training")
parser.add_argument("--steps", type=int, default=200, help="batches of fine-tuning on the chip")
parser.add_argument("--rate", type=float, default=0.01, help="of the fine-tuning")
parser.add_argument("--noise", type=float, default=0.1, help="each weight's relative spread")
parser.add_argument("--trials", type=int, default=5, help="each has its own fine-tuning and chip")
parser.add_argument("--validate", action="store_true", help="score on held-out training rows")


def load(folder: str, validate: bool) -> tuple[TensorDataset, TensorDataset]:
    """Rows to train on, and rows to score. A twelfth of the training rows are kept to validate."""
    data = asim.load_dataset(folder)
    x, y = np.r_[data.x_train, data.x_test], np.r_[data.y_train, data.y_test]
    rows = TensorDataset(torch.tensor(x).view(-1, 1, 28, 28) / 255, torch.tensor(y))
    held_out, test = len(data.x_train) * 11 // 12, len(data.x_train)
    scored = rows[held_out:test] if validate else rows[test:]
    return TensorDataset(*rows[:held_out]), TensorDataset(*scored)


def fit(model: nn.Module, optimizer, rows: TensorDataset, steps: int, seed: int) -> None:
    """An ordinary loop, which knows nothing of chips."""
    order = RandomSampler(rows, False, steps * BATCH, torch.Generator().manual_seed(seed))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    model.train()
    for x, y in DataLoader(rows, BATCH, sampler=order):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        schedule.step()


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


def on_pcm(model, train, scored, steps: int, rate: float, noise: float, seed: int) -> list[float]:
    """Fine-tunes a copy of the model on a chip, and gives its accuracy at each age."""
    with asim.connect("pcm", seed) as chip:
        injected = asim.WeightNoise(noise, distribution="normal") if noise else None
        analog = at.convert(model, chip, noise=injected)
        if steps:
            fit(analog, torch.optim.SGD(analog.parameters(), rate), train, steps, seed)
        accuracies = []
        for seconds in np.diff(list(AGES_S.values()), prepend=0):
            chip.wait(seconds)  # compensates for drift, too
            accuracies.append(accuracy(analog, scored))
    return accuracies


def main(options: argparse.Namespace) -> None:
    train, scored = load(options.folder, options.validate)
    model = float_model(train, options.float_steps)
    in_float = accuracy(model, scored)
    print(f"Float model: {in_float:.1f}%. On the chip, at {', '.join(AGES_S)}:")

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.axhline(in_float, color="grey", linestyle="--", label="float model")
    noisy = f"fine-tuned, {options.noise:.0%} injected noise"
    for label, steps, noise, style, colour in (
        (noisy, options.steps, options.noise, "s-", "#0072B2"),
        ("fine-tuned, no injected noise", options.steps, 0, "o-", "#D55E00"),
        ("not fine-tuned", 0, 0, "^:", "black"),
    ):
        seeds = range(1, options.trials + 1)
        trials = [on_pcm(model, train, scored, steps, options.rate, noise, seed) for seed in seeds]
        mean, low, high = np.transpose([mean_interval(age) for age in np.transpose(trials)])
        print(f"{label}: {', '.join(map('{:.1f} ± {:.1f}'.format, mean, high - mean))}")
        axes.plot(list(AGES_S), mean, style, color=colour, markersize=4, label=label)
        axes.fill_between(list(AGES_S), low, high, color=colour, alpha=0.12, linewidth=0)
    axes.set_title(f"Fashion-MNIST on simulated pcm: mean and 95% interval, {options.trials} chips")
    axes.set(xlabel="Age", ylabel=f"{'Validation' if options.validate else 'Test'} accuracy (%)")
    axes.legend(frameon=False, loc="lower left")
    figure.savefig("fashion.png", dpi=100)


if __name__ == "__main__":
    main(parser.parse_args())
