"""The floating-point instructions: arithmetic, approximations and conversions."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from explore.cuda.simulator import floats
from explore.cuda.simulator.floats import FORMATS, TO_INTEGER, Array
from explore.cuda.simulator.operations import DTYPES, Builder, Form, Operation, row

_MODE = "{rn,rz,rm,rp}"
_WHOLE = "{rni,rzi,rmi,rpi}"
_INTEGER = "{u8,u16,u32,u64,s8,s16,s32,s64}"
_ARITY = {"add": 2, "sub": 2, "mul": 2, "div": 2, "min": 2, "max": 2, "fma": 3, "mad": 3}
_NATIVE = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}


def values_of(type_: str, stored: Array, ftz: bool) -> Array:
    """An operand as float64. A packed pair gives two columns, with the low half first."""
    name = type_.removesuffix("x2")
    if name != type_:
        stored = np.ascontiguousarray(stored).view(f"u{stored.itemsize // 2}").reshape(-1, 2)
    values = floats.decode(name, stored)
    return floats.flush(name, values) if ftz else values


def stored_as(type_: str, values: Array) -> Array:
    stored = floats.encode(type_.removesuffix("x2"), values)
    return stored.ravel().view(DTYPES[type_])


def _finish(form: Form, ftz: bool, near: Array, error: Array | None = None) -> Array:
    """Round a result, apply the modifiers that limit it, and store it."""
    name = form.types[0].removesuffix("x2")
    values = floats.round_to(name, form.among(TO_INTEGER, "rn"), near, error)
    if ftz:
        values = floats.flush(name, values)
    if "sat" in form.modifiers:
        values = np.where(values > 0, np.minimum(values, 1), 0.0)
    if "relu" in form.modifiers:
        values = np.where(values <= 0, 0.0, values)
    if "satfinite" in form.modifiers:
        values = values.clip(-FORMATS[name].largest, FORMATS[name].largest)
    return stored_as(form.types[0], values)


def _elementwise(form: Form, exact: Callable[..., floats.Exact]) -> Operation:
    (type_,), ftz = form.types, "ftz" in form.modifiers

    def function(*operands: Array) -> Array:
        return _finish(form, ftz, *exact(*(values_of(type_, x, ftz) for x in operands)))

    halves_apart = type_.endswith("x2") and form.name not in ("min", "max")
    return Operation(form.types, form.types * _ARITY.get(form.name, 1), function, halves_apart)


def _arithmetic(form: Form) -> Operation:
    name, mode = form.name.replace("mad", "fma"), form.among(TO_INTEGER, "rn")
    if form.types == ("f32",) and name in _NATIVE and form.modifiers <= {"rn"}:

        def native(a: Array, b: Array) -> Array:
            result: Array = _NATIVE[name](a, b)
            result.view("u4")[np.isnan(result)] = FORMATS["f32"].nan
            return result

        return Operation(form.types, form.types * 2, native)
    if form.types == ("f64",):
        return _elementwise(form, functools.partial(floats.double, name, mode))
    return _elementwise(form, functools.partial(floats.NARROW[name], mode))


def _of(function: Callable[..., Any]) -> Builder:
    return lambda form: _elementwise(form, lambda *operands: (function(*operands), None))


def _extreme(form: Form) -> Operation:
    """min and max, for which -0 is below +0, and a NaN loses unless .NaN is given."""

    def choose(a: Array, b: Array) -> Array:
        below = (a < b) | ((a == b) & np.signbit(a))
        first = below if form.name == "min" else (a >= b) & ~below
        return np.where(first | np.isnan(a if "NaN" in form.modifiers else b), a, b)

    def by_size(a: Array, b: Array) -> Any:
        return np.copysign(choose(np.abs(a), np.abs(b)), np.copysign(1, a) * np.copysign(1, b))

    return _of(by_size if "xorsign" in form.modifiers else choose)(form)


def _of_turns(function: Callable[[Array], Array]) -> Builder:
    """The device first scales an angle to turns, in f32 and toward zero: a large one loses bits."""
    per_radian = float(np.float32(0.5 / np.pi))
    return _of(
        lambda a: function(2 * np.pi * np.fmod(floats.round_to("f32", "rz", a * per_radian), 1))
    )


def _upper_word(function: Callable[[Array], Array]) -> Builder:
    """The f64 approximations that read and write only the upper 32 bits."""

    def upper(values: Array) -> Array:
        return np.asarray((values.view("u8") >> 32 << 32).view("f8"))

    return _of(lambda a: np.where(np.isnan(a), a, upper(function(upper(a)))))


def _test(form: Form) -> Operation:
    smallest = 2.0 ** FORMATS[form.types[0]].min_exponent
    tests: dict[str, Callable[..., Any]] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda a: ~np.isnan(a),
        "notanumber": np.isnan,
        "normal": lambda a: np.isfinite(a) & ((np.abs(a) >= smallest) | (a == 0)),
        "subnormal": lambda a: (np.abs(a) < smallest) & (a != 0),
    }
    return Operation(("pred",), form.types, tests[form.among(tests)])


def _convert(form: Form) -> Operation:
    target, source = form.types
    # In a conversion, .ftz concerns f32 alone. On the way to f16, an H100 ignores it.
    ftz = "ftz" in form.modifiers and target != "f16"
    whole = form.among(("rni", "rzi", "rmi", "rpi"))
    packs_two = target.endswith("x2") and not source.endswith("x2")

    def function(*operands: Array) -> Array:
        if source[0] in "us":
            return _finish(form, False, *floats.from_integer(operands[0]))
        given = [values_of(source, x, ftz and source == "f32") for x in operands]
        values = np.stack(np.broadcast_arrays(*given[::-1]), axis=1) if packs_two else given[0]
        if whole:
            values = TO_INTEGER[whole[:2]](values)
        if target[0] in "us":
            return _to_integer(values, DTYPES[target], source)
        return _finish(form, ftz and target == "f32", values)

    operands = (source, source) if packs_two else (source,)
    return Operation((target,), operands, function, moves_bits=target.endswith("x2"))


def _to_integer(values: Array, dtype: np.dtype[Any], source: str) -> Array:
    limits = np.iinfo(dtype)
    result = np.nan_to_num(values).clip(limits.min, limits.max).astype(dtype)
    result[values >= limits.max] = limits.max
    if source == "f64" or dtype.itemsize == 8:  # otherwise a NaN becomes zero
        result.view(f"u{dtype.itemsize}")[np.isnan(values)] = 1 << limits.bits - 1
    return result


ROWS: dict[str, Builder] = {
    "{add,sub,mul}{,.rn,.rz,.rm,.rp}{,.ftz}{,.sat}.f32": _arithmetic,
    "{add,sub,mul}{,.rn,.rz,.rm,.rp}.f64": _arithmetic,
    "{add,sub,mul}{,.rn}{,.ftz}{,.sat}.{f16,f16x2}": _arithmetic,
    "{add,sub,mul}{,.rn}.{bf16,bf16x2}": _arithmetic,
    f"{{fma,mad}}.{_MODE}{{,.ftz}}{{,.sat}}.f32": _arithmetic,
    f"{{fma,mad}}.{_MODE}.f64": _arithmetic,
    "fma.rn{,.ftz}{,.sat,.relu}.{f16,f16x2}": _arithmetic,
    "fma.rn{,.relu}.{bf16,bf16x2}": _arithmetic,
    f"{{div,rcp,sqrt}}.{_MODE}.{{f32,ftz.f32,f64}}": _arithmetic,
    "{min,max}{,.ftz}{,.NaN}{,.xorsign.abs}.{f32,f16,f16x2}": _extreme,
    "{min,max}{,.NaN}{,.xorsign.abs}.{bf16,bf16x2}": _extreme,
    "{min,max}.f64": _extreme,
    "abs.{f32,f16,f16x2,ftz.f32,ftz.f16,ftz.f16x2,f64,bf16,bf16x2}": _of(np.abs),
    "neg.{f32,f16,f16x2,ftz.f32,ftz.f16,ftz.f16x2,f64,bf16,bf16x2}": _of(np.negative),
    "copysign.{f32,f64}": row(lambda sign, size: np.copysign(size, sign), "t t -> t"),
    "testp.{finite,infinite,number,notanumber,normal,subnormal}.{f32,f64}": _test,
    # The device approximates these. Here they are rounded from float64, so the last bits differ.
    "div.approx{,.ftz}.f32": _of(lambda a, b: a * floats.flush("f32", 1 / b)),
    "div.full{,.ftz}.f32": _of(np.divide),
    "rcp.approx{,.ftz}.f32": _of(np.reciprocal),
    "sqrt.approx{,.ftz}.f32": _of(np.sqrt),
    "rsqrt.approx.{f32,ftz.f32,f64}": _of(lambda a: 1 / np.sqrt(a)),
    "rcp.approx.ftz.f64": _upper_word(np.reciprocal),
    "rsqrt.approx.ftz.f64": _upper_word(lambda a: 1 / np.sqrt(a)),
    "sin.approx{,.ftz}.f32": _of_turns(np.sin),
    "cos.approx{,.ftz}.f32": _of_turns(np.cos),
    "lg2.approx{,.ftz}.f32": _of(np.log2),
    "ex2.approx.{f32,ftz.f32,f16,f16x2,ftz.bf16,ftz.bf16x2}": _of(np.exp2),
    "tanh.approx.{f32,f16,f16x2,bf16,bf16x2}": _of(np.tanh),
    # Conversions name the type of the result first.
    f"cvt.{_MODE}{{,.sat}}.{{f16,f32,f64}}.{_INTEGER}": _convert,
    f"cvt.{_MODE}.ftz.f32.{_INTEGER}": _convert,
    f"cvt.{_MODE}.bf16.{{u16,u32,u64,s16,s32,s64}}": _convert,
    f"cvt.{_WHOLE}{{,.sat}}.{_INTEGER}.{{f16,f32,f64}}": _convert,
    f"cvt.{_WHOLE}.ftz{{,.sat}}.{_INTEGER}.f32": _convert,
    f"cvt.{_WHOLE}.{_INTEGER}.bf16": _convert,
    "cvt{,.rni,.rzi,.rmi,.rpi}{,.sat}.{f16.f16,f32.f32,ftz.f32.f32,f64.f64}": _convert,
    f"cvt.{_WHOLE}.bf16.bf16": _convert,
    "cvt{,.sat}.{f32.f16,ftz.f32.f16,f64.f16,f64.f32,ftz.f64.f32}": _convert,
    "cvt.{f32.bf16,ftz.f32.bf16,f64.bf16,f16.bf16,bf16.f16}": _convert,
    f"cvt.{_MODE}{{,.sat}}.{{f16.f32,ftz.f16.f32,f16.f64,f32.f64,ftz.f32.f64}}": _convert,
    f"cvt.{_MODE}.{{bf16.f32,bf16.f64,bf16.f16,f16.bf16}}": _convert,
    "cvt.{rn,rz}{,.relu}{,.satfinite}.{f16,bf16,f16x2,bf16x2}.f32": _convert,
    "cvt.{rna,rna.satfinite,rn,rz,rn.relu,rz.relu}.tf32.f32": _convert,
    "cvt.rn.satfinite{,.relu}.{e4m3x2,e5m2x2}.{f32,f16x2}": _convert,
    "cvt.rn{,.relu}.f16x2.{e4m3x2,e5m2x2}": _convert,
}
