"""The two inputs that every executor gets, and the verdict on its two outputs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from explore.measure.comparison import compare_at, error_metrics
from explore.results import Metric, Result
from explore.topics.allreduce.kernels import Kernel

Floats = NDArray[np.float32]
TOLERANCE = 1e-6  # relative and absolute, as in TVM's own test


def inputs(kernel: Kernel, seed: int) -> tuple[Floats, Floats]:
    """TVM's data, then signed data. Both are [1, d1, d2, d3], and the same for every target.

    TVM's is uniform on [0, 1), and negated for max, so that an identity of zero shows.
    """
    random, shape = np.random.default_rng([seed, *kernel.shape]), (1, *kernel.shape)
    uniform = random.random(shape, dtype=np.float32)
    signed = random.standard_normal(shape, dtype=np.float32)
    return -uniform if kernel.op == "max" else uniform, signed


def rounding_bound(data: Floats, op: str) -> NDArray[np.float64]:
    """How far a balanced fp32 tree may be from the exact answer. A max never rounds."""
    depth = math.ceil(math.log2(data.shape[-1])) if op == "sum" else 0
    return np.asarray(depth * 2.0**-24 * np.abs(data).sum(-1, dtype=np.float64))


def judge(template: Result, kernel: Kernel, seed: int, outputs: Sequence[Floats]) -> Result:
    (original, signed), (on_original, on_signed) = inputs(kernel, seed), outputs
    reduce: Any = np.sum if kernel.op == "sum" else np.max
    first = compare_at("B", on_original, reduce(original, axis=-1), TOLERANCE, TOLERANCE)

    exact, bound = reduce(signed.astype(np.float64), axis=-1), rounding_bound(signed, kernel.op)
    error = np.nan_to_num(np.abs(on_signed - exact), nan=np.inf, posinf=np.inf)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        used = np.where(error == 0, 0.0, error / bound)
    misses = ~np.isclose(on_signed, reduce(signed, axis=-1), TOLERANCE, TOLERANCE)
    metrics = {
        **error_metrics(first),
        "signed_error": Metric(used.max(), "of the bound", "lower"),
        "signed_misses": Metric(misses.sum()),
    }
    if first.ok and used.max() <= 1:
        detail = f"{first!r}; signed data is within the rounding bound"
        return replace(template, verdict="pass", metrics=metrics, detail=detail)
    worst = np.unravel_index(used.argmax(), used.shape)
    detail = (
        f"on signed data B{list(map(int, worst))} is {on_signed[worst]:.9g}, expected "
        f"{exact[worst]:.9g}, and rounding explains at most {bound[worst]:.2g}"
    )
    return replace(
        template,
        verdict="wrong",
        metrics=metrics,
        detail=detail if first.ok else repr(first),
        artifacts={"source": kernel.source},
    )
