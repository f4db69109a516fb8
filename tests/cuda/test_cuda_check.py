"""`compile`, `launch` and `check` as their users meet them: arguments, limits and messages."""

# ruff: noqa: E501  (a kernel in a table reads best on one line)
import functools
import subprocess
import sys

import numpy as np
import pytest
import specimens
import torch

from explore import cuda
from explore.cuda.simulator import scheduler
from explore.errors import InputError

pytestmark = pytest.mark.needs("nvidia.cuda_cccl")
check = functools.partial(cuda.check, device="cpu")
launch = functools.partial(cuda.launch, device="cpu")
SCALE = """__global__ void scale(const float* x, float* y, int stride, float by) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  y[i] = by * x[i * stride];
}"""


@functools.cache
def compiled(source):
    return cuda.compile(source)


def kernel_of(body):
    return compiled(f"__global__ void k(int* x, int* y) {{ const int t = threadIdx.x;\n{body}\n}}")


def kinds(body, grid=1, block=64, **options):
    x, y = np.arange(grid * block, dtype="i4"), np.zeros(grid * block, "i4")
    return [
        h.kind for h in launch(kernel_of(body), x, y, grid=grid, block=block, **options).hazards
    ]


@pytest.mark.quick
def test_launch_writes_in_place_and_check_works_on_copies():
    x, y = torch.arange(16.0)[1::2], torch.zeros(8)
    results = check(
        compiled(SCALE), x, y, 2, 3, grid=2, block=4, expected={"y": 3 * x}, name="mine"
    )
    assert [(r.check, r.verdict) for r in results] == [
        ("cuda/mine/values", "pass"),
        ("cuda/mine/hazards", "pass"),
    ]
    assert not y.any()
    assert launch(compiled(SCALE), x, y, 2, 3, grid=2, block=4).evidence == "simulated"
    assert y.equal(3 * x)


def test_a_view_keeps_its_strides_its_gaps_and_its_overlap():
    whole, y = np.arange(16, dtype="f4"), np.zeros(8, "f4")
    assert not launch(compiled(SCALE), whole[::-2], y, -2, 1, grid=1, block=8).hazards
    assert y.tolist() == whole[::-2].tolist()
    gap = launch(compiled(SCALE), whole[::2], y, 1, 1, grid=1, block=8).hazards[0]
    assert (gap.kind, "outside the view" in gap.message) == ("bounds", True)
    assert not launch(compiled(SCALE), whole, whole, 1, 2, grid=1, block=8).hazards
    (race,) = launch(compiled(SCALE), whole[1:], whole, 1, 2, grid=1, block=8).hazards
    assert race.kind == "race"


def test_nothing_compared_is_no_pass():
    values, hazards = check(kernel_of("y[t] = 1;"), *np.zeros((2, 4), "i4"), grid=1, block=4)
    assert (values.verdict, hazards.verdict) == ("skipped", "pass")


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((1, 1), {}, r"takes 4 arguments, not 2"),
        ((np.zeros(4), None, 1, 1), {}, r"x is declared as float\*.*float64.*Convert it"),
        ((3, None, 1, 1), {}, "Pass an array"),
        ((None, None, np.zeros(1, "i4"), 1), {}, "stride is declared as int"),
        ((None, None, 1.5, 1), {}, "does not fit"),
        ((None, None, 2**31, 1), {}, "does not fit"),
        ((None, None, 1, "2"), {}, "by is declared as float"),
        ((None, None, 1, 1), {"block": (64, 32)}, "may have 1,024 threads"),
        ((None, None, 1, 1), {"block": None}, "block=256"),
        ((None, None, 1, 1), {"grid": 0}, "grid.x must be"),
        ((None, None, 1, 1), {"grid": 10**9}, "at most 16,777,216"),
        ((None, None, 1, 1), {"shared": 10**6}, "bytes of shared memory"),
        ((None, None, 1, 1), {"BLOCK": 4}, "Unknown option 'BLOCK'"),
        ((None, None, 1, 1), {"expected": {2: 0}}, "no array"),
    ],
)
def test_wrong_arguments_are_named(arguments, options, message):
    with pytest.raises(InputError, match=message):
        check(compiled(SCALE), *arguments, **{"grid": 1, "block": 4} | options)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("__global__ void k() {\n oops; }", r'kernel.cu\(2\): error: identifier "oops"'),
        ("__global__ void a() {} __global__ void b() {}", "give the name of one: 'a', 'b'"),
        ("template <int N> __global__ void k() {}", "Name a template in full"),
        ("absent.cu", "Cannot read absent.cu"),
    ],
)
def test_a_source_that_cannot_be_compiled_says_why(source, message):
    with pytest.raises(InputError, match=message):
        cuda.compile(source)


