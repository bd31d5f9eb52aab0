"""Judge the fits to pulse ramps: python benchmarks/pulse_fits.py [FOLDER]

With no folder, it fits ramps of simulated profiles, and counts how often intervals hold the truth;
then it times long ramps, and probes two served chips.

With the folder of the two measured data sets, it fits those, runs each written profile through the
same ramps, and trains digits on it.
"""

import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

import analogsim as asim
from analogsim.studies.statistics import mean_interval
from analogsim.studies.twins.files.ramps import ramps_in
from analogsim.studies.twins.files.reading import read_measurements
from analogsim.studies.twins.fitting.pulses import fit_pulses
from analogsim.studies.twins.measurements import Traces
from analogsim.studies.twins.twin import Twin

SEEDS = range(200, 230)
TABLE = {
    "pulse.step": 0.01,
    "pulse.asymmetry": 0.1,
    "pulse.noise": 0.3,
    "pulse.response": {"up": [0.5, 1.5, 1, 0.8, 0.4], "down": [0.3, 0.6, 1, 1.2, 2]},
}
LONE = {"pulse.step": 0.004, "pulse.asymmetry": -0.2, "pulse.noise": 1.0}
QUICK = {"pulse.step": 0.04, "pulse.noise": 0.3, "pulse.response": "soft-bounds"}
UNEQUAL = QUICK | {"pulse.asymmetry": 0.2, "pulse.step_spread": 0.2, "noise.mismatch": 0.25}
CASES = {  # profile, changes, cells, readings each way, pulses between them, a reading's noise
    "rpu, 40 cells": ("rpu", {}, 40, 200, 15, 0.01),
    "soft-bounds, 40 cells": ("soft-bounds", {}, 40, 400, 1, 0.01),
    "soft-bounds, 5 cells": ("soft-bounds", {}, 5, 400, 1, 0.01),
    "table, 20 cells": ("ideal", TABLE, 20, 350, 1, 0.01),
    "table, 1 cell": ("ideal", TABLE, 1, 350, 1, 0.01),
    "noisy soft bounds, 1 cell": (
        "ideal",
        LONE | {"pulse.response": "soft-bounds"},
        1,
        1500,
        1,
        0.1,
    ),
    "unequal ranges, 20 cells": ("ideal", UNEQUAL, 20, 100, 1, 0.01),
    "no directions, 5 cycles": ("ideal", QUICK, 1, 100, 1, 0.01),
}
MEASURED = {
    "Gong": ["aihwkit_gong_et_al.csv"],
    "CrossSim": ["crosssim_set.csv", "crosssim_reset.csv"],
}


def ramps(array, readings, pulses):
    """Seen through products, so that `noise.read` acts."""
    levels = [array(np.ones(1))]
    for _ in range(readings - 1):
        array.pulse(np.full(array.shape, pulses))
        levels.append(array(np.ones(1)))
    return np.array(levels, float).T


def undirected(array, readings, pulses):
    """Five cycles of one cell, as one series."""
    series = [ramps(array, readings + 1, way * pulses)[0, 1:] for way in (1, -1) * 5]
    found = ramps_in(np.concatenate(series))
    return [tuple(ramp for sign, ramp in found if sign == way) for way in (1, -1)]


def recover(name, base, changes, cells, readings, pulses, noise):
    own = {key: value for key, value in asim.load_profile(base).stated().items() if "pulse." in key}
    truth = {"pulse.asymmetry": 0, "pulse.response": "constant"} | own | changes
    truth["noise.read"] = noise
    covered, errors, picks = defaultdict(list), defaultdict(list), Counter()
    for seed in SEEDS:
        with asim.connect(asim.load_profile("ideal", truth), seed) as chip:
            array = chip.program(-np.ones((cells, 1)), weight_range=1, input_range=1)
            if name.startswith("no directions"):
                up, down = undirected(array, readings, pulses)
            else:
                spread = 1.5 * truth.get("noise.mismatch", 0)
                middles = np.random.default_rng(seed).normal(0, spread, (cells, 1))
                up, down = (
                    tuple(middles + ramps(array, readings, way * pulses)) for way in (1, -1)
                )
        found = fit_pulses([Traces(name, "", up, down, pulses)], seed=seed)
        response = found.keys.pop("pulse.response")
        is_table = isinstance(response.value, dict)
        picks[f"table of {len(response.value['up'])}" if is_table else response.value] += 1
        picks["called poor"] += bool(found.problems)
        if found.problems:
            print(f"{name}, seed {seed}:", *found.problems)
        for key, each in found.keys.items():
            covered[key].append(each.low <= truth.get(key, 0) <= each.high)
        for key, most in found.bounds.items():
            covered[key].append(abs(truth.get(key, 0)) <= most)
        for key in truth.keys() - {"pulse.response"} - {key for key in truth if not truth[key]}:
            errors[key].append(found.values().get(key, 0) / truth[key] - 1)
        if is_table and isinstance(wanted := truth["pulse.response"], dict):
            for way, steps in wanted.items():
                low, high = response.low[way], response.high[way]
                true = np.interp(np.linspace(0, 4, len(low)), range(5), steps)
                covered["pulse.response"] += list((low <= true) & (true <= high))
    print(f"{name}: {dict(picks)}")
    for key, hits in covered.items():
        error = f", median error {np.median(np.abs(errors[key])):.1%}" if errors[key] else ""
        print(f"  {key}: covered {np.mean(hits):.0%}{error}")
    return [hit for key, hits in covered.items() if key != "pulse.response" for hit in hits]


