"""A one-instruction kernel for every form of arithmetic that the simulator accepts.

    for probe in probes():
        inputs = probe.inputs()
        simulated, real = probe.run(inputs, "cpu"), probe.run(inputs, "cuda")
        print(probe.opcode, probe.mismatches(simulated, real).sum())

Run as a script on a GPU host, it does that and prints the forms that differ. It needs no pytest.
"""

import re
import sys
import zlib
from dataclasses import dataclass

import numpy as np

from explore import cuda
from explore.cuda.simulator import floats
from explore.cuda.simulator.instructions import table
from explore.cuda.simulator.instructions.floating_point import values_of
from explore.cuda.simulator.operations import DTYPES, expand

THREADS = 1024
# How far the device may be from the simulator: units in the last place, or else an absolute error.
APPROXIMATE = {
    r"div\.(approx|full)": (2, 0),
    r"(rcp|rsqrt)\.approx\.ftz\.f64": (2**34, 0),
    r"(rcp|sqrt)\.approx": (1, 0),
    r"(rsqrt|ex2)\.approx": (2, 0),
    r"lg2\.approx": (4, 2**-22),
    r"(sin|cos)\.approx": (2, 2**-20),
    r"tanh\.approx\.f32": (2**13, 0),
    r"tanh\.approx": (2, 0),
}
_EDGES = [0, 1, 0.5, 1.5, 2.5, 3, 0.1, 127.5, 255.5, 448, 464, 465, 57344, 61440, 65504, 65520]
_EDGES += [2.0**n for n in (-149, -133, -127, -126, -25, -24, -17, -14, -10, 15, 31, 32, 63, 64)]
_EDGES += [1 + 2.0**-n for n in (4, 8, 11, 23, 24)] + [3.4028234e38, 5e-324, np.inf, np.nan]


