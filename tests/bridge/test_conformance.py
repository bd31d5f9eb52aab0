"""`board check` passes good boards, and catches each of these deliberately broken ones."""

import json
import re
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import wires
from served_physics import DRIFT, PHYSICS
from support import attempt, posix_only, profile

import analogsim as asim
from analogsim.chips import address
from analogsim.chips.boards import conformance
from analogsim.chips.boards.emulated import SimulatedDevice
from device_profiles import shipped_names
from firmware_bridge import frames
from firmware_bridge.board import LocalBoard
from firmware_bridge.device import Feature, Layer, Patch
from firmware_bridge.layout import CHANGES, Operation, Status
from firmware_bridge.messages import Limits
from firmware_bridge.responder import Responder

LIMITS = Limits(8192, 1024, 500)
SMALL = {"array.inputs": 20, "array.outputs": 12, "array.tiles": 6}
UNSIGNED = {f"{part}.coding": "unsigned" for part in ("weights", "dac", "adc")}
GOOD = {
    # Making many large tiles would take most of the time.
    **{name: (name, {"array.tiles": 2}) for name in shipped_names()},
    **{name: (name, {}) for name in ("ideal", "generic", "fixed8")},
    "one cell": ("generic", {"array.inputs": 1, "array.outputs": 1, "array.tiles": 1}),
    "few cells": ("generic", {"array.inputs": 3, "array.outputs": 2, "array.tiles": 2}),
    "noisy": ("generic", {"noise.mismatch": 0.1, "noise.read": 0.1, "faults.stuck_off": 0.02}),
    "coarse": ("generic", SMALL | {"weights.bits": 2, "dac.bits": 2, "adc.bits": 5}),
    "unsigned": ("generic", SMALL | UNSIGNED),
    "one bit": ("fixed8", {"weights.bits": 1, "dac.bits": 1}),
    "narrow": ("fixed8", {"fixed_point.accumulator_bits": 17, "adc.bits": 9}),
    "sign inputs": ("generic", {"dac.bits": 1}),
    "on-off weights": ("generic", SMALL | {"weights.bits": 1, "weights.coding": "unsigned"}),
    "truncating": ("fixed8", {"weights.rounding": "truncate", "dac.coding": "twos-complement"}),
    **{
        name: ("generic", PHYSICS[name]) for name in ("slices", "serial inputs", "wires", "chained")
    },
    "chained kakadu": ("kakadu", {"neurons.chained": True}),
}
CHECK_OF_FEATURE = {
    Feature.READ: "reading back",
    Feature.TRANSPOSE: "transposed products",
    Feature.AGES: "waiting",
    Feature.CHAINED: "chains",
}


@pytest.fixture
def check(monkeypatch):
    """Runs the suite over a wire in memory. The watchdog's check is slow, so only on request."""

    def check(respond, watchdog=False, **options):
        for module in address, conformance:
            monkeypatch.setattr(module, "open_link", lambda *_: (wires.Wire(respond), 0.3))
        if not watchdog:
            monkeypatch.setattr(conformance.LinkChecks, "_watchdog", lambda self: "not run")
        return asim.check_board("serial:wire", **options)

    return check


def board(base="fixed8", keys=SMALL, kind=Responder, **faults):
    """Each fault wraps a method of the device."""
    device = SimulatedDevice(profile(keys, base), 0)
    for name, fault in faults.items():
        setattr(device, name, partial(fault, getattr(device, name)))
    return wires.in_bytes(kind(LocalBoard(device), LIMITS, time.monotonic))


def why(report, name):
    assert name in report.failed, report.results
    return next(result.detail for result in report.results if result.name == name)


@pytest.mark.parametrize(("base", "keys"), GOOD.values(), ids=GOOD)
def test_good_chips_pass_whether_simulated_or_served(check, base, keys):
    simulated = asim.check_board(profile(keys, base), wear=True)
    for report in simulated, check(board(base, keys), wear=True):
        assert not report.failed, report.results
        wanted = {"products", "changing some weights"}
        features = asim.connect(profile(keys, base)).spec.features
        wanted |= {name for feature, name in CHECK_OF_FEATURE.items() if feature in features}
        assert wanted <= set(report.passed), report.results


