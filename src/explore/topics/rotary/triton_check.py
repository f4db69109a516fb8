"""`check_triton`: what can be learned about our Triton kernel without a GPU."""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from explore import cuda, host, packages, validate
from explore.cuda.h100 import CAPABILITY
from explore.cuda.triton_kernels import specialize
from explore.measure.jobs import Job, run_jobs
from explore.measure.reproducers.scripts import calling_again
from explore.results import Case, Metric, Result, Results
from explore.running.processes import Isolation
from explore.topics.rotary.arguments import read_dtypes
from explore.topics.rotary.checks import check
from explore.topics.rotary.kernel.apply import apply_rotary
from explore.topics.rotary.kernel.operands import DTYPES, Operands
from explore.topics.rotary.rope import halves

_SIMULATED = Case("rotary/triton", {}, "simulator")
_COMPILED = Case("rotary/triton_compiles", {}, f"triton:sm_{CAPABILITY}")


def check_triton(*, dtypes: Any = DTYPES, seed: int = 0) -> Results:
    """Run `check` on the Triton kernel on the simulator, and compile it for sm_90.

    The results are `simulated` and `compiled`. On a GPU, `check(apply_rotary)` runs it for real.

    Args:
        dtypes: One dtype or several, as names or as torch's.
        seed: For the random inputs.
    """
    chosen, seed = read_dtypes(dtypes), validate.seed(seed)
    if why := packages.missing(["triton"], "triton"):
        return Results(case.skipped(why) for case in (_SIMULATED, _COMPILED))
    stages: list[tuple[Case, Callable[..., Any]]] = [
        (_SIMULATED, functools.partial(_simulate, seed)),
        (_COMPILED, _compile),
    ]
    jobs = [
        Job(case.having(dtype=dtype), functools.partial(run, dtype))
        for case, run in stages
        for dtype in chosen
    ]
    results = run_jobs("rotary/triton", jobs, Isolation(host.cores(), 600, ["torch"]))
    return calling_again(
        results, check_triton, [], lambda r: {"dtypes": r.case["dtype"], "seed": seed}
    )


def _simulate(seed: int, dtype: torch.dtype) -> list[Result]:
    def triton(*arguments: Any) -> None:
        with cuda.capture():
            apply_rotary(*arguments)

    results = check(triton, device="cpu", dtypes=dtype, seed=seed)
    # Nothing is launched on an empty tensor, so those cases say nothing of this kernel.
    launched = [r for r in results if (r.verdict, r.evidence) != ("pass", "cpu")]
    return [replace(result, backend=_SIMULATED.backend) for result in launched]


def _compile(dtype: torch.dtype) -> Result:
    from explore.topics.rotary.kernel import gpu

    x = halves(torch.empty(2, 16, 32, 128, dtype=dtype), 128, False)
    table = torch.empty(16, 1, 64, dtype=dtype)
    ((_, arguments),) = gpu.launches(Operands(*x, table, table, *x), False)
    built = specialize(gpu.rotary_kernel, arguments, {})
    ptx = built.kernel.ptx
    stores = re.findall(r"st\.global(?:\.v(\d))?\.[a-z](\d+)", ptx)
    narrowest = min(int(lanes or 1) * int(bits) for lanes, bits in stores)
    return (
        _COMPILED.having(dtype=dtype)
        .ran_on("compiled")
        .result(
            "pass",
            f"compiles for strided halves in place, with {narrowest}-bit stores",
            {
                "cubin": Metric(len(built.compiled.asm["cubin"]), "B"),
                "store_width": Metric(narrowest, "bit", "higher"),
            },
            artifacts={"PTX": ptx},
        )
    )
