import json

import numpy as np
import pytest
from pydantic import BaseModel
from support import RAW, profile, raw_array, refused, uniform

import analogsim as asim
from analogsim.chips.boards.backend import BoardBackend
from analogsim.chips.boards.emulated import SimulatedBoard
from device_profiles import Profile, shipped_names
from device_profiles.periphery import FixedPoint

FIXED = {"weights.bits": 8, "dac.bits": 8, "fixed_point.accumulator_bits": 16}
NOISY_TILES = {"array.inputs": 8, "array.outputs": 8, "noise.mismatch": 0.1}
ADC = {"adc.bits": 4, "adc.full_scale": 4.0}
PAIRS = {"cells.mapping": "pair", "noise.write": 0.05}
VERIFIED = {"noise.write": 0.1, "cells.verify_tolerance": 0.02}
DRIFT, FLICKER = {"ageing.drift_spread": 0.05}, {"ageing.flicker": 0.02}
PELGROM = {"transistors.pelgrom_mv_um": 5.0, "transistors.area_um2": 4.0}
WIRES = {"cells.mapping": "pair", "wires.segment_ohms": 1.0, "wires.cell_ohms": 1e4}
HOT = {"temperature.kelvin": 320.0, "temperature.activation_ev": 0.1} | DRIFT
NEURONS, PULSES = {"neurons.curve": "tanh"}, {"pulse.step": 0.05}

# For each key: a value, and the other keys that it needs in order to mean anything.
EVERY_KEY = {
    "array.inputs": (8, {"adc.full_scale": 2.0}),
    "array.outputs": (8, {"noise.mismatch": 0.1}),
    "array.tiles": (2, NOISY_TILES),
    "array.writes_wear": (True, NOISY_TILES | {"array.tiles": 2}),
    "array.transposes": (False, {}),
    "weights.bits": (4, {}),
    "weights.coding": ("unsigned", {"weights.bits": 4}),
    "weights.rounding": ("truncate", {"weights.bits": 4}),
    "dac.bits": (4, {}),
    "dac.coding": ("unsigned", {"dac.bits": 4}),
    "dac.rounding": ("stochastic", {"dac.bits": 4}),
    "adc.bits": (4, {"adc.full_scale": 4.0}),
    "adc.coding": ("unsigned", ADC),
    "adc.rounding": ("truncate", ADC),
    "adc.full_scale": (1.0, {}),
    "noise.mismatch": (0.1, {}),
    "noise.write": (0.1, {}),
    "noise.read": (0.1, {}),
    "noise.output": (0.1, {}),
    "neurons.gain_error": (-0.1, {}),
    "neurons.offset": (0.1, {}),
    "neurons.gain_mismatch": (0.1, {}),
    "neurons.offset_mismatch": (0.1, {}),
    "multiplier.input_compression": (1.0, {}),
    "multiplier.weight_compression": (1.0, {}),
    "faults.stuck_off": (0.1, {}),
    "faults.stuck_on": (0.1, {}),
    "dac.serial": (True, {"dac.bits": 4, "noise.output": 0.05}),
    "dac.nonlinearity": (0.05, {}),
    "adc.nonlinearity": (0.05, {"adc.full_scale": 8.0}),
    "cells.mapping": ("offset", {"noise.write": 0.05}),
    "cells.on_off_ratio": (2.0, PAIRS),
    "cells.slices": (2, {"weights.bits": 5, "noise.write": 0.05}),
    "cells.nonlinearity": (1.0, {}),
    "cells.write_shift": ({"polynomial": [0.02, -0.1]}, {}),
    "cells.verify_tolerance": (0.02, {"noise.write": 0.1}),
    "cells.verify_tries": (2, VERIFIED),
    "ageing.drift": ({"polynomial": [0.1, -0.1]}, {}),
    "ageing.drift_spread": (0.05, {}),
    "ageing.start_s": (50.0, DRIFT),
    "ageing.relaxation": ([{"age_s": 100.0, "spread": 0.05}], {}),
    "ageing.leak_s": (1e3, {"noise.output": 0.1}),
    "ageing.refresh_s": (30.0, {"ageing.leak_s": 100.0, "array.inputs": 32}),
    "ageing.flicker": (0.02, {}),
    "ageing.read_s": (0.1, FLICKER),
    "ageing.longest_s": (10.0, DRIFT),
    "neurons.curve": ("sigmoid", {}),
    "neurons.gain": (0.5, NEURONS),
    "neurons.height_mismatch": (0.1, NEURONS),
    "neurons.chained": (True, NEURONS),
    "transistors.pelgrom_mv_um": (10.0, PELGROM),
    "transistors.area_um2": (1.0, PELGROM),
    "transistors.overdrive_v": (0.3, PELGROM),
    "temperature.kelvin": (400.0, {"noise.read": 0.1}),
    "temperature.coefficient_per_k": ({"formula": "0.01 * x"}, HOT),
    "temperature.activation_ev": (1.0, HOT),
    "wires.segment_ohms": (10.0, WIRES),
    "wires.cell_ohms": (1e3, WIRES),
    "pulse.step": (0.1, PULSES),
    "pulse.response": ("soft-bounds", PULSES),
    "pulse.asymmetry": (0.5, PULSES),
    "pulse.step_spread": (0.3, PULSES),
    "pulse.asymmetry_spread": (0.3, PULSES),
    "pulse.bound_spread": (0.3, PULSES),
    "pulse.noise": (0.5, PULSES),
    "costs.energy_j": ({"writes": 1e-3}, {}),
    "costs.time_s": ({"vectors": 1e-2}, {}),
    "fixed_point.accumulator_bits": (15, FIXED),
    "fixed_point.output_shift": (4, FIXED | {"adc.bits": 8}),
    "fixed_point.overflow": ("wrap", FIXED),
}


