"""The bench against emulated instruments: the ten safety rules, bad links, and writing."""

import json
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import pyvisa
from support import posix_only

from firmware_bridge.bench import instruments
from firmware_bridge.bench.device import open_bench
from firmware_bridge.bench.emulator import Circuit, EmulatedMatrix, Instrument
from firmware_bridge.bench.emulator_2450 import Emulated2450
from firmware_bridge.device import Feature, Patch
from firmware_bridge.errors import BridgeError
from firmware_bridge.server import Server

INPUTS, OUTPUTS, GUARDS = ["1A01", "1A02"], ["1B03", "1B04"], ["1C03", "1C04"]
SIEMENS = [[60e-6, 90e-6], [110e-6, 140e-6]]
BRIEF = {"timeout_s": 0.4}


class Resistors:
    """Cells that gain `step` siemens from each positive pulse."""

    def __init__(self, inputs=INPUTS, outputs=OUTPUTS):
        self.lines, self.values = (inputs, outputs), np.array(SIEMENS)
        self.step, self.pulses = np.full((2, 2), 1e-6), np.zeros((2, 2), int)

    def chosen(self, closed):
        return np.outer(*([name in closed or not name for name in side] for side in self.lines))

    def siemens(self, closed):
        return self.values[self.chosen(closed)].sum()

    def stress(self, closed, volts):
        if abs(volts) > 0.5:
            self.pulses += self.chosen(closed)
            self.values += self.chosen(closed) * self.step * np.sign(volts)


class Wire:
    """Logs what an instrument is sent, and can alter the next exchange that holds some text."""

    def __init__(self, instrument, tcp):
        self.instrument, self.log, self.tick = instrument, [], instrument.tick
        self.trap, self.fault, self.withheld = None, None, b""
        self.server = Server(self, tcp=tcp)

    def once(self, text, fault):
        """`fault` gets the request and the instrument's `respond`, and gives the reply."""
        self.trap, self.fault = text.encode(), fault

    def connect(self):
        respond = self.instrument.connect()

        def logged(data):
            self.log.append(data.decode())
            if self.trap is None or self.trap not in data:
                overdue, self.withheld = self.withheld, b""
                return overdue + respond(data)
            self.trap = None
            return self.fault(data, respond)

        return logged

    def late(self, data, respond):
        """A fault: the reply comes only once the host has given up and sent something else."""
        self.withheld = respond(data)
        return b""

    def count(self, text):
        return "".join(self.log).count(text)


class Lab:
    def __init__(self, folder, held, load=None, time_scale=0, tcp=True, model="707B"):
        self.path, self.held = folder / "lab.toml", held
        self.cells = load or Resistors()
        self.circuit = Circuit(self.cells)
        self.meter = Emulated2450(self.circuit, time_scale)
        channels = {*INPUTS, *OUTPUTS, *GUARDS, "1101", "1102", "1203", "1204", "1911"}
        self.to_meter = self.serve(self.meter, tcp)
        self.to_matrix = self.serve(EmulatedMatrix(self.circuit, model, channels), tcp)
        pulse = {"compliance_amps": 1e-3, "width_s": 0.002}
        self.table = {
            "source_meter": {"model": "2450", "terminals": "rear"} | self.at(self.to_meter),
            "matrix": {"model": model, "inputs": INPUTS, "outputs": OUTPUTS, "cells_isolated": True}
            | self.at(self.to_matrix),
            "limits": {
                "max_volts": 2,
                "max_amps": 0.5,
                "max_pulse_width_s": 1,
                "max_pulses": 1000,
            },
            "read": {"volts": 0.1, "compliance_amps": 5e-5},
            "weights": {"min_siemens": 50e-6, "max_siemens": 150e-6},
            "up": {"volts": 1.2, **pulse},
            "down": {"volts": -1.4, **pulse},
            "write": {"tolerance": 0.02, "full_swing_pulses": 100},
        }

    def serve(self, instrument, tcp=True):
        wire = Wire(instrument, tcp)
        self.held.callback(wire.server.close)
        return wire

    def at(self, wire):
        return {"resource": wire.server.resource, "timeout_s": 10}

    def file(self, **changes):
        lines = ["format = 1"]
        for name in self.table | changes:
            if changes.get(name, {}) is not None:
                keys = self.table.get(name, {}) | changes.get(name, {})
                lines += [f"[{name}]", *(f"{key} = {json.dumps(keys[key])}" for key in keys)]
        self.path.write_text("\n".join(lines))
        return str(self.path)

    def open(self, **changes):
        return self.held.enter_context(open_bench(self.file(**changes)))

    def front_panel(self, commands):
        """As a person would, whose mistakes are not the host's."""
        self.meter.answer(commands)
        assert not self.meter.errors
        self.circuit.violations.clear()

    @property
    def safe(self):
        return not self.circuit.output_on and not self.circuit.closed


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setenv("PYVISA_LIBRARY", "@py")  # or each connection looks for a vendor's VISA
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # for the locks
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    labs = []
    with ExitStack() as held:
        yield lambda **options: labs.append(Lab(tmp_path, held, **options)) or labs[-1]
    assert [lab.circuit.violations for lab in labs] == [[] for _ in labs]


