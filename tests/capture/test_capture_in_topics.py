"""The topics' checkers take Triton wrappers that are written for a GPU."""

import functools

import pytest
import torch

from explore.topics import fp8, rotary

triton = pytest.importorskip("triton", reason="run: pip install '.[triton]'")
tl = triton.language


@triton.jit(do_not_specialize=["n", "heads", "seq", "dim", "sign", "reach"])
def turn(x1, x2, cos, sin, out1, out2, n, heads, seq, dim, sign, reach):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    row = i // (heads * dim) % seq * dim + i % dim
    a, b = tl.load(x1 + i, i < n + reach).to(tl.float32), tl.load(x2 + i, i < n).to(tl.float32)
    c, s = tl.load(cos + row).to(tl.float32), sign * tl.load(sin + row).to(tl.float32)
    tl.store(out1 + i, a * c - b * s, i < n)
    tl.store(out2 + i, a * s + b * c, i < n)


def apply_rotary(x1, x2, cos, sin, out1, out2, conj, reach=0):
    assert x1.is_cuda
    sizes = x1.numel(), x1.shape[2], x1.shape[1], x1.shape[3], -1 if conj else 1
    turn[(triton.cdiv(x1.numel(), 256),)](x1, x2, cos, sin, out1, out2, *sizes, reach)


def test_rotary_check_finds_an_overrun_that_changes_no_value():
    options = {"device": "cpu", "layouts": "contiguous", "shapes": [(2, 5, 3, 7)]}
    with pytest.raises(TypeError, match="bare Triton kernel"):
        rotary.check(turn)
    right = rotary.check(apply_rotary, dtypes="bfloat16", **options)
    faulty = rotary.check(functools.partial(apply_rotary, reach=1), dtypes="bfloat16", **options)
    assert (right.counts(), faulty.counts()) == ({"pass": 4}, {"hazard": 4})
    assert {result.evidence for result in right + faulty} == {"simulated"}
    assert "reads x1[210]" in faulty[0].detail and "reproducer" in faulty[0].artifacts


def test_a_failure_on_the_cpu_stands_if_no_kernel_is_launched():
    def only_in_torch(x1, x2, cos, sin, out1, out2, conj):
        assert x1.is_cuda, "no GPU"

    results = rotary.check(only_in_torch, device="cpu", layouts="halves", shapes=[(1, 2, 3, 4)])
    assert all(result.verdict == "error" and "no GPU" in result.detail for result in results)


def test_rotary_diagnose_checks_the_backward_kernel_too():
    def turned(x, positions, conj, reach):
        tables = [t.to(x.device) for t in rotary.cos_sin(positions.cpu(), x.shape[-1])]
        halves = [half.contiguous() for half in x.chunk(2, -1)]
        outputs = [torch.empty_like(half) for half in halves]
        apply_rotary(*halves, *tables, *outputs, conj, reach)
        return torch.cat(outputs, -1)

    class Rope(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, positions, reach):
            ctx.positions, ctx.reach = positions, reach
            return turned(x, positions, False, 0)

        @staticmethod
        def backward(ctx, dy):
            return turned(dy, ctx.positions, True, ctx.reach), None, None

    def diagnosed(reach):
        options = {"device": "cpu", "dtypes": "bfloat16", "context": 64}
        return rotary.diagnose(lambda x, p: Rope.apply(x, p, reach), 12, **options)[0]

    right, faulty = diagnosed(0), diagnosed(1)
    assert (right.verdict, right.evidence, faulty.verdict) == ("pass", "simulated", "hazard")
    assert "backward pass is right" in right.detail


@triton.jit(do_not_specialize=["width"])
def quantize(x, codes, scales, width, MASKED: tl.constexpr):
    row, top = tl.program_id(0) * width + tl.arange(0, 256), 0.0
    for start in range(0, width, 256):
        inside = start + tl.arange(0, 256) < width
        values = tl.load(x + row + start, inside | (not MASKED)).to(tl.float32)
        top = tl.maximum(top, tl.max(tl.where(inside, tl.abs(values), 0)))
    scale = tl.div_rn(tl.maximum(top, 1e-10), 448.0)
    tl.store(scales + tl.program_id(0), scale)
    for start in range(0, width, 256):
        inside = start + tl.arange(0, 256) < width
        values = tl.load(x + row + start, inside).to(tl.float32)
        tl.store(codes + row + start, tl.div_rn(values, scale).to(tl.float8e4nv), inside)


@pytest.mark.parametrize(("masked", "verdict"), [(True, "pass"), (False, "hazard")])
def test_fp8_diagnose_takes_a_triton_quantizer(masked, verdict):
    def by_rows(x):
        codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
        scales = torch.empty(len(x), 1, device="cuda")
        quantize[(len(x),)](x, codes, scales, x.shape[1], masked, num_warps=1)
        return codes, scales

    results = fp8.diagnose(by_rows, dtypes="bfloat16", shape=(12, 64), device="cpu")
    tried = results.where(lambda result: result.verdict != "skipped")
    assert {result.evidence for result in tried} == {"simulated"}
    assert tried[0].verdict == verdict and set(tried.counts()) <= {verdict, "measured"}
