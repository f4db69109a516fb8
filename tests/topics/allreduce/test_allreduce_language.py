"""Through PTX, the simulator computes what C does, and refuses what it has no model of."""

from dataclasses import replace

import numpy as np
import pytest
from allreduce_cases import answers, on_pocl, run, written
from hypothesis import given, settings
from hypothesis import strategies as st

from explore.cuda import NotModelled
from explore.topics import allreduce

pytestmark = pytest.mark.needs("nvidia.cuda_nvrtc")

# Each is (what comes before the kernel, its body). A real C compiler gives the expected values.
PROGRAMS = [
    ("", "B[t] = (t - 9) / 4 * 100 + (t - 9) % 4;"),
    ("", "B[t] = (t - 4 < 2u) + 2 * (t - 4 < 2L) + 4 * (-1 < 0xffffffff)"
     "+ 8 * (-1 < 4294967295);"),
    ("", "uchar c = 250 + t; char d = c; short s = 32760 + t;"
     "B[t] = c + d + s + 010 + (~c >> 2);"),
    ("", "B[t] = (16777217 + t) + 0.0f - 16777216.0f + (int)(A[t] * -2.7f) + 0x1.8p1f + 1e-1f;"),
    ("", "float s = 0; for (int i = 0; i < 9; i++) { if (i == t) break; if (i & 1) continue;"
     "s += i; } B[t] = s;"),
    ("", "int n = t + 1, steps = 0; while (n != 1) { n = n % 2 ? 3 * n + 1 : n / 2; ++steps; }"
     "B[t] = steps;"),
    ("", "int i = t; do { i -= 3; if (i == 2) continue; i--; } while (i > 0); B[t] = i;"),
    ("", "int s = 0; for (int i = 0; i < t; i++) for (int j = 0;; j++) { if (j > i) break;"
     "s += j; } B[t] = s;"),
    ("", "int s = 0; for (int i = 0; i < 3; i++) { switch ((t + i) % 5) { case 0: s += 1; default: "
     "s += 10; break; case 2: continue; case 3: case 4: s *= 2; } s++; } B[t] = s;"),
    ("", "int s = 1; switch (t) { case 1: s = 5; break; case 2: s = 7; } B[t] = s;"),
    ("", "int a = t, b = a++ * 2, c = --a; a <<= 2; a |= 1; a ^= c; a %= 7;"
     "B[t] = (c++, a + b + c);"),
    ("", "int n = 0; if (t > 3 && ++n || t == 1 && (n += 5)) n *= 3;"
     "B[t] = n + (t > 99 && A[999]);"),
    ("", "B[t] = (t < 99 ? 7 : 2.0f) / 2 + (t < 16 ? A[t] : A[t + 99]);"),
    ("", "float m[3][4]; for (int i = 0; i < 12; i++) m[i / 4][i % 4] = i * t;"
     "B[t] = m[t % 3][2];"),
    ("", "int v[4] = {1, t}; int w[] = {5, 6}; int* p = v + 1; *p++ += 2; p[0] = 9;"
     "B[t] = v[0] + v[1] * v[2] + v[3] + *(1 + w) + (&v[1])[1] + sizeof(long);"),
    ("", "int x = 1; { int x = 2; if (t) { int x = 3; x++; } x += t; B[t] = x; } B[t] += x;"),
    ("", "B[t] = 1; if (t & 1) return; B[t] = 2; for (;;) { if (t < 8) return; B[t] = 3; break; }"),
    ("float clip(float x, float top) { if (x > top) return top; x += 1; return x; }\n"
     "void bump(int* n) { *n += 2; }\n",
     "int n = t; bump(&n); B[t] = clip(n, 9) + clip(clip(t, 3), 20) + n;"),
    ("#define N 3\n#define SQUARE(x) ((x) * (x))\n#define TWICE(f, x) f(f(x))\n"
     "#if defined(N) && N > 4\n#define K 1\n#elif N == 3 // so\n#define K \\\n 2\n#else\n"
     "#error no\n#endif\n#undef N\n#ifndef N\n#define N 5\n#endif\n",
     "/* B[t] = 0;\n*/ B[t] = TWICE(SQUARE,\n t + 1) + K * N;\n#pragma unroll\n"
     "for (int i = 0; i < 2; i++) B[t] += 1; // done"),
    ("typedef float real;\n__constant int TABLE[3] = {4, 5, 6};\n",
     "real r = TABLE[t % 3]; bool big = r - 4;"
     "B[t] = max(r, 4.5f) + min(t, 3) + fabs(-r) + big;"),
]  # fmt: skip