SPIN = "while (!atomicAdd(y, 0)) {}"
SHARED = "__shared__ int s[64]; "


@pytest.mark.parametrize(
    ("body", "grid", "expected"),
    [
        ("y[0] = 7;", 2, []),
        ("y[0] = t;", 1, ["race"]),
        ("atomicAdd(y, 1); x[t] = y[0];", 1, ["race"]),
        ("atomicAdd_block(y, 1);", 1, []),
        ("atomicAdd_block(y, 1);", 2, ["race"]),
        ("((char*)y)[t] = t;", 1, []),
        ("y[t] = t; __syncwarp(); x[t] = ((char*)y)[t];", 1, ["race"]),
        # Threads from 10 up read y[9] too. That matters only if they use the value.
        ("int v = y[min(t, 9)]; if (t < 10) y[t] = v + 1; else x[t] = v;", 1, ["race"]),
        ('int v; asm volatile("ld.u32 %0, [%1];" : "=r"(v) : "l"(y + min(t, 9))); if (t < 10) y[t] = v + 1;', 1, []),
        ("if (y[1] == 0 && t == 0) x[0] = 1; if (t == 1) y[1] = 5;", 1, ["race"]),
        (f"if (t == 63) {{ x[0] = 5; __threadfence(); atomicExch(y, 1); }} if (!t) {{ {SPIN} __threadfence(); y[1] = x[0]; }}", 1, []),
        (f"if (t == 63) {{ __threadfence(); x[0] = 5; atomicExch(y, 1); }} if (!t) {{ {SPIN} __threadfence(); y[1] = x[0]; }}", 1, ["race"]),
        (f"if (t) return; if (blockIdx.x) {{ x[0] = 5; __threadfence_block(); atomicExch(y, 1); }} else {{ {SPIN} __threadfence(); y[1] = x[0]; }}", 2, ["race"]),
        ("if (t) return; __threadfence(); if (atomicAdd(y, 1) == 2) y[0] = 0;", 3, []),
        ("if (t) return; __threadfence(); if (atomicAdd(y, 1) == 0) y[0] = 9;", 3, ["race"]),
        (SHARED + "if (t & 1) { s[t] = 1; __syncwarp(); y[t] = s[t ^ 1]; } else { s[t] = t; __syncwarp(); x[t] = s[t ^ 1]; }", 1, []),
        ("if (t < 32) { y[t] = 1; __syncthreads(); x[t] = 2; } else { __syncthreads(); atomicAdd(y + t, 1); }", 1, ["barrier"]),
        ("if (t < 8) y[t] = __shfl_sync(~0u, t, 1); __syncthreads(); x[t] = 1;", 1, ["mask"]),
        ('if (t < 32) asm volatile("bar.sync 1, 64;"); __syncthreads();', 1, ["barrier"]),
        ("y[t] = __shfl_sync(~0u, t, 1, 4);", 1, []),
        ("y[t] = __shfl_sync(~0u, t, 1, 6);", 1, ["lane"]),
        ("int v; y[t] = v * x[t];", 1, ["undefined"]),
        ("__shared__ float s[64]; if (t < 9) s[t] = t; __syncthreads(); float v = sinf(s[t]); if (t < 9) y[t] = v;", 1, []),
        ("y[t] = 6 / x[t];", 1, ["undefined"]),
        ("int r[4]; for (int i = 0; i < 4; ++i) r[i] = x[i]; y[t] = r[x[t]];", 1, ["bounds", "undefined"]),
        ("*(int*)(size_t)x[0] = 1;", 1, ["bounds"]),
        ('printf("%d", t); assert(x[t] < 64);', 1, []),
        ("assert(x[t] < 63);", 1, ["trap"]),
    ],
)  # fmt: skip
def test_hazards_and_their_harmless_twins(body, grid, expected):
    assert kinds(body, grid) == expected


@pytest.mark.parametrize("start", ["", " = 0"])
def test_check_sees_an_unset_variable_that_the_optimizer_hides(start):
    kernel, x = (
        kernel_of(f"int v{start}; if (t < x[0]) v = 1; y[t] = v * x[t];"),
        np.full(8, 4, "i4"),
    )
    assert launch(kernel, x, x.copy(), grid=1, block=8).hazards == ()
    _, hazards = check(kernel, x, x.copy(), grid=1, block=8)
    assert hazards.cause == (None if start else "cuda: a use of an undefined value")


