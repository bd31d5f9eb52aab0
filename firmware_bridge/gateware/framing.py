"""Between bytes on the wire and frames: COBS, the length and the check."""

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.crc.catalog import CRC32_ISO_HDLC
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out

from firmware_bridge import layout
from firmware_bridge.gateware.ports import MAX_PAYLOAD_BYTES, POSITION, REPLY, REQUEST

_FULL_BLOCK = 255
_RING_BYTES = 512  # one block on the wire while the next is made


class Decoder(wiring.Component):
    """It holds one request, and takes no more bytes until that has been dealt with."""

    wire: In(stream.Signature(8))
    request: Out(REQUEST)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        request, header, byte = self.request, self.request.header, self.wire.payload
        m.submodules.crc = crc = CRC32_ISO_HDLC(data_width=8).create()
        m.submodules.payload = payload = Memory(shape=8, depth=MAX_PAYLOAD_BYTES, init=[])
        fetch, store = payload.read_port(), payload.write_port()

        block_left, zero_is_due = Signal(8), Signal()
        decoded, is_decoded = crc.data, crc.valid
        # Counted from the payload's start. It sticks at a value that no allowed frame reaches.
        too_far = MAX_PAYLOAD_BYTES + layout.CHECK.size + 1
        position = Signal(range(-layout.HEADER.size, too_far + 1), init=-layout.HEADER.size)
        is_good = (
            (block_left == 0)
            & (header.length <= MAX_PAYLOAD_BYTES)
            & (position == header.length + layout.CHECK.size)
            & crc.match_detected
            & ((header.operation & layout.REPLY) == 0)
        )

        m.d.comb += self.wire.ready.eq(~request.valid)
        with m.If(request.valid):
            m.d.sync += request.valid.eq(~request.dealt_with)
        with m.Elif(self.wire.valid):
            with m.If(byte == 0):
                m.d.comb += crc.start.eq(1)
                m.d.sync += request.valid.eq(is_good), position.eq(position.init)
                m.d.sync += block_left.eq(0), zero_is_due.eq(0)
            with m.Elif(block_left == 0):
                m.d.comb += is_decoded.eq(zero_is_due)
                m.d.sync += block_left.eq(byte - 1), zero_is_due.eq(byte != _FULL_BLOCK)
            with m.Else():
                m.d.comb += is_decoded.eq(1)
                m.d.sync += block_left.eq(block_left - 1)

        with m.If(is_decoded & (position != too_far)):
            m.d.sync += position.eq(position + 1)
            with m.If(position < 0):
                m.d.sync += header.eq(Cat(header.as_value()[8:], decoded))
            with m.Elif(position < MAX_PAYLOAD_BYTES):
                m.d.comb += store.en.eq(1)

        m.d.comb += [
            decoded.eq(Mux(block_left == 0, 0, byte)),
            store.addr.eq(position),
            store.data.eq(decoded),
            fetch.en.eq(request.valid),
            fetch.addr.eq(request.position),
            request.byte.eq(fetch.data),
        ]
        return m


class Stuffer(wiring.Component):
    """COBS, in a ring that is also the queue for sending.

    A block's first byte is its length, so its slot is left open until the block ends. Everything
    before that slot may be sent.
    """

    plain: In(stream.Signature(8))
    is_delimiter: In(1)
    """With a zero that comes between blocks: put it on the wire as it is."""
    wire: Out(stream.Signature(8))
    busy: Out(1)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.ring = ring = Memory(shape=8, depth=_RING_BYTES, init=[])
        fetch, store = ring.read_port(), ring.write_port()
        unsent, open_slot = Signal.like(fetch.addr), Signal.like(fetch.addr)
        free_slot, block_bytes = Signal.like(fetch.addr, init=1), Signal(8, init=1)
        is_full = block_bytes == _FULL_BLOCK

        with m.If(free_slot != unsent - 1 & _RING_BYTES - 1):
            m.d.comb += self.plain.ready.eq(~is_full), store.en.eq(is_full | self.plain.valid)
        with m.If(store.en):
            m.d.sync += free_slot.eq(free_slot + 1)
            with m.If(is_full | (self.plain.payload == 0)):
                m.d.comb += store.addr.eq(open_slot)
                m.d.comb += store.data.eq(Mux(self.is_delimiter, 0, block_bytes))
                m.d.sync += open_slot.eq(free_slot), block_bytes.eq(1)
            with m.Else():
                m.d.comb += store.addr.eq(free_slot), store.data.eq(self.plain.payload)
                m.d.sync += block_bytes.eq(block_bytes + 1)

        is_waiting = unsent != open_slot
        m.d.comb += [
            fetch.addr.eq(unsent),
            fetch.en.eq(is_waiting & ~self.wire.valid),
            self.wire.payload.eq(fetch.data),
            self.busy.eq(is_waiting | self.wire.valid),
        ]
        with m.If(fetch.en):
            m.d.sync += unsent.eq(unsent + 1), self.wire.valid.eq(1)
        with m.Elif(self.wire.ready):
            m.d.sync += self.wire.valid.eq(0)
        return m


class Encoder(wiring.Component):
    """A reply goes out while the rest of its payload is still being computed."""

    reply: In(REPLY)
    wire: Out(stream.Signature(8))
    busy: Out(1)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.crc = crc = CRC32_ISO_HDLC(data_width=8).create()
        m.submodules.stuffer = stuffer = Stuffer()
        wiring.connect(m, stuffer.wire, wiring.flipped(self.wire))
        reply, plain = self.reply, stuffer.plain
        index, is_taken = Signal(POSITION), plain.valid & plain.ready
        m.d.comb += self.busy.eq(stuffer.busy), crc.data.eq(plain.payload)

        def go_on_after(part_bytes: int | Signal, state: str) -> None:
            with m.If(index == part_bytes):
                m.d.comb += plain.valid.eq(0), reply.payload.ready.eq(0)
                m.d.sync += index.eq(0)
                m.next = state

        with m.If(is_taken):
            m.d.sync += index.eq(index + 1)

        with m.FSM():
            with m.State("opening zero"):
                m.d.comb += plain.valid.eq(reply.send), stuffer.is_delimiter.eq(1), crc.start.eq(1)
                go_on_after(1, "header")
            with m.State("header"):
                header_index = index[: layout.HEADER.size.bit_length()]
                m.d.comb += plain.payload.eq(reply.header.as_value().word_select(header_index, 8))
                m.d.comb += plain.valid.eq(1), crc.valid.eq(is_taken)
                go_on_after(layout.HEADER.size, "payload")
            with m.State("payload"):
                wiring.connect(m, wiring.flipped(reply.payload), plain)
                m.d.comb += crc.valid.eq(is_taken)
                go_on_after(reply.header.length, "check")
                with m.If(reply.abandon):
                    m.d.sync += index.eq(0)
                    m.next = "last block"
            with m.State("check"):
                m.d.comb += plain.valid.eq(1), plain.payload.eq(crc.crc.word_select(index[:2], 8))
                go_on_after(layout.CHECK.size, "last block")
            with m.State("last block"):  # a zero ends it, and the host does not count that one
                m.d.comb += plain.valid.eq(1)
                go_on_after(1, "closing zero")
            with m.State("closing zero"):
                m.d.comb += plain.valid.eq(1), stuffer.is_delimiter.eq(1)
                go_on_after(1, "sent")
            with m.State("sent"):
                m.d.comb += reply.sent.eq(1)
                with m.If(~reply.send):
                    m.next = "opening zero"
        return m
