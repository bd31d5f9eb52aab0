"""Time and memory to read and fit files of up to a million rows, beside a bare pandas.read_csv.

Each figure is from a process of its own: CPU seconds, the least of three runs, and the growth of
its peak memory. Only the command's include starting Python and drawing the report. Needs Linux.
"""

from timing import duration, print_header, print_row  # isort: skip

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

MEASURE = """
import contextlib, io, re, sys, time
def peak(): return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024
path = sys.argv[1]
{setup}
before, start = peak(), time.process_time()
with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
    {job}
print(time.process_time() - start, peak() - before)
"""
LIBRARY = "import pandas, analogsim.studies.twins.fit as f"
JOBS = {
    "pandas.read_csv": (LIBRARY, "pandas.read_csv(path)"),
    "reading": (LIBRARY, "f.read_measurements(path)"),
    "asim.fit": (LIBRARY, "f.fit(path).profile"),
    "analogsim fit": (
        "sys.argv[1:] = 'fit', path, '--out', path + '.toml', '--overwrite'",
        "from analogsim.cli.main import app; app()",
    ),
}
AGES_S = np.array([0, 1, 10, 100, 1e3, 1e4, 1e5, 1e6])
RAMP = 250


def retention(rows: int, rng: np.random.Generator) -> pd.DataFrame:
    cells = np.repeat(np.arange(rows // len(AGES_S)), len(AGES_S))
    targets, ages_s = 5.0 + 3 * (cells % 32), np.resize(AGES_S, rows)
    written = targets + rng.normal(0, 1, rows)[cells]
    values = written * (1 + ages_s) ** -rng.normal(0.02, 0.004, rows)[cells]
    names = "cell", "target (uS)", "time (s)", "conductance (uS)"
    return pd.DataFrame(dict(zip(names, (cells, targets, ages_s, values), strict=True)))


def pulses(rows: int, rng: np.random.Generator) -> pd.DataFrame:
    signs, level = np.repeat([1, -1], RAMP), np.full(rows // (2 * RAMP), -1.0)
    trace = [level := level + 0.02 * (s - level + rng.normal(0, 0.3, len(level))) for s in signs]
    return pd.DataFrame(
        {
            "cell": np.repeat(np.arange(len(level)), 2 * RAMP),
            "pulse": np.resize(np.arange(2 * RAMP), rows),
            "direction": np.resize(np.where(signs > 0, "up", "down"), rows),
            "conductance (uS)": 50 + 40 * np.ravel(trace, "F") + rng.normal(0, 0.2, rows),
        }
    )


def measured(path: Path, setup: str, job: str) -> str:
    command = [sys.executable, "-c", MEASURE.format(setup=setup, job=job), path]
    runs = [subprocess.check_output(command, text=True).split() for _ in range(3)]
    seconds, megabytes = np.array(runs, float).min(axis=0)
    return f"{duration(seconds)}, {megabytes:.0f} MB"


print_header("File", "Rows", *JOBS)
with tempfile.TemporaryDirectory() as folder:
    for kind in retention, pulses:
        for rows in 10**4, 10**5, 10**6:
            path = Path(folder, "lab.csv")
            kind(rows, np.random.default_rng(0)).round(4).to_csv(path, index=False)
            print_row(kind.__name__, f"{rows:,}", *(measured(path, *job) for job in JOBS.values()))
