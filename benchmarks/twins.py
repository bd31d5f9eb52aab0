"""Rerun docs/twins.md: `python benchmarks/twins.py [recovery] [boards] [bench] [speed]`.

Boards are the simulator behind a serial port, so the host knows only what a board says.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import analogsim as asim
from device_profiles import Profile

NOISES = "noise.mismatch", "noise.write", "noise.read", "noise.output"
LAYERS = [64, 64, 10]


@contextmanager
def served(profile: Profile, seed: int) -> Iterator[asim.Chip]:
    with asim.serve(profile, seed) as board, asim.connect(board.address) as chip:
        yield chip


def random_profile(seed: int) -> Profile:
    """One tile of 4,096 cells. With every input on, each noise is 0.5 to 5 steps of the ADC."""
    rng = np.random.default_rng([seed, 1])

    def between(low: float, high: float) -> float:
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    inputs, bits, full_scale = (
        int(rng.choice([32, 64, 128])),
        int(rng.integers(7, 11)),
        between(6, 24),
    )
    step = full_scale / (2 ** (bits - 1) - 1)
    keys: dict[str, Any] = {key: between(0.5, 5) * step / inputs**0.5 for key in NOISES[:3]}
    keys |= {"array.inputs": inputs, "array.outputs": 4096 // inputs, "array.tiles": 1}
    keys |= {"weights.bits": int(rng.integers(5, 9)), "dac.bits": int(rng.integers(5, 9))}
    keys |= {"adc.bits": bits, "adc.full_scale": full_scale, "noise.output": between(0.5, 5) * step}
    sometimes = {
        "faults.stuck_off": between(0.001, 0.05),
        "faults.stuck_on": between(0.001, 0.01),
        "neurons.gain_error": rng.uniform(-0.2, 0.2),
        "neurons.offset": rng.uniform(-0.2, 0.2),
        "neurons.gain_mismatch": between(0.01, 0.05),
        "neurons.offset_mismatch": between(0.03, 0.2),
        "multiplier.input_compression": between(0.3, 1.2),
        "multiplier.weight_compression": between(0.5, 1.2),
    }
    return asim.load_profile(
        "ideal", keys | {k: v for k, v in sometimes.items() if rng.random() < 0.6}
    )


def stuck_cells(chip: asim.Chip, shape: tuple[int, int]) -> np.ndarray[Any, Any]:
    """0 for a live cell, 1 for a dead one and 2 for one stuck on, from the simulator's readback."""
    cells = chip.program(-np.ones(shape), weight_range=1, input_range=1, tiles=[0]).read()
    return np.asarray((cells == 0) + 2 * (cells == 1))


class Recovery(NamedTuple):
    errors: dict[str, float]
    """Of each noise, as a share of the truth. One that was missed, or given a curve, has 1."""
    covered: dict[str, bool]
    """Whether each interval or bound holds the truth."""
    invented: int
    stuck: int
    stuck_missed: int
    live_taken_for_stuck: int
    is_poor: bool


def recovered(seed: int) -> Recovery:
    truth = random_profile(seed)
    with served(truth, seed) as chip:
        twin = asim.characterize(chip, seed=seed)
    found, summary, stated, covered = twin.profile.stated(), twin.summary(), truth.stated(), {}
    for key, value in stated.items():
        estimate = summary["estimates"].get(key, {})
        if isinstance(estimate.get("low"), float):
            covered[key] = estimate["low"] <= value <= estimate["high"]
        elif key in summary["upper_bounds"]:
            covered[key] = abs(value) <= summary["upper_bounds"][key]
    errors = {k: found[k] / stated[k] - 1 if isinstance(found.get(k), float) else 1 for k in NOISES}
    assert twin.chip_map is not None
    mapped = twin.chip_map.tiles[0]["stuck"]
    real = stuck_cells(asim.connect(truth, seed), mapped.shape)
    wrong = mapped != real
    counts = (int(each.sum()) for each in (real > 0, wrong & (real > 0), wrong & (real == 0)))
    return Recovery(errors, covered, len(found.keys() - stated.keys()), *counts, twin.is_poor)


def recovery(seeds: range) -> None:
    table = pd.DataFrame(map(recovered, seeds))
    errors, covered = pd.DataFrame(list(table.errors)), pd.DataFrame(list(table.covered))
    print("Errors of the noises:", errors.abs().describe().round(3), sep="\n")
    print(f"Profiles with all four within 10%: {(errors.abs() < 0.1).all(axis=1).sum()}")
    print("Intervals:", pd.DataFrame({"cover": covered.sum(), "of": covered.count()}), sep="\n")
    print(f"All: {covered.sum().sum()} of {covered.count().sum()}")
    print(table.iloc[:, 2:].sum().to_string())


