"""Turn the payload of a WRITE, PULSE, READ or MULTIPLY into commands for the array.

Each request is walked twice: a rehearsal with the array cut off, which finds anything out of range
and the reply's length, and then in earnest. A walk starts when the walker leaves reset.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from amaranth import Array, Cat, Module, Mux, Signal, Value, signed
from amaranth.lib import data, stream, wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out

from firmware_bridge import layout
from firmware_bridge.device import Description
from firmware_bridge.gateware.ports import ARRAY, HEADER, POSITION, TILE_SIDE, Action, fields_of
from firmware_bridge.layout import Operation

_SIDE_BITS = TILE_SIDE.bit_length() - 1
_TOTAL = signed(32)  # a payload's worth of inputs spans at most 64 tiles, of 24 bits each


class Walker(wiring.Component):
    header: In(HEADER)
    position: Out(POSITION)
    byte: In(8)
    array: Out(ARRAY)
    reply: Out(stream.Signature(8))
    refused: Out(1)
    finished: Out(1)

    def __init__(self, description: Description) -> None:
        super().__init__()
        self._description = description
        # Bytes, since one wide register is slow to simulate.
        self._fields = Array(Signal(8, name=f"field_{n}") for n in range(layout.MULTIPLY.size))
        self._cursor = Signal(POSITION, name="cursor")
        self._is_fetched = Signal(name="is_fetched")
        self._total = Signal(_TOTAL, name="total")
        self._count = Signal(range(layout.MULTIPLY.size), name="count")

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.d.comb += self.position.eq(self._cursor)
        m.d.sync += self._is_fetched.eq(0)
        with m.FSM():
            self._shared_states(m)
            self._region_states(m)
            self._product_states(m)
        return m

    def _is(self, *operations: Operation) -> Value:
        return self.header.operation.matches(*operations)

    def _fields_as(self, record: layout.Record) -> data.View:
        return fields_of(record)(Cat(self._fields[: record.size]))

    def _require(self, m: Module, *conditions: Value) -> None:
        with m.If(~Cat(conditions).all()):
            m.d.sync += self.refused.eq(1)

    @contextmanager
    def _fetched(self, m: Module) -> Iterator[None]:
        """Its body applies once `byte` is the one at `position`."""
        self._require(m, self.position < self.header.length)
        m.d.sync += self._is_fetched.eq(~self._is_fetched)
        with m.If(self._is_fetched):
            yield

    @contextmanager
    def _done(self, m: Module, action: Action | Value) -> Iterator[None]:
        """Its body applies once the array has carried out the action."""
        m.d.comb += self.array.valid.eq(1), self.array.action.eq(action)
        with m.If(self.array.done):
            m.d.sync += self._total.eq(self.array.result)
            yield

    def _shared_states(self, m: Module) -> None:
        cursor, count, value = self._cursor, self._count, self.array.value

        with m.State("start"):
            with m.If(self._is(Operation.WRITE)):
                m.d.sync += cursor.eq(layout.WRITE.size)
            with m.If(self._is(*layout.CHANGES)):
                m.next = "end"
            with m.Else():
                m.next = "fields"

        with m.State("fields"), self._fetched(m):
            m.d.sync += self._fields[count].eq(self.byte)
            m.d.sync += cursor.eq(cursor + 1), count.eq(count + 1)
            for operations, record, state in [
                (layout.CHANGES, layout.PATCH, "region"),
                ([Operation.READ], layout.REGION, "region"),
                ([Operation.MULTIPLY], layout.MULTIPLY, "product"),
            ]:
                with m.If(self._is(*operations) & (count == record.size - 1)):
                    m.d.sync += count.eq(0)
                    m.next = state

        with m.State("value"), self._fetched(m):
            m.d.sync += value.eq(self.byte.as_signed()), cursor.eq(cursor + 1)
            with m.If(self._is(Operation.PULSE)):
                m.next = "high byte"
            with m.Else():
                self._require(m, self.byte.as_signed() != self._description.weights.low - 1)
                with m.If(self._is(Operation.WRITE)):
                    m.next = "change"
                with m.Else():
                    m.next = "drive"

        with m.State("send"):
            m.d.comb += self.reply.valid.eq(1), self.reply.payload.eq(self._total)
            with m.If(self.reply.ready & self._is(Operation.READ)):
                m.next = "next cell"
            with m.Elif(self.reply.ready):
                m.d.sync += self._total.eq(self._total >> 8), count.eq(count + 1)
                with m.If(count + 1 == self._fields_as(layout.MULTIPLY).sum_bytes):
                    m.d.sync += count.eq(0)
                    m.next = "next column"

        with m.State("end"):
            with m.If(cursor == self.header.length):
                m.d.comb += self.finished.eq(~self.refused)
            with m.Else():
                self._require(m, self._is(*layout.CHANGES))
                m.next = "fields"

    def _region_states(self, m: Module) -> None:
        # A region is the start of a patch, and its `masked` stays 0.
        array, cursor, patch = self.array, self._cursor, self._fields_as(layout.PATCH)
        # Once the region is known to fit a tile, these few bits hold its sizes.
        first_row, rows, columns = (
            size[: _SIDE_BITS + 1] for size in (patch.first_row, patch.rows, patch.columns)
        )
        mask_bit, mask_position = Signal(3), Signal(POSITION)

        with m.State("region"):
            self._require(
                m,
                patch.tile < self._description.tiles,
                (patch.first_row == first_row) & (patch.rows == rows) & (patch.columns == columns),
                (rows != 0) & (first_row + rows <= TILE_SIDE),
                (columns != 0) & (columns <= TILE_SIDE),
                patch.masked <= 1,
            )
            m.d.sync += array.tile.eq(patch.tile), array.row.eq(first_row), array.column.eq(0)
            m.d.sync += mask_position.eq(cursor), mask_bit.eq(0)
            with m.If(patch.masked[0]):
                m.d.sync += cursor.eq(cursor + (rows * columns + 7 >> 3))
            m.next = "cell"

        with m.State("cell"):
            with m.If(self._is(Operation.READ)):
                with self._done(m, Action.READ):
                    m.next = "send"
            with m.Elif(patch.masked[0]):
                m.d.comb += self.position.eq(mask_position)
                with self._fetched(m):
                    m.d.sync += Cat(mask_bit, mask_position).eq(Cat(mask_bit, mask_position) + 1)
                    with m.If(self.byte.bit_select(mask_bit, 1)):
                        m.next = "value"
                    with m.Else():
                        m.next = "next cell"
            with m.Else():
                m.next = "value"

        with m.State("high byte"), self._fetched(m):
            m.d.sync += array.value[8:].eq(self.byte), cursor.eq(cursor + 1)
            m.next = "change"

        with m.State("change"):
            self._require(m, array.value != -(2**15))
            with self._done(m, Mux(self._is(Operation.PULSE), Action.PULSE, Action.WRITE)):
                m.next = "next cell"

        with m.State("next cell"):
            m.d.sync += array.column.eq(array.column + 1)
            m.next = "cell"
            with m.If(array.column + 1 == columns):
                m.d.sync += array.column.eq(0), array.row.eq(array.row + 1)
                with m.If(array.row + 1 == first_row + rows):
                    m.next = "end"

    def _product_states(self, m: Module) -> None:
        """For each vector and each column of tiles, go down the tiles and add up their outputs."""
        array, cursor, product = self.array, self._cursor, self._fields_as(layout.MULTIPLY)
        m.submodules.totals = totals = Memory(shape=_TOTAL, depth=TILE_SIDE, init=[])
        earlier, store = totals.read_port(), totals.write_port()
        m.d.comb += earlier.addr.eq(array.column), earlier.en.eq(~store.en)
        m.d.comb += store.addr.eq(array.column), store.data.eq(self._total)

        # The payload's end and the largest reply stop these long before they can overflow.
        vectors_done, inputs_done = Signal(POSITION), Signal(POSITION)
        tile_column = Signal(len(inputs_done) - _SIDE_BITS)
        vector_start, is_top_tile = Signal(POSITION), Signal()
        tile_carry = Signal()
        is_bottom_tile = inputs_done == product.inputs
        is_last_output = Cat(array.column, tile_column) + 1 == product.outputs

        with m.State("product"):
            self._require(
                m,
                (product.vectors != 0) & (product.inputs != 0) & (product.outputs != 0),
                (product.sum_bytes != 0) & (product.sum_bytes <= layout.MAX_SUM_BYTES),
            )
            m.next = "vector"

        with m.State("vector"):
            m.d.sync += vector_start.eq(cursor), tile_column.eq(0)
            m.d.sync += vectors_done.eq(vectors_done + 1)
            with m.If(vectors_done == product.vectors):
                m.next = "end"
            with m.Else():
                m.next = "top tile"

        with m.State("top tile"):
            m.d.sync += Cat(array.tile, tile_carry).eq(product.tile + tile_column)
            m.d.sync += cursor.eq(vector_start), inputs_done.eq(0), is_top_tile.eq(1)
            m.next = "tile"

        with m.State("tile"):
            self._require(m, Cat(array.tile, tile_carry) < self._description.tiles)
            m.d.sync += array.row.eq(0), array.column.eq(0)
            m.next = "value"

        with m.State("drive"), self._done(m, Action.DRIVE):
            m.d.sync += array.row.eq(array.row + 1), inputs_done.eq(inputs_done + 1)
            with m.If((array.row == TILE_SIDE - 1) | (inputs_done + 1 == product.inputs)):
                m.next = "sense"
            with m.Else():
                m.next = "value"

        with m.State("sense"), self._done(m, Action.SENSE):
            m.next = "add"

        with m.State("add"):
            with m.If(~is_top_tile):
                m.d.sync += self._total.eq(self._total + earlier.data)
            with m.If(is_bottom_tile):
                m.next = "send"
            with m.Else():
                m.next = "next column"

        with m.State("next column"):
            m.d.comb += store.en.eq(1)
            m.d.sync += array.column.eq(array.column + 1)
            with m.If((array.column != TILE_SIDE - 1) & ~is_last_output):
                m.next = "sense"
            with m.Elif(~is_bottom_tile):
                m.d.sync += Cat(array.tile, tile_carry).eq(array.tile + product.stride)
                m.d.sync += is_top_tile.eq(0)
                m.next = "tile"
            with m.Elif(~is_last_output):
                m.d.sync += tile_column.eq(tile_column + 1)
                m.next = "top tile"
            with m.Else():
                m.next = "vector"
