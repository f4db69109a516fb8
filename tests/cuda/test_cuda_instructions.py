"""Each instruction, run through the whole simulator, against an implementation that is not ours."""

import math
import operator
import re
import shutil
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import gfloat
import ml_dtypes
import numpy as np
import pytest
from gfloat import formats
from instruction_probes import Probe, probes

from explore import cuda

PROBES = {probe.opcode: probe for probe in probes()}
MODES = {
    "rn": gfloat.RoundMode.TiesToEven,
    "rz": gfloat.RoundMode.TowardZero,
    "rm": gfloat.RoundMode.TowardNegative,
    "rp": gfloat.RoundMode.TowardPositive,
}
FLOATS = {
    "f64": (np.float64, formats.format_info_binary64),
    "f32": (np.float32, formats.format_info_binary32),
    "f16": (np.float16, formats.format_info_binary16),
    "bf16": (ml_dtypes.bfloat16, formats.format_info_bfloat16),
    "e4m3": (ml_dtypes.float8_e4m3fn, formats.format_info_ocp_e4m3),
    "e5m2": (ml_dtypes.float8_e5m2, formats.format_info_ocp_e5m2),
}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def matching(pattern):
    chosen = [probe for opcode, probe in PROBES.items() if re.fullmatch(pattern, opcode)]
    assert chosen, pattern
    return chosen


def numbers(bits, type_):
    """Python's integers, or float64."""
    if type_ in FLOATS:
        dtype = np.dtype(FLOATS[type_][0])
        return bits.astype(f"u{dtype.itemsize}").view(dtype).astype("f8")
    if type_ in ("pred", "carry"):
        return bits.tolist()
    return (
        bits.astype(f"u{int(type_[1:]) // 8}")
        .view(f"{'ui'[type_[0] == 's']}{int(type_[1:]) // 8}")
        .tolist()
    )


def run(probe):
    inputs = probe.inputs()
    given = [numbers(row, type_) for row, type_ in zip(inputs, probe.operands, strict=True)]
    return given, probe.run(inputs, "cpu")


def assert_same(ours, theirs, what):
    np.testing.assert_array_equal(ours, theirs, what)
    assert (np.signbit(ours) == np.signbit(theirs))[~np.isnan(ours)].all(), what


def quotient(a, b):
    return int(Fraction(a, b))  # which truncates, as C does


def permute(a, b, selector):
    source = (b << 32 | a).to_bytes(8, "little")
    picks = [selector >> 4 * k & 15 for k in range(4)]
    return int.from_bytes(
        [-(source[p - 8] > 127) % 256 if p > 7 else source[p] for p in picks], "little"
    )


def extract(n, signed, a, start, length):
    bits = [(a >> min(start + i, n - 1) & 1) * (signed or start + i < n) for i in range(length)]
    return sum(bit << i for i, bit in enumerate(bits)) - (
        (signed and bits and bits[-1] << length) or 0
    )


# Each takes the type's width, and then the operands.
INTEGER_ORACLES = {
    r"add\.[us]\d+": lambda n, a, b: a + b,
    r"sub\.[us]\d+": lambda n, a, b: a - b,
    r"add\.sat\.s32": lambda n, a, b: min(max(a + b, -(2**31)), 2**31 - 1),
    r"mul\.(lo|wide)\..*": lambda n, a, b: a * b,
    r"mul\.hi\..*": lambda n, a, b: a * b >> n,
    r"mad\.(lo|wide)\.[us]\d+": lambda n, a, b, c: a * b + c,
    r"mad\.hi\.[us]\d+": lambda n, a, b, c: (a * b >> n) + c,
    r"madc\.hi\.[us]\d+": lambda n, a, b, c, carry: (a * b >> n) + c + carry,
    r"div\.[us]\d+": lambda n, a, b: quotient(a, b),
    r"rem\.[us]\d+": lambda n, a, b: a - b * quotient(a, b),
    r"min\.[us]\d+": lambda n, a, b: min(a, b),
    r"max\.[us]\d+": lambda n, a, b: max(a, b),
    r"max\.relu\.s32": lambda n, a, b: max(a, b, 0),
    r"min\.relu\.s32": lambda n, a, b: max(min(a, b), 0),
    r"dp2a\.hi\.s32\.u32": lambda n, a, b, c: (
        c + ((a + 2**15) % 2**16 - 2**15) * (b >> 16 & 255) + (a >> 16) * (b >> 24)
    ),
    r"cvt\.pack\.sat\.s8.*": lambda n, a, b, c: (
        c << 16 | min(max(a, -128), 127) % 256 << 8 | min(max(b, -128), 127) % 256
    ),
    r"abs\.s\d+": lambda n, a: abs(a),
    r"sad\..*": lambda n, a, b, c: abs(a - b) + c,
    r"xor\.b\d+": lambda n, a, b: a ^ b,
    r"shl\..*": lambda n, a, by: a << min(by, n),
    r"shr\..*": lambda n, a, by: a >> min(by, n),
    r"shf\.l\.wrap\.b32": lambda n, a, b, by: (b << 32 | a) << by % 32 >> 32,
    r"shf\.r\.clamp\.b32": lambda n, a, b, by: (b << 32 | a) >> min(by, 32),
    r"popc\..*": lambda n, a: a.bit_count(),
    r"clz\..*": lambda n, a: n - a.bit_length(),
    r"bfind\.[us]\d+": lambda n, a: (~a if a < 0 else a).bit_length() - 1,
    r"brev\..*": lambda n, a: int(f"{a:0{n}b}"[::-1], 2),
    r"bfe\.u\d+": lambda n, *given: extract(n, False, *given),
    r"bfe\.s\d+": lambda n, *given: extract(n, True, *given),
    r"bfi\..*": lambda n, a, b, at, size: b & ~(2**size - 1 << at) | a % 2**size << at,
    r"prmt\.b32": lambda n, *given: permute(*given),
    r"cvt\.[us]\d+\.[us]\d+": lambda n, a: a,
    r"cvt\.sat\.s8\.[us]\d+": lambda n, a: min(max(a, -128), 127),
    r"cvt\.sat\.u32\.[us]\d+": lambda n, a: min(max(a, 0), 2**32 - 1),
    r"setp\.lt\.[us]\d+": lambda n, a, b: a < b,
    r"setp\.ge\.xor\.[us]\d+": lambda n, a, b, c: (a >= b) != c,
}


