"""On an NVIDIA GPU: the Triton kernel beside a copy, and the checks of `race`'s own clock."""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from explore import host, packages
from explore.measure.timing import race
from explore.results import Metric, Result
from explore.topics.rotary.kernel.apply import apply_rotary
from explore.topics.rotary.workloads import LAYOUTS, RIVALS, operands_for


def checks() -> Iterator[Result]:
    if not (host.obstacle("cuda") or packages.missing(["triton"])):
        yield from against_a_copy()
        yield from against_do_bench()
        yield from across_libraries()


def against_a_copy() -> Iterator[Result]:
    """The large workload in each layout. Each ratio is over a copy of the same bytes."""
    for dtype in (torch.float32, torch.bfloat16):
        for layout in LAYOUTS:
            memory, operands = operands_for("large", layout, dtype, "cuda", seed=0)
            contestants: dict[str, Callable[[], Any]] = {
                "device copy": functools.partial(torch.empty_like(memory).copy_, memory),
                "kernel": functools.partial(apply_rotary, *operands, False),
            }
            if layout == "halves":
                compiled = RIVALS["torch.compile"]()
                contestants["torch.compile"] = functools.partial(compiled, *operands, False)
            case = {"layout": layout, "dtype": dtype}
            yield from race(
                contestants, check="rotary/against_a_copy", case=case, backend="torch:cuda"
            )


def against_do_bench() -> Iterator[Result]:
    """`race`'s median over that of `triton.testing.do_bench`, from a short kernel to a long one."""
    from triton.testing import do_bench

    memory, operands = operands_for("large", "halves", torch.float32, "cuda", seed=0)
    square = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")
    contestants: dict[str, Callable[[], Tensor | None]] = {
        "negate 4 KiB": memory.flatten()[: 2**10].neg_,
        "negate 4 MiB": memory.flatten()[: 2**20].neg_,
        "copy 64 MiB": functools.partial(torch.empty_like(memory).copy_, memory),
        "rotary kernel": functools.partial(apply_rotary, *operands, False),
        "bf16 matmul": functools.partial(torch.mm, square, square),
    }
    for result in race(contestants, check="rotary/against_do_bench", backend="torch:cuda"):
        if result.verdict == "measured":
            contestant = contestants[str(result.case["contestant"])]
            theirs = do_bench(contestant, warmup=5, rep=20, return_mode="median") / 1e3
            ours = result.metrics["time"]
            metrics = {
                "time": ours,
                "do_bench": Metric(theirs, "s"),
                "over_do_bench": Metric(ours.value / theirs, "x"),
            }
            detail = f"race gives {ours.value / theirs:.2f} times what do_bench does"
            result = replace(result, metrics=metrics, detail=detail)
        yield result


def across_libraries() -> Iterator[Result]:
    """The same pass over 64 MiB from each library and stream. `race` should time them alike."""
    x = torch.randn(2**24, device="cuda")
    out, side = torch.empty_like(x), torch.cuda.Stream()

    def on_a_side_stream() -> None:
        with torch.cuda.stream(side):
            torch.neg(x, out=out)

    contestants: dict[str, Callable[[], Any]] = {
        "torch": functools.partial(torch.neg, x, out=out),
        "torch, on a side stream": on_a_side_stream,
    }
    if not host.obstacle("cuda", "cupy"):
        import cupy

        contestants["CuPy"] = functools.partial(cupy.copyto, cupy.asarray(out), cupy.asarray(x))
    if not host.obstacle("cuda", "jax"):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jax

        contestants["JAX"] = functools.partial(
            jax.jit(jax.numpy.negative), jax.dlpack.from_dlpack(x)
        )
    yield from race(contestants, check="rotary/across_libraries", backend="cuda")
