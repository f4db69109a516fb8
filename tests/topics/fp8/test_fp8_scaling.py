import itertools
import math

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st

from explore.topics import fp8
from explore.topics.fp8 import formats
from explore.topics.fp8.scaling import hadamard

each_format = pytest.mark.parametrize("fmt", formats.FORMATS)


def through(x, scaling, fmt="e4m3"):
    return fp8.fake_quantize(x, fmt, fp8.scale_for(x, fmt, scaling))


def wide(*shape):
    rng = torch.Generator().manual_seed(0)
    sizes = 2.0 ** torch.randint(-50, 50, (shape[0], 1), generator=rng)
    return torch.randn(shape, generator=rng) * sizes


@pytest.mark.parametrize(
    ("amax", "scaling", "back"),
    [
        (500, "trunc", 448),
        (500, "floor", 512),
        (895, "trunc", 448),
        (895, "floor", 896),
        (500, "exact", 500),
        (500, "mx_floor", 448),
        (500, "mx_ceil", 512),
        (448, "mx_ceil", 448),
    ],
)
def test_what_a_large_amax_comes_back_as(amax, scaling, back):
    assert through(torch.tensor([amax, 1.0]), scaling)[0] == pytest.approx(back, rel=1e-6)


def test_the_harness_takes_its_logarithm_in_fp32():
    amax = float(np.nextafter(np.float32(0.4375), np.float32(1)))
    assert math.trunc(math.log2(448 / amax)) == 9
    assert fp8.scale_for(amax, "e4m3") == 2**10


@given(st.floats(2.0**-100, 2.0**100, width=32), st.sampled_from([("e4m3", 448), ("e5m2", 57344)]))
def test_the_rules_against_their_formulas(amax, format_and_max):
    fmt, largest = format_and_max
    quotient = np.float32(largest) / np.float32(amax)
    power = float(np.float32(math.log2(quotient)))
    assert fp8.scale_for(amax, fmt, "trunc") == 2.0 ** math.trunc(power)
    assert fp8.scale_for(-amax, fmt, "floor") == 2.0 ** math.floor(power)
    assert fp8.scale_for(amax, fmt, "exact") == quotient
    assert fp8.scale_for(amax, fmt, fp8.Scaling("exact", margin=3)) == quotient / 8


@pytest.mark.parametrize("amax", [0, 1e-37, math.inf, math.nan])
def test_the_harness_falls_back_to_one(amax):
    assert fp8.scale_for(amax, "e4m3") == 1


@each_format
@pytest.mark.parametrize("scaling", fp8.SCALINGS)
def test_no_amax_makes_nan_of_finite_data(fmt, scaling):
    for amax in (0, 1e-45, 1e-37, 1.4e-36, 3.4e38, math.inf, math.nan):
        x = torch.zeros(130, 150)
        x[0, 0], x[0, 1] = amax, min(1.0, amax) / 2
        scale = fp8.scale_for(x, fmt, scaling)
        assert (scale.isfinite() & (scale > 0)).all()
        back = fp8.fake_quantize(x, fmt, scale)
        assert back[x.isfinite()].isfinite().all()
        assert not back[1:].any()
        assert back[0, 0].isnan() == math.isnan(amax)


@given(
    st.tuples(st.integers(1, 2), st.integers(1, 9), st.integers(1, 9)),
    st.tuples(*[st.none() | st.integers(1, 10)] * 2),
)
def test_blocks_of_any_size_against_a_loop(shape, block):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    scales = fp8.scale_for(x, "e4m3", fp8.Scaling("exact", block))
    height, width = block[0] or shape[1], block[1] or shape[2]
    corners = itertools.product(
        range(shape[0]), range(0, shape[1], height), range(0, shape[2], width)
    )
    for b, i, j in corners:
        where = (b, slice(i, i + height), slice(j, j + width))
        assert (scales[where] == torch.tensor(448.0) / x[where].abs().max()).all()


@pytest.mark.needs("torchao")
@each_format
def test_tensor_and_row_scales_match_torchao(fmt):
    from torchao.float8.float8_utils import amax_to_scale

    x, dtype = wide(300, 24), formats.FORMATS[fmt].dtype
    x[0] = 0
    amax = x.abs().amax(1, keepdim=True)
    assert torch.equal(
        fp8.scale_for(x, fmt, "torchao_row")[:, :1], amax_to_scale(amax, dtype, True)
    )
    ours = torch.stack([fp8.scale_for(row, fmt, "torchao") for row in x])
    assert torch.equal(ours, amax_to_scale(amax[:, 0], dtype))


