"""numba types for one number from each of `WIDTH` networks, held in vector registers.

"Lanes" are float32 and "longs" uint64. Arithmetic on them is that of their elements, lane by lane,
and a plain number beside them goes to every lane. So a `scalar` function serves one network or a
group, and a lane's result never depends on the others. numba's own vectoriser cannot do this job:
it keeps no sum in a register across an outer loop.

They are stored through pointers, into memory that is aligned to their size. Lanes may also be
neighbours in a row: see `rows`.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES

WIDTH = 32 if "+avx512f" in _FEATURES else 16
"""float32 values in two vector registers. It changes speed, never results."""
LONG_PARTS = 2
"""Longs hold one of so many parts of a group, since Philox on all of it overflows the registers."""

_Build = Callable[..., Any]
_Builder = ir.IRBuilder
_WORDS = ir.VectorType(ir.IntType(32), WIDTH)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, name: str, element: Any, in_llvm: Any, width: int = WIDTH) -> None:
        super().__init__(name)
        self.element, self.in_llvm = element, ir.VectorType(in_llvm, width)


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, kind.in_llvm)


LANES = _VectorType("Lanes", types.float32, ir.FloatType())
_LONGS = _VectorType("Longs", types.uint64, ir.IntType(64), WIDTH // LONG_PARTS)
_HALVES = _VectorType("Halves", types.int32, ir.IntType(32), WIDTH // LONG_PARTS)
MASK = _VectorType("Mask", types.boolean, ir.IntType(1))


def broadcast(builder: Any, value: Any, width: int = WIDTH) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    first = builder.insert_element(ir.VectorType(value.type, width)(None), value, _WORDS.element(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_WORDS.element, width)(None))


def _emitter(build: _Build) -> _Build:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        if widths := [v.type.count for v in arguments if isinstance(v.type, ir.VectorType)]:
            arguments = [broadcast(builder, value, widths[0]) for value in arguments]
        return build(builder, *arguments)

    return emit


def _llvm(name: str) -> _Build:
    def build(builder: Any, *values: Any) -> Any:
        kind = values[0].type
        width = f"v{WIDTH}" if isinstance(kind, ir.VectorType) else ""
        signature = ir.FunctionType(kind, [kind] * len(values))
        function = cgutils.get_or_insert_function(
            builder.module, signature, f"llvm.{name}.{width}f32"
        )
        return builder.call(function, values)

    return build


def _comparison(sign: str) -> _Build:
    return lambda builder, a, b: builder.fcmp_ordered(sign, a, b)


def _define_binary(function: Any, vector: _VectorType, build: _Build, result: Any = None) -> None:
    # `overload` would say this more briefly, and compile a function for every use.
    pairs = [(vector, vector), (vector, vector.element), (vector.element, vector)]
    type_callable(function)(lambda _: lambda a, b: (result or vector) if (a, b) in pairs else None)
    for pair in pairs:
        lower_builtin(function, *pair)(_emitter(build))


def _define_unary(function: Any, build: _Build) -> None:
    type_callable(function)(lambda _: lambda a: LANES if a == LANES else None)
    lower_builtin(function, LANES)(_emitter(build))


_define_binary(operator.add, LANES, _Builder.fadd)
_define_binary(operator.iadd, LANES, _Builder.fadd)
_define_binary(operator.sub, LANES, _Builder.fsub)
_define_binary(operator.mul, LANES, _Builder.fmul)
_define_binary(operator.truediv, LANES, _Builder.fdiv)
_define_binary(operator.lt, LANES, _comparison("<"), MASK)
_define_binary(operator.gt, LANES, _comparison(">"), MASK)
_define_binary(operator.eq, LANES, _comparison("=="), MASK)
_define_binary(operator.ge, LANES, _comparison(">="), MASK)
_define_binary(operator.or_, MASK, _Builder.or_)
_define_unary(operator.neg, _Builder.fneg)
_define_unary(abs, _llvm("fabs"))
_define_unary(math.sqrt, _llvm("sqrt"))
_define_binary(operator.add, _LONGS, _Builder.add)
_define_binary(operator.mul, _LONGS, _Builder.mul)
_define_binary(operator.and_, _LONGS, _Builder.and_)
_define_binary(operator.or_, _LONGS, _Builder.or_)
_define_binary(operator.xor, _LONGS, _Builder.xor)
_define_binary(operator.lshift, _LONGS, _Builder.shl)
_define_binary(operator.rshift, _LONGS, _Builder.lshr)


def _lanes_or_float(*kinds: Any) -> Any:
    return LANES if LANES in kinds else types.float32


def _multiply_add(_typing: Any, a: Any, b: Any, c: Any) -> Any:
    return _lanes_or_float(a, b, c)(*map(_lanes_or_float, (a, b, c))), _emitter(_llvm("fmuladd"))


def _select(_typing: Any, condition: Any, a: Any, b: Any) -> Any:
    result = LANES if condition == MASK else types.float32
    return result(condition, _lanes_or_float(a), _lanes_or_float(b)), _emitter(_Builder.select)


def _nearest(_typing: Any, a: Any) -> Any:
    return _lanes_or_float(a)(_lanes_or_float(a)), _emitter(_llvm("rint"))


def _truncate(builder: Any, lanes: Any) -> Any:
    return builder.sitofp(builder.fptosi(lanes, _WORDS), lanes.type)


def _any_set(builder: Any, mask: Any) -> Any:
    bits = ir.IntType(WIDTH)
    return builder.icmp_unsigned("!=", builder.bitcast(mask, bits), bits(0))


def _into_exponent(builder: Any, lanes: Any) -> Any:
    places = _WORDS([23] * WIDTH) if lanes.type == LANES.in_llvm else _WORDS.element(23)
    return builder.bitcast(builder.shl(builder.bitcast(lanes, places.type), places), lanes.type)


def _as_exponent(_typing: Any, a: Any) -> Any:
    return _lanes_or_float(a)(_lanes_or_float(a)), _emitter(_into_exponent)


def _conversion(source: Any, result: Any, build: _Build) -> Any:
    return intrinsic(lambda _typing, a: (result(source), _emitter(build)))


def _pointer_to(kind: Any) -> Any:
    target = types.CPointer(kind)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_address = isinstance(signature.args[0], types.Integer)
        convert = builder.inttoptr if is_address else builder.bitcast
        return convert(arguments[0], context.get_value_type(target))

    return intrinsic(lambda _typing, pointer: (target(pointer), emit))


def _after(_typing: Any, pointer: Any, count: Any) -> Any:
    return pointer(pointer, types.intp), _emitter(lambda builder, p, n: builder.gep(p, [n]))


multiply_add = intrinsic(_multiply_add)
"""`a * b + c` for float32 or lanes, in one instruction where the processor has it."""

select = intrinsic(_select)
"""`a if condition else b`, for float32 or lane by lane."""

nearest = intrinsic(_nearest)
"""The nearest whole number, or the even one of two, for float32 or lanes."""

whole_part = _conversion(LANES, LANES, _truncate)
"""Of lanes whose sizes are below 2^31."""

everywhere = _conversion(types.float32, LANES, broadcast)
"""One number in every lane."""

anywhere = _conversion(MASK, types.boolean, _any_set)
"""Whether a comparison holds in any lane."""

as_exponent = intrinsic(_as_exponent)
"""Powers of two, whose exponent fields are the lowest bits of a float32 or of lanes."""

low_halves = _conversion(_LONGS, _HALVES, lambda builder, a: builder.trunc(a, _HALVES.in_llvm))
"""The low 32 bits of each long, to store through `halves_at`."""

after = intrinsic(_after)
"""`after(pointer, count)` is the pointer moved on by so many of what it points to."""

# Views of one memory, from an address or a pointer. Lane l of lanes i is float i * WIDTH + l.
lanes_at, longs_at = _pointer_to(LANES), _pointer_to(_LONGS)
floats_at, words_at = _pointer_to(types.float32), _pointer_to(types.int32)
integers_at, halves_at = _pointer_to(types.int64), _pointer_to(_HALVES)
