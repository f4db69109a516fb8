"""Floating-point formats, and arithmetic that is rounded exactly once in any of PTX's modes.

An operation works in float64. It gives the nearest float64 and the sign of what that left out,
which is all that `encode` needs to round correctly.
"""

import ctypes
import ctypes.util
import functools
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Exact = tuple[Array, Array | None]


@dataclass(frozen=True)
class Format:
    precision: int  # bits, counting the hidden one
    min_exponent: int  # of a normal number
    largest: float
    nan: int  # the bits of the NaN that an instruction produces


FORMATS = {
    "f64": Format(53, -1022, float(np.finfo("f8").max), 0xFFF8 << 48),
    "f32": Format(24, -126, float(np.finfo("f4").max), 0x7FFFFFFF),
    "tf32": Format(11, -126, (2 - 2.0**-10) * 2.0**127, 0x7FFFE000),
    "bf16": Format(8, -126, (2 - 2.0**-7) * 2.0**127, 0x7FFF),
    "f16": Format(11, -14, 65504.0, 0x7FFF),
    "e5m2": Format(3, -14, 57344.0, 0x7F),
    "e4m3": Format(4, -6, 448.0, 0x7F),
}
TO_INTEGER: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}
_CODES = np.arange(127)
_E4M3 = np.append(np.ldexp(_CODES % 8 + 8.0 * (_CODES > 7), (_CODES // 8).clip(1) - 10), np.nan)


def decode(name: str, stored: Array) -> Array:
    """The values as float64. Formats narrower than f32 are stored as unsigned integers."""
    if name == "e4m3":
        return np.asarray(np.where(stored & 128, -_E4M3[stored & 127], _E4M3[stored & 127]))
    if name == "bf16":
        stored = (stored.astype("u4") << 16).view("f4")
    elif name in ("f16", "e5m2"):
        stored = (stored.astype("u2") << (8 if name == "e5m2" else 0)).view("f2")
    return stored.astype("f8", copy=False)


def flush(name: str, values: Array) -> Array:
    """Subnormal numbers become zeros of the same sign."""
    return np.where(np.abs(values) < 2.0 ** FORMATS[name].min_exponent, values * 0, values)


def round_to(name: str, mode: str, near: Array, error: Array | None = None) -> Array:
    """Round to a format's values. The result is still held as float64."""
    if error is not None and (inexact := (error > 0) | (error < 0)).any():
        if name != "f64":  # rounding to odd first makes the second rounding harmless
            moves = inexact & (near.view("u8") & 1 == 0)
        else:
            toward = {"rn": 0, "rz": -np.sign(near), "rm": -1, "rp": 1}[mode]
            moves = inexact & (np.sign(error) == toward)
        near = np.where(moves, np.nextafter(near, np.copysign(np.inf, error)), near)
    if name == "f64":
        return near
    if mode == "rn" and name == "f32":
        return near.astype("f4").astype("f8")
    spec = FORMATS[name]
    exponent = np.maximum(np.frexp(near)[1] - 1, spec.min_exponent) - spec.precision + 1
    rounded = np.ldexp(TO_INTEGER[mode](np.ldexp(near, -exponent)), exponent)
    stays_finite = {"rz": True, "rm": near > 0, "rp": near < 0}.get(mode, False) & np.isfinite(near)
    limit = np.copysign(np.where(stays_finite, spec.largest, np.inf), near)
    return np.where(np.abs(rounded) > spec.largest, limit, rounded)


def encode(name: str, values: Array) -> Array:
    """Store values that the format can hold exactly."""
    if name == "f64":
        return values
    if name == "e4m3":
        bits = np.searchsorted(_E4M3[:-1], np.abs(values)).astype("u1")
        bits |= np.signbit(values).astype("u1") << 7
    elif name in ("f16", "e5m2"):
        bits = values.astype("f2").view("u2")
        bits = (bits >> 8).astype("u1") if name == "e5m2" else bits
    else:
        bits = values.astype("f4").view("u4")
        bits = (bits >> 16).astype("u2") if name == "bf16" else bits
    bits[np.isnan(values)] = FORMATS[name].nan
    return bits.view("f4") if name == "f32" else bits


def add(mode: str, a: Array, b: Array) -> Exact:
    total = -(-a - b) if mode == "rm" else a + b  # rounding down, x - x is -0
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def from_integer(values: Array) -> Exact:
    if values.itemsize < 8:
        return values.astype("f8"), None
    return add("rn", (values >> 32).astype("f8") * 2.0**32, (values & 0xFFFFFFFF).astype("f8"))


# With operands of 24 bits or fewer, a product is exact in float64, and a quotient or a root is
# never so close to a narrower number that float64 would round onto it.
NARROW: dict[str, Callable[..., Exact]] = {
    "add": add,
    "sub": lambda mode, a, b: add(mode, a, -b),
    "mul": lambda _, a, b: (a * b, None),
    "fma": lambda mode, a, b, c: add(mode, a * b, c),
    "div": lambda _, a, b: (a / b, None),
    "rcp": lambda _, a: (1 / a, None),
    "sqrt": lambda _, a: (np.sqrt(a), None),
}


def double(operation: str, mode: str, *operands: Array) -> Exact:
    """An operation on f64. The directed modes are rare, and take one number at a time."""
    if operation != "fma":
        near = NARROW[operation](mode, *operands)[0]
    elif mode == "rm":
        near = -_c_fma()(-operands[0], operands[1], -operands[2]).astype("f8")
    else:
        near = _c_fma()(*operands).astype("f8")
    if mode == "rn":
        return near, None

    def error(result: float, *given: float) -> int:
        by_zero = operation in ("div", "rcp") and given[-1] == 0
        if by_zero or np.isnan(result) or not np.isfinite(given).all():
            return 0
        if np.isinf(result):
            return -1 if result > 0 else 1
        exact: list[Any] = [*map(Fraction, given)]
        if operation == "sqrt":  # a root is no fraction, so the squares are compared
            left_out = exact[0] - Fraction(result) ** 2
        else:
            left_out = NARROW[operation](mode, *exact)[0] - Fraction(result)
        return int(left_out > 0) - int(left_out < 0)

    return near, np.vectorize(error, "d")(near, *operands)


@functools.cache
def _c_fma() -> Any:
    fma = ctypes.CDLL(ctypes.util.find_library("m")).fma
    fma.restype, fma.argtypes = ctypes.c_double, [ctypes.c_double] * 3
    return np.frompyfunc(fma, 3, 1)