@pytest.fixture
def lab(build):
    return build()


def patch(values, tile=0):
    return Patch(tile, 0, np.array(values), np.array(values) != 0)


def fails(match):
    return pytest.raises(BridgeError, match=match)


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def altered(change):
    return lambda data, respond: change(respond(data))


def test_rule_1_pulses_beyond_the_limit_are_refused_before_any_is_given(lab):
    bench = lab.open()
    with fails(r"1,001 pulses for input 1, output 1 \(1A02, 1B04\) are beyond limits.max_pulses"):
        bench.pulse(patch([[3, 0], [0, -1001]]))
    assert not lab.cells.pulses.any()


def test_rule_1_a_file_beyond_its_limits_reaches_no_instrument(lab):
    with fails("down.volts is -2.5, beyond limits.max_volts = 2"):
        lab.open(down={"volts": -2.5})
    assert lab.to_meter.log == lab.to_matrix.log == []


def test_rule_2_a_compliance_that_the_instrument_changed_gives_no_pulse(lab):
    bench = lab.open(limits={"max_volts": 30}, up={"volts": 30, "compliance_amps": 0.5})
    with fails("was set to 0.5 A of compliance and has 0.105"):
        bench.pulse(patch([[1]]))
    assert not lab.to_meter.count(":INIT") and lab.safe


@pytest.mark.parametrize(
    "change",
    [
        "*RST",
        ":SENS:CURR:RANG 1;:SOUR:VOLT:ILIM 1;:SOUR:VOLT:RANG 20;:SOUR:VOLT 20",
        ":SENS:CURR:REL 1e-6;:SENS:CURR:REL:STAT ON;:SENS:CURR:UNIT WATT",
        ":SOUR:FUNC CURR;:SENS:FUNC 'RES';:ROUT:TERM FRON",
    ],
)
def test_rule_2_a_change_between_operations_is_undone(lab, change):
    bench = lab.open()
    bench.pulse(patch([[1]]))
    lab.front_panel(change)
    bench.pulse(patch([[-1]]))
    assert lab.meter.settings["compliance"] == 1e-3 and lab.cells.pulses[0, 0] == 2
    lab.front_panel(change)
    np.testing.assert_allclose(bench.siemens(), SIEMENS, rtol=1e-6)
    assert lab.meter.settings["terminals"] == "REAR"


def test_rule_2_a_setting_that_did_not_take_gives_no_reading(lab):
    bench = lab.open()
    lab.to_meter.once(":TRIG:LOAD", lambda data, respond: respond(b":SENS:CURR:UNIT OHM\n" + data))
    with fails("was sent :SENS:CURR:UNIT AMP and has 'OHM'"):
        bench.siemens()


def test_a_reset_just_before_a_pulse_is_not_taken_for_the_pulse(lab):
    bench = lab.open()
    lab.to_meter.once(":INIT", lambda data, respond: respond(b"*RST\n" + data))
    with fails("cut short.*outcome unknown.*now reads 6e-05 S"):
        bench.pulse(patch([[5]]))


