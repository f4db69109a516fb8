"""One call of the user's code: whether it raised, and what really ran it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from explore.measure import runtimes
from explore.measure.sweeps import failed
from explore.results import Result
from explore.topics.rotary.arguments import Kernel


def attempt(template: Result, fn: Kernel, first: Tensor, *rest: Any) -> tuple[Result, Any]:
    """Call the user's code: `pass` so far, with what ran it, unless it raises."""
    runtimes.forget_triton_launches()
    try:
        with torch.no_grad():
            returned = fn(first, *rest)
        if first.is_cuda:
            torch.cuda.synchronize()  # a launch that fails says so only here
    except Exception as error:
        result = failed(template, error)
        if isinstance(error, NotImplementedError):
            return replace(result, verdict="unsupported"), None
        if "active drivers" in str(error):
            hint = "Without a GPU, set TRITON_INTERPRET=1 before importing triton."
            return replace(result, detail=f"{result.detail} {hint}"), None
        return result, None
    evidence = "simulated" if runtimes.triton_interpreted() else runtimes.evidence_of(first)
    return replace(template, verdict="pass", evidence=evidence or "none"), returned


def excuse_the_interpreter(result: Result, dtype: torch.dtype) -> Result:
    if (result.verdict, result.evidence, dtype) != ("wrong", "simulated", torch.bfloat16):
        return result
    why = "Triton's interpreter gets bf16 wrong (triton-lang/triton#8322), so this proves nothing"
    return replace(result, verdict="unsupported", cause=None, detail=f"{why}: {result.detail}")
