"""Our own kernel and `rotate` on each accelerator of this host, and Triton's without one."""

import functools
import importlib.util
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from explore import cuda, host, packages, validate
from explore.cuda.h100 import CAPABILITY
from explore.cuda.triton_kernels import specialize
from explore.measure.comparison import Comparison, compare
from explore.measure.jobs import Job, run_jobs
from explore.measure.reproducers.scripts import calling_again
from explore.measure.sweeps import grid, sweep
from explore.results import Case, Metric, Result, Results
from explore.running.processes import Isolation
from explore.topics.rotary.checks import check
from explore.topics.rotary.diagnosis.functions import diagnose
from explore.topics.rotary.diagnosis.models import diagnose_model
from explore.topics.rotary.judging import read_dtypes
from explore.topics.rotary.kernel.apply import apply_rotary
from explore.topics.rotary.kernel.operands import DTYPES, Operands
from explore.topics.rotary.rope import cos_sin, halves, rotate
from explore.topics.rotary.workloads import time_workload

_XLA = ("tpu", "neuron")
_SIMULATED = Case("rotary/triton", {}, "simulator")
_COMPILED = Case("rotary/triton_compiles", {}, f"triton:sm_{CAPABILITY}")


def checks() -> Iterator[Result]:
    for device in ("cuda", "mps", *_XLA):
        on_xla = device in _XLA
        name = "rotary/rotate" if on_xla else "rotary/apply_rotary"
        backend = f"torch-xla:{device.upper()}" if on_xla else f"torch:{device}"
        needs_triton = packages.missing(["triton"], "triton") if device == "cuda" else None
        if why_not := host.obstacle(device) or needs_triton:
            yield Case(name, {}, backend).skipped(why_not)
        elif on_xla:
            run = functools.partial(_against_the_cpu, device.upper())
            yield from sweep(run, grid(interleaved=[False, True]), check=name, backend=backend)
        else:
            yield from _on_gpu(device)


def _on_gpu(device: str) -> Iterator[Result]:
    yield from check(apply_rotary, device=device)
    yield from diagnose(_rope, name="rotate", device=device)
    if device == "cuda":
        if not packages.missing(["transformers"]):
            for architecture in ("llama", "phi3", "qwen2_vl"):
                yield from diagnose_model(architecture, device=device)
        yield from time_workload("large", device=device)


def _rope(x: Tensor, positions: Tensor, interleaved: bool = False) -> Tensor:
    return rotate(x, *cos_sin(positions, x.shape[-1]), interleaved=interleaved)


def _against_the_cpu(device_type: str, interleaved: bool) -> Comparison:
    os.environ["PJRT_DEVICE"] = device_type
    importlib.import_module("torch_xla")
    x = torch.randn(2, 16, 4, 64, generator=torch.Generator().manual_seed(0))
    turned = _rope(x.to("xla"), torch.arange(16).to("xla"), interleaved)
    return compare(turned, _rope(x, torch.arange(16), interleaved))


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
    jobs = [Job(_SIMULATED.having(dtype=d), functools.partial(_simulate, seed, d)) for d in chosen]
    jobs += [Job(_COMPILED.having(dtype=d), functools.partial(_compile, d)) for d in chosen]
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

    x = halves(torch.empty(2, 16, 32, 128, dtype=dtype), 128)
    table = torch.empty(16, 1, 64, dtype=dtype)
    ((_, arguments),) = gpu.launches(Operands(*x, table, table, *x), False)
    built = specialize(gpu.rotary_kernel, arguments, {})
    metrics = {"cubin": Metric(len(built.compiled.asm["cubin"]), "B")}
    case, detail = _COMPILED.having(dtype=dtype), "compiles for strided halves in place"
    return case.ran_on("compiled").result("pass", detail, metrics, None, {"PTX": built.kernel.ptx})
