"""How long `explain` takes, how often its intervals cover, and how well it tells a wrong twin."""

import time

import numpy as np

import analogsim as asim
from analogsim import explain
from analogsim.studies.explain.networks import DEFAULT_TRIALS, NetworkSubject
from analogsim.studies.explain.simulation import Seat, Simulation
from analogsim.studies.explain.subject import Reference
from analogsim.studies.statistics import mean_interval

BOARDS, REPEATS = 20, 50


def timings(net, digits):
    rng = np.random.default_rng(0)
    wide = rng.random((10_000, 784), np.float32), rng.integers(10, size=10_000)
    explain(net, digits, "pcm", trials=2, age_s=1)  # loads the kernels
    for each, data, chip, age_s in (
        (net, digits, "generic", None),
        (net, digits, "pcm", 86400),
        (asim.MLP([784, 256, 10]), wide, "generic", None),
    ):
        start = time.process_time()
        found = explain(each, data, chip, age_s=age_s)
        print(f"{each} on {chip}, {found.rows} rows: {time.process_time() - start:.2f} s")


def coverage(net, digits):
    """Of what removing each source wins back, against the mean of all the repeats."""
    reference, chip = Reference(NetworkSubject(net, digits, None)), asim.connect("generic")
    with reference.subject.visit(chip) as seated:
        seat = Seat.of(seated, chip)
    simulation = Simulation(reference, chip.profile, seat, None, REPEATS * DEFAULT_TRIALS)
    every, hits = set(simulation.sources), []
    whole = simulation.with_sources(every)
    for name in every:
        for values in (whole - simulation.with_sources(every - {name})).T:
            intervals = map(mean_interval, values.reshape(REPEATS, -1))
            hits.append([low <= values.mean() <= high for _, low, high in intervals])
    shares = np.reshape(hits, (len(every), -1, REPEATS))
    varied = shares[[name != "ADC clipping" for name in every]]  # nothing clips
    for measure, share in zip(reference.measures, varied.mean((0, 2)), strict=True):
        print(f"{measure.name}: {share:.1%} of {varied[:, 0].size} intervals cover")


def twins(net, digits):
    differing = {"its own profile": 0, "a characterised twin": 0, "another chip's twin": 0}
    other = None
    for seed in range(BOARDS + 1):
        with asim.serve("generic", seed) as served, asim.connect(served.address, seed) as chip:
            made = explain(net, digits, chip, trials=2).twin
            if other is not None:
                given = (explain(net, digits, chip, twin=t, trials=2) for t in ("generic", other))
                own, wrong = (found.twin for found in given)
                for name, check in zip(differing, (own, made, wrong), strict=True):
                    differing[name] += bool(check.differing)
        other = made.profile
    for name, count in differing.items():
        print(f"{name} differs on {count} of {BOARDS} boards")


if __name__ == "__main__":
    digits, net = asim.load_dataset("digits"), asim.MLP([64, 64, 10])
    asim.train(net, digits)
    for part in timings, coverage, twins:
        part(net, digits)
