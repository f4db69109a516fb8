"""One call of the user's code: whether it raised, and what really ran it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from explore.measure import runtimes
from explore.results import Case, Result
from explore.topics.rotary.arguments import Kernel


class CallFailedError(Exception):
    """The function raised, or returned nothing usable. `result` is the verdict on that."""

    def __init__(self, result: Result) -> None:
        self.result = result


def attempt(case: Case, fn: Kernel, first: Tensor, *rest: Any, lead: str = "") -> tuple[Case, Any]:
    """Call the user's code. Returns the case with what ran it, and the value.

    If it raises, so does this, a CallFailedError whose detail begins with `lead`.
    """
    runtimes.forget_triton_launches()
    try:
        with torch.no_grad():
            returned = fn(first, *rest)
        if first.is_cuda:
            torch.cuda.synchronize()  # a launch that fails says so only here
    except Exception as error:
        result = case.failed(error, lead)
        if isinstance(error, NotImplementedError):
            result = replace(result, verdict="unsupported")
        elif "active drivers" in str(error):
            hint = "Without a GPU, set TRITON_INTERPRET=1 before importing triton."
            result = replace(result, detail=f"{result.detail} {hint}")
        raise CallFailedError(result) from None
    evidence = "simulated" if runtimes.triton_interpreted() else runtimes.evidence_of(first)
    return case.ran_on(evidence), returned


def excuse_the_interpreter(result: Result, dtype: torch.dtype) -> Result:
    if (result.verdict, result.evidence, dtype) != ("wrong", "simulated", torch.bfloat16):
        return result
    why = "Triton's interpreter gets bf16 wrong (triton-lang/triton#8322), so this proves nothing"
    return replace(result, verdict="unsupported", cause=None, detail=f"{why}: {result.detail}")