@pytest.mark.parametrize("pattern", INTEGER_ORACLES)
def test_integers_agree_with_python_s(pattern):
    for probe in matching(pattern):
        given, outputs = run(probe)
        width, result = int(probe.operands[0][1:]), probe.results[0]
        modulus = 2 if result == "pred" else 2 ** int(result[1:])
        expected = [
            INTEGER_ORACLES[pattern](width, *row) % modulus for row in zip(*given, strict=True)
        ]
        assert outputs[0].tolist() == expected, probe.opcode


def test_carries_chain_as_in_one_wide_integer():
    (a, b, carry), (low, out) = run(PROBES["addc.cc.u64"])
    exact = [divmod(x + y + c, 2**64) for x, y, c in zip(a, b, carry, strict=True)]
    assert list(zip(out.tolist(), low.tolist(), strict=True)) == exact
    # As on an H100, the flag of a subtraction is 1 where nothing is borrowed.
    (a, b, carry), (low, out) = run(PROBES["subc.cc.u32"])
    exact = [divmod(x - y - (1 - c), 2**32) for x, y, c in zip(a, b, carry, strict=True)]
    assert [(o - 1, d) for o, d in zip(out.tolist(), low.tolist(), strict=True)] == exact


@pytest.mark.quick
@pytest.mark.parametrize("mode", MODES)
def test_narrowing_agrees_with_gfloat(mode):
    for probe in matching(rf"cvt\.{mode}\.(f32|f16|bf16)\.(f64|f32|f16|bf16|[us](8|16|32))"):
        ((given,), outputs), target = run(probe), probe.results[0]
        expected = gfloat.round_ndarray(FLOATS[target][1], np.array(given, "f8"), MODES[mode])
        assert_same(numbers(outputs[0], target), expected, probe.opcode)


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_fp8_agrees_with_ml_dtypes(name):
    dtype = FLOATS[name][0]
    (high, low), outputs = run(PROBES[f"cvt.rn.satfinite.{name}x2.f32"])
    top = float(ml_dtypes.finfo(dtype).max)
    for given, shift in ((low, 0), (high, 8)):
        expected = given.clip(-top, top).astype("f4").astype(dtype).astype("f8")
        assert_same(numbers(outputs[0] >> shift, name), expected, name)
    codes = np.arange(1024, dtype="u8")[None] % 256
    widened = PROBES[f"cvt.rn.f16x2.{name}x2"].run(codes, "cpu")[0]
    assert_same(numbers(widened, "f16"), numbers(codes[0], name), name)


def rounded(exact, type_, mode):
    """By the definition: the neighbours of a rational number, and the mode's choice among them."""
    info = FLOATS[type_][1]
    size = abs(exact)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= Fraction(2) ** exponent > size
    step = Fraction(2) ** (max(exponent, 1 - info.bias) - info.precision + 1)
    whole = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode](exact / step)
    if abs(whole * step) <= info.max:
        return float(whole * step)
    overflows = mode == "rn" or mode == ("rp" if exact > 0 else "rm")
    return (math.inf if overflows else info.max) * (1 if exact > 0 else -1)


EXACT = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": lambda a, b, c: a * b + c,
    "cvt": lambda a: a,
}


