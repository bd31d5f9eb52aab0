"""What the modules of the design share: its sizes, and the signals between them."""

from amaranth import signed
from amaranth.lib import data, enum, stream, wiring
from amaranth.lib.wiring import In, Out

from firmware_bridge import layout

MAX_PAYLOAD_BYTES = 1024
BUFFER_BYTES = 2048
WATCHDOG_MS = 1000

TILE_SIDE = 16

# There is room to point past the payload's end, which is how a short request is noticed.
POSITION = range(2 * MAX_PAYLOAD_BYTES)


def fields_of(record: layout.Record) -> data.Layout:
    """The record as it lies in a register, with its first byte lowest."""
    fields = {
        name: data.Field(8 * width, 8 * record.offsets[name])
        for name, width in record.widths.items()
    }
    return data.FlexibleLayout(8 * record.size, fields)


HEADER = fields_of(layout.HEADER)

# A whole, checked frame. It stays until `dealt_with`. `byte` follows `position` by one cycle.
REQUEST = wiring.Signature(
    {
        "valid": Out(1),
        "header": Out(HEADER),
        "position": In(POSITION),
        "byte": Out(8),
        "dealt_with": In(1),
    }
)

# Hold `send` and `header` until `sent`. `abandon` cuts the payload short, so that the host drops
# the frame.
REPLY = wiring.Signature(
    {
        "send": Out(1),
        "header": Out(HEADER),
        "payload": Out(stream.Signature(8)),
        "abandon": Out(1),
        "sent": In(1),
    }
)


class Action(enum.Enum):
    WRITE = 0
    """Set a cell to the weight code `value`."""
    PULSE = 1
    """Give a cell `value` pulses: upward if positive."""
    READ = 2
    """`result` is a cell's reading code."""
    DRIVE = 3
    """Put the input code `value` on a row. Rows come in order, and row 0 turns the others off."""
    SENSE = 4
    """`result` is a column's output code, in the tile that has just been driven."""


# A command is held until the cycle in which `done` is high, which may be its first. `result` and
# `failed` count in that cycle only. Places and codes are always in range.
ARRAY = wiring.Signature(
    {
        "outputs_on": Out(1),
        "valid": Out(1),
        "action": Out(Action),
        "tile": Out(16),
        "row": Out(range(TILE_SIDE)),
        "column": Out(range(TILE_SIDE)),
        "value": Out(signed(16)),
        "done": In(1),
        "result": In(signed(24)),
        "failed": In(1),
    }
)
