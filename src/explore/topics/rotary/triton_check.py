"""`check_triton`: what can be learned about our Triton kernel without a GPU."""

import functools
import os
import re
from dataclasses import replace
from typing import Any

import torch

from explore import packages, validate
from explore.cuda.triton_kernels import CAPABILITY, specialize
from explore.measure.sweeps import Job, failed, run_apart
from explore.results import Metric, Result, Results
from explore.topics.rotary import reproducers
from explore.topics.rotary.arguments import (
    read_dtypes,
)
from explore.topics.rotary.checks import check
from explore.topics.rotary.kernel.operands import DTYPES, Operands
from explore.topics.rotary.rope import halves
from explore.words import dtype_name

_INTERPRETED = Result("rotary/triton", {}, "triton:interpreter", "none", "skipped")
_COMPILED = Result("rotary/triton_compiles", {}, f"triton:sm_{CAPABILITY}", "none", "skipped")


def check_triton(*, dtypes: Any = DTYPES, seed: int = 0) -> Results:
    """Run `check` on the Triton kernel in its interpreter, and compile it for sm_90.

    The results are `simulated` and `compiled`. On a GPU, `check(apply_rotary)` runs it for real.

    Args:
        dtypes: One dtype or several, as names or as torch's.
        seed: For the random inputs.
    """
    chosen, seed = read_dtypes(dtypes), validate.seed(seed)
    if why := packages.missing(["triton"], "triton"):
        return Results(replace(template, detail=why) for template in (_INTERPRETED, _COMPILED))
    work = [
        Job(replace(template, case={"dtype": dtype_name(dtype)}), functools.partial(run, dtype))
        for template, run in (
            (_INTERPRETED, functools.partial(_interpret, seed)),
            (_COMPILED, _compile),
        )
        for dtype in chosen
    ]
    # Triton picks interpreting or compiling when it is imported, so each has its own process.
    results = run_apart("rotary/triton", work, timeout=600, jobs=None, preload=["torch"])
    return reproducers.by_calling_again(results, "check_triton", [], {"seed": seed}, one_dtype=True)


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


def _compile(dtype: torch.dtype) -> list[Result]:
    os.environ["TRITON_INTERPRET"] = "0"
    from explore.topics.rotary.kernel import gpu

    template = replace(_COMPILED, case={"dtype": dtype_name(dtype)})
    x = halves(torch.empty(2, 16, 32, 128, dtype=dtype), 128, False)
    table = torch.empty(16, 1, 64, dtype=dtype)
    ((_, arguments),) = gpu.launches(Operands(*x, table, table, *x), False)
    try:
        compiled = specialize(gpu.rotary_kernel, arguments, {})
    except Exception as error:
        return [failed(template, error)]
    ptx = compiled.kernel.ptx
    stores = re.findall(r"st\.global(?:\.v(\d))?\.[a-z](\d+)", ptx)
    narrowest = min(int(lanes or 1) * int(bits) for lanes, bits in stores)
    compiles = replace(
        template,
        verdict="pass",
        evidence="compiled",
        metrics={
            "cubin": Metric(len(compiled.cubin), "B"),
            "store_width": Metric(narrowest, "bit", "higher"),
        },
        detail=f"compiles for strided halves in place, with {narrowest}-bit stores",
        artifacts={"PTX": ptx},
    )
    return [compiles]
