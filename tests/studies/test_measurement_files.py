import gzip
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import ROOT, refused

import analogsim as asim
from analogsim.studies.twins.files import table
from analogsim.studies.twins.files.options import FileOptions
from analogsim.studies.twins.files.reading import read_measurements

REAL = ROOT.parent / "shared/data/measurements"
RNG = np.random.default_rng(0)

CELL = np.repeat(np.arange(24), 4)
TARGET = 12.5 * (1 + CELL // 4)
AGE = np.tile([0, 0.5, 60, 7200], 24)
G = (TARGET + RNG.normal(0, 1, 96)).round(4)
CLEAN = {"cell": CELL, "target (uS)": TARGET, "time (s)": AGE, "conductance (uS)": G}

SIGN = np.repeat([1, -1, 1, -1], 40)
TRACE = [10.0]
for _sign in SIGN:
    TRACE.append(TRACE[-1] + 0.1 * (55 + 45 * _sign - TRACE[-1]) + RNG.normal(0, 0.2))
TRACE = np.round(TRACE, 4)
RAMPS = [TRACE[start : start + 41] for start in (0, 40, 80, 120)]
PULSE, SIGNS = np.arange(161), np.r_[0, SIGN]


def text_of(columns, **options):
    frame = pd.DataFrame({name: pd.Series(values) for name, values in columns.items()})
    return frame.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def filled(**columns):
    size = max(map(np.size, columns.values()))
    return {name: np.broadcast_to(values, size) for name, values in columns.items()}


@pytest.fixture
def read(tmp_path):
    def read(content, name="lab.csv", **options):
        content = text_of(content) if isinstance(content, dict) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        (found,) = read_measurements(tmp_path / name, FileOptions(**options))
        return found

    return read


def says(found, text):
    return any(text in note for note in found.notes)


def assert_clean(found, unit="S"):
    scale = 1e-6 if unit else 1
    assert found.unit == unit
    assert_array_equal(found.cells, CELL)
    assert_allclose(found.values, G * scale)
    assert_allclose(found.targets, TARGET * scale)
    assert_allclose(found.ages_s, AGE)


def assert_ramps(found, up=RAMPS[::2], down=RAMPS[1::2], scale=1e-6):
    for got, wanted in zip(found.up + found.down, [*up, *down], strict=True):
        assert_allclose(got, wanted * scale)
    assert len(found.up) == len(up)


QUIRKS = {
    "none": lambda text: text,
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", "   "),
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "header behind #": lambda text: f"# {text}",
    "ending comma": lambda text: text.replace("\n", ",\n"),
    "byte-order mark": lambda text: f"\ufeff{text}",
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "capitals": str.upper,
    "small letters": str.lower,
    "empty rows": lambda text: text.replace("\n", "\n\n,,,\n", 9),
    "title": lambda text: f"Conductance of wafer 3\nRead voltage,0.1\n\n{text}",
    "comments": lambda text: text.replace("\n", "\n# baked, then read\n", 9),
    "quotes": lambda text: '"' + text.replace(",", '","').replace("\n", '"\n"')[:-1],
}
LONG = {"pulse": PULSE, "direction": np.array(["", "up", "down"])[SIGNS], "G (uS)": TRACE}
WIDE = {f"rmp{number} (uS)": ramp for number, ramp in enumerate(RAMPS)}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_quirk_gives_the_clean_files_result(read, quirk):
    assert_clean(read(QUIRKS[quirk](text_of(CLEAN))))
    assert_ramps(read(QUIRKS[quirk](text_of(WIDE))))
    numbered = LONG | {"direction": SIGNS}
    assert_ramps(read(QUIRKS[quirk](text_of(numbered if quirk == "spaces" else LONG))))


def test_units_may_be_in_a_row_and_files_may_be_joined_or_zipped(read):
    header, *rows = text_of(CLEAN).splitlines(keepends=True)
    assert_clean(read("".join(["cell,target,time,conductance\n,[uS],s,µS\n", *rows])))
    assert_clean(read("".join([header, *rows[:50], header, *rows[50:]])))
    assert_clean(read(gzip.compress(text_of(CLEAN).encode()), "lab.csv.gz"))
    assert_clean(read(text_of(CLEAN, index=True)))
    assert_clean(read(CLEAN | {"age": G}, ignore="age"))


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"Conductance [µS]": G}, {}),
        ({"CONDUCTANCE (ΜS)": G}, {}),  # noqa: RUF001
        ({"conductance(mS)": G / 1e3}, {}),
        ({"conductance_nS": G * 1e3}, {}),
        ({"G/S": G / 1e6}, {}),
        ({"conductance": G}, {}),
        ({"conductance": G / 1e6}, {}),
        ({"Resistance (Ω)": 1e6 / G}, {}),
        ({"resistance": 1e6 / G}, {}),
        ({"R [kOhm]": 1e3 / G}, {}),
        ({"resistance (MOhm)": 1 / G}, {}),
        ({"Current (A)": G / 1e7}, {"read_voltage": 0.1}),
        ({"Current (uA)": -G / 5}, {"read_voltage": -0.2}),
        ({"Current (uA)": G / 5}, {"read_voltage": -0.2}),
        (filled(**{"Current (A)": -G / 5e6, "Voltage (V)": -0.2}), {}),
        ({"I (uA)": G / 10, "V (mV)": np.tile([100, -100], 48)}, {}),
        ({"x": G}, {"conductance": "X", "unit": "uS"}),
        ({"x": 1e3 / G}, {"resistance": 4, "unit": "kohm"}),
        (filled(x=G / 2e6, y=0.5), {"current": "x", "voltage": "y"}),
    ],
)
def test_readings_come_in_any_quantity_and_unit(read, columns, options):
    others = {name: CLEAN[name] for name in list(CLEAN)[:3]}
    assert_clean(read(others | columns, **options))


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"Target": TARGET, "Time": AGE}, {}),
        ({"target": TARGET / 1e6, "time [ms]": AGE * 1e3}, {}),
        ({"target (mS)": TARGET / 1e3, "TIME (MIN)": AGE / 60}, {}),
        ({"target (kohm)": 1e3 / TARGET, "age_h": AGE / 3600}, {}),
        ({"target_min": TARGET - 2, "target_max": TARGET + 2, "days": AGE / 86400}, {}),
        (
            {"a": TARGET - 1, "b": TARGET + 1, "c": AGE / 3600},
            {"target": "a,b", "target_unit": "uS", "time": "c", "time_unit": "h"},
        ),
    ],
)
def test_targets_and_times_come_in_any_unit(read, columns, options):
    assert_clean(read({"cell": CELL, "conductance (uS)": G} | columns, **options))


