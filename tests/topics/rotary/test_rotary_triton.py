import os

import pytest
import torch
from driving import isolated

import explore
from explore.topics import rotary

pytestmark = pytest.mark.needs("triton")

THEIRS = """
import torch
import triton
import triton.language as tl


@triton.jit
def kernel(x1, x2, cos, sin, out1, out2, n, heads, seq, dim, sign, MASK: tl.constexpr):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    row = i // (heads * dim) % seq * dim + i % dim
    a, b = tl.load(x1 + i, i < n), tl.load(x2 + i, i < n)
    c, s = tl.load(cos + row), sign * tl.load(sin + row)
    tl.store(out1 + i, a * c - b * s, i < n + MASK)
    tl.store(out2 + i, a * s + b * c, i < n + MASK)


def wrapper(x1, x2, cos, sin, out1, out2, conj, slack=0):
    _, seq, heads, dim = x1.shape
    sizes = x1.numel(), heads, seq, dim, -1 if conj else 1
    kernel[(triton.cdiv(x1.numel(), 256),)](x1, x2, cos, sin, out1, out2, *sizes, slack)


def one_too_far(*call):
    wrapper(*call, slack=1)
"""


def interpreted(call):
    def in_the_interpreter():
        os.environ["TRITON_INTERPRET"] = "1"
        return call()

    return isolated(in_the_interpreter, preload=["torch"]).returned()


def test_our_kernel_is_right_in_the_interpreter_and_compiles():
    results = rotary.check_triton()
    assert results.counts() == {"pass": 204}
    compiled = results.where(evidence="compiled")
    assert (len(compiled), len(results.where(evidence="simulated"))) == (4, 200)
    for result in compiled:
        assert ".target sm_90" in result.artifacts["PTX"]
        assert result.metrics["store_width"].value == 128


def test_our_kernel_has_the_bits_of_the_cpu_kernel():
    def both():
        from explore.topics.rotary.kernel import gpu
        from explore.topics.rotary.kernel.operands import Operands

        every_bf16 = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
        six_axes = torch.randn([3] * 6)[:2, :2, :2, :2, :2, :2]
        pairs = []
        for x1 in (every_bf16, six_axes, torch.randn(2500).half(), torch.tensor(2.0)):
            inputs = x1, *(torch.randn(x1.shape).to(x1.dtype) for _ in range(3))
            ours, theirs = torch.zeros(2, 2, *x1.shape, dtype=x1.dtype)
            gpu.launch(Operands(*inputs, *theirs), True)
            rotary.apply_rotary(*inputs, *ours, True)
            pairs.append(explore.compare(theirs, ours, rtol=0, atol=0))
        return pairs

    assert [found.mismatches for found in interpreted(both)] == [0] * 4


def test_it_compiles_where_triton_turns_sizes_of_one_into_constants():
    def compile_them():
        from explore.cuda.triton_kernels import specialize
        from explore.topics.rotary.kernel import gpu
        from explore.topics.rotary.kernel.operands import Operands

        one, table = torch.ones(()), torch.ones(5, 1, 3)
        x = torch.ones(2, 5, 4, 6, dtype=torch.bfloat16)
        calls = [[one] * 6, [x[..., ::2], x[..., 1::2], table, table, x[..., ::2], x[..., 1::2]]]
        return [
            specialize(gpu.rotary_kernel, arguments, {}).kernel.ptx
            for call in calls
            for _, arguments in gpu.launches(Operands(*call), True)
        ]

    built = isolated(compile_them, preload=["torch"]).returned()
    assert ["st.global" in ptx for ptx in built] == [True, True]


def test_a_users_triton_kernel(tmp_path, monkeypatch):
    (tmp_path / "rotary_theirs.py").write_text(THEIRS)
    monkeypatch.syspath_prepend(tmp_path)

    def checks():
        import rotary_theirs

        with pytest.raises(TypeError, match="bare Triton kernel"):
            rotary.check(rotary_theirs.kernel)
        options = {"device": "cpu", "layouts": "contiguous", "shapes": [(2, 5, 3, 7)]}
        return [
            rotary.check(fn, **options) for fn in (rotary_theirs.wrapper, rotary_theirs.one_too_far)
        ]

    right, faulty = interpreted(checks)
    assert {result.evidence for result in right + faulty} == {"simulated"}
    assert right.where(dtype="bfloat16").counts() == {"unsupported": 4}
    assert len(right.where(verdict="pass")) == 12
    assert faulty.where(dtype="float32").counts() == {"hazard": 4}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_our_kernel_on_a_gpu():
    results = rotary.check(rotary.apply_rotary, device="cuda")
    ran = [result for result in results if result.verdict != "skipped"]
    assert {(result.verdict, result.evidence) for result in ran} == {("pass", "accelerator")}
