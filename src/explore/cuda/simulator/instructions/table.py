"""The table of instructions that compute registers from registers.

A form that is not in the table, down to its last modifier, is not modelled. The rows for integers,
bits and comparisons are written here, and the others in `floating_point`.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from explore.cuda.simulator.floats import Array
from explore.cuda.simulator.instructions import floating_point
from explore.cuda.simulator.instructions.floating_point import stored_as, values_of
from explore.cuda.simulator.operations import DTYPES, Builder, Form, Operation, expand, row

_INTEGERS = "{u16,u32,u64,s16,s32,s64}"
_BITS = "{b16,b32,b64}"
_FLOAT_TEST = "{eq,ne,lt,le,gt,ge,equ,neu,ltu,leu,gtu,geu,num,nan}"
_COMBINER = "{,.and,.or,.xor}"
_TESTS: dict[str, Callable[..., Any]] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
    # These are also true when either side is a NaN.
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_COMBINERS = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


def _unsigned(a: Array) -> Array:
    return a.view(f"u{a.itemsize}")


def _widened(a: Array) -> Array:
    return a.astype(f"{a.dtype.kind}{2 * a.itemsize}")


def _high_product(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        return np.asarray(_widened(a) * _widened(b) >> 8 * a.itemsize).astype(a.dtype)
    (a_high, a_low), (b_high, b_low) = (np.divmod(_unsigned(x), 1 << 32) for x in (a, b))
    middle = a_high * b_low + (a_low * b_low >> 32)
    high = a_high * b_high + (middle >> 32) + (a_low * b_high + (middle & 0xFFFFFFFF) >> 32)
    return np.asarray(high.view(a.dtype) - (a < 0) * b - (b < 0) * a)


def _with_carry(form: Form) -> Operation:
    """add.cc, addc, sub.cc, subc, mad.cc and madc, which chain into wider integers."""
    takes_carry, multiplies = form.name.endswith("c"), form.name.startswith("mad")
    subtracts = form.name.startswith("sub")

    def function(*operands: Array) -> tuple[Array, Array]:
        a, b = operands[:2]
        if multiplies:
            a, b = _high_product(a, b) if "hi" in form.modifiers else a * b, operands[2]
        a, b, carry = _unsigned(a), _unsigned(b), operands[-1] if takes_carry else subtracts
        if subtracts:  # a GPU adds the complement, so its flag is set when there is no borrow
            b = ~b
        total = a + b + carry
        return total, (total < a) | ((total == a) & carry)

    operands = form.types * (3 if multiplies else 2) + (("carry",) if takes_carry else ())
    results = form.types + (("carry",) if "cc" in form.modifiers else ())
    return Operation(results, operands, function)


def _saturate(values: Array, dtype: np.dtype[Any]) -> Array:
    have, want = np.iinfo(values.dtype), np.iinfo(dtype)
    return values.clip(max(have.min, want.min), min(have.max, want.max)).astype(dtype)


def _convert(form: Form, a: Array) -> Array:
    dtype = DTYPES[form.types[0]]
    return _saturate(a, dtype) if "sat" in form.modifiers else a.astype(dtype)


def _shift_left(a: Array, by: Array) -> Array:
    return np.asarray(a << np.minimum(by, 64).astype(a.dtype))  # NumPy clamps it, as PTX does


def _shift_right(a: Array, by: Array) -> Array:
    return np.asarray(a >> np.minimum(by, 64).astype(a.dtype))


def _funnel_shift(form: Form, low: Array, high: Array, by: Array) -> Array:
    by = np.minimum(by, 32) if "clamp" in form.modifiers else by & 31
    both = high.astype("u8") << 32 | low
    return np.asarray(both << by >> 32 if "l" in form.modifiers else both >> by).astype("u4")


def _low_bits(like: Array, count: Array) -> Array:
    return ~_shift_left(~np.zeros(1, _unsigned(like).dtype), count)


def _extract_field(a: Array, start: Array, length: Array) -> Array:
    start, length = start & 255, length & 255
    keep = _low_bits(a, length).view(a.dtype)
    field = _shift_right(a, start) & keep
    if a.dtype.kind == "u":
        return field
    negative = (length > 0) & (_shift_right(a, start + length - 1) & 1 == 1)
    return np.where(negative, field | ~keep, field)


def _insert_field(field: Array, base: Array, start: Array, length: Array) -> Array:
    place = _shift_left(_low_bits(base, length & 255), start & 255)
    return np.asarray(base & ~place | _shift_left(field, start & 255) & place)


def _bits_of(a: Array) -> Array:
    """One row for each value, with its lowest bit first."""
    as_bytes = np.ascontiguousarray(a).view("u1").reshape(len(a), -1)
    return np.unpackbits(as_bytes, axis=1, bitorder="little")


def _count_ones(a: Array) -> Array:
    return np.asarray(_bits_of(a).sum(axis=1, dtype="u4"))


def _leading_zeros(a: Array) -> Array:
    return np.where(a == 0, 8 * a.itemsize, _bits_of(a)[:, ::-1].argmax(axis=1)).astype("u4")


def _reverse(a: Array) -> Array:
    return np.packbits(_bits_of(a)[:, ::-1], axis=1, bitorder="little").ravel().view(a.dtype)


def _find_top_bit(form: Form, a: Array) -> Array:
    zeros = _leading_zeros(a := np.where(a < 0, ~a, a))
    found = zeros if "shiftamt" in form.modifiers else 8 * a.itemsize - 1 - zeros
    return np.where(a == 0, np.uint32(0xFFFFFFFF), found)


def _permute(a: Array, b: Array, selector: Array) -> Array:
    both, result = b.astype("u8") << 32 | a, np.zeros(1, "u8")
    for position in range(4):
        choice = selector >> 4 * position
        byte = both >> 8 * (choice & 7) & 255
        result = result | np.where(choice & 8, (byte >> 7) * 255, byte) << 8 * position
    return result.astype("u4")


def _lookup(a: Array, b: Array, c: Array, table: Array) -> Array:
    result = np.zeros(1, "u4")
    for bit in range(8):
        matches = (a if bit & 4 else ~a) & (b if bit & 2 else ~b) & (c if bit & 1 else ~c)
        result = result | matches * (table >> bit & 1)
    return result


def _parts(a: Array, type_: str, count: int) -> Array:
    """A row for each word, of the narrow integers that are packed in it."""
    narrow = DTYPES[f"{type_[0]}{32 // count}"]
    return np.ascontiguousarray(a).view(narrow).reshape(-1, count)


def _dot_product(form: Form, a: Array, b: Array, c: Array) -> Array:
    """dp4a takes four bytes of each side. dp2a takes two halves, and the low or high two bytes."""
    count, start = int(form.name[2]), 2 * ("hi" in form.modifiers)
    x, y = _parts(a, form.types[0], count), _parts(b, form.types[1], 4)[:, start : start + count]
    return np.asarray((x.astype("i4") * y).sum(axis=1, dtype="i4") + c)


def _on_halves(form: Form, *operands: Array) -> Array:
    ufunc = {"add": np.add, "min": np.minimum, "max": np.maximum}[form.name]
    return np.asarray(ufunc(*(_parts(x, form.types[0], 2) for x in operands))).ravel().view("u4")


def _pack_bytes(form: Form, a: Array, b: Array, rest: Array) -> Array:
    high, low = (_saturate(x, DTYPES[form.types[0]]).view("u1").astype("u4") for x in (a, b))
    return np.asarray(rest << 16 | high << 8 | low)


def _low_24(a: Array) -> Array:
    return a << 8 >> 8


def _add_saturating(sign: int) -> Builder:
    return row(lambda a, b: _saturate(_widened(a) + sign * _widened(b), a.dtype), "t t -> t")


def _compare(form: Form) -> Operation:
    """setp gives predicates. set gives 1.0, or all ones, in the type that it names first."""
    source, target = form.types[-1], form.types[0]
    test, combine = _TESTS[form.among(_TESTS)], _COMBINERS.get(form.among(_COMBINERS))
    ftz = "ftz" in form.modifiers
    needs_decoding = ftz or "f16" in source

    def function(a: Array, b: Array, *other: Array) -> Any:
        if needs_decoding:
            a, b = values_of(source, a, ftz), values_of(source, b, ftz)
        holds = test(a, b)
        answers = list(holds.T) if holds.ndim == 2 else [holds, ~holds]
        if combine:
            answers = [combine(answer, *other) for answer in answers]
        if form.name == "setp":
            return tuple(answers)
        holds = np.stack(answers, axis=1) if holds.ndim == 2 else answers[0]
        if "f" in target:
            return stored_as(target, holds.astype("f8"))
        all_ones = -holds.astype(f"i{DTYPES[target].itemsize // holds.ndim}")
        return all_ones.ravel().view(DTYPES[target])

    operands = (source, source, "pred") if combine else (source, source)
    return Operation(("pred", "pred") if form.name == "setp" else (target,), operands, function)


# PTX allows .sat only between the types for which it could change the value.
_NARROWING = ",".join(
    f"{to}.{source}"
    for to, source in itertools.product(expand("{u,s}{8,16,32,64}"), repeat=2)
    if not np.can_cast(DTYPES[source], DTYPES[to])
)
_BY_ZERO = (lambda _, b: b == 0, "divides by zero")
ROWS: dict[str, Builder] = {
    **floating_point.ROWS,
    f"add.{_INTEGERS}": row(np.add, "t t -> t"),
    f"sub.{_INTEGERS}": row(np.subtract, "t t -> t"),
    "add.sat.s32": _add_saturating(1),
    "sub.sat.s32": _add_saturating(-1),
    f"mul.lo.{_INTEGERS}": row(np.multiply, "t t -> t"),
    f"mad.lo.{_INTEGERS}": row(lambda a, b, c: a * b + c, "t t t -> t"),
    f"mul.hi.{_INTEGERS}": row(_high_product, "t t -> t"),
    f"mad.hi.{_INTEGERS}": row(lambda a, b, c: _high_product(a, b) + c, "t t t -> t"),
    "mul.wide.{u16,u32,s16,s32}": row(lambda a, b: _widened(a) * _widened(b), "t t -> w"),
    "mad.wide.{u16,u32,s16,s32}": row(lambda a, b, c: _widened(a) * _widened(b) + c, "t t w -> w"),
    "mul24.lo.{u32,s32}": row(lambda a, b: _low_24(a) * _low_24(b), "t t -> t"),
    "{add.cc,addc,addc.cc,sub.cc,subc,subc.cc}.{u32,s32,u64,s64}": _with_carry,
    "{mad.lo.cc,mad.hi.cc,madc.lo,madc.hi,madc.lo.cc,madc.hi.cc}.{u32,s32,u64,s64}": _with_carry,
    f"div.{_INTEGERS}": row(lambda a, b: (a - np.fmod(a, b)) // b, "t t -> t", undefined=_BY_ZERO),
    f"rem.{_INTEGERS}": row(np.fmod, "t t -> t", undefined=_BY_ZERO),
    f"min.{_INTEGERS}": row(np.minimum, "t t -> t"),
    f"max.{_INTEGERS}": row(np.maximum, "t t -> t"),
    f"sad.{_INTEGERS}": row(lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, "t t t -> t"),
    "abs.{s16,s32,s64}": row(np.abs, "t -> t"),
    "neg.{s16,s32,s64}": row(np.negative, "t -> t"),
    "{dp4a,dp2a.lo,dp2a.hi}.{u32,s32}.{u32,s32}": row(_dot_product, "form d t s32 -> s32"),
    "{add,min,max}.{u16x2,s16x2}": row(_on_halves, "form t t -> t"),
    "min.relu.s32": row(lambda a, b: np.minimum(a, b).clip(0), "t t -> t"),
    "max.relu.s32": row(lambda a, b: np.maximum(a, b).clip(0), "t t -> t"),
    "cvt.pack.sat.{u8,s8}.s32.b32": row(_pack_bytes, "form s32 s32 t -> t"),
    "and.{pred,b16,b32,b64}": row(np.bitwise_and, "t t -> t", moves_bits=True),
    "or.{pred,b16,b32,b64}": row(np.bitwise_or, "t t -> t", moves_bits=True),
    "xor.{pred,b16,b32,b64}": row(np.bitwise_xor, "t t -> t"),
    "not.{pred,b16,b32,b64}": row(np.invert, "t -> t", moves_bits=True),
    f"cnot.{_BITS}": row(lambda a: (a == 0).astype(a.dtype), "t -> t"),
    "lop3.b32": row(_lookup, "t t t t -> t"),
    f"shl.{_BITS}": row(_shift_left, "t u32 -> t", moves_bits=True),
    "shr.{b,u,s}{16,32,64}": row(_shift_right, "t u32 -> t", moves_bits=True),
    "shf.{l,r}.{clamp,wrap}.b32": row(_funnel_shift, "form t t u32 -> t", moves_bits=True),
    "bfe.{u32,u64,s32,s64}": row(_extract_field, "t u32 u32 -> t", moves_bits=True),
    "bfi.{b32,b64}": row(_insert_field, "t t u32 u32 -> t", moves_bits=True),
    "prmt.b32": row(_permute, "t t t -> t", moves_bits=True),
    "popc.{b32,b64}": row(_count_ones, "t -> u32"),
    "clz.{b32,b64}": row(_leading_zeros, "t -> u32"),
    "brev.{b32,b64}": row(_reverse, "t -> t", moves_bits=True),
    "bfind{,.shiftamt}.{u32,u64,s32,s64}": row(_find_top_bit, "form t -> u32"),
    "selp.{b16,b32,b64,u16,u32,u64,s16,s32,s64,f32,f64}": row(
        lambda a, b, first: np.where(first, a, b), "t t pred -> t", moves_bits=True
    ),
    "cvt.{u,s}{8,16,32,64}.{u,s}{8,16,32,64}": row(_convert, "form t -> d", moves_bits=True),
    f"cvt.sat.{{{_NARROWING}}}": row(_convert, "form t -> d"),
    f"setp.{{eq,ne}}{_COMBINER}.{{b16,b32,b64}}": _compare,
    f"setp.{{eq,ne,lt,le,gt,ge}}{_COMBINER}.{_INTEGERS}": _compare,
    f"setp.{{lo,ls,hi,hs}}{_COMBINER}.{{u16,u32,u64}}": _compare,
    f"setp.{_FLOAT_TEST}{_COMBINER}.{{f32,ftz.f32,f64}}": _compare,
    f"setp.{_FLOAT_TEST}.{{f16,f16x2,ftz.f16,ftz.f16x2,bf16,bf16x2}}": _compare,
    "set.{eq,ne,lt,le,gt,ge}.{u32,s32,f32}.{u32,s32,u64,s64}": _compare,
    f"set.{_FLOAT_TEST}.{{u32,s32,f32}}.{{f32,f64}}": _compare,
    f"set.{_FLOAT_TEST}.{{f16.f16,f16x2.f16x2,u32.f16x2}}": _compare,
    f"set.{_FLOAT_TEST}.{{bf16.bf16,bf16x2.bf16x2,u32.bf16x2,u32.f16,u32.bf16}}": _compare,
}


@functools.cache
def table() -> dict[Form, tuple[str, Builder]]:
    """Every form, with the way to spell it and the way to build it."""
    return {
        Form.of(opcode): (opcode, builder)
        for pattern, builder in ROWS.items()
        for opcode in expand(pattern)
    }


@functools.cache
def operation(opcode: str) -> Operation | None:
    row = table().get(form := Form.of(opcode))
    return row[1](form) if row else None