def test_a_file_without_units_or_a_header_keeps_its_own_numbers(read):
    options = {"cell": 1, "target": 2, "time": 3, "conductance": 4}
    found = read(text_of(CLEAN, header=False), **options)
    assert_clean(found, unit="")
    assert says(found, "column 3 has no unit; it is taken to be seconds")


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"target": CELL // 4, "conductance (uS)": G}, {}, "do not follow.*--target-unit"),
        ({"target": TARGET, "conductance": G / 1e6}, {}, "do not follow"),
        ({"target (mS)": TARGET, "conductance (uS)": G}, {}, "do not follow"),
        ({"target": TARGET, "conductance": np.resize(G[::16], 96)}, {}, "do not rise with"),
        ({"level": CELL // 4, "cell": CELL % 4, "G (uS)": G}, {}, '"level", which explains 100%'),
        ({"target (uS)": TARGET, "current (uA)": G}, {}, "give --read-voltage"),
        ({"target": TARGET, "conductance (mho/m)": G}, {}, 'unknown unit "mho/m"'),
        ({"target": TARGET, "conductance (ohm)": G}, {}, "name the column with --resistance"),
        ({"time (m)": AGE, "conductance": G}, {}, 'unknown unit "m".*--time-unit'),
        ({"time": AGE + 1.7e9, "conductance": G}, {}, "line 2.*is a date"),
        ({"time": AGE - 1, "conductance": G}, {}, "line 2.*is negative"),
        ({"cell": CELL, "current": G}, {"read_voltage": 0.1}, "no unit.*give --unit"),
        ({"cell": CELL, "wait (h)": AGE, "conductance": G}, {}, "may be the time.*--ignore"),
        (CLEAN | {"age": AGE}, {}, "choose one with --time"),
        (CLEAN, {"time": "when"}, 'no column "when"; use one of cell, target'),
        (CLEAN, {"time": "cell", "cell": 1}, "named twice"),
        (CLEAN, {"conductance": 4, "current": 2}, "one reading a row"),
        (CLEAN, {"target": "1,2,3"}, "at most 2"),
        (CLEAN, {"unit": "furlong"}, "--unit is 'furlong'"),
        (CLEAN, {"read_voltage": 0}, "--read-voltage is 0"),
        (CLEAN, {"unit": "mS"}, "--unit mS would do nothing"),
        (CLEAN, {"time_unit": "h"}, "--time-unit h would do nothing"),
        (CLEAN, {"read_voltage": 0.1}, "would do nothing, as it is for currents"),
        (CLEAN, {"pulses_per_reading": 2}, "would do nothing"),
        (LONG, {"pulses_per_reading": 2}, "would do nothing"),
        (WIDE, {"target_unit": "uS"}, "would do nothing"),
    ],
)
def test_what_would_be_misread_or_ignored_is_refused(read, columns, options, message):
    with refused(message):
        read(columns, **options)