def test_rule_3_connecting_makes_a_live_bench_safe_by_writing_first(build):
    lab = build(time_scale=1)
    lab.circuit.closed = frozenset({"1A01", "1B03"})
    lab.front_panel(":SOUR:VOLT 0.3;:TRIG:BLOC:SOUR:STAT 1,ON;:TRIG:BLOC:DEL:CONS 2,99;:INIT;*CLS")
    assert lab.circuit.output_on
    lab.open()
    assert lab.safe
    assert "".join(lab.to_meter.log).startswith("*IDN?\n*LANG?\n:ABOR\n:SOUR:VOLT 0\n:OUTP OFF\n")


def test_rule_3_an_output_that_stays_on_is_a_loud_error_and_no_relay_moves(lab):
    bench = lab.open()
    lab.circuit.closed = frozenset({"1A01"})
    lab.front_panel(":OUTP ON")
    answer = lab.meter.answer
    lab.meter.answer = lambda line: None if line == ":OUTP OFF" else answer(line)
    for _ in range(2):
        with fails("OUTPUT MAY BE ON.*it stays on"):
            bench.siemens()
    assert lab.circuit.closed == {"1A01"}
    lab.meter.answer = answer
    bench.close()
    assert lab.safe


def test_rule_5_a_failure_between_the_parts_of_a_train_says_how_many_were_given(lab):
    bench = lab.open(source_meter=BRIEF)

    def then_fall_silent(data, respond):
        reply = respond(data)
        lab.to_meter.once(":OUTP?", lambda *_: b"")
        return reply

    lab.to_meter.once(":INIT", then_fall_silent)
    with fails("got 250 to 250 of 600 pulses"):
        bench.pulse(patch([[600]]))
    assert lab.cells.pulses[0, 0] == 250


def test_rule_4_an_output_found_on_goes_off_before_a_relay_moves(lab):
    bench = lab.open()
    lab.front_panel(":OUTP ON")
    with fails("output was found on"):
        bench.pulse(patch([[1]]))
    assert lab.safe and not lab.cells.pulses.any()
    np.testing.assert_allclose(bench.siemens(), SIEMENS, rtol=1e-6)


def test_rule_4_relays_that_read_back_wrong_give_no_pulse(lab):
    bench = lab.open()
    lab.to_matrix.once("exclusive", altered(lambda reply: reply.replace(b"1B03", b"1B03;1B04")))
    with fails(r"was to close \['1A01', '1B03'\] and has closed \['1A01', '1B03', '1B04'\]"):
        bench.pulse(patch([[1]]))
    assert not lab.cells.pulses.any() and lab.safe


def test_a_channel_that_no_card_has_is_named(lab):
    with fails(r'refused channel.exclusiveclose\("1B03,6A01"\)'):
        lab.open(matrix={"inputs": ["6A01"]}).siemens()


@pytest.mark.parametrize("fault", [None, altered(lambda reply: b"")], ids=["late", "lost"])
def test_rule_5_a_pulse_is_never_repeated_and_the_cell_is_read(lab, fault):
    bench = lab.open(source_meter=BRIEF)
    lab.to_meter.once(":INIT", fault or lab.to_meter.late)
    with fails("outcome unknown: input 0, output 0 .* got 0 to 7 of 7 .* now reads 6.7e-05 S"):
        bench.pulse(patch([[7, 7]]))
    assert lab.cells.pulses.tolist() == [[7, 0], [0, 0]] and lab.safe


def test_rule_6_the_instrument_times_and_counts_pulses_in_bounded_sequences(lab):
    bench = lab.open(up={"width_s": 0.095, "gap_s": 0.1})
    bench.pulse(patch([[25, -1], [0, 0]]))
    assert lab.cells.pulses.tolist() == [[25, 1], [0, 0]]
    wire = lab.to_meter
    assert wire.count(":TRIG:BLOC:DEL:CONS 3,0.095;") == 3 and not wire.count("OUTP ON")
    assert (wire.count("BRAN:COUN 6,10,2"), wire.count("BRAN:COUN 6,5,2")) == (2, 1)
    assert lab.meter.settings["volts"] == 0


