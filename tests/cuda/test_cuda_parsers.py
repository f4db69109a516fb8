"""The readers of PTX and of C++, on generated text."""

import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from explore import cuda
from explore.cuda import signatures
from explore.cuda.simulator import ptx
from explore.errors import InputError

HEAD = """.version 8.0
.target sm_90
.visible .entry k(.param .u64 .ptr .align 4 out) {
.reg .b32 %r<3>; .reg .b64 p; .reg .pred q;
ld.param.u64 p, [out]; mov.u32 %r1, 0;
"""
TAIL = "\nst.global.u32 [p+0], %r1; ret; }\n"
gaps = st.sampled_from([" ", "\t", "\n", " // a; {\n", " /* } \n ; */ ", "\n.loc 1 2 3\n"])
spellings = st.sampled_from(["{}", "{:#x}", "0{:o}", "{:#b}", "{}U"])
# Each adds a number to %r1.
ways = st.sampled_from(
    [
        "add.u32 %r1, %r1, N;",
        "add.u32\n%r1 ,%r1,N ;",
        "{ .reg .u32 v; mov.u32 v, N; { .reg .u32 v; mov.u32 v, 1; } add.u32 %r1, %r1, v; }",
        "{ bra over; add.u32 %r1, %r1, 9; over: add.u32 %r1, %r1, N; }",
        "setp.ne.u32 q, 0, 0; @q exit; @!q add.u32 %r1, %r1, N;",
        "{ .reg .b16 lo, hi; mov.b32 {lo, hi}, N; mov.b32 %r2, { lo,hi }; add.u32 %r1, %r1, %r2; }",
        "{ t: .branchtargets a, b; brx.idx 1, t; a: exit; b: add.u32 %r1, %r1, N; }",
        '.pragma "nounroll"; sub.u32 %r1, %r1, -N;',
    ]
)


def result_of(text):
    out = np.zeros(1, "u4")
    run = cuda.launch(cuda.compile(text), out, grid=1, block=1, device="cpu", max_steps=500)
    return out.item(), run.hazards


@pytest.mark.quick
@given(st.lists(st.tuples(gaps, ways, spellings, st.integers(0, 2**32 - 1)), max_size=6))
def test_ptx_means_the_same_however_it_is_laid_out_and_a_hazard_names_its_line(pieces):
    body = "".join(gap + way.replace("N", style.format(n)) for gap, way, style, n in pieces)
    assert result_of(HEAD + body + TAIL) == (sum(piece[-1] for piece in pieces) % 2**32, ())
    _, (hazard,) = result_of(HEAD + body + TAIL.replace("p+0", "p+-4"))
    assert (hazard.kind, hazard.line) == ("bounds", (HEAD + body).count("\n") + 2)


fragments = st.sampled_from(
    [*"{};,[]():@!|", "add.u32", "ld.u32", "bra", "call", "mov.b64", "%r1", "p", "q", "7", "0f1",
     "a:", ".reg", ".shared", ".b8", "s[4]", ".loc", "\n", ".func", "bar.sync", "shfl.sync.b32"]
)  # fmt: skip


@given(st.lists(st.lists(fragments, max_size=5), max_size=3))
def test_any_text_runs_or_is_refused_in_words(statements):
    with contextlib.suppress(InputError):
        result_of(HEAD + "".join(" ".join(words) + ";" for words in statements) + TAIL)


def test_inlined_library_code_is_blamed_on_the_user_s_line():
    body = ".loc 1 7 1\n.loc 2 90 1, function_name a, inlined_at 1 7 1\n"
    body += ".loc 2 50 1, function_name b, inlined_at 2 90 1\nadd.u32 %r1, %r1, 1;"
    (function,) = ptx.parse(HEAD + body + TAIL, {1: ""}).functions.values()
    assert [place.line for place in function.body[2].places] == [7]


types = st.sampled_from(
    [
        ("const float* __restrict__", "float32"),
        ("unsigned long long", "int64"),
        ("__half *", "float16"),
        ("Pair<int, Pair<float, 2>>", None),
    ]
)


@given(st.lists(types, max_size=4), st.sampled_from([", ", ",\n", " /* a, b */ ,"]))
def test_parameters_get_their_names_and_dtypes(declared, comma):
    head = comma.join(f"{text} p{n}" for n, (text, _) in enumerate(declared))
    found = signatures.parameters(
        "k", len(declared), f"void k(int); __global__ void k({head}) {{}}"
    )
    assert [(p.name, p.dtype) for p in found] == [(f"p{n}", d) for n, (_, d) in enumerate(declared)]
