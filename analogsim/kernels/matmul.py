"""A float32 matrix product in which every output is summed in input order.

BLAS picks its order of summation from the batch size, a row's place in the batch and the thread
count. One changed bit can flip an ADC code, after which two training runs part ways. Here a row's
result depends on that row alone, so a board that gets its batches cut into frames agrees with the
simulator to the bit. The right-hand matrix is kept in panels of a few columns, which a chip does
once for each write where BLAS repacks at each product.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from analogsim.kernels.jit import Scalar, Values, kernel, lean_kernel, loop
from analogsim.kernels.lanes import WIDTH
from analogsim.kernels.rows import put, take
from analogsim.kernels.threads import share_rows
from analogsim.kernels.transpose import transpose

PANEL = WIDTH
"""Columns in a panel. It changes speed, never results."""
BATCH_ROWS = 66
"""Rows to multiply at a time, so that they and their sums stay in cache. It covers 64."""

_REGISTER_ROWS = 6  # 12 sums, 2 weights and an input fill AVX2's 16 registers
_LONE_ROW_PANELS = 4  # enough independent sums to hide the adder's latency


def _register_block(rows: int, panels: int) -> Any:
    """Make a function that multiplies `rows` rows by `panels` panels, summing in registers.

    numba's vectoriser will not keep a block of sums in registers, so this emits the loop itself.
    Arguments are addresses and strides, in bytes.
    """
    single = ir.FloatType()
    vector = ir.VectorType(single, PANEL)
    everywhere = ir.Constant(ir.VectorType(ir.IntType(32), PANEL), None)

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        (left, row_bytes, step_bytes), (right, panel_bytes), (out, out_bytes), depth = (
            *(cgutils.unpack_tuple(builder, group) for group in arguments[:3]),
            arguments[3],
        )
        number = depth.type
        fused = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{PANEL}f32"
        )

        def pointer(kind: Any, address: Any, *offsets: tuple[Any, Any]) -> Any:
            place = builder.inttoptr(address, cgutils.voidptr_t)
            for count, stride in offsets:
                place = builder.gep(place, [builder.mul(count, stride)])
            return builder.bitcast(place, kind.as_pointer())

        vector_bytes = number(4 * PANEL)
        sums = {
            (row, panel): cgutils.alloca_once_value(builder, vector(None))
            for row in range(rows)
            for panel in range(panels)
        }
        with cgutils.for_range(builder, depth) as step:
            for (row, panel), total in sums.items():
                x = pointer(single, left, (step.index, step_bytes), (number(row), row_bytes))
                w = pointer(vector, right, (step.index, vector_bytes), (number(panel), panel_bytes))
                first = builder.insert_element(vector(None), builder.load(x), number(0))
                factors = builder.shuffle_vector(first, first, everywhere), builder.load(w, align=4)
                builder.store(builder.call(fused, [*factors, builder.load(total)]), total)
        for (row, panel), total in sums.items():
            target = pointer(vector, out, (number(row), out_bytes), (number(panel), vector_bytes))
            builder.store(builder.load(total), target, align=4)

    def block(_typing: Any, left: Any, right: Any, out: Any, depth: Any) -> Any:
        return types.void(left, right, out, types.intp), emit

    return intrinsic(block)


def _copy_panel_row(_typing: Any, source: Any, target: Any) -> Any:
    """One vector move between two addresses, where numba would unroll into single floats."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        kind = ir.VectorType(ir.FloatType(), PANEL).as_pointer()
        source, target = (builder.inttoptr(address, kind) for address in arguments)
        builder.store(builder.load(source, align=4), target, align=4)

    return types.void(types.intp, types.intp), emit


_copy_vector = intrinsic(_copy_panel_row)
_many_rows = _register_block(_REGISTER_ROWS, 1)
_lone_row_wide = _register_block(1, _LONE_ROW_PANELS)
_lone_row = _register_block(1, 1)


@loop
def multiply_panels(left: Values, panels: Values, first: Scalar, stop: Scalar, out: Values) -> None:
    """`out = left[:, first:stop] @ right[first:stop]`, for an `out` that is whole panels wide."""
    rows, count, depth = left.shape[0], out.shape[1] // PANEL, stop - first
    row_bytes, step_bytes = left.strides
    panel_bytes, out_bytes = panels.strides[0], out.strides[0]
    left_start = np.intp(left.ctypes.data) + first * step_bytes
    right_start = np.intp(panels.ctypes.data) + first * 4 * PANEL
    panel = 0
    while panel < count:
        right = (right_start + panel * panel_bytes, panel_bytes)
        out_start = np.intp(out.ctypes.data) + panel * 4 * PANEL
        many = rows >= _REGISTER_ROWS
        wide = not many and panel + _LONE_ROW_PANELS <= count
        for start in range(0, rows, _REGISTER_ROWS if many else 1):
            # The last block steps back over rows already done, and gives them the same values.
            row = min(start, rows - _REGISTER_ROWS) if many else start
            source = (left_start + row * row_bytes, row_bytes, step_bytes)
            target = (out_start + row * out_bytes, out_bytes)
            if many:
                _many_rows(source, right, target, depth)
            elif wide:
                _lone_row_wide(source, right, target, depth)
            else:
                _lone_row(source, right, target, depth)
        panel += _LONE_ROW_PANELS if wide else 1


