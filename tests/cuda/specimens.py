"""The tests' own CUDA and Triton kernels, each faulty one beside its mended twin.

    for specimen in SPECIMENS:
        values, hazards = specimen.check(device="cuda")

It needs no pytest, so that the same kernels can be run on a GPU and under compute-sanitizer.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np

from explore import cuda

KERNELS = Path(__file__).with_name("kernels")
BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


@dataclass(frozen=True)
class Specimen:
    name: str
    kernel: Callable  # () -> what `cuda.launch` takes
    arguments: Callable  # () -> fresh seeded arguments
    options: dict  # grid, block, shared and Triton's constants
    expected: Callable  # (*arguments) -> {position: the contents that a right kernel leaves}
    tolerance: dict = field(default_factory=dict)  # rtol and atol
    hazards: frozenset = frozenset()  # the kinds that the simulator must find, and no others
    values: str | None = "pass"  # the verdict on values; None where a hazard leaves them open

    def check(self, device="cpu"):
        arguments = self.arguments()
        judged = {"expected": self.expected(*arguments), **self.tolerance}
        return cuda.check(self.kernel(), *arguments, **self.options, **judged, device=device)

    def launch(self, device="cpu"):
        """The run, and the arguments as it left them."""
        arguments = self.arguments()
        return cuda.launch(self.kernel(), *arguments, **self.options, device=device), arguments


@functools.cache
def compiled(file, name, faulty=False):
    return cuda.compile(KERNELS / file, name, defines={"FAULTY": faulty})


def triton_kernel(name):
    import triton_specimens

    return getattr(triton_specimens, name)


def normal(*shape, dtype="f4", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def whole(*shape, top=100, dtype="i4"):
    return np.random.default_rng(1).integers(0, top, shape).astype(dtype)


def zeros(*shape, dtype="f4"):
    return np.zeros(shape, dtype)


def softmax(x):
    powers = np.exp((x := x.astype("f8")) - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def rms(x):
    return (x := x.astype("f8")) / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)


def quantized(x):
    scales = np.abs(x).max(-1) / np.float32(448)
    return {1: (x / scales[:, None]).astype(FP8), 2: scales}


def odd_first(row):
    return np.pad(row[row % 2 == 1], (0, (row % 2 == 0).sum()), constant_values=-1)


def library_math(x):
    x = x.astype("f8")
    waves = [np.sin(x * 1024), np.cos(x), np.tanh(x), np.arctan(x), np.exp(x)]
    return np.stack([*waves, np.log1p(np.abs(x)), np.abs(x) ** 2.5, np.exp(x) * np.sin(x)], 1)


SPECIMENS = []


def add(file, name, arguments, options, expected, fault=None, **tolerance):
    """A right kernel. With `fault`, also its twin: the hazard's kind, or "wrong" for none."""
    common = arguments, options, expected, tolerance
    if file == "triton":
        SPECIMENS.append(Specimen(name, lambda: triton_kernel(name.split()[0]), *common))
        return
    SPECIMENS.append(Specimen(name, lambda: compiled(file, name), *common))
    if fault:
        outcome = (frozenset(), "wrong") if fault == "wrong" else (frozenset(fault.split()), None)
        twin = functools.partial(compiled, file, name, True)
        SPECIMENS.append(Specimen(f"{name}, faulty", twin, *common, *outcome))


def shape(grid, block, shared=0):
    return {"grid": grid, "block": block, "shared": shared}


# fmt: off
H, F, L = "hazards.cu", "features.cu", "libraries.cu"
add(H, "tree_sum", lambda: (whole(4, 128), zeros(4, dtype="i4")), shape(4, 128),
    lambda x, _: {1: x.sum(1)}, "race")
add(H, "warp_tail", lambda: (whole(64), zeros(1, dtype="i4")), shape(1, 64),
    lambda x, _: {1: x.sum(keepdims=True)}, "race")
add(H, "scratch_reused", lambda: (normal(3, 128), zeros(3, 128)), shape(3, 128),
    lambda x, _: {1: softmax(x)}, "race", rtol=1e-5, atol=1e-7)
add(H, "partial_warp", lambda: (whole(2, 80), zeros(2, dtype="i4")), shape(2, 80),
    lambda x, _: {1: x.sum(1)}, "wrong")
add(H, "sum_over_blocks", lambda: (whole(8), zeros(1, dtype="i4")), shape(8, 32),
    lambda x, _: {1: x.sum(keepdims=True)}, "race")
add(H, "last_block_sums", lambda: (whole(6, 32), *(zeros(n, dtype="i4") for n in (6, 1, 1))),
    shape(6, 32), lambda x, *_: {3: x.sum().reshape(1)}, "race")
add(H, "spin_lock", lambda: (whole(5), zeros(1, dtype="i4"), zeros(1, dtype="i4")), shape(5, 32),
    lambda x, *_: {2: x.sum(keepdims=True)}, "race")
add(H, "ragged_end", lambda: (normal(100), zeros(100), 100), shape(2, 64),
    lambda x, *_: {1: 2 * x}, "bounds")
add(H, "shared_overrun", lambda: (whole(64), zeros(64, dtype="i4")), shape(1, 64, 256),
    lambda x, _: {1: x[::-1]}, "bounds undefined")
add(H, "vector_load", lambda: (normal(132), zeros(32), 1), shape(1, 32),
    lambda x, *_: {1: x[4:].reshape(32, 4).sum(1)}, "alignment undefined", atol=1e-6)
add(H, "unwritten_slots", lambda: (whole(96), zeros(1, dtype="i4")), shape(1, 96),
    lambda x, _: {1: x.sum(keepdims=True)}, "undefined")