def test_a_mark_that_may_be_for_thousands_is_asked_about(read):
    text = "target;conductance\n10;10,125\n20;19,875\n"
    with refused('line 2: the mark in "10,125".*set decimal'):
        read(text)
    assert_array_equal(read(text, decimal=",").values, [10.125, 19.875])


def logged(**writes):
    """The clean file as currents, with a row for its write before each cell's reads."""
    reads = {"device": CELL, "target (uS)": TARGET, "time": AGE, "V": -0.2, "I (uA)": -G / 5}
    reads = pd.DataFrame(reads | {"op": "READ"})
    writes = reads[::4].assign(**{"op": "SET", "V": 2.0, "I (uA)": 900.0} | writes)
    return pd.concat([writes, reads]).sort_index(kind="stable").reset_index(drop=True)


def test_write_rows_are_told_by_word_or_voltage(read):
    for log in logged(), logged().drop(columns="op"), logged(**{"I (uA)": "", "time": ""}):
        assert_clean(found := read(log.to_csv(index=False)))
        assert says(found, "24 rows are not reads")
    assert_clean(read(logged().drop(columns="V").to_csv(index=False), read_voltage=-0.2))
    with refused('line 2, column "op": "schreiben" is no known operation'):
        read(logged(op="schreiben").to_csv(index=False))
    close = logged(V=0.7).drop(columns="op").replace(-0.2, -0.5).to_csv(index=False)
    with refused("reads cannot be told from its writes; give --read-voltage"):
        read(close)
    assert len(read(close, read_voltage=0.5).values) == 96


def test_a_log_of_one_rewritten_cell_gives_ages_since_each_write(read):
    log = logged()
    log["time"] += 1e4 * log["device"]
    log.loc[log["op"] == "READ", "target (uS)"] = np.nan
    assert_clean(read(log.assign(device="D1").to_csv(index=False)))