def test_one_block_goes_ahead_of_a_long_wave_and_the_rest_catch_up(monkeypatch):
    monkeypatch.setattr(scheduler, "_PATIENCE", 2000)
    for specimen in specimens.SPECIMENS:
        if specimen.name.startswith(("tree_sum", "spin_lock", "last_block")):
            values, hazards = specimen.check()
            assert (values.verdict, hazards.verdict == "hazard") == ("pass", bool(specimen.hazards))


def test_a_race_is_found_between_blocks_that_run_far_apart_and_after_many_reads():
    body = """int sum = 0;
        for (int i = 0; i < (blockIdx.x ? 1 : 600); ++i) sum += x[i + blockIdx.x * 1024];
        y[blockIdx.x * 1024 + t] = sum;
        if (blockIdx.x == 39 && t == 0) x[0] = 1;"""
    assert kinds(body, 40, 1024) == ["race"]


@pytest.mark.parametrize(
    ("body", "verdict", "words"),
    [
        ("for (;;) y[t] += x[t], __syncthreads();", "timeout", "after 2,000 steps, on line 2"),
        (SPIN, "timeout", "a flag that no thread sets"),
        ('asm volatile("barrier.cluster.arrive;");', "unsupported", "barrier.cluster.arrive, on line 2"),
        ("y[t] = clock();", "unsupported", "%clock"),
        ("y[t] = *(int*)malloc(4);", "unsupported", "malloc"),
    ],
)  # fmt: skip
def test_what_does_not_finish_is_never_a_pass(body, verdict, words):
    x, y = np.zeros((2, 64), "i4")
    for result in check(kernel_of(body), x, y, grid=1, block=64, expected={1: y}, max_steps=2000):
        assert (result.verdict, words in result.detail) == (verdict, True), result.detail


def test_a_wrong_reduction_names_the_inputs_that_never_reach_it():
    (faulty,) = [s for s in specimens.SPECIMENS if s.name == "partial_warp, faulty"]
    assert faulty.check()[0].detail.endswith("x[:, 64:80] never reach sums")
    # Here every input reaches some output, but not through the sum.
    x, y = np.arange(1, 9, dtype="i4"), np.zeros(8, "i4")
    kernel = kernel_of("y[t] = x[t]; for (int i = 0; i < 6; ++i) y[t] += x[i];")
    values, _ = check(kernel, x, y, grid=1, block=8, expected={1: x + x.sum()})
    assert values.detail.endswith("x[6:8] never reach y[0]")


@pytest.mark.needs("triton")
def test_triton_s_decorators_and_grid_functions_work():
    import triton

    tuned = triton.autotune([triton.Config({}, num_warps=n) for n in (2, 8)], [])
    kernel = triton.heuristics({"BLOCK": lambda given: triton.next_power_of_2(given["width"])})(
        specimens.triton_kernel("softmax")
    )
    x = specimens.normal(3, 20)
    options = {"grid": lambda given: (len(given["x"]),), "expected": {1: specimens.softmax(x)}}
    values, _ = check(tuned(kernel), x, np.zeros_like(x), 20, **options)
    assert (values.verdict, values.case["block"]) == ("pass", "(64, 1, 1)")
    assert "checked 2 of 2 autotuned configurations" in values.detail
    with pytest.raises(InputError, match="BLOCK"):
        check(specimens.triton_kernel("softmax"), x, x, 20, grid=1)


@pytest.mark.needs("triton")
@pytest.mark.parametrize("conj", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_our_triton_rotary_kernel_is_right_and_race_free_in_bf16(conj, interleaved):
    from explore.topics.rotary.kernel import gpu
    from explore.topics.rotary.kernel.operands import Operands
    from explore.topics.rotary.rope import halves

    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, 9, 3, 24, generator=generator).bfloat16()
    angles = torch.randn(9, 1, 12, generator=generator).expand(2, 9, 3, 12)
    cos, sin, out = angles.cos().bfloat16(), angles.sin().bfloat16(), torch.zeros_like(x)
    (x1, x2), (out1, out2) = (halves(each, 24, interleaved) for each in (x, out))
    operands = Operands(x1, x2, cos, sin, out1, out2)
    for programs, arguments in gpu.launches(operands, conj):
        assert launch(gpu.rotary_kernel, *arguments, grid=programs).hazards == ()
    turn = torch.complex(cos.double(), sin.double() * (-1 if conj else 1))
    right = torch.complex(x1.double(), x2.double()) * turn
    assert out1.equal(right.real.bfloat16()) and out2.equal(right.imag.bfloat16())


def test_it_imports_on_a_bare_gpu_host():
    absent = ["pydantic", "tvm", "IPython", "torch", "triton", "ml_dtypes", "pandas"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); from explore import cuda"
    subprocess.run([sys.executable, "-c", code], check=True)
