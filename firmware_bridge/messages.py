"""What the payloads of frames mean."""

import math
import struct
from itertools import batched
from typing import NamedTuple

import numpy as np

from firmware_bridge.device import (
    CodeFormat,
    Codes,
    Coding,
    Description,
    Feature,
    Neuron,
    Patch,
    Rounding,
)
from firmware_bridge.errors import BridgeError, OutOfRangeError
from firmware_bridge.layout import (
    CHAIN,
    CLIP_COUNT,
    GREETING,
    LAYER,
    MAX_PAYLOAD_BYTES,
    MULTIPLY,
    PATCH,
    PULSE_COUNT,
    VERSION,
    WRITE,
    Operation,
    Status,
)

PULSE_COUNTS = CodeFormat(8 * PULSE_COUNT.size)
CLIP_COUNTS = CodeFormat(8 * CLIP_COUNT.size, Coding.UNSIGNED)
LEAST_WATCHDOG_MS, MOST_WATCHDOG_MS = 100, 2000

_MAX_OPERAND_BITS, _MAX_RESULT_BITS = 24, 48
_LEAST_LAYERS = 8
_NATIVE_WIDTHS = 1, 2, 4, 8

_NEEDED_FEATURES = {
    Operation.READ: Feature.READ,
    Operation.PULSE: Feature.PULSE,
    Operation.TRANSPOSED: Feature.TRANSPOSE,
    Operation.WAIT: Feature.AGES,
    Operation.CHAIN: Feature.CHAINED,
}


class Limits(NamedTuple):
    """What a greeting says of the board's end of the link."""

    max_payload_bytes: int = MAX_PAYLOAD_BYTES
    buffer_bytes: int = 16384
    watchdog_ms: int = 1000
    work_s: int = 0
    """How long one request may take, on top of the host's own timeout."""


def offers(board: Description, operation: Operation) -> bool:
    if operation == Operation.MULTIPLY:
        return Feature.CHAINED not in board.features
    return _NEEDED_FEATURES.get(operation, Feature(0)) in board.features


def code_bytes(form: CodeFormat) -> int:
    return (form.bits + 7) // 8


def clip_count_bytes(board: Description) -> int:
    """What follows each vector's sums."""
    return CLIP_COUNT.size if board.output_limit or board.neuron else 0


def mask_bytes(cells: int) -> int:
    return (cells + 7) // 8


def least_payload_bytes(board: Description) -> int:
    """The smallest payload limit that carries a whole row of a tile, or a whole vector."""
    columns, features = board.tile_outputs, board.features
    patch = PATCH.size + mask_bytes(columns)
    driven, converted, head = board.tile_inputs, columns, MULTIPLY.size
    if Feature.TRANSPOSE in features:
        driven = converted = max(driven, converted)
    if Feature.CHAINED in features:
        head = CHAIN.size + min(board.tiles, _LEAST_LAYERS) * LAYER.size
    return max(
        GREETING.size,
        WRITE.size + patch + columns * code_bytes(board.weights),
        patch + columns * PULSE_COUNT.size if Feature.PULSE in features else 0,
        columns * code_bytes(board.readings) if Feature.READ in features else 0,
        head + driven * code_bytes(board.inputs),
        converted * code_bytes(board.outputs) + clip_count_bytes(board),
    )


def low_bytes(values: Codes, width: int) -> np.ndarray:
    """For each row of values, a row of their lowest `width` bytes."""
    if width in _NATIVE_WIDTHS:
        return values.astype(f"<u{width}", order="C").view(np.uint8).reshape(len(values), -1)
    octets = np.ascontiguousarray(values, "<i8").view(np.uint8).reshape(-1, 8)
    return octets[:, :width].reshape(len(values), -1)


def pack_codes(codes: Codes, form: CodeFormat) -> bytes:
    check_range(codes, form)
    return low_bytes(codes, code_bytes(form)).tobytes() if codes.size else b""


def unpack_codes(data: bytes, form: CodeFormat, rows: int, columns: int) -> Codes:
    width = code_bytes(form)
    if len(data) != rows * columns * width:
        raise OutOfRangeError(
            f"{len(data)} bytes came for {rows} x {columns} codes of {width} bytes"
        )
    codes = from_bytes(data, width, signed=form.coding is not Coding.UNSIGNED)
    check_range(codes, form)
    return codes.reshape(rows, columns)