def mapped(change):
    return lambda right, *arguments: (change((both := right(*arguments))[0]), both[1])


def written(**changes):
    return lambda right, patch, *rest: right(
        patch._replace(**{name: change(getattr(patch, name)) for name, change in changes.items()}),
        *rest,
    )


def stale_rows(right, tile, codes, *rest):
    return right(tile, np.pad(codes, [(0, 0), (0, 20 - codes.shape[1])], constant_values=99), *rest)


def swapped(sums):
    return sums[:, [1, 0, *range(2, sums.shape[1])]] if sums.shape[1] > 1 else sums


ANY = {
    "sign": ({"multiply": mapped(np.negative)}, "products", "wrong|gain is -"),
    "swapped outputs": ({"multiply": mapped(swapped)}, "products", r"output 0|outputs \[0, 1\]"),
    "dead input": (
        {"multiply": lambda r, t, x, *a: r(t, x * (np.arange(x.shape[1]) != 5), *a)},
        "products",
        r"sums are wrong|inputs \[5\]",
    ),
    "scale": (
        {"multiply": mapped(lambda sums: sums // 2)},
        "products",
        "sums are wrong|gain is 0.5",
    ),
    "ignores the mask": (
        {"write": written(chosen=np.ones_like)},
        "changing some weights",
        "cell|sum",
    ),
    "one tile for all": (
        {"write": written(tile=lambda t: t % 4), "multiply": lambda r, t, *a: r(t % 4, *a)},
        "separate tiles",
        "on tile 0",
    ),
    "reads rows backwards": ({"read": lambda r, *a: r(*a)[::-1]}, "reading back", "reads back"),
    "pulses backwards": ({"pulse": written(values=np.negative)}, "pulses", "wrong"),
    "ignores the first row": (
        {"write": written(first_row=lambda row: 0)},
        "changing some weights",
        "WRITE of the last rows|with a mask",
    ),
    "reads from row 0": (
        {"read": lambda r, tile, first_row, *a: r(tile, 0, *a)},
        "reading back",
        "counting from row 10|reads back",
    ),
    "never writes 0": (
        {"write": lambda r, p, i: r(p._replace(chosen=p.chosen & (p.values != 0)), i)},
        "changing some weights",
        "WRITE of zeros|with a mask",
    ),
    "pulses nothing": ({"pulse": lambda r, patch: None}, "pulses", "wrong|moved the cells"),
}
BROKEN = {
    **{
        f"{name}, {base}": (base, *case)
        for name, case in ANY.items()
        for base in ("fixed8", "generic")
    },
    "stuck low bit": ("fixed8", {"write": written(values=lambda v: v | 1)}, "products", "wrong"),
    "18-bit sums": (
        "fixed8",
        {"multiply": mapped(lambda s: s.clip(-(2**17), 2**17))},
        "full scale",
        "should be",
    ),
    "8-bit counts": (
        "fixed8",
        {"pulse": written(values=lambda counts: counts.astype(np.int8))},
        "pulses",
        "after up to 260 pulses",
    ),
    "unused rows on": ("fixed8", {"multiply": stale_rows}, "unused rows", "wrong"),
    "silent clipping": (
        "generic",
        {"multiply": lambda r, *a: ((both := r(*a))[0], 0 * both[1])},
        "full scale",
        "not counted as clipped",
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("base", "faults", "name", "message"), BROKEN.values(), ids=BROKEN)
def test_a_broken_array_is_caught(check, base, faults, name, message):
    assert re.search(message, why(check(board(base, **faults)), name))


def no_bias(right, layers, codes, sample):
    """Each layer alone, with zero where the bias should be."""
    for layer in layers[:-1]:
        codes = np.c_[right([layer], codes, sample), np.zeros(len(codes), int)]
    return right(layers[-1:], codes, sample)


def rejuvenating(right, patch, write_index):
    right(patch, write_index)
    right.__self__._tile(patch.tile).spared[:] = False


def skips_equal_codes(right, patch, write_index):
    held = right.__self__._tile(patch.tile).codes[patch.first_row :]
    same = held[: len(patch.values), : patch.values.shape[1]] == patch.values
    right(patch._replace(chosen=patch.chosen & ~same), write_index)


FADING = SMALL | {"ageing.leak_s": 100.0}
BROKEN_EXTRAS = {
    "transposed backwards": (
        SMALL,
        {"transposed": mapped(lambda sums: sums[:, ::-1])},
        "transposed products",
        "gain|wrong|far out",
    ),
    "transposed on tile 0": (
        SMALL,
        {"transposed": lambda r, tile, *a: r(0, *a)},
        "transposed products",
        "over tiles",
    ),
    "never ages": (SMALL | DRIFT, {"wait": lambda r, *a: None}, "waiting", "changed no product"),
    "young again": (SMALL | DRIFT, {"write": rejuvenating}, "waiting", "others young again"),
    "stays old": (FADING, {"write": skips_equal_codes}, "waiting", "WRITE of every cell"),
    "no bias": (PHYSICS["chained"], {"chain": no_bias}, "chains", "driven as a bias"),
    "tiles in order": (
        PHYSICS["chained"],
        {"chain": lambda r, ls, *a: r([Layer(ls[0].tile + n, x[1]) for n, x in enumerate(ls)], *a)},
        "chains",
        "order of the tiles",
    ),
    "neurons upside down": (
        PHYSICS["neurons"],
        {"multiply": mapped(lambda codes: 127 - abs(codes))},
        "products",
        "gain is -",
    ),
}


@pytest.mark.parametrize(
    ("keys", "faults", "name", "message"), BROKEN_EXTRAS.values(), ids=BROKEN_EXTRAS
)
def test_a_broken_optional_operation_is_caught(check, keys, faults, name, message):
    assert re.search(message, why(check(board("generic", keys, **faults)), name))


@pytest.mark.parametrize("error", [0, 1])
def test_an_exact_boards_transposed_products_must_be_exact(check, error):
    device = SimulatedDevice(profile(SMALL, "fixed8"), 0)
    said = device.description
    device.description = replace(said, features=said.features | Feature.TRANSPOSE)

    def transposed(tile, codes, outputs, first_sample):
        return codes @ device.read(tile, 0, outputs, codes.shape[1]).T + error, 0 * codes[:, 0]

    device.transposed = transposed
    report = check(wires.in_bytes(Responder(LocalBoard(device), LIMITS, time.monotonic)))
    assert "transposed products" in (report.failed if error else report.passed)


class ShowsItsInsides(Responder):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._handlers[Operation.MULTIPLY] = self._multiply


class WaitsBackwards(Responder):
    def _wait(self, payload):
        return b""


@pytest.mark.parametrize(
    ("kind", "physics", "name", "message"),
    [
        (ShowsItsInsides, "chained", "undeclared operations", "MULTIPLY, which its greeting"),
        (WaitsBackwards, "leaking", "bad requests", "a WAIT of -1 s got OK"),
    ],
)
def test_a_broken_rule_of_an_optional_operation_is_caught(check, kind, physics, name, message):
    assert message in why(check(board("generic", PHYSICS[physics], kind)), name)


class AnySession(Responder):
    def answer(self, request):
        if request.operation == Operation.MULTIPLY:
            self._session = request.session
        return super().answer(request)


class NeverBusy(Responder):
    def answer(self, request):
        self._watchdog_at_s = None
        return super().answer(request)


class AnyOrder(Responder):
    def answer(self, request):
        in_order = request._replace(last_change=self._last_change)
        return super().answer(in_order if request.operation in CHANGES else request)


class PulsesFirst(Responder):
    def answer(self, request):
        reply = super().answer(request)
        if reply and request.operation == Operation.PULSE and reply.status == Status.OUT_OF_ORDER:
            self._pulse(request.payload)
        return reply


class Trusting(Responder):
    def _check_region(self, region):
        pass


class StaysOn(Responder):
    def _turn_off(self):
        pass


class NoWatchdog(Responder):
    def tick(self):
        pass


class FedByAnyone(Responder):
    def answer(self, request):
        reply = super().answer(request)
        if self._watchdog_at_s:
            self._watchdog_at_s = time.monotonic() + LIMITS.watchdog_ms / 1000
        return reply


class Forgetful(Responder):
    def _turn_off(self):
        self._board.write([Patch(0, 0, np.zeros((1, 1), int), np.ones((1, 1), bool))], 0)
        super()._turn_off()


class NoStride(Responder):
    def _multiply(self, payload):
        return super()._multiply(payload[:2] + b"\2\0" + payload[4:])


class Deaf(Responder):
    def answer(self, request):
        return None if request.sequence == 0x11 else super().answer(request)


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        (AnySession, "sessions", "got OK, and should get NO_SESSION"),
        (NeverBusy, "sessions", "second host got OK, and should get BUSY"),
        (AnyOrder, "order of changes", "the same WRITE again got OK"),
        (PulsesFirst, "refused changes", "applied twice"),
        (Trusting, "bad requests", "tile past the last got OK"),
        (StaysOn, "outputs off", "still on after OUTPUTS_OFF"),
        (NoWatchdog, "watchdog", "a killed host would leave them so"),
        (FedByAnyone, "watchdog", "a stranger's PING"),
        (Forgetful, "outputs off", "a weight of 1.00 is 0.00 once the outputs have been off"),
        (NoStride, "products over tiles", "over tiles [0, 1, 3, 4]"),
        (Deaf, "frames", "hold the byte 0x11 got no answer"),
    ],
)
def test_a_broken_rule_is_caught(check, kind, name, message):
    assert message in why(check(board(kind=kind), watchdog=name == "watchdog"), name)


def test_faults_of_framing_and_an_overstated_buffer_are_caught(check):
    respond = board()

    def resealing(data):
        pieces = [piece for piece in data.split(b"\0") if piece.endswith(b"\1\2\3\4")]
        return respond(frames.stuffed(frames.cobs.decode(pieces[0])[:-4]) if pieces else data)

    assert "answered a frame with a wrong CRC" in why(check(resealing), "damaged frames")

    def no_long_blocks(data):
        return b"" if len(reply := respond(data)) > 254 and b"\xff" in reply else reply

    assert "260 vectors got no answer" in why(check(no_long_blocks), "long replies")

    def forgetful(data):
        return b"".join(respond(frames.encode(f)) for f in frames.Parser().feed(data)[-5:])

    assert "declare a smaller buffer" in why(check(forgetful), "buffer")


@pytest.mark.parametrize("base", ["fixed8", "generic"])
def test_cells_that_wear_are_touched_only_when_that_is_asked_for(check, base):
    touched = []

    def noted(right, patch: Patch, *rest):
        touched.append(patch)
        right(patch, *rest)

    respond = board(base, SMALL | {"array.writes_wear": True}, write=noted, pulse=noted)
    report = check(respond)
    assert (touched, report.failed) == ([], [])
    assert "cells as found" in report.passed
    assert "products" in report.skipped
    assert {"products", "pulses"} <= set(check(respond, wear=True).passed)


def test_a_check_can_be_replayed(check, tmp_path):
    live = check(board("generic"), record=tmp_path / "check.trace")
    replayed = asim.check_board(f"replay:{tmp_path / 'check.trace'}")
    assert len(replayed.passed) == 11
    assert set(replayed.results) < set(live.results)


@posix_only
def test_the_command_says_what_failed_and_why():
    with wires.on_a_pty(board(pulse=lambda r, patch: None)) as port:
        done = attempt("board", "check", port, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, "pulses" in report["failed"]) == (1, True)
    assert "products" in report["passed"]
    assert any("should be" in check["detail"] for check in report["checks"])
    assert "9 passed, 0 failed" in attempt("board", "check", "fixed8").stdout
