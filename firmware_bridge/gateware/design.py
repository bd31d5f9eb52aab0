"""The whole design: a core that knows no board, and a top level that ties it to one."""

from dataclasses import replace
from math import ceil, log2

from amaranth import (
    ClockDomain,
    ClockSignal,
    DomainRenamer,
    Elaboratable,
    Module,
    Mux,
    ResetSignal,
    Signal,
)
from amaranth.build import Platform
from amaranth.lib import io, wiring
from amaranth.lib.cdc import ResetSynchronizer
from amaranth.lib.fifo import SyncFIFOBuffered
from amaranth.lib.wiring import In, Out

from firmware_bridge import device
from firmware_bridge.errors import BridgeError
from firmware_bridge.gateware import framing, uart
from firmware_bridge.gateware.ports import BUFFER_BYTES
from firmware_bridge.gateware.rules import Rules

_FASTEST_HZ = 25e6
_FEWEST_BIT_CYCLES = 6  # with fewer, a sample can fall too far from the middle of its bit
_BAUD_TOLERANCE = 0.02
_FREE_TO_DIFFER = "name", "features", "output_step", "reading_step"


class Core(wiring.Component):
    """`array` has a `port` of the signature `In(ARRAY)`, and a `description` for the greeting."""

    rx: In(1, init=1)
    tx: Out(1, init=1)
    bit_cycles: In(uart.BIT_CYCLES)
    millisecond: In(1)
    outputs_on: Out(1)
    busy: Out(1)
    """While it is low, only `rx` or `millisecond` can make anything happen."""

    def __init__(self, array: wiring.Component) -> None:
        super().__init__()
        own = array.description
        free = {name: getattr(own, name) for name in _FREE_TO_DIFFER}
        if own != replace(device.fixed8(own.tiles, emulated=False), **free):
            raise BridgeError(
                f"the array {own.name} must have the tile shape, formats and output limit of "
                f"fixed8; it may differ in tiles, {', '.join(free)}"
            )
        self._array = array

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.receiver = receiver = uart.Receiver()
        # One more than its memory holds, for the byte that waits at its output.
        m.submodules.buffer = buffer = SyncFIFOBuffered(width=8, depth=BUFFER_BYTES + 1)
        m.submodules.decoder = decoder = framing.Decoder()
        m.submodules.rules = rules = Rules(self._array.description)
        m.submodules.array = self._array
        m.submodules.encoder = encoder = framing.Encoder()
        m.submodules.transmitter = transmitter = uart.Transmitter()

        wiring.connect(m, buffer.r_stream, decoder.wire)
        wiring.connect(m, decoder.request, rules.request)
        wiring.connect(m, rules.array, self._array.port)
        wiring.connect(m, rules.reply, encoder.reply)
        wiring.connect(m, encoder.wire, transmitter.to_send)
        holds_bytes = (buffer.level != 0) | decoder.request.valid
        m.d.comb += [
            receiver.line.eq(self.rx),
            receiver.bit_cycles.eq(self.bit_cycles),
            # A byte that finds the buffer full is lost, and its frame then fails the check.
            buffer.w_en.eq(receiver.received.valid),
            buffer.w_data.eq(receiver.received.payload),
            rules.millisecond.eq(self.millisecond),
            transmitter.bit_cycles.eq(self.bit_cycles),
            self.tx.eq(transmitter.line),
            self.outputs_on.eq(rules.array.outputs_on),
            self.busy.eq(receiver.busy | holds_bytes | encoder.busy | transmitter.busy),
        ]
        return m


class Metronome(wiring.Component):
    millisecond: Out(1)

    def __init__(self, clock_hz: float) -> None:
        super().__init__()
        self._period_cycles = round(clock_hz / 1000)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        cycle = Signal(range(self._period_cycles))
        m.d.comb += self.millisecond.eq(cycle == self._period_cycles - 1)
        m.d.sync += cycle.eq(Mux(self.millisecond, 0, cycle + 1))
        return m


def _halvings(platform: Platform) -> int:
    """How often the platform's clock is halved to make the core's."""
    return max(0, ceil(log2(platform.default_clk_frequency / _FASTEST_HZ)))


def _clock_hz(platform: Platform) -> float:
    return float(platform.default_clk_frequency / 2 ** _halvings(platform))


def bit_cycles(platform: Platform, baud: int) -> int:
    """How many cycles a bit lasts. A rate that the clock cannot make is refused."""
    clock_hz = _clock_hz(platform)
    cycles = round(clock_hz / max(baud, 1))
    cycles = min(max(cycles, _FEWEST_BIT_CYCLES), uart.BIT_CYCLES[-1])
    if abs(clock_hz / cycles - baud) > _BAUD_TOLERANCE * baud:
        raise BridgeError(
            f"a clock of {clock_hz / 1e6:g} MHz cannot make {baud} baud within "
            f"{_BAUD_TOLERANCE:.0%}; the nearest rate is {round(clock_hz / cycles)}"
        )
    return cycles


class Top(Elaboratable):
    """The core on a platform's default clock, first UART and first LED."""

    def __init__(self, array: wiring.Component, bit_cycles: int) -> None:
        self._core, self._bit_cycles = Core(array), bit_cycles

    def elaborate(self, platform: Platform) -> Module:
        m = Module()
        clock_hz, halvings = _clock_hz(platform), _halvings(platform)
        if halvings:
            m.domains.slow = ClockDomain()
            divider = Signal(halvings, reset_less=True)
            clock = Signal()
            m.d.sync += divider.eq(divider + 1), clock.eq(divider[-1])
            m.d.comb += ClockSignal("slow").eq(clock)
            m.submodules.reset = ResetSynchronizer(ResetSignal(), domain="slow")
            platform.add_clock_constraint(clock, clock_hz)

        in_domain = DomainRenamer("slow" if halvings else "sync")
        m.submodules.core = core = in_domain(self._core)
        m.submodules.metronome = metronome = in_domain(Metronome(clock_hz))
        pins = platform.request("uart", 0, dir="-")
        m.submodules.rx = rx = io.Buffer("i", pins.rx)
        m.submodules.tx = tx = io.Buffer("o", pins.tx)
        m.d.comb += [
            core.rx.eq(rx.i),
            tx.o.eq(core.tx),
            core.bit_cycles.eq(self._bit_cycles),
            core.millisecond.eq(metronome.millisecond),
        ]
        if ("led", 0) in platform.resources:
            m.submodules.led = led = io.Buffer("o", platform.request("led", 0, dir="-"))
            m.d.comb += led.o.eq(core.outputs_on)
        return m
