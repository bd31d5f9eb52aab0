"""Rerun the experiments in docs/fitting.md: `python benchmarks/fitting.py [NAME...]`.

The readings are of simulated chips. The names are recovery, coverage, alarms and size.
"""

import sys
import time
import tracemalloc
from collections import Counter

import numpy as np

import analogsim as asim
from analogsim.studies.twins.fitting.cells import fit_cells
from analogsim.studies.twins.measurements import Readings
from analogsim.studies.twins.twin import Twin
from device_profiles import Profile

DAY = 86400
TARGETS = np.linspace(0.1, 1, 10)
LONE_CELLS = {"cells.mapping": None, "cells.on_off_ratio": None}
PUBLISHED = {
    "pcm": (0, 25, 3600, DAY, 30 * DAY, 365 * DAY),
    "reram-wan": (0, 1, 100, DAY, 2 * DAY),
    "reram-cmo": (0, 1, 100, 1e4, 1e6),
    "sonos": (0, DAY, 2 * DAY, 3 * DAY, 4 * DAY, 5 * DAY),
}
AGES_S, NOISE = (0, 10, 100, 1e3, 1e4), {"noise.write": 0.02, "noise.read": 0.01}
SIMPLE = {
    "still": NOISE | {"cells.write_shift": 0.02},
    "drifting": NOISE | {"ageing.drift": 0.05, "ageing.drift_spread": 0.01, "ageing.start_s": 20.0},
    "leaking": NOISE | {"ageing.leak_s": 2e4, "faults.stuck_off": 0.02, "faults.stuck_on": 0.01},
    "relaxing": NOISE
    | {
        "ageing.relaxation": [
            {"age_s": 10.0, "shift": -0.01, "spread": 0.01},
            {"age_s": 1e4, "shift": -0.04, "spread": 0.03},
        ]
    },
}


def simulated(profile: Profile, targets: np.ndarray, ages_s, seed: int, repeats: int = 0):
    """(age, repeat, cell). Repeats are products, and so have read noise."""
    chip = asim.connect(profile, seed)
    array, values = chip.program(targets[:, None], weight_range=1, input_range=1), []
    for seconds in np.diff(ages_s, prepend=0):
        chip.wait(float(seconds))
        values.append(array(np.ones((repeats, 1))) if repeats else array.read().T)
    return np.array(values, np.float64)


def readings_of(values: np.ndarray, targets: np.ndarray, ages_s) -> Readings:
    ages, _, cells = np.indices(values.shape).reshape(3, -1)
    return Readings(
        "a simulation", "", cells, values.ravel(), targets[cells], np.r_[ages_s][ages] * 1.0
    )


def fitted(profile: Profile, cells: int, ages_s, seed: int, repeats: int = 0):
    targets = np.resize(TARGETS, cells)
    values = simulated(profile, targets, ages_s, seed, repeats)
    return fit_cells([readings_of(values, targets, ages_s)], seed=seed)


def numbers(key: str, value) -> dict[str, float]:
    if key != "ageing.relaxation":
        return {key: value}
    return {
        f"{name} {row['age_s']:g}": row[name] for row in value for name in row if name != "age_s"
    }


def recovery() -> None:
    print("profile, cells: RMS and worst miss of the mean (in spreads) and of the spread; poor")
    for name, ages_s in PUBLISHED.items():
        truth, many = asim.load_profile(name, LONE_CELLS), np.repeat(TARGETS, 20_000)
        real = simulated(truth, many, ages_s, 100).reshape(len(ages_s), TARGETS.size, -1)
        for cells in 500, 5000:
            twins = [Twin("twin", name, fitted(truth, cells, ages_s, seed)) for seed in range(5)]
            got = np.array([simulated(each.profile, many, ages_s, 101) for each in twins])
            got = got.reshape(-1, *real.shape)
            mean, spread = (got.mean(3) - real.mean(2)) / real.std(2), got.std(3) / real.std(2) - 1
            print(
                f"{name}, {cells}: {np.mean(mean**2) ** 0.5:.2f}, {np.abs(mean).max():.2f};",
                f"{np.mean(spread**2) ** 0.5:.1%}, {np.abs(spread).max():.0%};",
                sum(each.is_poor for each in twins),
                flush=True,
            )


