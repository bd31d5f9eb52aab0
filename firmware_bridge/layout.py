"""The protocol's numbers and byte layouts, from which the host, the C header and the gateware are
all made. docs/protocol.md says what they mean."""

import struct
from enum import IntEnum

VERSION = 1

REPLY = 0x80
"""Set in a reply's operation, so that a port that echoes cannot pass for a board."""

MAX_PAYLOAD_BYTES = 65535
MAX_SUM_BYTES = 8


class Operation(IntEnum):
    HELLO = 1
    WRITE = 2
    MULTIPLY = 3
    READ = 4
    PULSE = 5
    OUTPUTS_OFF = 6
    PING = 7
    TRANSPOSED = 8
    WAIT = 9
    CHAIN = 10


CHANGES = Operation.WRITE, Operation.PULSE, Operation.WAIT
"""The operations that must happen exactly once, in order."""


class Status(IntEnum):
    OK = 0
    UNKNOWN_OPERATION = 1
    BAD_REQUEST = 2
    NO_SESSION = 3
    DEVICE_FAULT = 4
    OUT_OF_ORDER = 5
    BUSY = 6
    DECLINED = 7


class Record:
    """Little-endian fields with no padding, each given by name and `struct` code."""

    def __init__(self, **codes: str) -> None:
        whole = struct.Struct("<" + "".join(codes.values()))
        self.size, self.pack, self.unpack = whole.size, whole.pack, whole.unpack
        self.unpack_from, self.iter_unpack = whole.unpack_from, whole.iter_unpack
        self.widths = {name: struct.calcsize("<" + code) for name, code in codes.items()}
        widths = list(self.widths.values())
        self.offsets = {name: sum(widths[:index]) for index, name in enumerate(codes)}


HEADER = Record(session="I", sequence="H", last_change="H", operation="B", status="B", length="H")
CHECK = Record(crc="I")

REGION = Record(tile="H", first_row="H", rows="H", columns="H")
PATCH = Record(tile="H", first_row="H", rows="H", columns="H", masked="B")
WRITE = Record(write_index="q")
MULTIPLY = Record(
    tile="H", stride="H", vectors="H", inputs="H", outputs="H", sum_bytes="B", first_sample="q"
)
WAIT = Record(seconds="d", write_index="q")
CHAIN = Record(layers="H", vectors="H", inputs="H", first_sample="q")
LAYER = Record(tile="H", outputs="H")
PULSE_COUNT = Record(count="h")
CLIP_COUNT = Record(count="H")
STATE = Record(outputs_were_on="B")
GREETING = Record(
    version="H",
    max_payload_bytes="H",
    buffer_bytes="H",
    watchdog_ms="H",
    work_s="H",
    features="H",
    tiles="H",
    tile_inputs="H",
    tile_outputs="H",
    **{
        f"{part}_{field}": "B"
        for part in ("weight", "input", "output", "reading")
        for field in ("bits", "coding", "rounding")
    },
    output_step="d",
    output_limit="d",
    reading_step="d",
    pulse_step="d",
    neuron_gain="d",
    neuron="B",
    slices="B",
)

RECORDS = {name: value for name, value in globals().items() if isinstance(value, Record)}