def test_rule_7_compliance_is_never_data(lab):
    bench = lab.open()
    lab.cells.values[1, 0] = 1.0
    with fails("reading input 1, output 0 .* reached read.compliance_amps = 5e-05"):
        bench.read(0, 0, 2, 2)
    assert lab.safe


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"6.000000E-06", b"9.900000E+37", "overflowed"),
        (b"1.280000E+02", b"1.600000E+02", "reached read.compliance_amps"),
        (b"1.280000E+02", b"0.000000E+00", "measured with its output off"),
        (b"6.000000E-06", b"nan", "damaged reply"),
        (b"6.000000E-06", b"6.0\xb5", "damaged reply"),
        (b";6.000000E-06", b";8.000000E-06", "damaged reply"),
        (b";6.000000E-06", b";6.0\n00000E-06", "damaged or shows a sequence cut short"),
    ],
)
def test_rule_7_an_overflow_or_a_damaged_number_is_never_data(lab, old, new, message):
    bench = lab.open()
    lab.to_meter.once(":INIT", altered(lambda reply: reply.replace(old, new)))
    with fails(message):
        bench.siemens()
    np.testing.assert_allclose(bench.siemens(), SIEMENS, rtol=1e-6)


def test_rule_8_small_numbers_keep_their_digits(lab):
    lab.cells.values[:] = 1.234567e-7
    bench = lab.open(
        read={"volts": 0.0123456, "compliance_amps": 5e-8},
        weights={"min_siemens": 0, "max_siemens": 2e-7},
    )
    np.testing.assert_allclose(bench.siemens(), 1.234567e-7, rtol=1e-6)
    assert lab.meter.settings["compliance"] == 5e-8


@posix_only
@pytest.mark.parametrize(
    ("stop", "call"),
    [("SIGKILL", "pulse"), ("SIGKILL", "read"), ("SIGINT", "pulse")],
)
def test_rule_9_a_host_stopped_with_the_output_on_leaves_it_off(build, stop, call):
    lab = build(time_scale=1)
    path = lab.file(up={"width_s": 0.3}, read={"width_s": 0.6})
    script = f"""if True:
        import signal
        import numpy as np
        from firmware_bridge.bench.device import Patch, open_bench
        signal.signal(signal.SIGINT, signal.default_int_handler)
        bench = open_bench({path!r})
        two = Patch(0, 0, np.array([[2, 2]]), np.array([[True, True]]))
        bench.pulse(two) if {call == "pulse"} else bench.siemens()
    """
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as host:
        wait_for(lambda: lab.circuit.output_on)
        sent = len(lab.to_meter.log)
        host.send_signal(getattr(signal, stop))
        message = host.communicate(timeout=20)[1].decode()
    wait_for(lambda: lab.meter.settings["volts"] == 0)
    assert not lab.circuit.output_on
    assert lab.cells.pulses.sum() == (2 if call == "pulse" else 0)
    if stop == "SIGKILL":
        assert host.returncode == -signal.SIGKILL and len(lab.to_meter.log) == sent
    else:
        assert "KeyboardInterrupt\noutcome unknown" in message and lab.safe
    lab.open()
    assert lab.safe


def test_rule_10_only_the_named_resources_are_opened(lab, monkeypatch):
    opened, open_resource = [], pyvisa.ResourceManager.open_resource
    for search in "list_resources", "list_resources_info":
        monkeypatch.delattr(pyvisa.ResourceManager, search)
    monkeypatch.setattr(
        pyvisa.ResourceManager,
        "open_resource",
        lambda manager, name, **keys: opened.append(name) or open_resource(manager, name, **keys),
    )
    lab.open().siemens()
    assert opened == [lab.to_meter.server.resource, lab.to_matrix.server.resource]


def test_another_instrument_or_language_is_sent_no_command(lab):
    identity, lab.meter.identity = lab.meter.identity, "KEITHLEY INSTRUMENTS,MODEL 2460,1,1.7"
    with fails("MODEL 2460.*not a Keithley 2450; nothing on it was changed"):
        lab.open()
    lab.meter.identity, lab.meter.language = identity, "TSP"
    with fails(r"set to the TSP commands.*\*LANG SCPI"):
        lab.open()
    assert lab.to_meter.log == ["*IDN?\n", "*IDN?\n", "*LANG?\n"] and not lab.to_matrix.log


