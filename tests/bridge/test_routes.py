"""Every route to a board, started by `board serve`, gives the simulator's weights."""

import os
import signal
import subprocess
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import wires
from relay import Relay
from support import COMMAND, RAW, attempt, call_json, needs, posix_only, refused

import analogsim as asim

pytestmark = posix_only

needs_c = needs("cc", "make", package="gcc make")
needs_arm = needs(
    "arm-none-eabi-gcc", "qemu-system-arm", package="gcc-arm-none-eabi qemu-system-arm"
)
needs_fpga = [
    needs("g++", package="g++"),
    pytest.mark.skipif(
        find_spec("amaranth") is None and "CI" not in os.environ,
        reason='needs the fpga extra: pip install ".[fpga]"',
    ),
]
COMPILED = [
    pytest.param("c", marks=needs_c),
    pytest.param("arm", marks=needs_arm),
    pytest.param("fpga", marks=needs_fpga),
]
ROUTES = [
    "--link serial",
    "--link visa",
    "--link visa --pty",
    pytest.param("--device c --link visa", marks=needs_c),
    *(pytest.param(f"--device {each.values[0]}", marks=each.marks) for each in COMPILED),
]


@contextmanager
def serving(route, log=subprocess.DEVNULL):
    command = [*COMMAND, "board", "serve", "--profile", "fixed8", *route.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server:
        try:
            yield server, server.stdout.readline().strip()
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def train(digits, tmp_path_factory):
    """Few rows, as QEMU's serial port is slow."""
    rows = tmp_path_factory.mktemp("data") / "rows.npz"
    np.savez(rows, x=digits.x_train[:120], y=digits.y_train[:120])
    command = ["train", rows, "--hidden", 20, "--noise", 0.2, "--epochs", 2, "--seed", 3]
    return lambda chip: call_json(*command, "--chip", chip, "--out", tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def simulated(train):
    return train("fixed8")


@pytest.mark.parametrize("route", ROUTES)
def test_the_same_command_gives_the_same_weights_and_the_board_conforms(route, train, simulated):
    with serving(route) as (server, address):
        result, report = train(address), asim.check_board(address)
        server.terminate()
        assert server.wait() == 0
    for key in "weights_sha256", "test_accuracy":
        assert result[key] == simulated[key]
    assert result["chip_description"].startswith("emulated board fixed8")
    optional = ["transposed products", "chains", "waiting"]
    assert (report.failed, report.skipped) == ([], optional), report.results


@pytest.mark.parametrize("device", COMPILED)
def test_compiled_boards_apply_pulses_once_over_a_damaged_link(device):
    counts = np.random.default_rng(0).integers(-1, 2, (25, 20, 20))
    with asim.serve("fixed8", device=device) as board, Relay(board.address, damage=0.003) as cable:
        with asim.connect(cable.address) as chip:
            array = chip.program(np.zeros((20, 20)), weight_range=127, input_range=127)
            for each in counts:
                array.pulse(each)
            assert np.array_equal(array(np.eye(20)).round(), counts.sum(0).T)
            assert chip.traffic.frames_lost > 10


@needs_fpga[0]
@needs_fpga[1]
def test_a_network_with_more_tiles_than_the_board_takes_turns():
    w, x = np.random.default_rng(0).normal(size=(2, 110, 110))
    with asim.serve("fixed8", device="fpga") as board, asim.connect(board.address) as chip:
        assert chip.tiles_needed(w.shape) > chip.spec.tiles
        assert np.array_equal(chip.program(w)(x[:9]), asim.connect("fixed8").program(w)(x[:9]))


@needs_arm
def test_a_killed_server_takes_its_emulator_with_it():
    with serving("--device arm", subprocess.PIPE) as (server, _):
        server.send_signal(signal.SIGKILL)
        server.communicate(timeout=10)  # its standard error closes once nothing holds it


@needs_c
def test_serve_says_when_the_outputs_go_on_and_off(tmp_path):
    with (log := tmp_path / "log").open("w") as file, serving("--device c", file) as (_, address):
        with asim.connect(address) as chip:
            chip.program([[1]])
        wires.wait_until(lambda: log.read_text().endswith("outputs on\noutputs off\n"))


@pytest.mark.filterwarnings("ignore:.*may be stuck")
def test_the_bench_conforms_is_labelled_and_replays(tmp_path):
    with asim.serve("generic", device="bench") as bench:
        careful = asim.check_board(bench.address)
        full = asim.check_board(bench.address, wear=True, record=tmp_path / "bench.trace")
        with asim.connect(bench.address) as chip:
            array = chip.program(np.zeros((1, 9)), **RAW)
            with refused("max_pulses"):
                array.pulse([[400, *[0] * 7, 30000]])
            assert abs(array.read()[0, 0]) < 0.2
    assert (careful.passed, careful.failed) == (["cells as found", "closing"], [])
    assert not full.failed
    assert {"products", "pulses", "products over tiles"} <= set(full.passed)
    replayed = asim.check_board(f"replay:{tmp_path / 'bench.trace'}", wear=True)
    assert replayed.results == full.results
    assert all(report.chip.endswith("(products summed on the host)") for report in (full, replayed))


def test_what_a_device_cannot_serve_is_refused():
    with refused("computes as fixed8 does, and generic differs"):
        asim.serve("generic", device="c")
    with refused("VISA sockets"):
        asim.serve("generic", device="bench", link="serial")


def test_export_writes_a_project_and_overwrites_nothing(tmp_path):
    files = call_json("board", "export", "c", "--out", tmp_path)["files"]
    assert {"Makefile", "board/board.ino", "board/src/layout.h"} <= set(files)
    (tmp_path / "board/array.c").write_text("mine")
    assert "is not empty" in attempt("board", "export", "c", "--out", tmp_path).stderr
    assert (tmp_path / "board/array.c").read_text() == "mine"


def test_a_bench_with_its_polarity_swapped_stops_at_the_first_cell(tmp_path):
    with asim.serve("generic", device="bench") as bench:
        text = Path(bench.address.removeprefix("bench:")).read_text()
        swapped = text.replace("[up]", "[x]").replace("[down]", "[up]").replace("[x]", "[down]")
        (tmp_path / "swapped.toml").write_text(swapped)
        with asim.connect(f"bench:{tmp_path / 'swapped.toml'}") as chip:
            with refused(r"\[up\] pulses .* moved input 0, output 0 .* the wrong way"):
                chip.program([[0.5, 0.5]], **RAW)