def _random(type_, random, tame):
    """The bits of THREADS values: edge cases, then numbers of like size, then any bits at all."""
    dtype, name = DTYPES[type_], type_.removesuffix("x2")
    if type_ == "pred":
        return random.integers(0, 2, THREADS).astype("u1")
    size = dtype.itemsize // (1 if name == type_ else 2)
    count = THREADS * dtype.itemsize // size
    bits = random.integers(0, 256**size, count, dtype=f"u{size}")
    part = count // 3
    if name in floats.FORMATS:
        edges = random.choice(_EDGES, part) * random.choice([-1, 1], part)
        values = np.append(
            edges, random.standard_normal(part) * 10.0 ** random.integers(-1, 3, part)
        )
        if tame:
            values = random.uniform(-np.pi, np.pi, count)
        with np.errstate(all="ignore"):
            values = values.clip(-448, 448) if name == "e4m3" else values
            stored = floats.encode(name, floats.round_to(name, "rn", values))
        bits[: len(values)] = stored.view(bits.dtype)
    else:
        top = 256**size
        edges = [0, 1, 2, 7, 8, 15, 16, 31, 32, 33, 63, 64, 255, top // 2 - 1, top // 2, top - 1]
        bits[:part] = np.array(edges, bits.dtype)[random.integers(0, len(edges), part)]
        bits[part : 2 * part] = random.integers(-8, 70, part).astype(bits.dtype)
    return bits.view(f"u{dtype.itemsize}")


def _register(type_):
    return "pred" if type_ in ("pred", "carry") else f"b{max(16, 8 * DTYPES[type_].itemsize)}"


@dataclass(frozen=True)
class Probe:
    opcode: str
    results: tuple[str, ...]
    operands: tuple[str, ...]
    fixed: str = ""  # constant operands, which follow the others

    @property
    def bound(self):
        """None if it is exact. Otherwise (ulps, absolute error), of which one must hold."""
        return next((b for form, b in APPROXIMATE.items() if re.match(form, self.opcode)), None)

    @property
    def ptx(self):
        """Thread t reads row k, column t of one u64 array, and writes likewise to another."""
        lines = []
        for prefix, types in (("a", self.operands), ("d", self.results)):
            lines += [f".reg .{_register(t)} {prefix}{k};" for k, t in enumerate(types)]
        if self.opcode.endswith("8.bf16"):  # unlike the others, this takes no wider register
            lines[-1] = ".reg .b8 d0;"
        for k, type_ in enumerate(self.operands):
            at = f"[from+{8 * THREADS * k}]"
            if type_ == "carry":
                lines += [f"ld.global.b32 word, {at};", "add.cc.u32 word, word, 0xffffffff;"]
            elif type_ == "pred":
                lines += [f"ld.global.b32 word, {at};", f"setp.ne.b32 a{k}, word, 0;"]
            else:
                lines.append(f"ld.global.{_register(type_)} a{k}, {at};")
        results = "|".join(f"d{k}" for k, t in enumerate(self.results) if t != "carry")
        operands = [f"a{k}" for k, t in enumerate(self.operands) if t != "carry"]
        lines.append(f"{self.opcode} {', '.join(filter(None, [results, *operands, self.fixed]))};")
        for k, type_ in enumerate(self.results):
            at = f"[to+{8 * THREADS * k}]"
            if _register(type_) != "pred":
                lines.append(f"st.global.b{8 * DTYPES[type_].itemsize} {at}, d{k};")
                continue
            lines.append(
                "addc.u32 word, 0, 0;" if type_ == "carry" else f"selp.b32 word, 1, 0, d{k};"
            )
            lines.append(f"st.global.b32 {at}, word;")
        body = "\n".join(lines)
        return f""".version 8.4
.target sm_90
.address_size 64
.visible .entry probe(.param .u64 inputs, .param .u64 outputs) {{
.reg .b64 from, to;
.reg .b32 word;
ld.param.u64 from, [inputs];
ld.param.u64 to, [outputs];
mov.u32 word, %tid.x;
mad.wide.u32 from, word, 8, from;
mad.wide.u32 to, word, 8, to;
{body}
ret;
}}
"""

    def inputs(self):
        """u64 [operands, THREADS], with each operand's bits in the low end."""
        random = np.random.default_rng(zlib.crc32(self.opcode.encode()))
        tame = self.opcode.startswith(("sin", "cos"))  # their bound holds from -pi to pi
        rows = [_random(t.replace("carry", "pred"), random, tame) for t in self.operands]
        rows = np.array([row.astype("u8") for row in rows] or np.zeros((1, THREADS)), "u8")
        if re.match(r"(div|rem)\.[us]", self.opcode):  # PTX does not define these two cases
            rows[1, rows[1] == 0] = 3
            rows[0, rows[0] == 1 << 8 * DTYPES[self.operands[0]].itemsize - 1] = 5
        if self.opcode.startswith("shfl"):  # a clamp and a segment mask, as __shfl_sync makes them
            width = 2 ** random.integers(0, 6, THREADS // 32).repeat(32)
            rows[2] = (32 - width) << 8 | (0 if ".up" in self.opcode else 31)
        if self.opcode.startswith(("match", "vote", "redux")):  # so that some whole warps agree
            rows[0, :64], rows[0, 64:128] = 0, 1
        if self.opcode.startswith(("bfe", "bfi.")):  # PTX limits the position and length to this
            rows[-2:] &= 255
        return rows

    def run(self, inputs, device):
        """u64 [results, THREADS]."""
        outputs = np.zeros((len(self.results), THREADS), "u8")
        kernel = cuda.compile(self.ptx)
        done = cuda.launch(kernel, inputs, outputs, grid=1, block=THREADS, device=device)
        assert device == "cuda" or not done.hazards, done.hazards
        return outputs

    def mismatches(self, ours, theirs):
        """For each thread, whether two outputs disagree. Any NaN equals any other."""
        type_, differs = self.results[0], (ours != theirs).any(axis=0)
        name = type_.removesuffix("x2")
        if name not in floats.FORMATS or self.opcode.startswith(("selp", "set.")):
            return differs
        stored = "f32" if name == "tf32" else type_
        unsigned = f"u{DTYPES[stored].itemsize}"
        with np.errstate(all="ignore"):
            a, b = (
                values_of(stored, x[0].astype(unsigned).view(DTYPES[stored]), False).reshape(
                    THREADS, -1
                )
                for x in (ours, theirs)
            )
            close = (np.isnan(a) & np.isnan(b)) | ((a == b) & (np.signbit(a) == np.signbit(b)))
            if self.bound:
                spec = floats.FORMATS[name]
                exponent = np.maximum(
                    np.frexp(a)[1] * (a != 0) - 1 + (a == 0) * spec.min_exponent, spec.min_exponent
                )
                ulp = np.ldexp(1.0, exponent - spec.precision + 1)
                close |= np.abs(a - b) <= np.maximum(self.bound[0] * ulp, self.bound[1])
        return differs & ~close.all(axis=1)


_ALL_LANES = "0xffffffff"
_WARP = {
    "shfl.sync.{up,down,bfly,idx}.b32": (("b32", "pred"), ("b32", "b32", "b32")),
    "vote.sync.{all,any,uni}.pred": (("pred",), ("pred",)),
    "vote.sync.ballot.b32": (("b32",), ("pred",)),
    "match.any.sync.b32": (("b32",), ("b32",)),
    "match.any.sync.b64": (("b32",), ("b64",)),
    "match.all.sync.b32": (("b32", "pred"), ("b32",)),
    "match.all.sync.b64": (("b32", "pred"), ("b64",)),
    "redux.sync.{add,min,max}.{u32,s32}": (("b32",), ("b32",)),
    "redux.sync.{and,or,xor}.b32": (("b32",), ("b32",)),
}


def probes():
    found = []
    for opcode, _ in table.table().values():
        operation = table.operation(opcode)
        results, operands = operation.results, operation.operands
        if opcode.startswith("setp") and opcode.endswith("f16"):
            results = results[:1]  # only a pair has a second result
        if opcode == "lop3.b32":  # its truth table must be a constant
            found += [
                Probe(opcode, results, operands[:3], table) for table in ("0x96", "0xE8", "0x1B")
            ]
        else:
            found.append(Probe(opcode, results, operands))
    for pattern, types in _WARP.items():
        found += [Probe(opcode, *types, _ALL_LANES) for opcode in expand(pattern)]
    return [*found, Probe("activemask.b32", ("b32",), ())]


def main():
    every, differing = probes(), 0
    for probe in every:
        inputs = probe.inputs()
        ours, theirs = probe.run(inputs, "cpu"), probe.run(inputs, "cuda")
        if (wrong := np.flatnonzero(probe.mismatches(ours, theirs))).size:
            differing += 1
            given, a, b = ([hex(x) for x in rows[:, wrong[0]]] for rows in (inputs, ours, theirs))
            print(f"{probe.opcode}: {wrong.size} differ; {given} gives {a}, on the GPU {b}")
    print(f"{len(every) - differing:,} of {len(every):,} forms agree")
    return bool(differing)


if __name__ == "__main__":
    sys.exit(main())