def test_only_an_instrument_that_says_so_is_called_emulated(lab):
    always = Feature.HOST_SUMS | Feature.WRITES_WEAR | Feature.READ | Feature.PULSE
    with lab.open() as bench:
        assert bench.description.features == always | Feature.EMULATED
    for wire in lab.to_meter, lab.to_matrix:
        wire.instrument.identity = wire.instrument.identity.replace("EMULATED", "1.7.12b")
    assert lab.open().description.features == always


@pytest.mark.parametrize("tcp", [True, pytest.param(False, marks=posix_only)], ids=["lan", "asrl"])
@pytest.mark.parametrize("fault", [None, altered(lambda reply: reply[:24])], ids=["late", "part"])
def test_a_late_or_partial_reading_is_an_error_and_the_next_is_right(build, tcp, fault):
    lab = build(tcp=tcp)
    bench = lab.open(source_meter=BRIEF)
    lab.to_meter.once(":INIT", fault or lab.to_meter.late)
    with fails("did not answer within 0.4 s") as caught:
        bench.siemens()
    assert "MAY BE ON" not in str(caught.value) and lab.safe
    np.testing.assert_allclose(bench.siemens(), SIEMENS, rtol=1e-6)


def test_stale_lines_and_garbage_are_skipped(lab):
    noise = b"1.5E-06\n\xb5\xff\x00\n" + b"9" * 9000 + b"\n"
    lab.to_meter.once("*IDN?", altered(lambda reply: b"10001;1E-6,1E-6,128;10001\n" + reply))
    bench = lab.open()
    lab.to_meter.once(":INIT", altered(lambda reply: noise + reply + reply))
    lab.to_matrix.once("exclusive", altered(lambda reply: b"TSP>\n" + reply + reply))
    np.testing.assert_allclose(bench.siemens(), SIEMENS, rtol=1e-6)


def test_endless_garbage_ends_at_the_deadline(lab):
    def babble(listener):
        with listener.accept()[0] as link, suppress(OSError):
            while True:
                link.send(b"\xb5")
                time.sleep(0.002)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=babble, args=[listener], daemon=True)
        thread.start()
        resource = f"TCPIP::127.0.0.1::{listener.getsockname()[1]}::SOCKET"
        with fails(r"did not answer within 0.4 s, and sent b'\\xb5"):
            lab.open(source_meter=BRIEF | {"resource": resource})
        thread.join(5)
    assert not thread.is_alive()


def test_a_dead_matrix_is_named_and_the_output_is_still_turned_off(lab):
    lab.to_matrix.server.close()
    lab.front_panel(":OUTP ON")
    with fails(f"nothing is listening at {lab.to_matrix.server.resource}"):
        lab.open()
    assert lab.safe


@pytest.mark.parametrize("tcp", [True, pytest.param(False, marks=posix_only)], ids=["lan", "asrl"])
def test_an_unplugged_source_meter_is_a_loud_error(build, tcp):
    lab = build(tcp=tcp)
    bench = lab.open(source_meter=BRIEF)
    lab.to_meter.server.close()
    for _ in range(2):
        with fails("OUTPUT MAY BE ON.*connect again"):
            bench.pulse(patch([[1]]))
    assert not lab.cells.pulses.any()
    with fails("OUTPUT MAY BE ON"):
        bench.close()


def test_an_unplugged_matrix_stops_the_work_with_the_output_off(lab):
    bench = lab.open(matrix=BRIEF)
    lab.to_matrix.server.close()
    with fails(lab.to_matrix.server.resource):
        bench.pulse(patch([[1]]))
    assert lab.safe and not lab.cells.pulses.any()
    with fails(lab.to_matrix.server.resource):
        bench.close()


def test_a_second_host_is_refused_under_any_address_until_the_first_closes(lab):
    first, other_way = lab.open(), lab.serve(lab.meter)
    for address in {}, lab.at(other_way):
        with fails("in use by another connection"):
            lab.open(source_meter=address)
    assert other_way.log == ["*IDN?\n"]
    first.close()
    with fails("the bench is closed"):
        first.siemens()
    np.testing.assert_allclose(lab.open().siemens(), SIEMENS, rtol=1e-6)


