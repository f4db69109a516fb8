"""C's numbers, one for each thread. An undefined one remembers where it came from."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from explore.topics.allreduce.findings import NotModelled

Array = NDArray[Any]
Type = np.dtype[Any]
BOOL, FLOAT, DOUBLE = map(np.dtype, ("bool", "float32", "float64"))
INT, UINT, LONG, ULONG = map(np.dtype, ("int32", "uint32", "int64", "uint64"))


class Number(NamedTuple):
    data: Array
    origin: Array | None = None  # 0 where defined, else a key from `Block.undefined`

    def to(self, dtype: Type) -> "Number":
        return self if self.data.dtype == dtype else Number(self.data.astype(dtype), self.origin)


def either(first: Array | None, second: Array | None) -> Array | None:
    """The origins of a value that depends on two others."""
    if first is None or second is None:
        return second if first is None else first
    return np.asarray(np.maximum(first, second))


def named_type(words: Sequence[str]) -> Type:
    """The type that C's keywords spell, with a 64-bit `long`."""
    rest = [word for word in words if word not in ("signed", "unsigned", "int")]
    sign = "u" if "unsigned" in words else "i"
    sizes = {"": 4, "char": 1, "short": 2, "long": 8, "long long": 8}
    others = {"float": FLOAT, "double": DOUBLE, "_Bool": BOOL}
    if (name := " ".join(rest)) in sizes:
        return np.dtype(f"{sign}{sizes[name]}")
    if name in others:
        return others[name]
    raise NotModelled(f"the type `{' '.join(words)}`")


@functools.lru_cache(maxsize=4096)
def literal(text: str) -> np.generic:
    lowered = text.lower()
    if whole := re.fullmatch(r"(0x[\da-f]+|0b[01]+|\d+)([ul]*)", lowered):
        digits, suffix = whole.groups()
        decimal = digits[0] != "0"
        value = int(digits, 8 if digits.isdigit() and not decimal else 0)
        for dtype in (INT, UINT, LONG, ULONG)[2 if "l" in suffix else 0 :]:
            allowed = "u" in suffix or not decimal if dtype.kind == "u" else "u" not in suffix
            if allowed and value <= np.iinfo(dtype).max:
                return np.array(value, dtype)[()]  # type: ignore[return-value]
    elif real := re.fullmatch(r"([\d.]+(?:e[+-]?\d+)?|0x[\da-f.]+p[+-]?\d+)(f?)", lowered):
        number = float.fromhex(real[1]) if real[1].startswith("0x") else float(real[1])
        return np.float32(number) if real[2] else np.float64(number)
    raise NotModelled(f"the constant `{text}`")


@functools.cache
def common_type(first: Type, second: Type) -> Type:
    """C's usual arithmetic conversions. NumPy's own would widen int + float to fp64."""
    ranks = (INT, UINT, LONG, ULONG, FLOAT, DOUBLE)
    return ranks[max(ranks.index(t) if t in ranks else 0 for t in (first, second))]


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b  # C rounds toward zero


_BINARY: dict[str, Callable[[Array, Array], Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": _divide,
    "%": np.fmod,
    "&": np.bitwise_and,
    "|": np.bitwise_or,
    "^": np.bitwise_xor,
    "<<": np.left_shift,
    ">>": np.right_shift,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "&&": np.logical_and,
    "||": np.logical_or,
    "max": np.fmax,
    "min": np.fmin,
}
_UNARY = {"+": np.positive, "-": np.negative, "~": np.invert, "!": np.logical_not, "abs": np.abs}
_ON_INTEGERS = frozenset(["%", "&", "|", "^", "<<", ">>", "~"])


def binary(op: str, left: Number, right: Number) -> Number:
    dtype = common_type(left.data.dtype, right.data.dtype)
    _require_integers(op, dtype)
    if op in ("<<", ">>"):
        dtype = common_type(left.data.dtype, INT)
    data = _BINARY[op](left.data.astype(dtype, copy=False), right.data.astype(dtype, copy=False))
    return Number(data, either(left.origin, right.origin))


def unary(op: str, value: Number) -> Number:
    dtype = common_type(value.data.dtype, INT)
    _require_integers(op, dtype)
    return Number(_UNARY[op](value.to(dtype).data), value.origin)


def without_result(op: str, right: Number, result: Number) -> Array | None:
    """The threads for which C gives an operation no result, if it is one that can lack it."""
    if op in ("<<", ">>"):
        return np.asarray((right.data < 0) | (right.data >= 8 * result.data.dtype.itemsize))
    if op in ("/", "%") and result.data.dtype.kind != "f":
        return np.asarray(right.data == 0)
    return None


def _require_integers(op: str, dtype: Type) -> None:
    if dtype.kind == "f" and op in _ON_INTEGERS:
        raise NotModelled(f"`{op}` on a floating-point value")