def coverage(trials: int = 50) -> None:
    print("chip, cells: fits of the true form, poor fits, and how many intervals held the truth")
    for name, keys in SIMPLE.items():
        truth = {k: v for key, value in keys.items() for k, v in numbers(key, value).items()}
        for cells in 100, 1000:
            counts, held = Counter(), Counter()
            for seed in range(trials):
                found = fitted(asim.load_profile("ideal", keys), cells, AGES_S, seed, 2)
                ends = {
                    part: (low, numbers(key, each.high)[part])
                    for key, each in found.keys.items()
                    if each.low is not None
                    for part, low in numbers(key, each.low).items()
                }
                ends |= {key: (0, most) for key, most in found.bounds.items() if key in truth}
                plain = {key: pair for key, pair in ends.items() if not isinstance(pair[0], dict)}
                counts["true form"] += plain.keys() == ends.keys() == truth.keys()
                counts["poor"] += bool(found.problems)
                counts["ages"] += "ageing.longest_s" in found.keys
                for key in plain.keys() & truth.keys():
                    held[key] += plain[key][0] <= truth[key] <= plain[key][1]
                    counts[key] += 1
            each = ", ".join(f"{key} {held[key]}/{counts[key]}" for key in truth)
            print(
                f"{name}, {cells}: {counts['true form']}, {counts['poor']} ({counts['ages']} age),",
                f"{held.total() / sum(counts[key] for key in truth):.1%} ({each})",
                flush=True,
            )


def alarms(trials: int = 20) -> None:
    kinds = {
        "normal": lambda rng, n: rng.normal(size=n),
        "uniform": lambda rng, n: rng.uniform(-1.7, 1.7, n),
        "Student's t, 5 degrees": lambda rng, n: rng.standard_t(5, n),
        "Student's t, 2 degrees": lambda rng, n: rng.standard_t(2, n),
        "halves 6 spreads apart": lambda rng, n: rng.normal(size=n) + rng.choice([-3, 3], n),
        "a tenth 8 spreads low": lambda rng, n: rng.normal(size=n) - 8 * (rng.random(n) < 0.1),
    }
    print("write errors: the share of fits called poor, with 20, 200, 2,000 and 100,000 cells")
    for name, draw in kinds.items():
        shares = []
        for cells in 20, 200, 2000, 100_000:
            targets = np.resize(TARGETS, cells)
            errors = (0.005 * draw(np.random.default_rng(seed), cells) for seed in range(trials))
            fits = (
                fit_cells([readings_of((targets + e)[None, None], targets, [0])]) for e in errors
            )
            shares.append(f"{np.mean([bool(each.problems) for each in fits]):.0%}")
        print(f"{name}:", *shares, flush=True)


def size() -> None:
    print("rows: CPU seconds and peak MB, with nominal targets and ages, then each row its own")
    for rows in 10_000, 100_000, 1_000_000:
        rng, cells, results = np.random.default_rng(0), np.arange(rows) // 5, []
        nominal = TARGETS[cells % 10], np.resize(AGES_S, rows)
        for targets, ages_s in (
            nominal,
            (rng.random(rows)[cells], nominal[1] * rng.uniform(0.3, 3, rows)),
        ):
            written, exponents = rng.normal([[0], [0.05]], [[0.02], [0.01]], (2, rows))[:, cells]
            values = (targets + written) * (1 + ages_s / 20) ** -exponents
            readings, start = (
                [Readings("", "", cells, values, targets, ages_s)],
                time.process_time(),
            )
            fit_cells(readings)
            seconds = time.process_time() - start
            tracemalloc.start()
            fit_cells(readings)
            results.append(f"{seconds:.1f} s, {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB;")
            tracemalloc.stop()
        print(f"{rows:,}:", *results, flush=True)


if __name__ == "__main__":
    experiments = {each.__name__: each for each in (recovery, coverage, alarms, size)}
    for chosen in sys.argv[1:] or experiments:
        experiments[chosen]()
