"""What `fault_sweep` and `explain` cost on large PyTorch models, and what screening finds."""

import time
import tracemalloc
from collections import Counter
from statistics import median

import torch
from torch import nn

import analogsim as asim
import analogsim.torch as at
from analogsim.kernels.orders import permutation
from analogsim.kernels.streams import Source
from analogsim.studies.faults import DEFAULT_FRACTIONS, RemovalOrder

WIDE, DEEP, MODELS = (12, 2048), 54, 20


def cost(job):
    """CPU seconds, and the most bytes that NumPy held beyond what it started with."""
    tracemalloc.start()
    start = time.process_time()
    job()
    seconds, peak = time.process_time() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def wide_sweep():
    depth, width = WIDE
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
    analog, x, weights = at.convert(model, "pcm"), torch.randn(1, width), depth * width**2
    at.chip_of(analog).wait(86400)

    def masks():
        order = RemovalOrder([(width, width)] * depth, None, 0)
        for fraction in DEFAULT_FRACTIONS:
            order.masks(fraction)

    jobs = {
        "a trial of 7 shares": lambda: at.fault_sweep(analog, lambda m: m(x).std(), trials=1),
        "its masks alone": masks,
        "one permutation": lambda: permutation(weights, 0, Source.REMOVAL),
    }
    at.fault_sweep(at.convert(nn.Linear(width, 2), "pcm"), lambda m: m(x).std(), trials=1)
    for name, job in jobs.items():
        seconds, peak = cost(job)
        print(f"{weights:,} weights, {name}: {seconds:.1f} s, {peak / weights:.1f} bytes a weight")


class Block(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh() / 4


def deep_explanations():
    """In each model, one layer has an outlier for each output, from an input that is zero."""
    places, times, calls = [], [], []
    for seed in range(MODELS):
        torch.manual_seed(seed)
        model = nn.Sequential(*(Block(32, 32) for _ in range(DEEP - 1)), nn.Linear(32, 10))
        planted, x = int(torch.randint(DEEP - 1, ())), torch.randn(500, 32)
        with torch.no_grad():
            x[:, 0] = 0
            for block in model[:-1]:
                block.weight[0] = block.bias[0] = 0
            model[planted].weight[1:, 0] = 2
            labels = model(x).argmax(1)

        def agreement(analog, x=x, labels=labels):
            calls.append(None)
            return (analog(x).argmax(1) == labels).float().mean()

        start = time.process_time()
        result = at.explain(at.convert(model, asim.connect("generic", seed)), agreement)
        times.append(time.process_time() - start)
        ranked = [*result.by_layer.parts, f"{planted}.weight"]
        places.append(ranked.index(f"{planted}.weight") + 1)
    print(f"{DEEP} layers: {len(calls) // MODELS} calls of the metric, {median(times):.1f} s")
    print(f"of {MODELS} models, the planted layer's place is: {Counter(places)}")


if __name__ == "__main__":
    wide_sweep()
    deep_explanations()