def from_bytes(data: bytes, width: int, *, signed: bool) -> Codes:
    kind = "<i" if signed else "<u"
    if width in _NATIVE_WIDTHS:
        return np.frombuffer(data, f"{kind}{width}").astype(np.int64)
    # Overlapping words have each value at their top, and shifting down extends its sign.
    padded = bytes(8 - width) + data
    words: Codes = np.ndarray(len(data) // width, f"{kind}8", padded, strides=(width,))
    return (words >> 64 - 8 * width).astype(np.int64, copy=False)


def is_within(codes: Codes, low: int, high: int) -> bool:
    """On a few codes, `argmin` takes a fraction of the time of `min`."""
    return not codes.size or low <= codes.item(codes.argmin()) <= codes.item(codes.argmax()) <= high


def check_range(codes: Codes, form: CodeFormat) -> None:
    if not is_within(codes, form.low, form.high):
        raise OutOfRangeError(
            f"codes run from {codes.min()} to {codes.max()}, "
            f"outside the declared {form.low} to {form.high}"
        )
    if form.is_sign_only and not codes.all():
        raise OutOfRangeError("one-bit codes are -1 and 1, never 0")


def pack_patch(patch: Patch, form: CodeFormat) -> bytes:
    masked = not patch.is_whole
    head = PATCH.pack(patch.tile, patch.first_row, *patch.values.shape, masked)
    if not masked:
        return head + pack_codes(patch.values, form)
    mask = np.packbits(patch.chosen, axis=None, bitorder="little").tobytes()
    return head + mask + pack_codes(patch.values[patch.chosen], form)


def unpack_patches(data: bytes, form: CodeFormat) -> list[Patch]:
    patches, at = [], 0
    while at < len(data):
        tile, first_row, rows, columns, masked = PATCH.unpack_from(data, at)
        at, cells = at + PATCH.size, rows * columns
        if masked > 1 or mask_bytes(cells) > len(data) - at:
            raise OutOfRangeError(f"a patch of {rows} x {columns} cells is malformed")
        if masked:
            mask = np.frombuffer(data, np.uint8, mask_bytes(cells), at)
            chosen = np.unpackbits(mask, count=cells, bitorder="little").view(np.bool_)
            at += mask.size
        else:
            chosen = np.ones(cells, np.bool_)
        count = int(np.count_nonzero(chosen))
        start, at = at, at + count * code_bytes(form)
        values = unpack_codes(data[start:at], form, 1, count)[0]
        if masked:
            values, sent = np.zeros(cells, np.int64), values
            values[chosen] = sent
        shape = rows, columns
        patches.append(Patch(tile, first_row, values.reshape(shape), chosen.reshape(shape)))
    return patches


def pack_greeting(board: Description, limits: Limits) -> bytes:
    forms = board.weights, board.inputs, board.outputs, board.readings
    fixed = GREETING.pack(
        VERSION,
        *limits,
        board.features,
        board.tiles,
        board.tile_inputs,
        board.tile_outputs,
        *(field for form in forms for field in (form.bits, form.coding, form.rounding)),
        board.output_step,
        board.output_limit or 0.0,
        board.reading_step,
        board.pulse_step or 0.0,
        board.neuron_gain,
        board.neuron,
        board.slices,
    )
    return fixed + board.name.encode()


def unpack_greeting(payload: bytes) -> tuple[Description, Limits]:
    version = int.from_bytes(payload[: GREETING.widths["version"]], "little")
    if version != VERSION:
        raise BridgeError(
            f"the board speaks protocol version {version} and this release speaks {VERSION}; "
            "update the older one"
        )
    try:
        _, most, buffer, watchdog_ms, work_s, features, *rest = GREETING.unpack_from(payload)
        tiles, inputs, outputs, *fields, step, limit, reading, pulse, gain, neuron, slices = rest
        neuron = Neuron(neuron)
        forms = [
            CodeFormat(bits, Coding(coding), Rounding(rounding))
            for bits, coding, rounding in batched(fields, 3)
        ]
    except (struct.error, ValueError) as error:
        raise BridgeError(f"the board's greeting is malformed: {error}") from None
    board = Description(
        name=printable(payload[GREETING.size :]),
        tiles=tiles,
        tile_inputs=inputs,
        tile_outputs=outputs,
        weights=forms[0],
        inputs=forms[1],
        outputs=forms[2],
        output_step=step,
        output_limit=limit or None,
        readings=forms[3],
        reading_step=reading,
        features=Feature(features),
        pulse_step=pulse or None,
        neuron=neuron,
        neuron_gain=gain,
        slices=slices,
    )
    limits = Limits(most, buffer, watchdog_ms, work_s)
    _check_greeting(board, limits)
    return board, limits


def _check_greeting(board: Description, limits: Limits) -> None:
    scales = board.output_step, board.output_limit or 1, board.reading_step, board.pulse_step or 1
    features, sums = board.features, Feature.EXACT | Feature.TRANSPOSE
    rules = {
        "tile count and shape, and slices, must be at least 1": (
            min(board.tiles, board.tile_inputs, board.tile_outputs, board.slices) >= 1
        ),
        f"weights and inputs must have 1 to {_MAX_OPERAND_BITS} bits": all(
            1 <= form.bits <= _MAX_OPERAND_BITS for form in (board.weights, board.inputs)
        ),
        f"outputs and readings must have 1 to {_MAX_RESULT_BITS} bits": all(
            1 <= form.bits <= _MAX_RESULT_BITS for form in (board.outputs, board.readings)
        ),
        "steps and limits must be positive": all(0 < scale < math.inf for scale in scales),
        "a neuron's gain must be positive, and 1 if there is no neuron": (
            0 < board.neuron_gain < math.inf if board.neuron else board.neuron_gain == 1
        ),
        "a board with neurons cannot be exact, or transpose": not (
            board.neuron and features & sums
        ),
        "a chained board needs neurons, and has no READ": (
            Feature.CHAINED not in features or (board.neuron and Feature.READ not in features)
        ),
        "only an emulated array can age when it is told to": (
            Feature.AGES not in features or Feature.EMULATED in features
        ),
        f"payloads of {least_payload_bytes(board)} bytes must fit, for one row or vector": (
            least_payload_bytes(board) <= limits.max_payload_bytes
        ),
        f"the watchdog must wait {LEAST_WATCHDOG_MS} to {MOST_WATCHDOG_MS} ms": (
            LEAST_WATCHDOG_MS <= limits.watchdog_ms <= MOST_WATCHDOG_MS
        ),
    }
    for rule, holds in rules.items():
        if not holds:
            raise BridgeError(f"the board's greeting is wrong: {rule}")


def status_name(status: int) -> str:
    return {each.value: each.name for each in Status}.get(status, f"status {status}")


def printable(text: bytes) -> str:
    """A board's words, cut short and made safe to show in a terminal."""
    return "".join(filter(str.isprintable, text[:500].decode(errors="replace")))
