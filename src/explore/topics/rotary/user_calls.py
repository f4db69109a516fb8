"""One call of the user's code: whether it raised, and what really ran it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from explore.cuda import NotModelled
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
    try:
        with torch.no_grad():
            returned = fn(first, *rest)
        if first.is_cuda:
            torch.cuda.synchronize()  # a launch that fails says so only here
    except Exception as error:
        result = case.failed(error, lead)
        if isinstance(error, NotImplementedError | NotModelled):
            result = replace(result, verdict="unsupported")
        raise CallFailedError(result) from None
    return case.ran_on(runtimes.evidence_of(first)), returned