@loop
def padded(columns: Scalar) -> Scalar:
    """`columns` rounded up to whole panels."""
    return (columns + PANEL - 1) // PANEL * PANEL


@loop
def pack_row(values: Values, panels: Values, row: Scalar) -> None:
    """Set the start of one row of a packed matrix from a contiguous vector."""
    whole = values.size // PANEL
    source, target = np.intp(values.ctypes.data), np.intp(panels.ctypes.data) + row * 4 * PANEL
    for panel in range(whole):
        _copy_vector(source + panel * 4 * PANEL, target + panel * panels.strides[0])
    for column in range(whole * PANEL, values.size):
        panels[whole, row, column - whole * PANEL] = values[column]


def empty_panels(rows: int, columns: int) -> Values:
    """Zeroed room for a packed matrix, starting on a cache line."""
    # An odd number of rows keeps the panels of one row out of each other's cache sets.
    shape = (-(-columns // PANEL), rows | 1, PANEL)
    size = math.prod(shape)
    room = np.zeros(size + 16, np.float32)
    start = -room.ctypes.data % 64 // 4
    return room[start : start + size].reshape(shape)


def pack(matrix: Values) -> Values:
    rows, columns = matrix.shape
    panels = empty_panels(rows, columns)
    whole, spare = divmod(columns, PANEL)
    panels[:whole, :rows] = matrix[:, : columns - spare].reshape(rows, whole, PANEL).swapaxes(0, 1)
    panels[whole:, :rows, :spare] = matrix[:, columns - spare :]
    return panels


@lean_kernel
def unpack(panels: Values, unit: np.float32, out: Values) -> None:
    """The top left of a packed matrix, divided by `unit`."""
    for row in range(out.shape[0]):
        for start in range(0, out.shape[1], PANEL):
            put(out[row], start, take(panels[start // PANEL, row], 0) / unit)


def transposed_panels(panels: Values, rows: int, columns: int) -> Values:
    """The transpose of a packed matrix's first rows and columns, packed."""
    turned = empty_panels(columns, rows)
    _transpose_panels(panels, rows, columns, turned)
    return turned


@kernel
def _transpose_panels(panels: Values, rows: int, columns: int, out: Values) -> None:
    for left in range(0, columns, PANEL):
        for top in range(0, rows, PANEL):
            source = np.intp(panels[left // PANEL, top].ctypes.data), 4 * PANEL
            target = np.intp(out[top // PANEL, left].ctypes.data), 4 * PANEL
            transpose(source, target, min(PANEL, rows - top), min(PANEL, columns - left))


@kernel
def _product(left: Values, right: Values, transposed: bool, first: int, out: Values) -> None:
    rows, columns = out.shape
    factor = left.T[first : first + rows, :] if transposed else left[first : first + rows, :]
    panels = np.zeros((padded(columns) // PANEL, right.shape[0], PANEL), np.float32)
    for row in range(right.shape[0]):
        pack_row(right[row], panels, row)
    ragged = columns % PANEL != 0
    sums = np.empty((BATCH_ROWS if ragged else 0, padded(columns)), np.float32)
    for start in range(0, rows, BATCH_ROWS):
        part = factor[start : start + BATCH_ROWS]
        target = out[start : start + BATCH_ROWS]
        multiply_panels(part, panels, np.intp(0), right.shape[0], sums if ragged else target)
        if ragged:
            copy_rows(sums, target, len(target), columns)


@loop
def copy_rows(source: Values, out: Values, rows: Scalar, columns: Scalar) -> None:
    for row in range(rows):
        for column in range(columns):
            out[row, column] = source[row, column]


def matmul(left: Values, right: Values, *, transpose_left: bool = False) -> Values:
    """`left @ right` or `left.T @ right`, for C-ordered float32 matrices."""
    out = np.empty((left.shape[1 if transpose_left else 0], right.shape[1]), np.float32)
    share_rows(
        lambda part: _product(left, right, transpose_left, part.start, out[part]),
        len(out),
        out.size * len(right),
    )
    return out
