"""Damage, delay, unplugging, resets and killed hosts, through real ptys."""

import subprocess
import time

import numpy as np
import pytest
import wires
from relay import Relay
from support import COMMAND, RAW, call_json, posix_only, profile, refused

import analogsim as asim

pytestmark = posix_only


@pytest.fixture(scope="module")
def few(digits):
    return asim.load_dataset((digits.x_train[:320], digits.y_train[:320]))


def train(data, chip, **options):
    return asim.train(asim.MLP([64, 24, 10]), data, chip, noise=asim.WeightNoise(0.2), **options)


def test_10000_pulses_each_apply_once_when_3_bytes_in_1000_are_damaged():
    design = profile({"weights.bits": 16, "fixed_point.accumulator_bits": 32}, "fixed8")
    rng, expected = np.random.default_rng(0), np.zeros((40, 40))
    with asim.serve(design) as board, Relay(board.address, damage=0.003) as cable:
        with asim.connect(cable.address) as chip:
            array = chip.program(expected, weight_range=32767)
            # One at a time, and then many frames in flight at once.
            for cells in [1] * 2000 + [400] * 20:
                counts = np.zeros(expected.shape)
                counts.flat[rng.choice(counts.size, cells, replace=False)] = 1
                array.pulse(counts)
                expected += counts
            assert expected.sum() == 10_000
            assert np.array_equal(array.read().round(), expected)
            assert chip.traffic.frames_lost > 200
        assert min(cable.up.damaged, cable.down.damaged) > 100


@pytest.mark.parametrize(
    ("chip", "link"), [("fixed8", "serial"), ("generic", "serial"), ("generic", "visa")]
)
def test_training_over_a_damaged_link_ends_with_the_same_weights(few, chip, link):
    with asim.serve(chip, link=link, tcp=False) as board:
        with Relay(board.address, damage=0.003) as cable:
            damaged = train(few, cable.address, epochs=2)
        assert damaged.link_per_step.frames_lost > 5
        assert damaged.weights_sha256 == train(few, chip, epochs=2).weights_sha256


def test_replies_that_come_late_are_waited_for_and_nothing_is_done_twice():
    with asim.serve("fixed8") as board, Relay(board.address) as cable:
        with asim.connect(f"{cable.address}?timeout=1.5") as chip:
            array = chip.program([[1]], weight_range=127, input_range=127)
            cable.down.latency_s = 0.4
            array.pulse([[2]])
            cable.down.latency_s = 1.7
            with refused("within 1.5 s of MULTIPLY"):
                array([5])
            cable.down.latency_s = 0
            time.sleep(0.9)
            assert array([7]) == pytest.approx([21])
        assert chip.traffic.frames_lost == 0


def test_garbage_that_starts_in_the_middle_of_a_run_meets_the_deadline():
    board, babbling = wires.in_bytes(wires.responder()), []
    with wires.on_a_pty(lambda data: b"\1junk\0" * 999 if babbling else board(data)) as address:
        with refused("bytes but no answer"), asim.connect(f"{address}?timeout=0.5") as chip:
            array = chip.program([[1]], **RAW)
            babbling.append(True)
            array([1])


@pytest.mark.parametrize("mishap", ["unplug", "reset"])
def test_a_run_that_loses_its_board_resumes_to_the_same_weights(few, mishap, tmp_path):
    boards = [wires.responder()]
    ends = [wires.in_bytes(boards[0])]

    def strike(what, done, total):
        if done == total // 2 + 2:
            if mishap == "unplug":
                cable.unplug()
            else:
                ends.append(wires.in_bytes(wires.responder()))

    with wires.on_a_pty(lambda data: ends[-1](data), boards[0].tick) as address:
        with Relay(address) as cable, refused("lost the link|was reset") as caught:
            train(few, cable.address, epochs=4, out=tmp_path, progress=strike)
        assert "stopped in epoch 3" in caught.value.__notes__[0]
        wires.wait_until(lambda: not boards[0].outputs_on)
        resumed = train(few, address, out=tmp_path, resume=True)
    assert resumed.weights_sha256 == train(few, "fixed8", epochs=4).weights_sha256


def test_after_kill_9_the_outputs_go_off_and_resume_continues(digits, tmp_path):
    events, command = [], ["train", "digits", "--hidden", "8", "--out", str(tmp_path)]
    with asim.serve("fixed8", log=events.append) as board:
        command += ["--chip", board.address]
        with subprocess.Popen([*COMMAND, *command], stderr=subprocess.DEVNULL) as host:
            try:
                wires.wait_until(
                    lambda: (tmp_path / "run.json").exists() and asim.load_run(tmp_path).epochs, 120
                )
                time.sleep(0.05)
            finally:
                host.kill()
        assert events[-1] == "outputs on"
        wires.wait_until(lambda: events[-1] == "outputs off")
        epochs = asim.load_run(tmp_path).epochs + 1
        resumed = call_json(*command, "--resume", "--epochs", epochs)
    unbroken = asim.train(asim.MLP([64, 8, 10]), digits, "fixed8", epochs=epochs)
    assert resumed["weights_sha256"] == unbroken.weights_sha256
    assert resumed["link_per_step"]["round_trips"] < 5  # four, and some looks for dead synapses