def bad_board(seed: int) -> Profile:
    rng = np.random.default_rng([seed, 2])
    keys = {"noise.mismatch": rng.uniform(0.2, 0.35), "faults.stuck_off": rng.uniform(0.05, 0.15)}
    keys |= {
        "faults.stuck_on": rng.uniform(0.02, 0.04),
        "neurons.gain_mismatch": rng.uniform(0, 0.1),
    }
    return asim.load_profile("generic", keys)


def accuracy(net: asim.MLP, data: asim.Dataset, chip: asim.Chip, writes: int = 20) -> float:
    scores = []
    for _ in range(writes):
        scores.append(asim.evaluate(net, data, chip).metric[1])
        chip.release(net)
    return 100 * float(np.mean(scores))


def link_bytes(chip: asim.Chip) -> float:
    assert chip.traffic is not None
    return chip.traffic.bytes_sent + chip.traffic.bytes_received


def boards(seeds: range) -> None:
    data, table = asim.load_dataset("digits"), []
    print("ideal | plain net: board, twin | trained on twin: board, twin | in the loop | traffic")
    for seed in seeds:
        plain, on_twin, in_loop = (asim.MLP(LAYERS, seed=seed) for _ in range(3))
        asim.train(plain, data, seed=seed)
        with served(bad_board(seed), seed) as chip:
            # Its seed is not the board's, so the twin knows only what was measured.
            twin = asim.connect(asim.characterize(chip, seed=seed).profile, seed + 1000)
            asim.train(on_twin, data, twin, seed=seed)
            probing_bytes = link_bytes(chip)
            asim.evaluate(on_twin, data, chip)
            twin_bytes, scoring_bytes = link_bytes(chip), link_bytes(chip) - probing_bytes
            chip.release(on_twin), twin.release(on_twin)
            row = [accuracy(plain, data, asim.connect("ideal"))]
            row += [accuracy(net, data, each) for net in (plain, on_twin) for each in (chip, twin)]
            before = link_bytes(chip)
            asim.train(in_loop, data, chip, seed=seed)
            asim.evaluate(in_loop, data, chip)
            ratio = (link_bytes(chip) - before) / twin_bytes
            row += [accuracy(in_loop, data, chip), ratio]
            before = link_bytes(chip)
            asim.characterize(chip, layers=in_loop, seed=seed)
            table.append([*row, ratio * twin_bytes / (link_bytes(chip) - before + scoring_bytes)])
        print(f"  board {seed}: " + "  ".join(f"{value:5.1f}" for value in table[-1]))
    ideal, plain_board, plain_twin, board, twin_says, loop, *ratios = np.transpose(table)
    print("  mean:    " + "  ".join(f"{value:5.1f}" for value in np.mean(table, 0)))
    print(f"plain training loses at least {(ideal - plain_board).min():.1f} points")
    for name, gap in ("plain", plain_twin - plain_board), ("twin-trained", twin_says - board):
        print(f"the twin misses a {name} network by {np.abs(gap).mean():.2f} points on average")
    lead = loop - board
    print(f"training in the loop leads by {lead.mean():+.2f} points, and at most {lead.max():+.2f}")
    for how, each in zip(("by default", "given the layers"), ratios, strict=True):
        print(f"the twin takes {each.min():.1f} to {each.max():.1f} times less traffic {how}")


def bench(_: range) -> None:
    design = asim.load_profile("generic", {"noise.mismatch": 0.1, "faults.stuck_off": 0.1})
    with asim.serve(design, device="bench") as instruments:
        twin = asim.characterize(instruments.address, layers=[7, 4], announce=print)
    print(*map("  ".join, twin.rows()), *twin.verdict(), sep="\n")


def speed(_: range) -> None:
    asim.characterize("generic", layers=[4, 4])  # loads the kernels
    for layers in LAYERS, None, [784, 256, 10], [2048, 1024, 10]:
        for route in "simulated", "served":
            profile = asim.load_profile("generic")
            with served(profile, 0) if route == "served" else asim.connect(profile) as chip:
                start = time.perf_counter()
                facts = asim.characterize(chip, layers=layers).facts
                took_s, sent = time.perf_counter() - start, link_bytes(chip) if chip.board else 0
            print(
                f"{layers or 'default'}, {route}: {facts['plan']['cells']:,} cells, "
                f"{facts['reads']:,} reads, {facts['writes']:,} writes, "
                f"{sent / 1e6:.2f} MB, {took_s:.2f} s"
            )


if __name__ == "__main__":
    experiments = {"recovery": recovery, "boards": boards, "bench": bench, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of experiments; by default, all")
    parser.add_argument("--seeds", type=int, help="by default, 20 profiles and 10 boards")
    arguments = parser.parse_args()
    if strays := set(arguments.names) - set(experiments):
        parser.error(f"{min(strays)} is not one of {', '.join(experiments)}")
    for name in arguments.names or experiments:
        experiments[name](range(arguments.seeds or (10 if name == "boards" else 20)))