FORWARD_KEYS = [key for key in EVERY_KEY if key != "array.transposes"]
# These act only on sums that clip, which automatic ranges prevent.
AVOIDED_BY_RANGING = {"array.inputs", "adc.full_scale", "fixed_point.overflow"}


def test_the_walk_covers_the_whole_schema():
    sections = {name: field.default for name, field in Profile.model_fields.items()}
    models = {name: type(part) for name, part in sections.items() if isinstance(part, BaseModel)}
    models["fixed_point"] = FixedPoint
    keys = {f"{name}.{key}" for name, model in models.items() for key in model.model_fields}
    assert keys == set(EVERY_KEY)


def behaviour(keys, mode="raw", served=False):
    """The outputs of a pulsed and aged array, and their costs. None if anything is refused."""
    try:
        design = profile(keys)
        chip = asim.connect(design)
        if served:
            chip = asim.Chip(BoardBackend(SimulatedBoard(design, 0), 0), "", 0, None)
        array = chip.program(uniform(20, 30), **({} if mode == "ranged" else RAW))
        if "pulse.step" in keys:
            array.pulse(np.ones((20, 30)))
        chip.wait(100)
        if mode == "transposed":
            y = array.transposed(uniform(10, 20, seed=1))
        else:
            x = uniform(10, 30, seed=1)
            y = chip.chain([array], x / 3) if mode == "chained" else array(x)
    except asim.AnalogsimError:
        return None
    return np.r_[y.ravel(), [cost or 0 for cost in chip.costs() or (0, 0)]]


REFUSING = {"array.writes_wear", "ageing.longest_s", "neurons.chained"}
"""What these keys do is to forbid something that `behaviour` asks for."""


@pytest.mark.parametrize("mode", ["raw", "ranged"])
@pytest.mark.parametrize("key", FORWARD_KEYS)
def test_no_key_is_silently_ignored(key, mode):
    value, needs = EVERY_KEY[key]
    before, after = behaviour(needs, mode), behaviour(needs | {key: value}, mode)
    assert before is not None
    assert (after is None) == (key in REFUSING)
    if mode == "ranged" and key in AVOIDED_BY_RANGING:
        np.testing.assert_allclose(after, before, atol=0.2)
    else:
        assert after is None or np.abs(after - before).max() > 0.01


OTHER_MODES = {
    "transposed": {"noise.mismatch": 0.05},
    "chained": NEURONS | {"neurons.chained": True},
    "sliced": {"weights.bits": 7, "cells.slices": 3, "dac.bits": 6},
    "serial": {"dac.bits": 6, "dac.serial": True, "noise.output": 0.01},
    "pairs on wires": WIRES | {"wires.segment_ohms": 3.0, "cells.nonlinearity": 0.5},
}


