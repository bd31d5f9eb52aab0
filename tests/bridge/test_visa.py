"""The board as a SCPI instrument, through pyvisa-py on loopback sockets and ptys."""

import socket
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
import pyvisa
import wires
from hypothesis import given
from hypothesis import strategies as st
from support import posix_only, refused

import analogsim as asim
from firmware_bridge import visa
from firmware_bridge.frames import Frame, Parser, encode
from firmware_bridge.layout import Operation
from firmware_bridge.scpi import EXCHANGE, block
from firmware_bridge.server import Server
from firmware_bridge.services import ScpiService

HELLO = encode(Frame(1, 1, Operation.HELLO, 0, bytes(range(256))))
QUERY = EXCHANGE + block(HELLO) + b"\n"


def instrument(clock=time.monotonic):
    return ScpiService(wires.responder(), 'a,"b"\n*RST', clock).connect()


def answering(respond):
    return closing(Server(SimpleNamespace(connect=lambda: respond, tick=lambda: None), tcp=True))


@pytest.mark.parametrize("tcp", [True, pytest.param(False, marks=posix_only)])
def test_plain_pyvisa_can_identify_the_board_exchange_blocks_and_read_errors(tcp):
    with asim.serve("fixed8", link="visa", tcp=tcp) as board:
        name = board.address.removeprefix("visa:")
        assert name.startswith("TCPIP::127.0.0.1::" if tcp else "ASRL/dev/")
        with pyvisa.ResourceManager("@py").open_resource(name, read_termination="\n") as port:
            assert port.query("*idn?") == f"analogsim,fixed8,0,{asim.__version__}"
            port.write_binary_values(":BOARD:EXCHANGE? ", HELLO, "B")
            (reply,) = Parser().feed(port.read_binary_values("B", container=bytes))
            assert reply.payload.endswith(b"fixed8")
            port.write("VOLT 5")
            assert port.query("SYSTem:ERRor:NEXT?") == '-113,"Undefined header"'
            assert port.query("*RST;*OPC?;:syst:err?") == '1;0,"No error"'


def test_a_profiles_name_stays_one_field_of_the_identity():
    assert instrument()(b"*IDN?\n").split(b",")[1] == b"a__b___RST"


def test_the_error_queue_and_the_input_are_bounded():
    respond = instrument()
    for _ in range(100):
        respond(b"x" * 100_000)
    respond(b"\n" + EXCHANGE + b"#9999999999\n" + b"?\n" * 99)
    errors = [respond(b"SYST:ERR?\n").split(b",")[0] for _ in range(33)]
    assert errors == [b"-223"] * 2 + [b"-113"] * 29 + [b"-350", b"0"]


@given(st.integers(0, len(QUERY) - 1), st.binary(max_size=2), st.integers(1, 400))
def test_one_damaged_query_costs_at_most_the_next(at, damage, size):
    respond, data = instrument(), QUERY[:at] + damage + QUERY[at + 1 :] + QUERY * 3
    replies = b"".join(respond(data[start : start + size]) for start in range(0, len(data), size))
    assert len(Parser().feed(replies)) >= 2


def test_half_a_block_from_a_killed_host_is_forgotten():
    now = [0]
    respond = instrument(lambda: now[0])
    respond(QUERY[:40])
    now[0] = 2
    assert respond(b"*OPC?\n") == b"1\n"


def test_another_instrument_is_named_and_gets_no_binary_data():
    heard = []
    with answering(lambda data: heard.append(data) or b"ACME,SMU 9,1,2\n") as server:
        with refused('is "ACME,SMU 9,1,2", not a board.*bench:'):
            asim.connect(f"visa:{server.resource}")
    assert set(b"".join(heard).split()) == {b"*IDN?"}


@pytest.mark.parametrize(
    ("respond", "message"),
    [
        (lambda data: b"", r"nothing came .* within 0.4 s of \*IDN"),
        (lambda data: b"\xb5\n" * 999, "bytes but no answer"),
        (
            lambda data: b"analogsim,x,0,1\n" if b"IDN" in data else b'-113,"Undefined header"\n',
            "within 0.4 s of HELLO .its error queue says -113",
        ),
    ],
)
def test_silence_garbage_and_a_missing_command_are_explained(respond, message):
    with answering(respond) as server, refused(message):
        asim.connect(f"visa:{server.resource}?timeout=0.4")


def test_a_dead_port_and_a_wrong_name_are_explained(tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        name = f"TCPIP::127.0.0.1::{unheard.getsockname()[1]}::SOCKET"
        with refused("nothing is listening"):
            asim.connect(f"visa:{name}")
    with refused(f"write visa:{name}"):
        asim.connect(name)
    for wrong in "nonsense", f"ASRL{tmp_path}/none::INSTR":
        with refused("cannot open"):
            asim.connect(f"visa:{wrong}")


def test_an_interface_of_whole_messages_reads_each_reply_before_the_next_query(monkeypatch):
    """USBTMC, GPIB and VXI-11 work so. None can be served here, so this stands in for pyvisa."""
    respond, unread = instrument(), []

    def write_raw(message):
        assert not unread
        unread.append(respond(message))

    port = SimpleNamespace(
        write_raw=write_raw,
        session=0,
        visalib=SimpleNamespace(read=lambda session, count: (unread.pop(), 0)),
        ignore_warning=lambda code: closing(SimpleNamespace(close=list)),
        close=list,
    )
    monkeypatch.setattr(visa, "open_resource", lambda *_: port)
    with asim.connect("visa:GPIB0::9::INSTR") as chip:
        assert chip.program([[2] * 40] * 40)([[3] * 40] * 200) == pytest.approx(240)
