import inspect
import json
import re
import time
import tracemalloc
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
from support import attempt, refused

import analogsim as asim
from analogsim.cli import fit as command
from analogsim.studies.twins.files.options import FileOptions
from analogsim.studies.twins.files.reading import read_measurements
from analogsim.studies.twins.findings import Finding, Findings


def written(cells, reads=1, seed=0):
    """In uS, with a full scale of 100: write noise of 2, and read noise of 0.5."""
    rng, cell = np.random.default_rng(seed), np.repeat(np.arange(cells), reads)
    target = 20.0 * (1 + cell % 5)
    value = target + rng.normal(0, 2, cells)[cell] + rng.normal(0, 0.5, len(cell))
    return pd.DataFrame({"cell": cell, "target (uS)": target, "conductance (uS)": value.round(4)})


def ramps():
    """From 20 to 100 uS and back, in steps of 0.025 of half of that range."""
    steps = np.random.default_rng(0).normal(1, 0.2, (80, 2)).cumsum(axis=0)
    levels = np.array([20, 100]) + np.array([1, -1]) * steps
    return pd.DataFrame(levels.round(3), columns=[f"ramp {n} (uS)" for n in range(2)])


@pytest.fixture
def saved(tmp_path):
    def saved(frame, name="lab.csv"):
        frame.to_csv(tmp_path / name, index=False)
        return tmp_path / name

    return saved


def test_files_of_several_kinds_and_units_make_one_profile(saved):
    ohms = written(400, reads=4, seed=1)
    ohms["R (kohm)"] = 1e3 / ohms.pop("conductance (uS)")
    files = [saved(written(1000), "write.csv"), saved(ohms, "reads.csv"), saved(ramps(), "p.csv")]
    twin = asim.fit(files, full_scale="200 µS")
    profile, verdict = twin.profile, " ".join(twin.verdict())
    assert not twin.is_poor
    assert profile.noise.write == pytest.approx(0.01, rel=0.1)
    assert profile.noise.read == pytest.approx(0.0025, rel=0.1)
    assert profile.pulse.step == pytest.approx(0.025, rel=0.1)
    assert "noise.read" not in twin.findings.bounds
    found = re.search(r"(\d+)% to (\d+)% of that full scale.*really (\S+) times", verdict)
    assert list(map(float, found.groups())) == pytest.approx([10, 50, 5], rel=0.12)
    assert (profile.name, twin.source) == ("write", "write.csv, reads.csv, p.csv")


def test_scales_that_differ_are_refused_or_stated(saved, monkeypatch):
    bare = written(200).set_axis(["cell", "target", "conductance"], axis=1)
    files = [saved(written(200, seed=1), "a.csv"), saved(bare, "b.csv")]
    with refused("a.csv gives siemens, and b.csv has numbers on a scale of its own; give.*--unit"):
        asim.fit(files)
    assert asim.fit(files, unit="uS").profile.noise.write == pytest.approx(0.02, rel=0.15)
    with refused("c.csv has numbers near 0.1 and b.csv near 100, so their units seem to differ"):
        asim.fit([files[1], saved(bare * [1, 1e-3, 1e-3], "c.csv")])
    pulsed = Findings({"pulse.step": Finding(0.025), "noise.read": Finding(0.3)})
    monkeypatch.setattr("analogsim.studies.twins.fit.fit_pulses", lambda *_, **__: pulsed)
    twin = asim.fit([files[1], saved(ramps(), "p.csv")], mapping="offset")
    assert "the two scales could not be compared" in twin.findings.unresolved[-1]
    assert (twin.profile.cells.mapping, twin.profile.pulse.step) == ("offset", 0.025)
    assert "noise.read" not in twin.profile.stated()
    assert "read noise, 0.3 on their scale, is not used" in twin.findings.notes[-1]
    # Offset cells from 20 to 100 uS span the weights just as these traces do.
    matched = asim.fit([files[0], saved(ramps(), "p.csv")], mapping="offset")
    assert re.search(r"really 1(\.1)? times as large", matched.findings.unresolved[-1])


def test_options_that_cannot_apply_are_refused(saved):
    cells, traces = saved(written(50)), saved(ramps(), "p.csv")
    for path, options, message in [
        (traces, {"full_scale": 1e-4}, "--full-scale would do nothing"),
        (traces, {"mapping": "pair"}, "--mapping would do nothing"),
        (cells, {"full_scale": 100}, "the cells reach 0.0001 S"),
        (cells, {"full_scale": "5kohm"}, "give siemens, as in 25uS"),
        (cells, {"colour": "red"}, "no option colour; use any of conductance"),
        (cells, {"seed": -1}, "seed is -1"),
    ]:
        with refused(message):
            asim.fit(path, **options)


def test_reading_takes_time_and_memory_in_proportion_to_the_rows(saved):
    costs = []
    for cells in 2_500, 25_000:
        path, start = saved(written(cells, reads=4)), time.process_time()
        read_measurements(path)
        seconds = time.process_time() - start
        tracemalloc.start()
        read_measurements(path)
        costs.append((seconds, tracemalloc.get_traced_memory()[1]))
        tracemalloc.stop()
    seconds, peak = np.divide(*costs[::-1])
    assert seconds < 25
    assert peak < 12
    assert costs[1][1] < 400 * 100_000


def test_the_command_passes_on_every_option(monkeypatch, tmp_path):
    names = [each.name for each in fields(FileOptions)] + ["full_scale", "mapping", "seed"]
    assert set(inspect.signature(command.fit).parameters) - set(names) == {
        *("files", "out", "overwrite", "as_json")
    }
    seen = {}
    monkeypatch.setattr("analogsim.studies.twins.fit.fit", lambda _, **given: seen.update(given))
    monkeypatch.setattr(command, "save_and_show", lambda *_, **__: None)
    command.fit([], tmp_path / "x.toml", **{name: name for name in names})
    assert seen == {name: name for name in names} | {"name": "x"}


def test_the_command_writes_a_profile_and_names_what_it_left_out(saved, tmp_path):
    frame, out = written(300), tmp_path / "cell.toml"
    frame.loc[7, "conductance (uS)"] = 9.9e37
    done = attempt("fit", saved(frame), "--out", out, "--seed", 3, "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["verdict"]) == (0, "good")
    for text in done.stderr, " ".join(result["notes"]), (tmp_path / "cell.html").read_text("utf-8"):
        assert "1 overload value, the first at line 9" in text
    assert asim.load_profile(out).noise.write == result["estimates"]["noise.write"]["value"]
    with refused("cell.toml exists; overwrite it"):  # before any file is looked at
        command.fit([tmp_path / "absent.csv"], out)