@pytest.mark.needs("torchao")
@each_format
@pytest.mark.parametrize(("scaling", "block"), [("1x128", (1, 128)), ("128x128", (128, 128))])
def test_deepseek_blocks_match_torchao(fmt, scaling, block):
    from torchao.quantization.quant_primitives import _choose_scale_float8

    x = torch.randn(256, 384, generator=torch.Generator().manual_seed(0))
    divisors = _choose_scale_float8(x, list(block), formats.FORMATS[fmt].dtype)
    ours = fp8.scale_for(x, fmt, scaling)[:: block[0], :: block[1]]
    torch.testing.assert_close(1 / ours, divisors, rtol=3e-7, atol=0)


@pytest.mark.needs("torchao")
@pytest.mark.parametrize("fmt", ["e4m3", "e5m2"])  # MX has no FNUZ
@pytest.mark.parametrize(("scaling", "mode"), [("mx_floor", "FLOOR"), ("mx_ceil", "RCEIL")])
def test_mx_matches_torchao_bit_for_bit(fmt, scaling, mode):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    x = wide(200, 128)
    x[0, :32], x[1, 0] = 0, 448 * 2.0**60
    divisors, data = to_mx(x, formats.FORMATS[fmt].dtype, 32, ScaleCalculationMode[mode])
    scales = fp8.scale_for(x, fmt, scaling)
    assert torch.equal(-scales[:, ::32].log2() + 127, divisors.view(torch.uint8).float())
    assert torch.equal(fp8.quantize(x, fmt, scales).view(torch.uint8), data.view(torch.uint8))


def test_delayed_scaling_lags_remembers_and_forgets():
    delayed = fp8.Delayed(history=2, margin=1)
    scales = [delayed.step(amax, "e4m3") for amax in (1, 1, 8, 1, 1, 1)]
    assert scales == [1, 224, 224, 28, 28, 224]
    assert delayed.step(1, "e5m2", "another tensor") == 1


@pytest.mark.parametrize("amax", [0, math.inf, math.nan])
def test_delayed_scaling_keeps_its_scale_through_an_unusable_amax(amax):
    delayed = fp8.Delayed(history=1)
    assert [delayed.step(a, "e4m3") for a in (2, amax, 4, 4)] == [1, 224, 224, 112]


def test_delayed_scaling_stays_finite_on_a_tiny_amax():
    delayed = fp8.Delayed()
    assert [delayed.step(1e-40, "e4m3") for _ in range(2)] == [1, torch.finfo(torch.float32).max]


@pytest.mark.parametrize("size", [1, 2, 7, 64, 80, 96, 128])
def test_hadamard_is_orthogonal(size):
    h = hadamard(size)
    torch.testing.assert_close(h @ h.T, torch.eye(size))


def test_hadamard_is_scipys_with_random_signs():
    h = hadamard(64, seed=3) * 8
    assert np.array_equal(h * h[:, :1], scipy.linalg.hadamard(64))
    assert 16 < (h[:, 0] > 0).sum() < 48


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: fp8.scale_for(1, "e4m3", "flor"), "Did you mean 'floor'"),
        (lambda: fp8.scale_for(1, "e4m3", "delayed"), r"fp8.Delayed\(\)"),
        (lambda: fp8.Scaling("nearest"), "Unknown rule"),
        (lambda: fp8.Scaling(block=32), r"\(rows, columns\)"),
        (lambda: fp8.Scaling(block=(0, 32)), "1 or more; found 0"),
        (lambda: fp8.Delayed(history=0), "history must be"),
        (lambda: fp8.Delayed(margin=0.5), "margin must be"),
    ],
)
def test_bad_input_is_named(call, said):
    with pytest.raises(ValueError, match=said):
        call()


def test_a_delayed_scale_is_for_the_format_that_is_asked_for():
    delayed = fp8.Delayed()
    assert [delayed.step(2.0, fmt) for fmt in ("e5m2", "e4m3", "e5m2")] == [1, 224, 28672]


def test_delayed_scaling_passes_over_nan_and_keeps_its_history_at_zero():
    delayed = fp8.Delayed()
    assert [delayed.step(a, "e4m3") for a in (2, math.nan, 4, 1)] == [1, 224, 224, 112]
    delayed = fp8.Delayed(history=2)
    assert [delayed.step(a, "e4m3") for a in (4, 0, 1, 1, 1)] == [1, 112, 112, 112, 448]


@pytest.mark.quick
def test_deepgemms_floor_on_amax():
    x = torch.tensor([[0.0], [1e-6], [1.0]])
    scales = fp8.scale_for(x, "e4m3", fp8.Scaling("exact", (1, 128), amax_floor=1e-4))
    assert scales.flatten().tolist() == pytest.approx([448e4, 448e4, 448])
    with pytest.raises(ValueError, match="amax_floor must be positive"):
        fp8.Scaling(amax_floor=-1)
