"""Transposing copies, in squares that are turned in registers. NumPy's moves one at a time."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from analogsim.kernels.jit import Scalar, lane_loop
from analogsim.kernels.lanes import floats_at

_SIDE = 8


def _turn_square(_typing: Any, source: Any, target: Any) -> Any:
    vector = ir.VectorType(ir.FloatType(), _SIDE)
    half, picks = _SIDE // 2, ir.VectorType(ir.IntType(32), _SIDE)
    zips = [picks([at + n // 2 + n % 2 * _SIDE for n in range(_SIDE)]) for at in (0, half)]

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        def places(matrix: Any) -> list[Any]:
            start, stride = cgutils.unpack_tuple(builder, matrix)
            rows = (builder.add(start, builder.mul(stride, start.type(n))) for n in range(_SIDE))
            return [builder.inttoptr(row, vector.as_pointer()) for row in rows]

        rows = [builder.load(place, align=4) for place in places(arguments[0])]
        for _ in range(_SIDE.bit_length() - 1):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [builder.shuffle_vector(a, b, picked) for a, b in pairs for picked in zips]
        for row, place in zip(rows, places(arguments[1]), strict=True):
            builder.store(row, place, align=4)

    return types.void(source, target), emit


_turn = intrinsic(_turn_square)


@lane_loop
def transpose(source: Scalar, target: Scalar, rows: Scalar, columns: Scalar) -> None:
    """Of the source's first rows and columns. Each matrix is (address, bytes from row to row)."""
    (start, stride), (out, out_stride) = source, target
    if min(rows, columns) < _SIDE:
        for row in range(rows):
            for column in range(columns):
                floats_at(out + column * out_stride)[row] = floats_at(start + row * stride)[column]
        return
    for top in range(0, rows, _SIDE):
        for left in range(0, columns, _SIDE):
            # The last squares step back over values already done.
            row, column = min(top, rows - _SIDE), min(left, columns - _SIDE)
            square = start + row * stride + 4 * column, stride
            _turn(square, (out + column * out_stride + 4 * row, out_stride))
