"""`check_triton`: what can be learned about our Triton kernel without a GPU."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from explore import host, packages, validate
from explore.cuda.triton_kernels import CAPABILITY, specialize
from explore.measure.jobs import Job, run_jobs
from explore.measure.reproducers.scripts import calling_again
from explore.results import Case, Metric, Result, Results
from explore.running.processes import Isolation
from explore.topics.rotary.arguments import (
    read_dtypes,
)
from explore.topics.rotary.checks import check
from explore.topics.rotary.kernel.operands import DTYPES, Operands
from explore.topics.rotary.rope import halves

_INTERPRETED = Case("rotary/triton", {}, "triton:interpreter")
_COMPILED = Case("rotary/triton_compiles", {}, f"triton:sm_{CAPABILITY}")


def check_triton(*, dtypes: Any = DTYPES, seed: int = 0) -> Results:
    """Run `check` on the Triton kernel in its interpreter, and compile it for sm_90.

    The results are `simulated` and `compiled`. On a GPU, `check(apply_rotary)` runs it for real.

    Args:
        dtypes: One dtype or several, as names or as torch's.
        seed: For the random inputs.
    """
    chosen, seed = read_dtypes(dtypes), validate.seed(seed)
    if why := packages.missing(["triton"], "triton"):
        return Results(case.skipped(why) for case in (_INTERPRETED, _COMPILED))
    stages: list[tuple[Case, Callable[..., Any]]] = [
        (_INTERPRETED, functools.partial(_interpret, seed)),
        (_COMPILED, _compile),
    ]
    jobs = [
        Job(case.having(dtype=dtype), functools.partial(run, dtype))
        for case, run in stages
        for dtype in chosen
    ]
    # Triton picks interpreting or compiling when it is imported, so each has its own process.
    results = run_jobs("rotary/triton", jobs, Isolation(host.cores(), 600, ["torch"]))
    return calling_again(
        results, check_triton, [], lambda r: {"dtypes": r.case["dtype"], "seed": seed}
    )


def _interpret(seed: int, dtype: torch.dtype) -> list[Result]:
    os.environ["TRITON_INTERPRET"] = "1"
    from explore.topics.rotary.kernel import gpu

    def triton(*arguments: Any) -> None:
        if arguments[0].numel():  # as in apply_rotary
            gpu.launch(Operands(*arguments[:6]), arguments[6])

    results = check(triton, device="cpu", dtypes=dtype, seed=seed)
    # Nothing is launched on an empty tensor, so those cases say nothing of this kernel.
    launched = [r for r in results if (r.verdict, r.evidence) != ("pass", "cpu")]
    # The kernel converts bf16 by itself, so the interpreter's faults are no excuse for it.
    return [
        replace(
            result,
            backend=_INTERPRETED.backend,
            verdict="wrong" if result.verdict == "unsupported" else result.verdict,
        )
        for result in launched
    ]


def _compile(dtype: torch.dtype) -> Result:
    os.environ["TRITON_INTERPRET"] = "0"
    from explore.topics.rotary.kernel import gpu

    x = halves(torch.empty(2, 16, 32, 128, dtype=dtype), 128, False)
    table = torch.empty(16, 1, 64, dtype=dtype)
    ((_, arguments),) = gpu.launches(Operands(*x, table, table, *x), False)
    compiled = specialize(gpu.rotary_kernel, arguments, {})
    ptx = compiled.kernel.ptx
    stores = re.findall(r"st\.global(?:\.v(\d))?\.[a-z](\d+)", ptx)
    narrowest = min(int(lanes or 1) * int(bits) for lanes, bits in stores)
    return (
        _COMPILED.having(dtype=dtype)
        .ran_on("compiled")
        .result(
            "pass",
            f"compiles for strided halves in place, with {narrowest}-bit stores",
            {
                "cubin": Metric(len(compiled.cubin), "B"),
                "store_width": Metric(narrowest, "bit", "higher"),
            },
            artifacts={"PTX": ptx},
        )
    )
