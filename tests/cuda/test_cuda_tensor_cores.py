"""Tensor cores and asynchronous copies: their values, and what a missing wait is told."""

# ruff: noqa: E501  (a kernel in a table reads best on one line)
import inspect
import itertools
import re
import subprocess
import sys
from pathlib import Path

import matrix_probes
import numpy as np
import pytest

from explore import cuda
from explore.cuda.simulator import floats

pytestmark = [pytest.mark.needs("nvidia.cuda_cccl"), pytest.mark.needs("triton")]


@pytest.fixture
def matmuls():
    import matmuls

    return matmuls


def line_of(function, text):
    lines, first = inspect.getsourcelines(function.fn)
    return first + next(n for n, line in enumerate(lines) if text in line)


@pytest.mark.parametrize(
    ("dtype", "tile", "stages", "by_column", "instruction"),
    [
        ("float16", (64, 32, 32), 3, (False, False), "wgmma"),
        ("bfloat16", (64, 64, 16), 2, (True, True), "wgmma"),
        ("float32", (32, 16, 16), 3, (False, True), "mma.sync"),
        ("float8_e4m3fn", (64, 16, 128), 1, (False, True), "wgmma"),
        ("int8", (16, 32, 32), 2, (True, False), "mma.sync"),
    ],
)
def test_triton_s_matmul_equals_torch_s(matmuls, dtype, tile, stages, by_column, instruction):
    args, options, product = matmuls.problem(dtype, tile, stages, by_column)
    run = cuda.launch(matmuls.matmul, *args, **options, device="cpu")
    assert instruction in run.ptx and not run.hazards and args[2].equal(product)


@pytest.mark.parametrize(
    ("pattern", "instead", "line", "words"),
    [
        (r"cp.async.wait_group\s+2;", "", "tl.dot", "copy on line .* may still be writing"),
        (r"cp.async.wait_group\s+2;", "cp.async.wait_group 3;", "tl.dot", "may still be writing"),
        (r"(cp.async.wait_group\s+2;)\s+(bar.sync\s+0;)", r"\2\1", "tl.dot", "finished copying"),
        (r"wgmma.wait_group.sync.aligned 1;", "", "left =", "wgmma on line .* may still be reading"),
        (r"wgmma.wait_group.sync.aligned 0;", "", "tl.store", "register of the wgmma|be reading"),
        (r"wgmma.fence.sync.aligned;", "", "tl.dot", "no wgmma.fence"),
    ],
)  # fmt: skip
def test_a_missing_wait_is_found_on_its_line(matmuls, pattern, instead, line, words):
    args, options, _ = matmuls.problem("float16", (64, 32, 32), 3, (False, False))
    first, *_ = matmuls.hazards_after(lambda ptx: re.sub(pattern, instead, ptx), args, options)
    assert first.line == line_of(matmuls.matmul, line) and re.search(words, first.message), first


def test_a_missing_proxy_fence_and_a_missing_mask_are_found_on_their_lines(matmuls):
    args, options, _ = matmuls.problem("float8_e4m3fn", (64, 16, 128), 1)
    (unfenced,) = matmuls.hazards_after(lambda p: re.sub("fence.proxy.*;", "", p), args, options)
    assert unfenced.line == line_of(matmuls.matmul, "tl.dot") and "proxy" in unfenced.message
    args, options, _ = matmuls.problem("float16", (64, 32, 32), 3, (False, False))
    (stray,) = cuda.launch(matmuls.matmul, *args, **options, MASKED=False, device="cpu").hazards
    assert (stray.kind, stray.line) == ("bounds", line_of(matmuls.matmul, "left ="))


@pytest.mark.parametrize(
    ("between", "kinds"),
    [
        ("FENCE; bar.sync 0;", []),
        ("bar.sync 0; FENCE;", []),
        ("bar.sync 1, 128; FENCE;", []),
        ("bar.sync 0; @odd FENCE; bar.sync 0;", []),
        ("@odd FENCE; bar.sync 0;", ["race"]),
    ],
)
def test_a_proxy_fence_covers_only_the_stores_that_come_before_it(between, kinds):
    probe = next(each for each in matrix_probes.probes() if "wgmma" in each.opcode)
    instead = f"setp.eq.u32 odd, t, 0; {between}".replace("FENCE", "fence.proxy.async")
    kernel = cuda.compile(probe.ptx.replace("fence.proxy.async;\nbar.sync 0;", instead))
    outputs = np.zeros((16, 128), "u4")
    run = cuda.launch(kernel, probe.inputs(), outputs, grid=1, block=128, device="cpu")
    assert [hazard.kind for hazard in run.hazards] == kinds


def numbers_of(type_, words):
    unsigned = words.ravel().view(f"u{matrix_probes.BYTES[type_]}")
    if type_[0] == "s":
        return unsigned.view(f"i{unsigned.itemsize}")
    return floats.decode(type_, unsigned.view("f4") if unsigned.itemsize == 4 else unsigned)


@pytest.mark.parametrize(
    ("form", "layouts"),
    list(zip(matrix_probes.WMMA, itertools.cycle(matrix_probes.LAYOUTS))),
    ids=str,
)
def test_wmma_equals_numpy(form, layouts):
    probe, (m, n, k) = matrix_probes.wmma(*form, layouts), map(int, re.findall(r"\d+", form[0]))

    def matrix(type_, words, layout, rows, columns):
        whole = numbers_of(type_, words)[:1024].reshape(32, 32).astype("f8")
        return (whole if layout == "row" else whole.T)[:rows, :columns]

    inputs = probe.inputs()
    given = zip(probe.types, np.split(inputs, 3), layouts, [m, k, m], [k, n, n], strict=True)
    a, b, c = (matrix(*each) for each in given)
    assert (matrix(form[2], probe.run(inputs, "cpu"), layouts[2], m, n) == a @ b + c).all()