def probe(name):
    with asim.serve(name) as board:
        twin = asim.characterize(board.address, layers=[31, 32], pulses=True)
    rows = (": ".join(row[:2]) for row in twin.rows() if row[0].startswith("pulse."))
    print(f"served {name}", *rows, *twin.verdict(), sep="\n  ")


def time_long_traces():
    rng = np.random.default_rng(0)
    for count in 50_000, 500_000:
        up, down = (way * np.linspace(-1, 1, count) + rng.normal(0, 0.05, count) for way in (1, -1))
        start = time.process_time()
        fit_pulses([Traces("lines", "", (up,), (down,))])
        print(f"{2 * count:,} readings: {time.process_time() - start:.1f} s")


def step_noise(weights):
    """Of the change between readings, about each ramp's own trend.

    The last tenth is left out, where a simulated cell may meet a bound that no measured one met.
    """
    changes = np.diff(weights[:, : weights.shape[1] * 9 // 10]).T
    basis = np.vander(np.linspace(-1, 1, len(changes)), 6)
    return (changes - basis @ np.linalg.lstsq(basis, changes)[0]).std()


def judge(name, paths):
    traces = read_measurements(paths)
    found = fit_pulses(traces)
    twin = Twin(name, name, found)
    print(name, *(": ".join(row[:2]) for row in twin.rows()[1:]), *twin.verdict(), sep="\n  ")
    note = next(note for note in found.notes if note.startswith("Weights of -1 and 1"))
    low, high = (float(word) for word in note.partition(":")[0].split()[9::2])
    with tempfile.TemporaryDirectory() as folder:
        profile = asim.load_profile(twin.save(Path(folder, "cell.toml"))["profile"])
    for way, sign in ("up", 1), ("down", -1):
        own = [ramp for each in traces for ramp in getattr(each, way)]
        count = min(map(len, own))
        measured = (np.array([ramp[:count] for ramp in own]) - low) / (high - low) * 2 - 1
        starts = np.resize(measured[:, 0], (2000, 1)).clip(-1, 1)
        with asim.connect(profile) as chip:
            modelled = ramps(chip.program(starts, weight_range=1, input_range=1), count, sign)
        error = np.sqrt(np.mean((modelled.mean(0) - measured.mean(0)) ** 2)) / 2
        places, mean = np.linspace(-1, 1, count), measured.mean(0)
        floor = (mean - np.polyval(np.polyfit(places, mean, 5), places)).std() / 2
        print(
            f"  {way}: mean curve off by {error:.2%} of the range (a quintic by {floor:.2%}); step "
            f"noise {step_noise(modelled):.3g} against {step_noise(measured):.3g}"
        )
    return profile


def train(chip):
    digits, scores = asim.load_dataset("digits"), []
    for seed in range(5):
        net = asim.MLP([64, 64, 10], seed=seed)
        with asim.connect(chip, seed) as opened:
            asim.train(net, digits, opened, rule=asim.PulsedSGD(), seed=seed)
            scores.append(100 * asim.evaluate(net, digits, opened).accuracy)
    print("  digits by pulsed-sgd: {:.1f}% ({:.1f} to {:.1f})".format(*mean_interval(scores)))


if __name__ == "__main__":
    if sys.argv[1:]:
        for name, files in MEASURED.items():
            train(judge(name, [Path(sys.argv[1], each) for each in files]))
    else:
        hits = [hit for name, case in CASES.items() for hit in recover(name, *case)]
        print(f"In all, {np.mean(hits):.1%} of {len(hits)} intervals and limits held the truth.")
        time_long_traces()
        for name in "rpu", "soft-bounds":
            probe(name)
