"""The `fixed8` array. Your own array, or your chip's driver, goes in its place."""

from amaranth import Cat, Module, Mux, Signal, signed
from amaranth.lib import wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In

from firmware_bridge import device
from firmware_bridge.gateware.ports import ARRAY, TILE_SIDE, Action

_MULTIPLY_ADD_CYCLES = 3  # fetch, multiply, add


class Fixed8Array(wiring.Component):
    """Weights in block RAM, and one multiplier that does a row in each cycle."""

    port: In(ARRAY)

    def __init__(self, tiles: int, *, emulated: bool) -> None:
        super().__init__()
        self.description = device.fixed8(tiles, emulated=emulated)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        port, codes = self.port, self.description.weights
        code = signed(codes.bits)
        cells = self.description.tiles * TILE_SIDE**2
        m.submodules.weights = weights = Memory(shape=code, depth=cells, init=[])
        m.submodules.inputs = inputs = Memory(shape=code, depth=TILE_SIDE, init=[])
        weight, new_weight = weights.read_port(), weights.write_port()
        driven, new_driven = inputs.read_port(), inputs.write_port()

        cycle = Signal(range(TILE_SIDE + _MULTIPLY_ADD_CYCLES))
        last_driven_row, row = Signal.like(port.row), Signal.like(port.row)
        product, total = Signal(signed(2 * codes.bits)), Signal.like(port.result)
        m.d.sync += [
            cycle.eq(Mux(port.valid & ~port.done, cycle + 1, 0)),
            product.eq(weight.data * driven.data),
            total.eq(Mux(cycle < _MULTIPLY_ADD_CYCLES - 1, 0, total + product)),
        ]
        m.d.comb += [
            row.eq(Mux(port.action == Action.SENSE, cycle, port.row)),
            weight.addr.eq(Cat(port.column, row, port.tile)),
            new_weight.addr.eq(weight.addr),
            driven.addr.eq(row),
            new_driven.addr.eq(row),
            new_driven.data.eq(port.value),
            # A memory that is never read while it is written needs no logic around it.
            weight.en.eq(~new_weight.en),
            driven.en.eq(~new_driven.en),
        ]

        with m.If(port.valid), m.Switch(port.action):
            with m.Case(Action.WRITE):
                m.d.comb += port.done.eq(1), new_weight.en.eq(1), new_weight.data.eq(port.value)
            with m.Case(Action.PULSE):
                moved = Signal(signed(len(port.value) + 1))
                stopped = Mux(moved > codes.high, codes.high, moved)
                m.d.sync += moved.eq(weight.data + port.value)
                m.d.comb += port.done.eq(cycle == 2), new_weight.en.eq(port.done)
                m.d.comb += new_weight.data.eq(Mux(moved < codes.low, codes.low, stopped))
            with m.Case(Action.READ):
                m.d.comb += port.done.eq(cycle == 1), port.result.eq(weight.data)
            with m.Case(Action.DRIVE):
                m.d.comb += port.done.eq(1), new_driven.en.eq(1)
                m.d.sync += last_driven_row.eq(port.row)
            with m.Case(Action.SENSE):
                m.d.comb += port.done.eq(cycle == last_driven_row + _MULTIPLY_ADD_CYCLES)
                m.d.comb += port.result.eq(total)
        return m