add(H, "half_warp_mask", lambda: (whole(32), zeros(32, dtype="i4")), shape(1, 32),
    lambda x, _: {1: np.append(x[np.arange(16) ^ 1], x[16:])}, "mask")
add(H, "barrier_in_branch", lambda: (whole(64), zeros(64, dtype="i4")), shape(1, 64),
    lambda x, _: {1: x + 1}, "barrier")
add(H, "early_return", lambda: (whole(40), zeros(64, dtype="i4"), 40), shape(1, 64),
    lambda x, *_: {1: np.append(x[::-1], [-1] * 24)})
add(H, "named_barrier", lambda: (whole(32), zeros(32, dtype="i4")), shape(1, 96),
    lambda x, _: {1: x[::-1]}, "race")

add(F, "transpose",
    lambda: (normal(2, 20, 24), zeros(2, 24, 20), 20, 24), shape((3, 3, 2), (8, 8)),
    lambda x, *_: {1: x.transpose(0, 2, 1)})
add(F, "strided_copy", lambda: (normal(6, 20)[::2, 1::4], zeros(3, 5), 40, 4), shape(1, (5, 1, 3)),
    lambda x, *_: {1: x})
add(F, "affine", lambda: ((normal(50), zeros(50), 50, 1.5, np.int64(3)), 0.25, -2),
    shape(2, 32), lambda job, *_: {"job.1": job[0] * 1.5 + 1.25}, atol=1e-6)
add(F, "sort_rows", lambda: (whole(40, 12), 12), shape(1, 40), lambda x, _: {0: np.sort(x)})
add(F, "histogram", lambda: (whole(1000, top=16), zeros(16, dtype="i4"), 1000), shape(3, 64),
    lambda x, *_: {1: np.bincount(x, minlength=16)})
add(F, "largest", lambda: (normal(96), np.full(1, -9, "f4")), shape(2, 48),
    lambda x, _: {1: x.max(keepdims=True)})
add(F, "compact",
    lambda: (whole(64), np.full((2, 32), -1, "i4"), zeros(1, dtype="i4")), shape(1, 64),
    lambda x, *_: {1: np.array([odd_first(row) for row in x.reshape(2, 32)]),
                   2: (x % 2).sum(keepdims=True)})
add(F, "library_math", lambda: (normal(64), zeros(64, 8)), shape(1, 64),
    lambda x, _: {1: library_math(x)}, rtol=2e-6, atol=1e-7)
add(F, "half_pairs", lambda: (normal(64, dtype="f2"), normal(64, dtype=BF16), 0.5), shape(1, 32),
    lambda h, b, _: {0: np.maximum(h * h, np.float16(0.5)), 1: b + b}, rtol=0, atol=0)
add(F, "transpose_matrices", lambda: (whole(4, 8, 8, dtype="i2"), zeros(4, 8, 8, dtype="i2")),
    shape(1, 32), lambda x, _: {1: x.transpose(0, 2, 1)})
add(F, "quantize", lambda: (normal(4, 32), zeros(4, 32, dtype=FP8), zeros(4)), shape(4, 32),
    lambda x, *_: quantized(x), rtol=0, atol=0)

add(L, "cub_rms_norm<__half, 128>",
    lambda: (normal(3, 300, dtype="f2"), zeros(3, 300, dtype="f2"), 300),
    shape(3, 128), lambda x, *_: {1: rms(x)}, "race", rtol=2e-3, atol=1e-4)
add(L, "cub_scan", lambda: (whole(256),), shape(1, 64), lambda x: {0: x.cumsum()})
add(L, "groups_sum", lambda: (whole(2048, dtype="f4"), zeros(1), 512), shape(2, 128, 16),
    lambda x, *_: {1: x.sum(keepdims=True)})

for dtype in ("f4", "f2", BF16):
    add("triton", f"softmax {np.dtype(dtype).name}",
        lambda dtype=dtype: (normal(5, 300, dtype=dtype), zeros(5, 300, dtype=dtype), 300),
        {"grid": 5, "BLOCK": 512}, lambda x, *_: {1: softmax(x).astype(x.dtype)})
add("triton", "transpose bf16",
    lambda: (normal(32, 64, dtype=BF16), zeros(64, 32, dtype=BF16)),
    {"grid": 1, "ROWS": 32, "COLUMNS": 64}, lambda x, _: {1: x.T}, rtol=0, atol=0)
add("triton", "to_fp8", lambda: (normal(256), zeros(256, dtype=FP8)), {"grid": 2, "BLOCK": 128},
    lambda x, _: {1: x.astype(FP8)}, rtol=0, atol=0)
add("triton", "scan_and_argmax",
    lambda: (whole(256, top=10**6), zeros(256, dtype="i4"), zeros(1, dtype="i4")),
    {"grid": 1, "BLOCK": 256}, lambda x, *_: {1: x.cumsum(), 2: x.argmax(keepdims=True)})
for name, options, hazards, values in [
    ("total", {"ATOMIC": True, "MASKED": True}, (), "pass"),
    ("total, racy", {"ATOMIC": False, "MASKED": True}, ("race",), None),
    ("total, unmasked", {"ATOMIC": True, "MASKED": False}, ("bounds", "undefined"), None),
]:
    SPECIMENS.append(Specimen(
        name, lambda: triton_kernel("total"), lambda: (whole(500), zeros(1, dtype="i4"), 500),
        {"grid": 4, "BLOCK": 128, **options}, lambda x, *_: {1: x.sum(keepdims=True)}, {},
        frozenset(hazards), values))
# fmt: on