@pytest.mark.parametrize("step", [0.4e-6, 1e-6, 1.9e-6])
def test_a_write_reaches_chosen_cells_only_even_if_the_swing_is_misjudged(lab, step):
    lab.cells.step[:] = step
    lab.open().write(patch([[127, 0], [-64, 0]]), 0)
    np.testing.assert_allclose(lab.cells.values[:, 0], [150e-6, 74.8e-6], atol=1e-6)
    assert not lab.cells.pulses[:, 1].any() and lab.safe


def test_a_stuck_cell_is_listed_and_then_left_alone(lab):
    bench, lab.cells.step[0, 1] = lab.open(limits={"max_pulses": 300}), 0
    for code, pulses in (100, 300), (-100, 600), (120, 600), (-120, 600):
        with pytest.warns(UserWarning, match=r"stuck: input 0, output 1 \(1A01, 1B04\)$"):
            bench.write(patch([[code, code]]), 0)
        assert lab.cells.pulses[0, 1] == pulses
    assert lab.cells.values[0, 0] == pytest.approx(52.8e-6, abs=1e-6)


def test_a_cell_that_stopped_is_tried_again_once_it_has_moved_back(lab):
    bench, lab.cells.step[0, 0] = lab.open(), 0
    with pytest.warns(UserWarning, match="stuck"):
        bench.write(patch([[1]]), 0)
    lab.cells.step[0, 0] = 1e-6
    for code in -127, 127:
        bench.write(patch([[code]]), 0)
    assert lab.cells.values[0, 0] == pytest.approx(150e-6, abs=1e-6)


def test_products_are_summed_from_one_read_of_each_driven_cell(lab):
    bench, codes = lab.open(), np.array([[32767, -16384], [100, 7], [0, 0]])
    sums, clipped = bench.multiply(0, codes, 2, 0)
    expected = codes / 32767 @ (np.array(SIEMENS) / 50e-6 - 2)
    np.testing.assert_allclose(sums * bench.description.output_step, expected, atol=3e-5)
    assert not clipped.any() and lab.to_meter.count(":INIT") == 4
    bench.multiply(0, codes * [0, 1], 2, 0)
    assert lab.to_meter.count(":INIT") == 6


def test_tiles_divide_the_matrix_and_keep_their_bounds(lab):
    bench = lab.open(tiles={"inputs": 1, "outputs": 1})
    weights = [bench.read(tile, 0, 1, 1).item() for tile in range(bench.description.tiles)]
    np.testing.assert_allclose(np.array(weights) / 2**16, [-0.8, -0.2, 0.2, 0.8], atol=2e-5)
    for region in (4, 0, 1, 1), (0, 1, 1, 1), (0, 0, 1, 2):
        with fails("outside the bench's 4 tiles of 1 by 1"):
            bench.read(*region)
    with fails("outside the declared -127 to 127"):
        bench.write(patch([[128]]), 0)


def test_one_resistor_with_no_matrix_is_read_and_never_written(build):
    lab = build(load=Resistors(["", "none"], ["", "none"]))
    bench = lab.open(matrix=None, up=None, down=None, write=None)
    assert bench.siemens().tolist() == [[pytest.approx(60e-6)]]
    assert Feature.PULSE not in bench.description.features
    with fails(r"lab.toml does not allow writes; add \[up\], \[down\] and \[write\]"):
        bench.write(patch([[1]]), 0)
    with fails("lab.toml gives no pulses"):
        bench.pulse(patch([[1]]))


def test_a_3706a_closes_its_backplane_relay_with_each_cell(build):
    inputs, outputs = ["1101", "1102"], ["1203", "1204"]
    lab = build(load=Resistors(inputs, outputs), model="3706A")
    bench = lab.open(matrix={"inputs": inputs, "outputs": outputs, "always": ["1911"]})
    np.testing.assert_allclose(bench.siemens(), SIEMENS, rtol=1e-6)
    assert lab.to_matrix.count('channel.exclusiveclose("1102,1203,1911")') == 1