@pytest.mark.needs("pyopencl")
@pytest.mark.usefixtures("opencl")
def test_plain_c_gives_what_a_real_compiler_gives():
    kernels = [written(body, 16, "opencl", before) for before, body in PROGRAMS]
    data = np.arange(16, dtype=np.float32).reshape(1, 1, 16, 1)
    for kernel, expected in zip(kernels, on_pocl(kernels, [data] * len(kernels)), strict=True):
        done = allreduce.simulate(kernel, data)
        assert (done.hazards, done.output.tolist()) == ((), expected.tolist()), kernel.source


def wrapped(value):
    return value % 2**32


OPERATORS = {
    "+": lambda a, b: wrapped(a + b),
    "-": lambda a, b: wrapped(a - b),
    "*": lambda a, b: wrapped(a * b),
    "&": lambda a, b: a & b,
    "^": lambda a, b: a ^ b,
    "+ 0u + !": lambda a, b: wrapped(a + (not b)),
    "/ 7u + ~": lambda a, b: wrapped(a // 7 + ~b),
}
expressions = st.recursive(
    st.just(("((uint)t)", lambda t: t))
    | st.builds(
        lambda n, style: (style.format(n), lambda t: n),
        st.integers(0, 2**32 - 1),
        st.sampled_from(["{}u", "{:#x}U", "0{:o}u", "SAME({}u)", "/* ) */ {}u // (\n"]),
    ),
    lambda inner: st.builds(
        lambda a, op, b: (f"({a[0]} {op} {b[0]})", lambda t: OPERATORS[op](a[1](t), b[1](t))),
        inner,
        st.sampled_from(list(OPERATORS)),
        inner,
    ),
    max_leaves=8,
)


@settings(max_examples=12)
@given(st.lists(expressions, min_size=8, max_size=8))
def test_any_unsigned_expression_matches_python_s_integers(eight):
    body = "".join(f"if (t % 8 == {n}) B[t] = {e[0]} % 65521u;" for n, e in enumerate(eight))
    found = answers(body, 32, before="#define SAME(x) (x)\n")
    assert found == [eight[t % 8][1](t) % 65521 for t in range(32)]


PREAMBLES = [
    "// a /* b\n",
    "/* c\n\n*/",
    "#define X \\\n 1\n",
    "\r\n",
    "\t",
    "\n#if 0\n!\n#endif\n",
]


@settings(max_examples=30)
@given(st.lists(st.sampled_from([*PREAMBLES, "\n#include <cuda.h>\n"])))
def test_whatever_comes_first_a_hazard_names_the_right_line(pieces):
    kernel = written("B[t] = 0;\nB[t + 1000] = 1;", before="".join(pieces) + "\n")
    (hazard,) = allreduce.simulate(kernel).hazards
    assert "1000" in kernel.source.split("\n")[hazard.line - 1]


FRAGMENTS = [
    *"tABx01()[]{};,=*&?:./",
    *("-1", "1.5f", "+=", "++", "<<", "int", "float", "void", "uint", "const", "max", "'a'", '"'),
    *("if (t)", "else", "for (;t<0;)", "return", "break", "sizeof", "__shared__"),
    *("__syncwarp", "threadIdx", "B[t]", "float x", "typedef", "\n#define x", "\n#if", "\n", "/*"),
    *("struct s", "static", "case 1:", "switch (t)", "__shfl_sync", "(int)", "08", "k", "enum"),
]  # fmt: skip


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=7))
def test_any_text_ends_in_a_verdict_and_a_kernel_that_writes_nothing_never_passes(fragments):
    kernel = written(" ".join(fragments) + ";", shape=(1, 1, 4))
    values, _ = allreduce.check(kernel, executors="simulator", max_steps=50)
    assert values.verdict in ("unsupported", "wrong", "timeout")


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("cub::WarpReduce<float> reducer;", "cannot compile"),
        ('asm volatile("barrier.cluster.arrive;");', "barrier.cluster.arrive"),
        ("barrier(1);", "barrier"),
        ("B[t] = A[0.5f];", "integral"),
        ("B[t] = nowhere;", "nowhere"),
        ("B[t] = __shfl_sync(1, 2);", "argument list"),
        ("__shared__ float unsized[];", "incomplete"),
        ("float ragged[t + 1];", "constant"),
        ("__shared__ float huge[1 << 28]; huge[t] = 0;", "the limit is"),
        ("k(A, B);", "recursion"),
        ('#include "mine.h"', "mine.h was not found; paste it"),
        ("B[t] = " + "- " * 5000 + "1;", "nesting"),
    ],
    ids=lambda text: text[:24],
)
def test_what_is_not_modelled_is_refused_and_never_passed(line, named):
    kernel = written(f"B[t] = A[t];\n{line}")
    for result in allreduce.check(kernel, executors="simulator"):
        assert (result.verdict, result.evidence) == ("unsupported", "none")
        assert named in result.detail
        assert "line 2" in result.detail or named in ("nesting", "the limit is")


