"""A kernel for each form of the tensor-core and asynchronous instructions, used like a `Probe`.

Registers and shared memory are filled with small whole numbers, so that a GPU and the simulator
agree bit for bit exactly if they agree on the layout.
"""

import zlib
from dataclasses import dataclass

import numpy as np

from explore import cuda
from explore.cuda.simulator import floats
from explore.cuda.simulator.operations import expand

THREADS, WORDS = 128, 32  # each thread has this many words of A's type, of B's and of the sums'
BYTES = {"f16": 2, "bf16": 2, "tf32": 4, "f32": 4, "s32": 4, "e4m3": 1, "e5m2": 1, "s8": 1, "u8": 1}
RESULTS = 16  # words of each thread
PART = 4 * THREADS * WORDS  # bytes


def each(line, count=RESULTS):
    return "\n".join(line.format(n=n, at=4 * THREADS * n) for n in range(count))


def stored(type_, numbers):
    if type_[0] in "su":
        return numbers.astype(f"i{BYTES[type_]}")
    return floats.encode(type_, numbers.astype("f8"))


def held(name, count):
    return "{" + ", ".join(f"{name}{n}" for n in range(count)) + "}"


@dataclass(frozen=True)
class MatrixProbe:
    opcode: str
    fixed: str  # what sets it apart from other probes of this opcode
    types: tuple[str, str, str]  # of A, B and the sums
    body: str  # it finds its words in a, b and c, and A's and B's also in `tile`; it updates c
    bound = None

    @property
    def ptx(self):
        return f""".version 8.4
.target sm_90a
.address_size 64
.visible .entry probe(.param .u64 inputs, .param .u64 outputs) {{
.shared .align 1024 .b8 tile[{2 * PART}];
.reg .b32 a<{WORDS}>, b<{WORDS}>, c<{WORDS}>, t, own;
.reg .b64 from, to, first, second, start;
.reg .pred odd;
ld.param.u64 start, [inputs];
ld.param.u64 to, [outputs];
mov.u32 t, %tid.x;
mov.u32 own, tile;
mad.lo.u32 own, t, 4, own;
mad.wide.u32 from, t, 4, start;
mad.wide.u32 to, t, 4, to;
add.u64 second, from, {2 * PART};
mad.wide.u32 first, t, 16, start;
mad.lo.u32 a4, t, 12, own;
add.u32 a5, a4, {2 * PART};
fill:
ld.global.v4.b32 {held("a", 4)}, [first];
st.shared.v4.b32 [a4], {held("a", 4)};
add.u64 first, first, {16 * THREADS};
add.u32 a4, a4, {16 * THREADS};
setp.lt.u32 odd, a4, a5;
@odd bra fill;
add.u64 first, from, {PART};
{each("ld.global.b32 a{n}, [from+{at}];", 4)}
{each("ld.global.b32 b{n}, [first+{at}];", 2)}
{each("ld.global.b32 c{n}, [second+{at}];")}
fence.proxy.async;
bar.sync 0;
{self.body}
{each("st.global.b32 [to+{at}], c{n};")}
ret;
}}
"""

    def inputs(self):
        """u32 [3 * WORDS, THREADS]."""
        random = np.random.default_rng(zlib.crc32(self.opcode.encode()))
        parts = [stored(t, random.integers(-3, 4, PART // BYTES[t])) for t in self.types]
        return np.concatenate([part.view("u4") for part in parts]).reshape(-1, THREADS)

    def run(self, inputs, device):
        outputs = np.zeros((RESULTS, THREADS), "u4")
        kernel = cuda.compile(self.ptx)
        done = cuda.launch(kernel, inputs, outputs, grid=1, block=THREADS, device=device)
        assert device == "cuda" or not done.hazards, done.hazards
        return outputs

    def mismatches(self, ours, theirs):
        """For each thread. The sign of a sum that is zero may differ."""
        dtype = {"f16": "f2", "f32": "f4"}.get(self.types[2], "u4")
        return (
            (ours.view(dtype) != theirs.view(dtype)).reshape(RESULTS, THREADS, -1).any(axis=(0, 2))
        )


def _shape(opcode):
    shape = next(word for word in opcode.split(".") if word[0] == "m" and word[1].isdigit())
    return map(int, shape[1:].replace("n", "k").split("k"))


def _words(type_, numbers):
    return numbers * BYTES[type_] // 128


def _mma(opcode):
    (m, n, k), (_, a, b, c) = _shape(opcode), opcode.split(".")[-4:]
    sums = held("c", _words(c, m * n))
    operands = f"{sums}, {held('a', _words(a, m * k))}, {held('b', _words(b, n * k))}, {sums}"
    return MatrixProbe(opcode, "", (a, b, c), f"{opcode} {operands};")


def wmma(shape, type_, c, layouts):
    """Each warp works on its own 1,024 numbers of C, in shared memory. Every stride is 32."""
    m, n, k = _shape(shape)
    a, b = (8 if type_ == "f16" else _words(type_, rows * k) for rows in (m, n))
    types = f"{c}.{c}" if type_ == "f16" else f"{c}.{type_}.{type_}.{c}"
    opcode = f"wmma.mma.sync.aligned.{layouts[0]}.{layouts[1]}.{shape}.{types}"
    sums, a, b = held("c", _words(c, m * n)), held("a", a), held("b", b)
    body = f"""wmma.load.a.sync.aligned.{layouts[0]}.{shape}.global.{type_} {a}, [start], 32;
wmma.load.b.sync.aligned.{layouts[1]}.{shape}.shared.{type_} {b}, [tile+{PART}], 32;
wmma.load.c.sync.aligned.{layouts[2]}.{shape}.global.{c} {sums}, [start+{2 * PART}], 32;
{opcode} {sums}, {a}, {b}, {sums};
bar.sync 0;
shr.u32 t, t, 5;
mov.u32 a0, tile;
mad.lo.u32 t, t, 4096, a0;
wmma.store.d.sync.aligned.{layouts[2]}.{shape}.shared.{c} [t], {sums}, 32;
bar.sync 0;
{each("ld.shared.b32 c{n}, [own+{at}];", 8)}"""
    return MatrixProbe(opcode, f"C by {layouts[2]}", (type_, type_, c), body)


def _wgmma(opcode, swizzle=1, transposed=0, in_registers=False):
    (_, n, _), (c, a, b) = _shape(opcode), opcode.split(".")[-3:]
    descriptor = swizzle << 62 | 1024 >> 4 << 32 | 2048 >> 4 << 16
    rest = "" if c == "s32" else ", -1, 1"
    if BYTES[a] == 2:
        rest += f", {transposed}" * (1 if in_registers else 2)
    first = held("a", 4) if in_registers else "first"
    body = f"""mov.u32 t, tile;
bfe.u32 t, t, 4, 14;
cvt.u64.u32 first, t;
or.b64 first, first, {descriptor:#x};
add.u64 second, first, {PART >> 4};
wgmma.fence.sync.aligned;
{opcode} {held("c", _words(c, 16 * n))}, {first}, second, 1{rest};
wgmma.commit_group.sync.aligned;
wgmma.wait_group.sync.aligned 0;"""
    fixed = f"swizzle {swizzle}, transposed {transposed}, A in registers {in_registers:d}"
    return MatrixProbe(opcode, fixed, (a, b, c), body)


def _copy(cache, size, length):
    """Every thread copies over the start of its own 16 bytes of the tile, and reads them."""
    opcode = f"cp.async.{cache}.shared.global"
    wait = "cp.async.wait_all;" if length else "cp.async.commit_group;\ncp.async.wait_group 0;"
    body = f"""mov.u32 own, tile;
mad.lo.u32 own, t, 16, own;
mad.wide.u32 from, t, 16, start;
rem.u32 t, t, {size + 1};
setp.gt.u32 odd, t, 2;
{opcode} [own], [from+{PART}], {size}{length and ", "}{length};
{wait}
ld.shared.v4.b32 {held("c", 4)}, [own];"""
    return MatrixProbe(opcode, f"{size} {length}", ("s8", "s8", "s32"), body)


_MMA = (
    "m16n8k{8,16}.row.col.{f32.f16.f16.f32,f16.f16.f16.f16,f32.bf16.bf16.f32}",
    "m16n8k{4,8}.row.col.f32.tf32.tf32.f32",
    "m16n8k32.row.col.f32.{e4m3,e5m2}.{e4m3,e5m2}.f32",
    "{m8n8k16,m16n8k16,m16n8k32}.row.col{,.satfinite}.s32.{s8.s8,u8.s8,s8.u8}.s32",
)
_WGMMA = (
    "k16.{f32.f16.f16,f16.f16.f16,f32.bf16.bf16}",
    "k8.f32.tf32.tf32",
    "k32.{f32.e4m3.e4m3,f32.e5m2.e4m3,f16.e4m3.e5m2,s32.s8.s8,s32.u8.s8}",
)
WMMA = [
    *((shape, "f16", "f32") for shape in expand("{m16n16,m32n8,m8n32}k16")),
    *((shape, "s8", "s32") for shape in expand("{m16n16,m32n8,m8n32}k16")),
    ("m16n16k16", "f16", "f16"),
    ("m16n16k16", "bf16", "f32"),
    ("m16n16k8", "tf32", "f32"),
]
LAYOUTS = [("row", "col", "row"), ("col", "row", "col")]


def probes():
    wgmma = [
        form for each in _WGMMA for form in expand(f"wgmma.mma_async.sync.aligned.m64n32{each}")
    ]
    move = "movmatrix.sync.aligned.m8n8.trans.b16"
    return [
        *(_mma(form) for each in _MMA for form in expand(f"mma.sync.aligned.{each}")),
        *(wmma(*form, layouts) for form in WMMA for layouts in LAYOUTS),
        *(_wgmma(form, in_registers=True) for form in wgmma),
        *(_wgmma(wgmma[0], swizzle, transposed) for swizzle in range(4) for transposed in (0, 1)),
        *(_copy(*kind, n) for kind in [("ca", 4), ("ca", 8), ("cg", 16)] for n in ("", "t", "odd")),
        MatrixProbe(move, "", ("f16",) * 3, f"{move} c0, a0;"),
    ]
