"""A contiguous float32 row of any length, taken `WIDTH` values at a time as lanes.

numba's vectoriser checks for overlaps before each loop and leaves up to 31 values to a scalar tail,
which in a short row is all of the work. Nor will it read a table. Rows of scratch are best made
whole lanes long: a store to a ragged end is slow, and so is loading it again.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from analogsim.kernels.jit import Values, lane_loop
from analogsim.kernels.lanes import LANES, MASK, WIDTH, broadcast

_SINGLE, _WORD, _LONG = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_PARTIAL_SUMS = 16  # not `WIDTH`, which must not change results


def _is_row(kind: Any) -> bool:
    return bool(kind.dtype == types.float32 and kind.ndim == 1 and kind.layout == "C")


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _shuffle(builder: Any, vector: Any, places: range) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_WORD, len(places))(list(places)))


def _first(builder: Any, count: Any, width: int) -> Any:
    """A mask of the first `count` lanes."""
    places = ir.VectorType(_WORD, width)(list(range(width)))
    return builder.icmp_signed("<", places, broadcast(builder, builder.trunc(count, _WORD), width))


def _access(builder: Any, row: Any, start: Any, width: int, stored: Any = None) -> Any:
    """Load or store. Only the row's end takes a mask, which some processors are slow at."""
    kind, left = ir.VectorType(_SINGLE, width), builder.sub(row.nitems, start)
    place = builder.bitcast(builder.gep(row.data, [start]), kind.as_pointer())
    loaded, is_whole = (
        cgutils.alloca_once(builder, kind),
        builder.icmp_signed(">=", left, left.type(width)),
    )
    with builder.if_else(is_whole, likely=True) as (whole, ragged):
        with whole:
            if stored is None:
                builder.store(builder.load(place, align=4), loaded)
            else:
                builder.store(stored, place, align=4)
        with ragged:
            where, suffix = (place, _WORD(4), _first(builder, left, width)), f"v{width}f32.p0"
            if stored is None:
                value = _call(builder, f"llvm.masked.load.{suffix}", kind, *where, kind(None))
                builder.store(value, loaded)
            else:
                _call(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), stored, *where)
    return builder.load(loaded) if stored is None else None


def _on_row(build: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        row = context.make_array(signature.args[0])(context, builder, arguments[0])
        result = build(builder, row, *arguments[1:])
        if isinstance(result, tuple):
            return context.make_tuple(builder, signature.return_type, result)
        return result

    return emit


def _take(_typing: Any, row: Any, start: Any) -> Any:
    emit = _on_row(lambda builder, row, start: _access(builder, row, start, WIDTH))
    return (LANES(row, types.intp), emit) if _is_row(row) else None


def _put(_typing: Any, row: Any, start: Any, lanes: Any) -> Any:
    emit = _on_row(lambda builder, row, start, lanes: _access(builder, row, start, WIDTH, lanes))
    return (types.void(row, types.intp, LANES), emit) if _is_row(row) else None


def _first_lanes(_typing: Any, count: Any) -> Any:
    return MASK(types.intp), lambda _, builder, __, counts: _first(builder, counts[0], WIDTH)


def _count_first(_typing: Any, mask: Any, count: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        (mask, count), bits = arguments, ir.IntType(WIDTH)
        total = cgutils.alloca_once_value(builder, _LONG(0))
        with builder.if_then(
            builder.icmp_signed("!=", builder.bitcast(mask, bits), bits(0)), False
        ):
            kept = builder.bitcast(builder.and_(mask, _first(builder, count, WIDTH)), bits)
            builder.store(builder.ctpop(builder.zext(kept, _LONG)), total)
        return builder.load(total)

    return types.int64(MASK, types.intp), emit


def _neighbours(_typing: Any, table: Any, entries: Any) -> Any:
    def build(builder: Any, table: Any, entries: Any) -> Any:
        # A load of eight bytes for each lane is quicker than two of the processor's gathers.
        indices = builder.fptosi(entries, ir.VectorType(_WORD, WIDTH))
        pairs = ir.VectorType(ir.DoubleType(), WIDTH)(None)
        for lane in map(_WORD, range(WIDTH)):
            index = builder.zext(builder.extract_element(indices, lane), _LONG)
            place = builder.bitcast(builder.gep(table.data, [index]), ir.DoubleType().as_pointer())
            pairs = builder.insert_element(pairs, builder.load(place, align=4), lane)
        both = builder.bitcast(pairs, ir.VectorType(_SINGLE, 2 * WIDTH))
        return tuple(_shuffle(builder, both, range(first, 2 * WIDTH, 2)) for first in (0, 1))

    signature = types.UniTuple(LANES, 2)(table, LANES)
    return (signature, _on_row(build)) if _is_row(table) else None


def _measure(_typing: Any, row: Any, gain: Any) -> Any:
    width = _PARTIAL_SUMS
    floats, words = ir.VectorType(_SINGLE, width), ir.VectorType(_WORD, width)

    def build(builder: Any, row: Any, gain: Any) -> Any:
        def larger(a: Any, b: Any) -> Any:
            return builder.select(builder.icmp_signed(">", a, b), a, b)

        def folded(join: Any, vector: Any) -> Any:
            while (count := vector.type.count) > 1:
                halves = range(count // 2), range(count // 2, count)
                vector = join(*(_shuffle(builder, vector, half) for half in halves))
            return builder.extract_element(vector, _WORD(0))

        joins, intp = (larger, builder.fadd, builder.fadd), row.nitems.type
        held = [cgutils.alloca_once_value(builder, kind(None)) for kind in (words, floats, floats)]
        with cgutils.for_range_slice(builder, intp(0), row.nitems, intp(width)) as (start, _):
            values = _access(builder, row, start, width)
            # As integers, sizes sort with infinity and NaN last.
            sizes = builder.and_(builder.bitcast(values, words), words([0x7FFFFFFF] * width))
            scaled = builder.fmul(values, broadcast(builder, gain, width))
            terms = sizes, scaled, builder.fmul(scaled, scaled)
            for join, so_far, term in zip(joins, held, terms, strict=True):
                builder.store(join(builder.load(so_far), term), so_far)
        peak, total, squares = map(folded, joins, map(builder.load, held))
        norm = _call(builder, "llvm.sqrt.f32", _SINGLE, squares)
        return builder.bitcast(peak, _SINGLE), total, norm

    signature = types.UniTuple(types.float32, 3)(row, types.float32)
    return (signature, _on_row(build)) if _is_row(row) else None


take = intrinsic(_take)
"""`take(row, start)` is the lanes from `start` on, with zeros past the row's end."""

put = intrinsic(_put)
"""`put(row, start, lanes)` stores as many of them as the row has room for."""

first_lanes = intrinsic(_first_lanes)
"""A mask of so many lanes."""

count_first = intrinsic(_count_first)
"""`count_first(mask, count)` is in how many of the first `count` lanes a rare comparison holds."""

neighbours = intrinsic(_neighbours)
"""`neighbours(table, entries)` is `table[entries]` and `table[entries + 1]`, unchecked."""

measure = intrinsic(_measure)
"""`measure(row, gain)` is the largest size in the row, NaN or infinite if any is, and the sum and
norm of `row * gain`. They are the same on every processor."""


@lane_loop
def copy_row(source: Values, out: Values) -> None:
    for start in range(0, out.size, WIDTH):
        put(out, start, take(source, start))