def test_every_probe_runs_and_is_one_that_nvidia_s_assembler_knows(tmp_path):
    probes = matrix_probes.probes()
    for probe in (each for each in probes[::2] if "wmma" not in each.opcode):
        inputs = probe.inputs()
        assert probe.mismatches(probe.run(inputs, "cpu"), inputs[-32:-16]).any(), probe.opcode
    ptxas = next(file for entry in sys.path for file in Path(entry).glob("nvidia/*/bin/ptxas"))
    head = probes[0].ptx.partition(".visible")[0]
    bodies = [p.ptx.removeprefix(head).replace("probe", f"p{n}") for n, p in enumerate(probes)]
    (tmp_path / "all.ptx").write_text(head + "".join(bodies))
    subprocess.run([ptxas, "-arch=sm_90a", "-O0", "all.ptx"], cwd=tmp_path, check=True)


COPY = """#define COPY(to, from, n) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: \
  "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from), "r"(n) : "memory")
#define DO(what) asm volatile("cp.async." what ";" ::: "memory")
__global__ void k(int4* x, int4* y) { __shared__ int4 s[64]; const int t = threadIdx.x;
"""


def copied(body):
    x, y = np.arange(256, dtype="i4").reshape(64, 4), np.zeros((64, 4), "i4")
    run = cuda.launch(cuda.compile(f"{COPY}{body}}}"), x, y, grid=1, block=64, device="cpu")
    return [hazard.kind for hazard in run.hazards], x, y


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ('DO("wait_all"); y[t] = s[t];', []),
        ('y[t] = s[t]; DO("wait_all");', ["race"]),
        ('DO("wait_group 0"); y[t] = s[t];', ["race"]),  # it was never committed
        ('DO("wait_all"); y[t] = s[63 - t];', ["race"]),
        ('DO("wait_all"); __syncthreads(); y[t] = s[63 - t];', []),
        ('if (t) DO("wait_all"); __syncthreads(); y[t] = s[63 - t];', ["race"]),
        ('x[t].y = 0; DO("wait_all"); y[t] = s[t];', ["race"]),
        ('DO("wait_all"); x[t].y = 0; y[t] = s[t];', []),
        ('__syncthreads(); DO("wait_all"); x[63 - t].y = 0; y[t] = s[t];', ["race"]),
    ],
)
def test_a_copy_is_done_only_once_it_has_been_waited_for(rest, expected):
    assert copied(f"COPY(s + t, x + t, 16); {rest}")[0] == expected


def test_a_short_copy_reads_no_more_and_fills_with_zeros():
    body = 'COPY(s + t, x + t + 99 * !(t % 17), t % 17); DO("wait_all"); y[t] = s[t];'
    hazards, x, y = copied(body)
    assert not hazards
    assert (y.view("u1") == x.view("u1") * (np.arange(16) < np.arange(64)[:, None] % 17)).all()


def test_wgmma_tells_static_arrays_apart_and_an_unwritten_row_spoils_only_itself():
    kernel = cuda.compile(
        """__device__ long describe(void* tile) {  // tiles of 8 rows by 16 bytes, two across
      return __cvta_generic_to_shared(tile) % 0x40000 >> 4 | 128 >> 4 << 16 | 256L >> 4 << 32; }
    __global__ void k(const int4* a, const int4* b, int2* c, int stored) {
      __shared__ int4 left[128], right[16];
      const int t = threadIdx.x, at = t / 16 * 16 + t % 2 * 8 + t / 2 % 8, row = t / 32 * 16 + t % 32 / 4;
      if (t < 2 * 60) left[at] = a[t];
      if (t < 16) right[at] = b[t];
      asm volatile("fence.proxy.async;"); __syncthreads();
      int2 top, low;
      asm volatile("wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n8k32.s32.s8.s8 {%0, %1, %2, %3}, %4, %5, 0;"
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
        : "=r"(top.x), "=r"(top.y), "=r"(low.x), "=r"(low.y) : "l"(describe(left)), "l"(describe(right)));
      c[row * 4 + t % 4] = top;
      if (row + 8 < stored) c[(row + 8) * 4 + t % 4] = low;
    }""",
        arch="sm_90a",
    )
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 64, 32), np.int8)
    for stored, kinds in [(60, []), (61, ["undefined"])]:
        c = np.zeros((64, 8), "i4")
        run = cuda.launch(kernel, a, b, c, stored, grid=1, block=128, device="cpu")
        assert [hazard.kind for hazard in run.hazards] == kinds
        assert (c[:60] == a[:60].astype("i4") @ b[:8].T.astype("i4")).all()


def test_a_refusal_lists_every_instruction_that_is_missing():
    missing = [
        "barrier.cluster.arrive",
        "cp.async.bulk.commit_group",
        "fence.mbarrier_init.release.cluster",
    ]
    body = "".join(f'\nasm volatile("{each};");' for each in missing)
    with pytest.raises(
        cuda.NotModelled, match=r"(?s)arrive, on line 2.*_group \(line 3\).*cluster \(line 4\)"
    ):
        cuda.launch(cuda.compile(f"__global__ void k() {{{body}}}"), grid=1, block=1, device="cpu")
