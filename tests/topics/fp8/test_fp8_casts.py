import math

import gfloat
import numpy as np
import pytest
import torch
from fp8_oracle import FORMATS, mismatches, rounded
from hypothesis import given
from hypothesis import strategies as st

from explore.topics import fp8
from explore.topics.fp8 import formats

each_format = pytest.mark.parametrize("fmt", FORMATS)


def hard_values(fmt, dtype):
    """Every code, every midpoint (that past the largest too), and the neighbours of each."""
    codes = gfloat.decode_ndarray(FORMATS[fmt], np.arange(256))
    finite = np.unique(np.abs(codes[np.isfinite(codes)]))
    ladder = np.append(finite, 2 * finite[-1] - finite[-2])
    limits = np.finfo(dtype)
    ends = [np.inf, limits.max, limits.tiny, limits.smallest_subnormal]
    x = np.concatenate([codes, ladder, (ladder[1:] + ladder[:-1]) / 2, ends]).astype(dtype)
    with np.errstate(over="ignore"):
        x = np.concatenate([x, np.nextafter(x, dtype(np.inf)), np.nextafter(x, dtype(-np.inf))])
    return np.concatenate([x, -x])


@pytest.mark.quick
@each_format
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_code_and_midpoint_matches_gfloat(fmt, dtype):
    x = hard_values(fmt, dtype)
    expected = rounded(x, fmt)
    assert mismatches(fp8.fake_quantize(torch.from_numpy(x), fmt), expected) == 0
    stored = fp8.quantize(torch.from_numpy(x), fmt)
    assert stored.dtype == getattr(torch, f"float8_{fmt}", torch.float8_e4m3fn)
    for name in (stored.dtype, str(stored.dtype), fmt.upper()):
        assert mismatches(fp8.fake_quantize(torch.from_numpy(x), name), expected) == 0
    bits = stored.view(torch.uint8).numpy().astype(int)
    assert mismatches(gfloat.decode_ndarray(FORMATS[fmt], bits), expected) == 0
    assert mismatches(fp8.dequantize(stored), expected) == 0


@each_format
def test_those_values_catch_faulty_casts(fmt):
    x, form = hard_values(fmt, np.float64), formats.FORMATS[fmt]
    right = rounded(x, fmt)
    with np.errstate(all="ignore"):
        away = gfloat.round_ndarray(FORMATS[fmt], x, gfloat.RoundMode.TiesToAway, sat=True)
        faults = {
            "no saturation": gfloat.round_ndarray(FORMATS[fmt], x),
            "ties away": away,
            "rounded twice": rounded(x.astype(np.float32), fmt),
            "no subnormals": np.where(np.abs(right) < form.min_normal, 0 * right, right),
            "the wrong zero": right + 0.0 if FORMATS[fmt].has_nz else np.copysign(right, x),
            "NaN lost": np.nan_to_num(right),
        }
    assert [name for name, wrong in faults.items() if not mismatches(wrong, right)] == []


@each_format
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value(fmt, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    back = fp8.fake_quantize(x, fmt)
    assert back.dtype == dtype
    assert mismatches(back.double(), rounded(x.double(), fmt)) == 0


@each_format
def test_the_threaded_loop_on_random_bits(fmt):
    bits = np.random.default_rng(0).integers(2**32, size=2**21 + 3, dtype=np.uint32)
    x, threads = torch.from_numpy(bits.view(np.float32)), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        back = fp8.fake_quantize(x, fmt, 3.0)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)
    assert mismatches(back, rounded(x * 3, fmt).astype(np.float32) / np.float32(3)) == 0


@given(
    st.lists(st.floats(width=32), min_size=1, max_size=40),
    st.floats(2.0**-40, 2.0**40, width=32),
    st.sampled_from(list(FORMATS)),
)
def test_any_scale_multiplies_and_divides_in_fp32(values, scale, fmt):
    x, q = np.array(values, np.float32), np.float32(scale)
    with np.errstate(all="ignore"):
        expected = rounded(x * q, fmt).astype(np.float32) / q
    assert mismatches(fp8.fake_quantize(x, fmt, scale), expected) == 0
    assert mismatches(fp8.fake_quantize(x, fmt, torch.full(x.shape, scale)), expected) == 0
    assert mismatches(fp8.dequantize(fp8.quantize(x, fmt, scale), scale), expected) == 0


@pytest.mark.parametrize(
    ("x", "fmt", "expected"),
    [
        (465, "e4m3", 448),
        (61440, "E5M2", 57344),
        (-math.inf, "e5m2", -57344),
        (1.0625 + 1e-12, "e4m3", 1.125),
    ],
)
def test_where_a_bare_torch_cast_goes_wrong(x, fmt, expected):
    assert fp8.fake_quantize(x, fmt).tolist() == expected == fp8.quantize(x, fmt).float().tolist()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_rounding_up_never_reaches_infinity(dtype):
    x = torch.tensor([torch.finfo(dtype).max], dtype=dtype)
    scale = fp8.scale_for(x, "e4m3", "floor")
    assert fp8.fake_quantize(x, "e4m3", scale) == x
    assert fp8.dequantize(fp8.quantize(x, "e4m3", scale), scale).isfinite()


def test_out_may_be_the_input_strided_or_overlapping():
    x = torch.randn(6, 10, generator=torch.Generator().manual_seed(0))
    expected = torch.from_numpy(rounded(x, "e4m3")).float()
    same, strided, buffer = x.clone(), torch.empty(10, 6).T, torch.zeros(61)
    buffer[:60] = x.flatten()
    shifted = (buffer[:60].view(6, 10), buffer[1:].view(6, 10))
    for source, out in [(same, same), (x, strided), (x.T.contiguous().T, x.clone()), shifted]:
        assert fp8.fake_quantize(source, "e4m3", out=out) is out
        assert torch.equal(out, expected)


def test_inputs_as_people_have_them():
    weight = torch.nn.Parameter(torch.tensor([[1.1, 17.0], [3.3, 0.0]]))
    rows = torch.tensor([[1.0], [1000.0]])
    assert fp8.fake_quantize(weight, "e4m3", rows).flatten().tolist() == pytest.approx(
        [1.125, 16, 0.448, 0]
    )
    assert weight[0, 1] == 17
    assert fp8.fake_quantize(np.array([17, 19], ">i4")[::-1], "e4m3").tolist() == [20, 16]
    assert fp8.quantize(torch.empty(0, 3), "e4m3").shape == (0, 3)
    with torch.inference_mode():
        out = torch.empty(1)
        assert fp8.fake_quantize(torch.tensor([17.0]), "e4m3", out=out) == 16


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda x: fp8.fake_quantize(x, "e4m4"), "Unknown format 'e4m4'. Did you mean 'e4m3'"),
        (lambda x: fp8.fake_quantize(x, "e4m3", 0), "positive and finite in fp32; found 0"),
        (lambda x: fp8.quantize(x, "e4m3", 1e39), "found inf"),
        (lambda x: fp8.quantize(x, "e4m3", torch.ones(3)), r"broadcast to x, \[4\]; found \[3\]"),
        (lambda x: fp8.fake_quantize(x, "e4m3", out=x.half()), r"found float16 \[4\]"),
        (lambda x: fp8.fake_quantize(x * 1j, "e4m3"), "real numbers"),
        (lambda x: fp8.fake_quantize("1.5", "e4m3"), "must hold numbers; found str"),
        (fp8.dequantize, "must be an FP8 tensor"),
    ],
)
def test_bad_input_is_named(call, said):
    with pytest.raises(ValueError, match=said):
        call(torch.ones(4))