@pytest.mark.parametrize("mode", OTHER_MODES)
def test_every_other_mode_uses_or_refuses_every_key(mode):
    ignored = []
    for key, (value, needs) in EVERY_KEY.items():
        base = OTHER_MODES[mode] | needs
        before, after = behaviour(base, mode), behaviour(base | {key: value}, mode)
        if after is None or before is None or base.get(key) == value:
            continue
        if np.abs(after - before).max() < 0.003:
            ignored.append(key)
    assert ignored == ["array.transposes"] * (mode != "transposed")


@pytest.mark.parametrize("key", FORWARD_KEYS)
def test_fixed_point_uses_or_refuses_every_key(key):
    base = FIXED | {"adc.bits": 8, "array.inputs": 16, "array.outputs": 16, "array.tiles": 3}
    base |= {"faults.stuck_off": 0.05}
    after = behaviour(base | {key: EVERY_KEY[key][0]})
    assert after is None or np.abs(after - behaviour(base)).max() > 0.005


@pytest.mark.parametrize("key", EVERY_KEY)
def test_a_served_chip_has_every_key(key):
    value, needs = EVERY_KEY[key]
    keys = {"array.inputs": 32, "array.outputs": 32} | needs | {key: value}
    served, simulated = behaviour(keys, served=True), behaviour(keys)
    assert (served is None) == (simulated is None)
    if served is not None:  # a board states no costs
        np.testing.assert_allclose(served[:-2], simulated[:-2], atol=1e-4)


@pytest.mark.parametrize("name", shipped_names())
def test_every_shipped_number_says_where_it_comes_from(name):
    shipped = asim.load_profile(name)
    assert shipped.name == name
    assert set(shipped.provenance) == set(shipped.stated())
    assert Profile.model_validate(json.loads(json.dumps(shipped.as_table()))) == shipped


@pytest.mark.parametrize(
    "curve",
    [
        {"formula": "clip(0.02 - 0.01 * ln(x), 0, 0.06) if x < 0.5 else -x^2 / 50 + 0.04"},
        {"points": [[n / 20, 0.02 + 0.01 * (n % 3)] for n in range(21)]},
    ],
)
def test_a_long_curve_or_a_formula_is_read_where_each_weight_lies(curve):
    x = np.r_[1e-4, 0.003, 0.02:1:0.07]
    if "points" in curve:
        expected = np.interp(x, *np.transpose(curve["points"]))
    else:
        expected = np.where(x < 0.5, np.minimum(0.02 - 0.01 * np.log(x), 0.06), 0.04 - x**2 / 50)
    unit, curved = (raw_array({"noise.write": sigma}, [-x]).read() for sigma in (1.0, curve))
    np.testing.assert_allclose((curved + x) / (unit + x), [expected], atol=1e-4)


def test_generic_is_marked_as_assumed():
    assert {note.kind for note in asim.load_profile("generic").provenance.values()} == {"assumed"}


def test_a_changed_key_loses_its_provenance():
    changed = asim.load_profile("generic", {"adc.bits": np.int64(4), "noise.read": None})
    assert (changed.adc.bits, changed.noise.read) == (4, 0)
    assert not {"adc.bits", "noise.read"} & changed.provenance.keys()
    with refused('cannot change "bits"'):
        asim.load_profile("generic", {"bits": 4})


