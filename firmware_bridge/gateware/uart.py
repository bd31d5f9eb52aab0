"""8 data bits, no parity, one stop bit."""

from amaranth import Cat, Module, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.cdc import FFSynchronizer
from amaranth.lib.wiring import In, Out

BIT_CYCLES = range(2**16)

_BITS_PER_BYTE = 10


class Receiver(wiring.Component):
    """It samples each bit once, in the middle, and drops a byte that has no stop bit."""

    line: In(1, init=1)
    bit_cycles: In(BIT_CYCLES)
    received: Out(stream.Signature(8, always_ready=True))
    busy: Out(1)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        line, was_high = Signal(init=1), Signal()
        wait_cycles, bits_left = Signal(BIT_CYCLES), Signal(range(_BITS_PER_BYTE + 1))
        byte = self.received.payload
        m.submodules.synchronizer = FFSynchronizer(self.line, line, init=1)
        m.d.sync += was_high.eq(line)
        m.d.comb += self.busy.eq(bits_left != 0)

        with m.If(~self.busy):
            # Only an edge starts a byte, so a line that is held low gives none.
            with m.If(was_high & ~line):
                m.d.sync += bits_left.eq(_BITS_PER_BYTE), wait_cycles.eq(self.bit_cycles >> 1)
        with m.Elif(wait_cycles != 1):
            m.d.sync += wait_cycles.eq(wait_cycles - 1)
        with m.Else():
            m.d.sync += bits_left.eq(bits_left - 1), wait_cycles.eq(self.bit_cycles)
            with m.If((bits_left == _BITS_PER_BYTE) & line):  # a glitch, not a start bit
                m.d.sync += bits_left.eq(0)
            with m.Elif(bits_left == 1):
                m.d.comb += self.received.valid.eq(line)
            with m.Else():
                m.d.sync += byte.eq(Cat(byte[1:], line))
        return m


class Transmitter(wiring.Component):
    """It leaves no gap between bytes that are waiting."""

    line: Out(1, init=1)
    bit_cycles: In(BIT_CYCLES)
    to_send: In(stream.Signature(8))
    busy: Out(1)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        wait_cycles = Signal(BIT_CYCLES, init=1)
        bits_left = Signal(range(_BITS_PER_BYTE))
        byte = Signal(8)
        m.d.comb += self.busy.eq((bits_left != 0) | (wait_cycles != 1))

        with m.If(wait_cycles != 1):
            m.d.sync += wait_cycles.eq(wait_cycles - 1)
        with m.Elif(bits_left != 0):
            m.d.sync += Cat(self.line, byte).eq(Cat(byte, 1))
            m.d.sync += bits_left.eq(bits_left - 1), wait_cycles.eq(self.bit_cycles)
        with m.Else():
            m.d.comb += self.to_send.ready.eq(1)
            with m.If(self.to_send.valid):
                m.d.sync += self.line.eq(0), byte.eq(self.to_send.payload)
                m.d.sync += bits_left.eq(_BITS_PER_BYTE - 1), wait_cycles.eq(self.bit_cycles)
        return m
