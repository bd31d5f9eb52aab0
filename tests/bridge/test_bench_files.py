"""Bench files, beginning with the guide's own. Nothing here connects."""

import re

import pytest
from support import ROOT

from firmware_bridge.bench.loader import MAX_FILE_BYTES, _keys_of, load_settings
from firmware_bridge.bench.schema import Settings
from firmware_bridge.errors import BridgeError

GUIDE = (ROOT / "docs/bench.md").read_text("utf-8")
BLOCKS = re.findall(r"^```toml\n(.*?)^```", GUIDE, re.M | re.S)
WHOLE = "\n".join(BLOCKS)


@pytest.fixture
def load(tmp_path):
    def loaded(text, encoding="utf-8"):
        (tmp_path / "lab.toml").write_text(text, encoding)
        return load_settings(str(tmp_path / "lab.toml"))

    return loaded


def test_the_guides_file_is_valid_at_each_step(load):
    steps = [load("\n".join(BLOCKS[:count]), "utf-8-sig") for count in (1, 2, 3)]
    found = [(step.shape, step.tile_shape, step.write is not None) for step in steps]
    assert found == [((1, 1), (1, 1), False), ((1, 1), (1, 1), True), ((5, 6), (5, 2), True)]


def test_every_key_is_documented():
    sections = [name for name in Settings.model_fields if name != "format"]
    keys = [f"{section}.{key}" for section in sections for key in _keys_of(section)]
    assert len(keys) > 30 and [key for key in keys if f"`{key}`" not in GUIDE] == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2", "format is 2; use format = 1"),
        ("[limits]", "[limit]", "limit is not a key (did you mean limits?)"),
        ("max_volts", "max_volt", "limits.max_volt is not a key (did you mean max_volts?)"),
        ("max_amps = 1e-3", "", "limits.max_amps is missing; use the most amps"),
        ("max_volts = 2.0", "max_volts = inf", "limits.max_volts is inf; use the most volts"),
        ("max_volts = 2.0", 'max_volts = "2 V"', "limits.max_volts is '2 V'; use"),
        ("max_pulses = 1000", "max_pulses = true", "limits.max_pulses is True; use a whole"),
        ("volts = 1.2", "volts = nan", "up.volts is nan; use a number of volts"),
        ("volts = 1.2", "volts = 12", "up.volts is 12, beyond limits.max_volts = 2; lower it"),
        ("volts = 1.2", "volts = 0.1", "up.volts is 0.1, so a read at 0.1 V would change"),
        ("max_amps = 1e-3", "max_amps = 5e-4", "down.compliance_amps is 0.001, beyond limits"),
        ("width_s = 0.001", "width_s = 1", "up.width_s is 1, beyond limits.max_pulse_width_s"),
        ("width_s = 0.001", "width_s = 1e-7", "up.width_s is 1e-07; for a 2450, use a size of"),
        ("width_s = 0.001", "width_s = 0.001\ngap_s = 60", "[up] takes 60.006 s a time; shorten"),
        ("[read]", "[read]\nnplc = 20", "read.nplc is 20; for a 2450, use a size of 0.01 to 10"),
        ("150e-6", "150", "read.compliance_amps is 0.0001, and a cell at weights.max_siemens"),
        ("= 50e-6", "= 50", "weights.min_siemens is 50; use less than weights.max_siemens"),
        ("tolerance = 0.05", "tolerance = 5", "write.tolerance is 5; use a share"),
        ('"2450"', "2450", 'source_meter.model is 2450; use its model in quotes, as in "2450"'),
        ('"2450"', '"2400"', """source_meter.model is '2400'; use "2450", or install a driver"""),
        ('terminals = "rear"', "", 'source_meter.terminals is missing; use "front" or "rear"'),
        ("0.10::", "0.9::", "matrix.resource is the source-meter's"),
        ('"707B"', '"3706A"', None),
        ('"1A02"', '"1A2"', """matrix.inputs has '1A2'; a 707B names one channel as in "1A01\""""),
        ('"1A02"', '"1A02:1A12"', "matrix.inputs has '1A02:1A12'"),
        ('"1A02"', '"1A02\\n"', "matrix.inputs has '1A02\\n'"),
        ('"1A02"', """'1A02") reset() --'""", "matrix.inputs has '1A02\") reset() --'"),
        ('"1A02"', "1102", "matrix.inputs has 1102; use a list of 1 to 256 channels in quotes"),
        ('"1A02"', '"1A01"', "matrix.inputs has 1A01, which is named elsewhere too"),
        ('"1A01", "1A02"', '["1A01", "2D01"], ["1A02", "2D01"]', None),
        (', "1C12"', "", "matrix.guards has 5 entries; use one for each of the 6 outputs"),
        ("guards =", "# guards =", "matrix.guards is missing, so a reading would include"),
        ("outputs = 2", "outputs = 4", "tiles.outputs is 4; use a number that divides"),
        ("[tiles]", "[[tiles]]", "tiles is [{'inputs': 5, 'outputs': 2}]; use a table, [tiles]"),
    ],
)
def test_a_mistake_is_named_with_its_value_and_its_fix(load, old, new, message):
    assert old in WHOLE
    if message is None:
        assert load(WHOLE.replace(old, new)).shape == (5, 6)
    else:
        with pytest.raises(BridgeError, match=re.escape(f"lab.toml: {message}")):
            load(WHOLE.replace(old, new))


@pytest.mark.parametrize(
    ("table", "message"),
    [("limits", "limits is missing; use a table.*max_volts"), ("down", r"\[down\] is missing")],
)
def test_a_table_that_is_needed_cannot_be_left_out(load, table, message):
    with pytest.raises(BridgeError, match=message):
        load(re.sub(rf"\[{table}\]\n(.+\n)+", "", WHOLE))


def test_a_file_that_cannot_be_read_says_why(load, tmp_path):
    for read, message in (
        (lambda: load_settings(str(tmp_path)), "there is no bench file"),
        (lambda: load("#" * (MAX_FILE_BYTES + 1)), "too large for a bench"),
        (lambda: load(WHOLE, "utf-16"), "not UTF-8 text"),
        (lambda: load(WHOLE.replace("2.0", "2,0")), "not valid TOML.*line 9"),
    ):
        with pytest.raises(BridgeError, match=message):
            read()
