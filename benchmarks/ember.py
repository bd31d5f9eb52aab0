"""Check the fit on the EMBER retention data, for docs/fitting.md, and make `reram-ember` from it.

python benchmarks/ember.py FILE [--splits 50] [--write]

FILE holds rows of data/retention.min.csv.gz from github.com/Anjiang-Wei/PBA at 966a64c.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import analogsim as asim
import device_profiles
from analogsim.studies.twins.files.options import FileOptions
from analogsim.studies.twins.files.reading import read_measurements
from analogsim.studies.twins.findings import Finding
from analogsim.studies.twins.fitting.cells import fit_cells
from analogsim.studies.twins.measurements import Readings
from analogsim.studies.twins.twin import Twin
from device_profiles.writer import profile_text

FULL_SCALE = 61.0  # the centre of the highest window, in the ADC's levels
COPIES = 40  # simulated cells for each real one
SOURCE = "1,080 EMBER cells, Anjiang-Wei/PBA"
PERIPHERY = (
    "array.inputs",
    "array.outputs",
    "dac.bits",
    "adc.bits",
    "adc.full_scale",
    "noise.output",
)
HEADER = """\
# The cells are fitted by `python benchmarks/ember.py FILE --write` to 1,080 cells of the EMBER
# chip, read from 0 to 1e5 s after writing: some of the rows of data/retention.min.csv.gz, in
# github.com/Anjiang-Wei/PBA at 966a64c (MIT licence, copyright 2023 Akash Levy). Levels of the
# chip's ADC are taken as proportional to conductance, and full scale is level 61. Each cell was
# read once at each age, so mismatch, read noise and the ADC's rounding are in the write noise. The
# real errors have heavier tails. The pairs and the periphery are assumed, and are not EMBER's.
"""


def read(path: Path) -> Readings:
    options = FileOptions(conductance="lvl", target="tmin,tmax", cell="addr,i", time="timept")
    return read_measurements(path, options)[0]


def compared(profile: device_profiles.Profile, readings: Readings, seed: int) -> pd.DataFrame:
    """The error's mean and spread at each age, in levels: measured, and on a simulated chip."""
    targets = np.zeros(readings.cells.max() + 1)
    targets[readings.cells] = readings.targets
    chip, rows, now_s = asim.connect(profile, seed), {}, 0.0
    array = chip.program(np.tile(targets / FULL_SCALE, (COPIES, 1)), weight_range=1, input_range=1)
    for age_s in np.unique(readings.ages_s):
        chip.wait(age_s - now_s)
        now_s, seen = age_s, readings.where(readings.ages_s == age_s)
        real = seen.values - seen.targets
        simulated = FULL_SCALE * array.read()[:, seen.cells] - seen.targets
        rows[age_s] = {
            "mean": real.mean(),
            "spread": real.std(ddof=1),
            "mean error": simulated.mean() - real.mean(),
            "spread error": simulated.std() / real.std(ddof=1) - 1,
        }
    return pd.DataFrame.from_dict(rows, "index")


def split(readings: Readings, seed: int, half: int = 0) -> pd.DataFrame:
    """Fit one half of the cells, 0 or 1, and predict the other."""
    is_fitted = np.random.default_rng(seed).permutation(readings.cells.max() + 1) % 2 == half
    fitted, others = (readings.where(each[readings.cells]) for each in (is_fitted, ~is_fitted))
    twin = Twin("half", SOURCE, fit_cells([fitted], full_scale=FULL_SCALE, seed=seed))
    return compared(twin.profile, others, seed).assign(poor=twin.is_poor)


def holds(table: pd.DataFrame) -> bool:
    return bool((table[["mean error", "spread error"]].abs() <= [0.2, 0.1]).all(axis=None))


def shipped_text(readings: Readings) -> str:
    found = fit_cells([readings], full_scale=FULL_SCALE, mapping="pair")
    periphery = asim.load_profile("pcm").stated()
    found.keys = {
        key: Finding(periphery[key], kind="assumed", source="as in pcm") for key in PERIPHERY
    } | found.keys
    description = "Resistive memory in pairs, fitted to the EMBER chip's cells. Known for 28 hours."
    profile = Twin("reram-ember", SOURCE, found).profile
    return HEADER + profile_text(profile.model_copy(update={"description": description}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--splits", type=int, default=50)
    parser.add_argument("--write", action="store_true", help="rewrite the shipped profile")
    arguments = parser.parse_args()
    readings = read(arguments.file)
    if arguments.write:
        path = Path(device_profiles.__file__).with_name("reram-ember.toml")
        path.write_text(shipped_text(readings), "utf-8")
    if arguments.splits:
        ages = pd.concat(split(readings, seed) for seed in range(arguments.splits)).groupby(level=0)
        scatter = ages.std()[["mean error", "spread error"]].add_suffix(", sd over splits")
        print(ages.mean().join(scatter).rename_axis("age, s").round(3).to_string())
        if not holds(ages.mean()):
            raise SystemExit("missed: the mean within 0.2 levels, and the spread within 10%")


if __name__ == "__main__":
    main()
