"""Elementary float32 functions that vectorise. The C library's do not."""

import math

import numpy as np

from analogsim.kernels.jit import Scalar, Values, loop, scalar
from analogsim.kernels.lanes import as_exponent, multiply_add, select

ZERO, ONE, TWO = np.float32(0), np.float32(1), np.float32(2)

_LN2 = np.float32(math.log(2))
_SQRT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))


def _highest_first(coefficients: list[float]) -> tuple[np.float32, ...]:
    return tuple(np.float32(coefficient) for coefficient in reversed(coefficients))


# Polynomials in x^2, fitted by least squares at Chebyshev nodes over the interval where each is
# used, to atanh(x) / x within 2e-7, sin(x) / x within 8e-7 and cos(x) within 7e-6.
_ATANH = _highest_first([1.0000001, 0.3332611, 0.20648305])
_SINE = _highest_first([0.99999924, -0.1666568, 0.0083132251, -0.00018523448])
_COSINE = _highest_first([0.99999325, -0.4999121, 0.041487381, -0.0012711104])
# Lambert's continued fraction for tanh, cut after nine terms and multiplied out.
_TANH_ABOVE = _highest_first([34459425, 4729725, 135135, 990, 1])
_TANH_BELOW = _highest_first([34459425, 16216200, 945945, 13860, 45])
# Taylor's series for 2^x, within 2e-7 for x within a half of zero.
_POWER_OF_TWO = _highest_first([math.log(2) ** n / math.factorial(n) for n in range(7)])
_SINH = _highest_first([1 / math.factorial(n) for n in range(1, 10, 2)])  # Taylor's too
_LOG2_E = np.float32(1 / math.log(2))
_ROUNDER = np.float32(1.5 * 2**23 + 127)  # a sum with it ends in a whole, biased exponent
_MOST_EXPONENT = np.float32(30)


@scalar
def clamp(value: Scalar, low: Scalar, high: Scalar) -> Scalar:
    value = value if value > low else low
    return value if value < high else high


@scalar
def _polynomial(coefficients: Scalar, x: Scalar) -> Scalar:
    total = multiply_add(coefficients[0], x, coefficients[1])
    for index in range(2, len(coefficients)):
        total = multiply_add(total, x, coefficients[index])
    return total


@scalar
def log(x: Scalar) -> Scalar:
    """Natural logarithm of a positive, normal float32."""
    bits = np.float32(x).view(np.int32)
    exponent = np.int32(np.int32(bits - _SQRT_HALF_BITS) >> 23)
    mantissa = np.int32(bits - (exponent << 23)).view(np.float32)  # in [sqrt 1/2, sqrt 2)
    ratio = (mantissa - ONE) / (mantissa + ONE)
    return multiply_add(
        np.float32(exponent), _LN2, (ratio + ratio) * _polynomial(_ATANH, ratio * ratio)
    )


@scalar
def sine_cosine(angle: Scalar) -> tuple[Scalar, Scalar]:
    """For an angle within a quarter turn of zero."""
    square = angle * angle
    return angle * _polynomial(_SINE, square), _polynomial(_COSINE, square)


@scalar
def tanh(x: Scalar) -> Scalar:
    """Within 1e-6 up to 4, the strongest compression, and within 1e-4 beyond."""
    x = at_most(at_least(x, np.float32(-6)), np.float32(6))
    return x * _polynomial(_TANH_ABOVE, x * x) / _polynomial(_TANH_BELOW, x * x)


@scalar
def within(lanes: Scalar, low: Scalar, high: Scalar) -> Scalar:
    """`clamp` for lanes. NaN stays NaN."""
    return select(lanes < low, low, select(lanes > high, high, lanes))


@scalar
def at_least(lanes: Scalar, low: Scalar) -> Scalar:
    """NaN becomes `low`, as in `clamp`."""
    return select(lanes > low, lanes, low)


@scalar
def at_most(lanes: Scalar, high: Scalar) -> Scalar:
    return select(lanes < high, lanes, high)


@scalar
def exp(lanes: Scalar) -> Scalar:
    """Within 2e-6 of its value, for results from 2^-30 to 2^30, at which it stops."""
    exponent = within(lanes * _LOG2_E, -_MOST_EXPONENT, _MOST_EXPONENT)
    whole = exponent + _ROUNDER
    return _polynomial(_POWER_OF_TWO, exponent - (whole - _ROUNDER)) * as_exponent(whole)


@scalar
def sinh(x: Scalar) -> Scalar:
    """Within 3e-6 of its value."""
    growth = exp(x)
    return x * _polynomial(_SINH, x * x) if abs(x) < ONE else (growth - ONE / growth) / TWO


@scalar
def sigmoid(lanes: Scalar) -> Scalar:
    """Within 2e-7. As with NumPy's 0.5 + 0.5 tanh(x / 2), both ends are reached exactly."""
    return ONE - ONE / (ONE + exp(lanes))


@loop
def fill(values: Values, value: Scalar) -> None:
    for index in range(values.size):
        values[index] = value


@scalar
def size_bits(value: Scalar) -> Scalar:
    """An integer that sorts as `abs(value)` does, with infinity and NaN last."""
    return np.int32(np.float32(value).view(np.int32) & 0x7FFFFFFF)