@pytest.mark.parametrize("mode", MODES)
def test_arithmetic_is_rounded_once(mode):
    forms = rf"(add|sub|mul|div|fma)\.{mode}\.(f64|f32|f16|bf16)|cvt\.{mode}\.f(32|64)\.[us]64"
    for probe in matching(forms):
        (given, outputs), type_, name = run(probe), probe.results[0], probe.opcode[:3]
        for result, *row in list(zip(numbers(outputs[0], type_), *given, strict=True))[::3]:
            if all(map(math.isfinite, row)) and not (name == "div" and row[1] == 0):
                exact = EXACT[name](*map(Fraction, row))
                assert result == rounded(exact, type_, mode), (probe.opcode, row)
            else:
                np.testing.assert_equal(result, EXACT[name](*row), probe.opcode)


def test_floats_become_integers_by_each_mode_and_saturate():
    ways = {"rni": round, "rzi": math.trunc, "rmi": math.floor, "rpi": math.ceil}
    for probe in matching(r"cvt\.r.i\.[us]\d+\.f(32|64)"):
        ((given,), outputs), target = run(probe), probe.results[0]
        limits = np.iinfo(f"{'ui'[target[0] == 's']}{int(target[1:]) // 8}")
        for x, result in zip(given.clip(-1e30, 1e30), numbers(outputs[0], target), strict=True):
            if not math.isnan(x):
                assert result == min(max(ways[probe.opcode[4:7]](x), limits.min), limits.max)


def test_comparisons_and_extremes_treat_nan_as_ptx_says():
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        for suffix in ("", "u"):
            for probe in matching(rf"setp\.{name}{suffix}\.(f64|f32|f16|bf16)"):
                (a, b), outputs = run(probe)
                expected = np.where(
                    np.isnan(a) | np.isnan(b), bool(suffix), getattr(operator, name)(a, b)
                )
                assert (outputs[0] == expected).all(), probe.opcode
    for form, oracle in {"min": np.fmin, "max": np.fmax, "max.NaN": np.maximum}.items():
        (a, b), outputs = run(PROBES[f"{form}.f32"])
        np.testing.assert_array_equal(numbers(outputs[0], "f32"), oracle(a, b))
    (a, b), outputs = run(PROBES["min.xorsign.abs.f32"])
    sign = np.where(np.signbit(a) == np.signbit(b), 1, -1)
    assert_same(numbers(outputs[0], "f32"), sign * np.fmin(abs(a), abs(b)), "xorsign")


def test_a_packed_pair_is_two_of_the_plain_instruction():
    for probe in matching(r"(add|mul|fma|max|neg).*[fsu]16x2"):
        inputs, plain = probe.inputs(), PROBES[probe.opcode.removesuffix("x2")]
        low, high = (plain.run(inputs >> shift & 0xFFFF, "cpu") for shift in (0, 16))
        assert (probe.run(inputs, "cpu") == high << 16 | low).all(), probe.opcode


def test_warp_instructions_agree_with_a_loop_over_each_warp():
    oracles = {
        "redux.sync.add.u32": lambda warp, own: sum(warp) % 2**32,
        "redux.sync.max.u32": lambda warp, own: max(warp),
        "vote.sync.ballot.b32": lambda warp, own: sum(v << k for k, v in enumerate(warp)),
        "vote.sync.uni.pred": lambda warp, own: len(set(warp)) == 1,
        "match.any.sync.b64": lambda warp, own: sum((v == own) << k for k, v in enumerate(warp)),
    }
    for opcode, oracle in oracles.items():
        (given,), outputs = run(PROBES[opcode])
        assert outputs[0].tolist() == [
            oracle(given[t - t % 32 :][:32], v) for t, v in enumerate(given)
        ]


@pytest.mark.parametrize("opcode", ["add.rn.xyz.f32", "min.abs.f32", "add.f32.f32"])
def test_a_modifier_that_is_not_modelled_is_never_ignored(opcode):
    probe = Probe(opcode, ("f32",), ("f32", "f32"))
    with pytest.raises(cuda.NotModelled, match=rf"{opcode}, on line \d+"):
        probe.run(probe.inputs(), "cpu")


def test_every_form_in_the_table_runs_and_is_one_that_nvidia_s_assembler_knows(tmp_path):
    for probe in PROBES.values():
        assert probe.run(probe.inputs(), "cpu").any(), probe.opcode
    wheels = [file for entry in sys.path for file in Path(entry).glob("nvidia/*/bin/ptxas")]
    if not (ptxas := next(iter(wheels), shutil.which("ptxas"))):
        pytest.skip("ptxas is missing: install the nvrtc extra")
    head, entry = re.match(r"(?s)(.*?)(\.visible.*?)\{", PROBES["add.u32"].ptx).groups()
    bodies = ["{" + p.ptx.partition("{")[2].replace("ret;", "") for p in PROBES.values()]
    kernels = [  # of twenty forms each, since ptxas takes its time for each kernel
        f"{entry.replace('probe', f'p{n}')}{{{''.join(bodies[n : n + 20])}}}\n"
        for n in range(0, len(bodies), 20)
    ]
    (tmp_path / "all.ptx").write_text(head + "".join(kernels))
    subprocess.run([ptxas, "-arch=sm_90", "-O0", "all.ptx"], cwd=tmp_path, check=True)
