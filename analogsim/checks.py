"""Checks on the arguments that users pass, with messages that name the value and the fix."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from analogsim.errors import AnalogsimError, NotFiniteError
from device_profiles.section import percent_hint

type Floats = NDArray[np.float32]

MAX_SEED = 2**63 - 1


def whole_number(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise AnalogsimError(f"{name} is {value!r}; use a whole number from {low:,} to {high:,}")
    return int(value)


def seed_number(value: object) -> int:
    return whole_number("seed", value, 0, MAX_SEED)


def number(name: str, value: object, low: float, high: float, *, is_share: bool = False) -> float:
    """With `is_share`, a value that looks like a percentage is told how to spell itself."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise AnalogsimError(f"{name} is {value!r}; use a number from {low:g} to {high:g}")
    real = float(value)
    if not low <= real <= high:
        hint = percent_hint(real) if is_share else ""
        raise AnalogsimError(f"{name} is {real:g}; use a number from {low:g} to {high:g}{hint}")
    return real


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise AnalogsimError(f"{name} is {value!r}; use one of {', '.join(choices)}")
    return value


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise AnalogsimError(f"{name} is {value!r}; use True or False")
    return bool(value)


def numbers(name: str, values: ArrayLike) -> NDArray[Any]:
    """`values` as an array of real numbers, of whatever type they came in."""
    try:
        array = np.asarray(values)
        if array.dtype.kind == "O":
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise AnalogsimError(f"{name} is not a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise AnalogsimError(f"{name} holds {array.dtype} values; use real numbers")
    return array


def floats(values: NDArray[Any]) -> Floats:
    """As the kernels take them: float32, C-ordered and writable, copied only if they are not."""
    if values.dtype == np.float32 and values.flags.carray:
        return values
    with np.errstate(over="ignore"):  # what overflows is refused later, with its place
        return np.array(values, np.float32, order="C")


def vectors(name: str, values: ArrayLike, size: int) -> tuple[NDArray[Any], Floats]:
    """One vector or a batch of them: as they were given, and as a batch."""
    given = numbers(name, values)
    if given.ndim not in (1, 2) or given.shape[-1] != size:
        raise AnalogsimError(
            f"{name} has shape {given.shape}; this array takes ({size},) or (batch, {size})"
        )
    return given, floats(given).reshape(-1, size)


def finite(name: str, values: NDArray[Any]) -> None:
    good = np.isfinite(floats(values))
    if not good.all():
        place = np.unravel_index(np.argmin(good), good.shape)
        raise NotFiniteError(
            f"{name}[{', '.join(map(str, place))}] is {values[place]}; "
            "use finite numbers no larger than 3e38"
        )