def test_a_file_with_a_shipped_name_is_reached_by_its_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "generic").write_text("format = 1\ndac.bits = 3\n")
    assert [asim.load_profile(name).dac.bits for name in ("./generic", "generic")] == [3, 8]


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_bytes("\ufeffformat = 1\r\n[noise]\r\nread = 0.02 # µS\r\n".encode())
    assert (asim.load_profile(path).name, asim.load_profile(path).noise.read) == ("mine", 0.02)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("adc.bits = 0", "adc.bits is 0; use 1 to 24, or omit it for an ideal converter"),
        ("dac.bits = 256", r"dac.bits is 256; .*\(for 256 levels, write 8\)"),
        ("dac.bits = 8.5", "dac.bits is 8.5; use 1 to 24"),
        ("dac.bits = true", "dac.bits is True"),
        ("adc.bits = 8", "adc.bits needs adc.full_scale"),
        ("noise.read = 2", r"noise.read reaches 2; use at most 1 \(for 2%, write 0.02\)"),
        ("noise.read = -0.1", "noise.read is -0.1; use a standard deviation of 0 or more"),
        ("noise.read = nan", "noise.read is nan"),
        ('noise.read = "2%"', "noise.read is '2%'"),
        ("faults.stuck_off = 5", r"faults.stuck_off is 5; .*\(for 5%, write 0.05\)"),
        ("faults = {stuck_off = 0.7, stuck_on = 0.7}", "add up to more than 1"),
        ("noise.raed = 0.1", r"noise.raed is not a key \(did you mean read\?\)"),
        ("[Noise]", r"Noise is not a key \(did you mean noise\?\)"),
        ("noise = 0.1", r"noise is 0.1; use a table, \[noise\]"),
        ('dac.coding = "unsigned"', "dac sets a coding or rounding, which needs bits too"),
        ('dac = {bits = 4, coding = "gray"}', "dac.coding is 'gray'; use \"symmetric\""),
        ("noise.read.points = [[0, 0.1], [0.5, 0.1]]", "must rise from 0 to 1"),
        ("noise.read.points = [[0, 0.1], [1]]", r"noise.read.points is .*pairs \[size, sigma\]"),
        ("noise.read.table = 1", "noise.read.table is not a key.*points, polynomial"),
        ("noise.read.polynomial = [-0.02]", "noise.read is never above zero"),
        ("noise.read = {}", "noise.read needs either points or polynomial"),
        ("noise.read = [0.1, 0.2]", r"noise.read is \[0.1, 0.2\]"),
        ("array.writes_wear = true", "needs array.tiles"),
        ('noise.read.formula = "x +"', "noise.read has a formula that cannot be read"),
        ('noise.read.formula = "0,5 * x"', "in its formula; use x, numbers with a decimal point"),
        ('noise.read.formula = "g / 10"', 'noise.read has "g" in its formula; use x'),
        ("noise.read.formula = \"__import__('os')\"", "__import__.* in its formula"),
        ('noise.read.formula = "x.real"', 'has "x.real" in its formula'),
        ('noise.read.formula = "min(x)"', "gives min 1 values; it takes 2"),
        ('noise.read.formula = "0.01 / x"', "is not finite at x = 0; bound it"),
        ('noise.read.formula = "9^9^9^9"', "is not finite"),
        (f'noise.read.formula = "{"-" * 399}x"', "never above zero|cannot be read"),
        (f'noise.read.formula = "{"x+" * 999}x"', "up to 400 characters"),
        ("ageing.drift = 6", r"ageing.drift reaches 6; use at most 1"),
        ("ageing.start_s = 20.0", "ageing.start_s does nothing without drift"),
        ("ageing.refresh_s = 0.1", "ageing.refresh_s does nothing without leak_s"),
        ("ageing.longest_s = 1e3", "limits a model of ageing, and there is none"),
        ("ageing = {leak_s = 1, refresh_s = 0.1}", "set array.inputs too"),
        ("ageing = {leak_s = 1, refresh_s = 0.1, drift = 0.1}", "refresh_s would undo drift"),
        ("ageing.relaxation = [{age_s = 1}]", "relaxation has no shift or spread"),
        ("ageing.relaxation = [{age = 1, shift = 0.1}]", "age_s is missing|did you mean age_s"),
        ("ageing.relaxation = [{age_s = 1, shift = -5}]", "shift reaches 5"),
        ("ageing.relaxation = [{age_s = 9, shift = 0.1}, {age_s = 1}]", "they must rise"),
        ("ageing.relaxation = 0.1", "ageing.relaxation is 0.1; use 1 to 32 rows"),
        ("ageing.drift = 0.1\ntemperature.kelvin = 350", "holds at 300 K; give"),
        ("temperature.kelvin = 85", r"for 85 C, write 358.15"),
        ("temperature.kelvin = 350", "temperature.kelvin changes nothing"),
        ("temperature.coefficient_per_k = 0.001", "does nothing without kelvin"),
        ("transistors.area_um2 = 4", "transistors.area_um2 does nothing without pelgrom_mv_um"),
        ("cells.on_off_ratio = 10", "cells.on_off_ratio does nothing without mapping"),
        ('cells = {mapping = "pair", on_off_ratio = 10}', "cancels out"),
        ("cells.slices = 2", "cells.slices is 2, and weights.bits leaves 0 bits"),
        ("cells.slices = 4\nweights.bits = 4", "leaves 3 bits beside the sign, too few"),
        ('cells.slices = 2\nweights = {bits = 4, coding = "twos-complement"}', "a sign and a size"),
        ("dac = {bits = 4, serial = true, nonlinearity = 0.01}", "does nothing beside dac.serial"),
        ("cells.verify_tries = 3", "does nothing without verify_tolerance"),
        ("dac.serial = true", "dac.serial does nothing without bits"),
        ("adc.nonlinearity = 0.01", "is a share of adc.full_scale"),
        ("wires = {segment_ohms = 1, cell_ohms = 1e4}", "needs conductances"),
        ("wires = {segment_ohms = 2.5, cell_ohms = 10}", "use at most 0.1, with both in ohms"),
        ("neurons.gain = 2", "neurons.gain does nothing without curve"),
        ('neurons.curve = "tanh"\nadc.full_scale = 2', "is 1 after a neuron's curve"),
        ('neurons.curve = "tanh"\ndac = {bits = 4, serial = true}', "leaves no sums"),
        ("pulse.noise = 0.3", "pulse.noise does nothing without step"),
        ('pulse = {step = 0.1, response = "soft"}', "pulse.response is 'soft'; use \"constant\""),
        ("pulse = {step = 0.1, response = {up = [1, 0]}}", "pulse.response.down is missing"),
        ("costs.energy_j = {macs = 1e-12}", "costs.energy_j.macs cannot be .*multiplies"),
        ("costs.energy_j = {writes = -1}", "costs.energy_j.writes cannot be -1; use joules"),
        ("costs.time_s = {pulses = 1e-9}", "prices pulses, which needs pulse.step"),
        ("[fixed_point]", "fixed_point.accumulator_bits is missing; use 2 to 48"),
        ("fixed_point.accumulator_bits = 16", r"\[fixed_point\] needs weights.bits"),
        ('provenance."adc.bits".kind = "assumed"', '"adc.bits", which the profile does not set'),
        ('dac.bits = 4\nprovenance."dac.bits".kind = "published"', "needs source"),
        ('dac.bits = 4\nprovenance."dac.bits".kind = "guess"', "dac.bits.kind is 'guess'"),
        ('dac.bits = 4\nprovenance.dac.bits.kind = "assumed"', "the key in quotes"),
        ('dac.bits = 4\nprovenance."dac.bits" = "assumed"', "provenance takes lines such as"),
        ("noise.read = 0,02", r"not valid TOML.*line 2"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("#" * 1_000_001, "too large for a profile"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_profile_names_the_field_and_the_fix(tmp_path, text, message):
    path = tmp_path / "my_chip.toml"
    path.write_text(f"format = 1\n{text}\n")
    with refused(f"my_chip.toml.*{message}"):
        asim.connect(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "format is missing; use format = 1"),
        (b"format = 2", "format is 2; use format = 1, the one this release reads"),
        ("format = 1".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_file_of_another_format_is_named(tmp_path, content, message):
    (tmp_path / "chip.toml").write_bytes(content)
    with refused(message):
        asim.connect(tmp_path / "chip.toml")


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("generik", r'no profile "generik" \(did you mean generic\?\)'),
        ("", "no profile"),
        ("COM3", "write serial:COM3"),
        ("/dev/ttyUSB0", "write serial:/dev/ttyUSB0"),
        ("usb:1", '"usb:", which is not a known scheme; use serial:'),
        ("serial:127.0.0.1:7000", "write serial:socket://127.0.0.1:7000"),
        ("serial:", "names no port"),
        ("serial:/no/such/port", "there is no such port"),
        ("serial:/no/such/port?baud=fast", 'baud is "fast"'),
        ("serial:/no/such/port?baud=0", "baud is 0; use a number from 300"),
        ("serial:/no/such/port?buad=9600", "'buad'; use one of baud, timeout"),
        (None, "the chip is None"),
    ],
)
def test_a_bad_address_names_the_fix(address, message):
    with refused(message):
        asim.connect(address)