class Crossbar(Resistors):
    """With no selectors: current also flows through the lines that float."""

    def siemens(self, closed):
        nodal = np.block([[np.zeros((2, 2)), -self.values], [-self.values.T, np.zeros((2, 2))]])
        nodal -= np.diag(nodal.sum(axis=1))
        high, low = (np.array([name in closed for name in side]) for side in (INPUTS, OUTPUTS))
        volts = np.concatenate([high, [name in closed for name in GUARDS]]).astype(float)
        free = (volts == 0) & ~np.concatenate([[False, False], low])
        volts[free] = np.linalg.solve(nodal[free][:, free], -nodal[free] @ volts)
        return (nodal @ volts)[:2][high].sum()


def test_guards_remove_sneak_currents_from_reads_and_stay_open_for_pulses(build):
    lab = build(load=Crossbar())
    with lab.open() as wrongly_called_isolated:
        assert (wrongly_called_isolated.siemens() > 1.1 * np.array(SIEMENS)).all()
    bench = lab.open(matrix={"guards": GUARDS, "cells_isolated": False})
    np.testing.assert_allclose(bench.siemens(), SIEMENS, rtol=1e-6)
    lab.to_matrix.log.clear()
    bench.pulse(patch([[1]]))
    assert lab.to_matrix.count('exclusiveclose("1A01,1B03")') == 1


class Picoammeter(Instrument):
    """It has its own commands, and 12.5 kilohms across it."""

    setting = ""

    def answer(self, line):
        tag, verb, *words = [*line.split(), ""]
        if verb == "SET":
            self.setting = " ".join(words[:2])
        elif verb == "GO":
            return f"{tag} {float(self.setting.split()[0]) / 12500}"
        return {"": self.identity, "SET": f"{tag} {self.setting}", "ON?": f"{tag} 0"}.get(verb)


class PicoammeterDriver:
    spans: ClassVar = {"volts": (0, 1)}

    def __init__(self, link, terminals):
        self.link = link

    def ask(self, command):
        tag = self.link.tag()
        reply = self.link.ask(f"{tag} {command}", " (.*)", tag)[1]
        return [self.link.number(word) for word in reply.split()]

    def check_model(self, identity):
        if "PICO" not in identity:
            raise BridgeError(f"{identity} is another instrument")

    def switch_off(self):
        self.link.send("0 OFF")

    def is_off(self):
        return self.ask("ON?") == [0]

    def reset(self):
        pass

    def prepare(self, sequence):
        return self.ask(f"SET {sequence.volts!r} {sequence.compliance_amps!r}")

    def run(self, sequence):
        return instruments.Reading(*self.ask("GO"), in_compliance=False)


def test_another_packages_driver_is_named_from_the_file_and_gets_the_same_rules(lab, monkeypatch):
    package = lab.path.parent / "pico-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: pico\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[analogsim.source_meters]\npico = pico:Driver\n")
    monkeypatch.syspath_prepend(lab.path.parent)
    monkeypatch.setitem(sys.modules, "pico", SimpleNamespace(Driver=PicoammeterDriver))
    meter = {"model": "pico"} | lab.at(lab.serve(Picoammeter(lab.circuit, "PICO")))
    alone = {"source_meter": meter, "matrix": None, "up": None, "down": None, "write": None}
    with lab.open(**alone) as bench:
        assert bench.siemens().item() == pytest.approx(1 / 12500)
    with fails("reached read.compliance_amps"):
        lab.open(**alone, read={"compliance_amps": 8e-6}, weights={"max_siemens": 6e-5}).siemens()
    with fails("read.volts is 1.5; for a pico, use a size of 0 to 1"):
        lab.open(**alone, read={"volts": 1.5})


def test_the_emulator_logs_a_careless_hosts_use_of_relays_and_sequences(lab):
    lab.to_matrix.instrument.answer('channel.close("1A01")')
    lab.meter.answer(":SOUR:VOLT:ILIM?;:TRIG:BLOC:SOUR:STAT 1,ON;:INIT;*WAI")
    lab.to_matrix.instrument.answer('channel.open("allslots")')
    assert lab.circuit.violations == [
        "the output went on before the relays were read back",
        "a sequence ended with the output on",
        "a relay moved with the output on",
    ]
    lab.circuit.violations.clear()