def test_cells_are_named_by_several_columns_or_inferred_where_that_is_plain(read):
    rest = {name: CLEAN[name] for name in list(CLEAN)[1:]}
    assert_clean(read(rest | {"row": CELL // 5, "col": CELL % 5}))
    assert_clean(read(rest | {"a": CELL // 2, "b": CELL % 2}, cell=["a", "b"]))
    assert_clean(read(rest | {"cell": [f"1.{cell}" for cell in CELL]}))  # 1.1 is not 1.10
    assert_clean(read(rest | {"cell": CELL % 4}))  # each is written again, with other targets
    assert_clean(read(rest | {"cell": CELL // 2}))  # or with the same, as its ages show
    assert_clean(found := read(rest))
    assert says(found, "no column names the cells, so each run of rows")
    by_age = pd.DataFrame(rest).sort_values("time (s)", kind="stable")
    found = read(by_age.to_csv(index=False))
    assert_array_equal(found.cells, np.arange(96))
    assert says(found, "each row is taken as a separate cell")
    assert_array_equal(read(by_age[::4].to_csv(index=False)).cells, np.tile(np.arange(6), 4))


def test_a_list_of_targets_that_is_repeated_at_each_age_is_of_the_same_cells(read):
    targets, errors = np.tile(TARGET, 2), np.tile(G - TARGET, 2)
    columns = {"target": targets, "conductance": targets + errors, "time": np.repeat([1, 9], 96)}
    assert_array_equal(read(columns).cells, np.tile(np.arange(96), 2))


def test_trials_are_writes_and_a_column_that_explains_nothing_is_passed_over(read):
    columns = {"cell": CELL, "target": TARGET, "conductance": G}
    assert_array_equal(read(columns | {"trial": np.arange(96) % 4}).cells, np.arange(96))
    assert_array_equal(read(columns | {"probe": np.arange(96) % 4}).cells, CELL)


def test_retention_may_have_a_column_for_each_cell(read):
    for name in "dev{} (uS)", "Cell {} [uS]", "W{} (uS)":
        cells = {name.format(cell): G[cell == CELL] for cell in range(24)}
        found = read({"time (s)": AGE[:4]} | cells)
        assert_clean(replace(found, targets=TARGET / 1e6))
        assert found.targets is None
    with refused("call those cell 1, cell 2"):
        read({"time": AGE, "left": G, "right": G})


def test_repeated_reads_need_to_show_their_cells(read):
    repeats = {"read": np.tile(np.arange(4), 24), "conductance": G}
    for columns in {"cell": CELL, "conductance": G}, repeats:
        found = read(columns)
        assert_array_equal(found.cells, CELL)
        assert found.targets is found.ages_s is None
    assert_array_equal(read({"target": TARGET, "conductance": G}).cells, np.arange(96))
    with refused("name more columns with --target"):
        read({"conductance": RNG.permutation(G)})


@pytest.mark.parametrize(
    ("value", "kind"),
    [(v, "overload") for v in ("9.9e37", "+9.91000E+37", "-9.9E37", "inf", "OVLD")]
    + [(v, "missing") for v in ("", "NaN", "#N/A")],
)
def test_overloads_and_gaps_are_counted_placed_and_left_out(read, value, kind):
    def spoilt(values):
        return [value if row in (5, 9) else each for row, each in enumerate(values)]

    message = f"left out 2 {kind} values, the first at line 7, column"
    with pytest.warns(UserWarning, match=message):
        found = read(CLEAN | {"conductance (uS)": spoilt(G)})
    assert_allclose(found.values, np.delete(G, [5, 9]) / 1e6)
    assert says(found, message)
    assert says(found, "2 of 24 cells were read at only some ages: the first is missing at 0.5 s")
    pieces = [RAMPS[0][:5], RAMPS[0][6:9], RAMPS[0][10:], RAMPS[2]]
    for columns in WIDE | {"rmp0 (uS)": spoilt(RAMPS[0])}, LONG | {"G (uS)": spoilt(TRACE)}:
        with pytest.warns(UserWarning, match=message):
            assert_ramps(read(columns), up=pieces)
    with refused(f"96 {kind} values.*most of them"):
        read(CLEAN | {"conductance (uS)": [value] * 96})


def test_a_bad_row_far_down_is_placed(read):
    good = "target,conductance\n" + "10,10.5\n\n" * 500
    for row, message in [
        ("10,1O.5", 'line 1002, column "conductance": "1O.5" is not a number'),
        ("10,10,5", "line 1002 has more than the 2 cells"),
        ("10,10,5,,,1", "line 1002 has more than the 2 cells"),
        ("Mean,10.5", "summary of other rows at line 1002"),
    ]:
        with refused(message):
            read(f"{good}{row}\n")


VOLTS = np.r_[np.linspace(0, 1, 51), np.linspace(0.98, -1, 100)]
AMPS = np.sinh(2 * VOLTS) * RNG.normal(1e-4, 2e-6, 151)
FEATURES = dict(zip("abc", RNG.normal(np.arange(96) // 32, 0.3, (3, 96)), strict=True))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text_of({"Voltage (V)": VOLTS, "Current (A)": AMPS}), "looks like an I-V sweep"),
        (text_of({"V": VOLTS[:51], "I": AMPS[:51], "time": PULSE[:51]}), "an I-V sweep"),
        (text_of({"V": VOLTS, "I": AMPS}, header=False), "I-V sweep"),
        (text_of({"V": VOLTS[:51], "I": AMPS[:51] * 1e4}, header=False), "I-V sweep"),
        (text_of(FEATURES | {"label": CELL // 8}), "training data"),
        (text_of(FEATURES | {"kind": CELL // 8}, header=False), "training data"),
        (text_of(FEATURES | {"kind": ["oak", "elm"] * 48}), "training data"),
        (text_of(dict(enumerate(RNG.normal(size=(5, 99)))), header=False), "training data"),
        (text_of({"a": TARGET, "b": G}, header=False), "has no noise, like.*a target"),
        (text_of({"a": np.geomspace(1, 99, 41), "b": RAMPS[1]}), "has no noise, like.*a time"),
        (text_of({"time": AGE, "lvl": G}), 'Found: columns "time", "lvl". Needed: a conductance'),
        (text_of({"level": CELL // 16, "conductance": G}), 'with --target.*columns "level", "cond'),
        ("", "no rows of numbers"),
        (b"PK\x03\x04\x14\x00\x00\x00", "is binary"),
        (text_of(CLEAN).encode("utf-16"), "not UTF-8"),
    ],
    ids=range(15),
)
def test_a_file_of_another_kind_is_named(read, content, message):
    with refused(message):
        read(content)


def test_the_projects_own_files_and_other_formats_are_named(read, tmp_path):
    for path, message in [
        (ROOT / "analogsim/learning/data/digits.csv.gz", "training data"),
        (next((ROOT / "device_profiles").rglob("pcm.toml")), "is a profile"),
        (tmp_path, "is a folder"),
        (tmp_path / "absent.csv", "no file that exists"),
        ([], "no files"),
        ([tmp_path / "a.csv"] * 2, "named twice"),
    ]:
        with refused(message):
            read_measurements(path)
    with refused("is a spreadsheet"):
        read("", "book.xlsx")
    with refused("cannot be read"):
        read(gzip.compress(text_of(CLEAN).encode())[:99], "cut.csv.gz")


def test_a_file_past_a_limit_is_refused_before_it_is_parsed(read, monkeypatch):
    monkeypatch.setattr(pd, "read_csv", None)
    with refused("over 5,000,000 rows"):
        read(b"1,2\n" * 5_001_000)
    with refused("50,000,000 values"):
        read((b"1," * 99 + b"1\n") * 9 + b"\n" * 600_000)
    monkeypatch.setattr(table, "MAX_BYTES", 2**20)
    with refused("or 1 MiB"):
        read(gzip.compress((b"1," + b"0" * 98 + b"\n") * 30_000), "small.csv.gz")


def pulse_log():
    writes = pd.DataFrame({"op": np.where(SIGN > 0, "SET", "RESET"), "V": 1.5 * SIGN, "I": 1e-3})
    reads = pd.DataFrame({"op": "read", "V": 0.1, "I": TRACE / 1e7})
    return pd.concat([reads, writes]).sort_index(kind="stable")


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        (LONG | {"direction": SIGNS}, {}),
        ({"Pulse #": PULSE, "Pulse voltage (V)": -1.2 * SIGNS, "R (kohm)": 1e3 / TRACE}, {}),
        ({"pulse": PULSE, "Voltage (V)": 1.2 * SIGNS, "conductance (uS)": TRACE}, {}),
        ({"pulse": PULSE, "phase": np.array(["", "LTP", "LTD"])[SIGNS], "G (uS)": TRACE}, {}),
        ({name: values[::-1] for name, values in LONG.items()}, {}),
        ({"pulse": PULSE, "conductance (uS)": TRACE}, {}),
        ({"conductance (uS)": TRACE}, {}),
        ({"n": PULSE, "s": SIGNS, "x (uS)": TRACE}, {"pulse": "n", "direction": "s"}),
        (dict(pulse_log().reset_index(drop=True)), {}),
        (dict(pulse_log().reset_index(drop=True).drop(columns="op")), {}),
        ({"pulse": PULSE[:41]} | WIDE, {}),
        ({f"c{n}": -ramp / 1e7 for n, ramp in enumerate(RAMPS)}, {"read_voltage": -0.1}),
        ({f"c{n}": 1e3 / ramp for n, ramp in enumerate(RAMPS)}, {"unit": "kohm"}),
        (WIDE | {"other": G[:41]}, {"up": "1,3", "down": ["rmp1", "rmp3"]}),
    ],
)
def test_pulse_traces_come_in_many_shapes(read, columns, options):
    assert_ramps(read(columns, **options))


def test_ramps_may_be_ragged_bare_restarted_interleaved_or_sparse(read):
    ragged = [ramp[:length] for ramp, length in zip(RAMPS, (41, 20, 15, 12), strict=True)]
    bare = text_of(dict(enumerate(ragged)), header=False)
    assert_ramps(read(bare), ragged[::2], ragged[1::2], scale=1)
    assert_ramps(read(text_of({0: RAMPS[1]}, header=False)), [], RAMPS[1:2], scale=1)
    assert_ramps(read(dict(enumerate(RAMPS[:2]))), RAMPS[:1], RAMPS[1:2], scale=1)  # named 0, 1
    ways = np.repeat(["up", "down"] * 2, 41)
    again = {"pulse": np.tile(PULSE[:41], 4), "direction": ways, "G (uS)": np.ravel(RAMPS)}
    assert_ramps(read(again))
    mixed = pd.DataFrame(again | {"device": np.repeat(["a", "b"], 82)})
    assert_ramps(read(mixed.sort_values("pulse", kind="stable").to_csv(index=False)))
    unnumbered = read({"pulse": SIGNS, "G (uS)": TRACE})  # a turn may hide other pulses
    assert_ramps(unnumbered, [RAMPS[0], RAMPS[2][1:]], [RAMPS[1][1:], RAMPS[3][1:]])
    assert read(LONG | {"pulse": 5 * PULSE}).pulses_per_reading == 5
    assert read({"": 5 * PULSE[:41]} | WIDE).pulses_per_reading == 5
    assert read(WIDE, pulses_per_reading=7).pulses_per_reading == 7


def test_turns_are_found_in_noise_and_a_stuck_cell_is_named(read):
    rng = np.random.default_rng(1)
    cycles = np.abs(np.arange(2000) % 1000 - 500) / 500 + rng.normal(0, 0.1, 2000)
    found = read({"pulse": np.arange(2000), "conductance": cycles})
    assert_allclose(list(map(len, found.up + found.down)), [500] * 4, rtol=0.1)
    cells = np.repeat(np.arange(6), 161)
    values = np.r_[np.tile(TRACE, 5), rng.normal(10, 0.2, 161)]
    found = read({"cell": cells, "pulse": np.tile(PULSE, 6), "G (uS)": values})
    assert_ramps(found, RAMPS[::2] * 5, RAMPS[1::2] * 5)
    assert says(found, "left out 161 readings that do not plainly rise or fall, from line 807")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (LONG | {"pulse": PULSE**2}, "the same whole number"),
        (LONG | {"direction": ["up", "sideways"] * 80 + ["up"]}, '"sideways" is no direction'),
        (LONG | {"G (uS)": 1e3 / TRACE}, "fall with up pulses.*--resistance"),
        ({"set": 1 / RAMPS[0], "reset": 1 / RAMPS[1]}, "against their direction.*--unit ohm"),
        ({"pulse": PULSE[:96], "G (uS)": RNG.permutation(G)}, "plainly.*--direction"),
        ({"pulse": PULSE, "G (uS)": np.r_[RAMPS[0], 60 + 0.4 * TRACE[41:]]}, "plainly"),
        ({"a": RAMPS[0], "b": RAMPS[1], "c": RNG.permutation(RAMPS[0])}, "--up and --down"),
    ],
)
def test_traces_that_are_not_plain_are_refused(read, columns, message):
    with refused(message):
        read(columns)


def test_an_option_goes_to_the_files_that_have_a_use_for_it(tmp_path):
    paths = [tmp_path / "cells.csv", tmp_path / "ramps.csv"]
    paths[0].write_text(text_of(CLEAN).replace("conductance (uS)", "x"))
    paths[1].write_text(text_of(WIDE))
    cells, ramps = read_measurements(paths, FileOptions(conductance="x", unit="uS"))
    assert_clean(cells)
    assert_ramps(ramps)
    with refused("--cell y would do nothing"):
        read_measurements(paths, FileOptions(conductance="x", cell="y"))


NAMES = ["target", "conductance", "time", "cell", "pulse", "direction", "op", "V", "I", "R (ohm)"]
CELLS = ["0", "1", "2", "3", "0.1", "-1", "1e-6", "", "nan", "9.9e37", "read", "set", "reset"]


@pytest.mark.filterwarnings("ignore:.*left out:UserWarning")
@given(names=st.lists(st.sampled_from([*NAMES, "x", ""]), min_size=1, max_size=5), data=st.data())
def test_any_table_is_refused_or_gives_finite_numbers(tmp_path_factory, names, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 2**32)))
    rows, path = rng.integers(1, 14), tmp_path_factory.getbasetemp() / "any.csv"
    columns = [rng.choice(rng.choice(CELLS[: rng.choice([4, 10, 13])], 3), rows) for _ in names]
    path.write_text("\n".join(map(",".join, [names, *zip(*columns, strict=True)])))
    try:
        (found,) = read_measurements(path)
    except asim.AnalogsimError as error:
        assert "any.csv" in str(error)
        return
    parts = found.up + found.down if hasattr(found, "up") else (found.values, found.cells)
    parts += getattr(found, "targets", None), getattr(found, "ages_s", None)
    assert all(part is None or (len(part) and np.isfinite(part).all()) for part in parts)


@pytest.mark.skipif(not REAL.is_dir(), reason="needs the labs' files, which are not shipped")
def test_the_real_files_are_read():
    options = FileOptions(conductance="lvl", target="tmin,tmax", cell="addr,i", time="timept")
    gong, reset, set_, ember = read_measurements(sorted(REAL.glob("*.csv")), options)
    counts = [(len(each.up), len(each.down)) for each in (gong, reset, set_)]
    assert counts == [(1, 1), (0, 40), (39, 0)]
    errors = pd.Series(ember.values - ember.targets).groupby(ember.ages_s)
    assert_allclose(errors.mean()[[0, 1e5]], [0.48, -1.15], atol=0.005)
    assert_allclose(errors.std()[[0, 1e5]], [1.19, 3.13], atol=0.005)
    assert says(ember, "645 of 1,080 cells were read at only some ages")