@pytest.mark.parametrize(
    ("target", "old", "new", "named"),
    [
        ("cuda", "float* A", "int* A", "arrays of float"),
        ("opencl", "__global float* A", "__local float* A", "shared memory that is an argument"),
        ("metal", "buffer(1)", "buffer(2)", "numbered 0 and 1"),
        ("metal", "thread_index_in_threadgroup", "stage_in", "stage_in"),
    ],
)
def test_other_arguments_are_refused(target, old, new, named):
    kernel = written("B[t] = A[t];", target=target)
    with pytest.raises(NotModelled, match=named):
        allreduce.simulate(replace(kernel, source=kernel.source.replace(old, new)))


def test_c_plus_plus_runs_too():
    before = """#include <cuda_fp16.h>
        template <typename T> struct Pair { T a, b; __device__ T sum() const { return a + b; } };
    """
    body = """auto swapped = [](auto v) { return __shfl_xor_sync(~0u, v, 1); };
        B[t] = 0; __syncthreads();
        Pair<float> pair{swapped(__float2half(A[t])), static_cast<float>(swapped(0.5))};
        atomicAdd(&B[t / 2], pair.sum());"""
    assert answers(body, 4, before=before) == [1 + 0 + 1, 3 + 2 + 1, 0, 0]


def test_macros_that_explode_are_refused():
    doubling = "".join(f"#define M{i + 1} M{i} M{i}\n" for i in range(60))
    with pytest.raises(NotModelled, match="expand to over"):
        run("M60", before=doubling)


@pytest.mark.parametrize("loop", ["for (;;);", "while (t != 3) {}", "do continue; while (1);"])
def test_an_endless_loop_stops_at_the_stated_limit(loop):
    values, hazards = allreduce.check(written(f"\n{loop}"), executors="simulator", max_steps=300)
    assert (values.verdict, hazards.verdict) == ("timeout", "timeout")
    assert "300 steps, on line 2" in values.detail


def test_a_serial_loop_over_a_whole_block_is_within_the_limit():
    body = """__shared__ float s[1024]; s[t] = A[t]; __syncthreads();
        if (t == 0) { for (int i = 1; i < 1024; i++) s[0] += s[i]; B[0] = s[0]; }"""
    done = allreduce.simulate(written(body, shape=(1, 1, 1024)), np.ones((1, 1, 1024)))
    assert (done.hazards, done.output.item()) == ((), 1024)
