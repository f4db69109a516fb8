"""The faults of a backward pass.

In an observation of one, `x` is the incoming gradient and `y` is the gradient of the input.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from explore.topics.rotary.diagnosis.faults import Fault, name_the_fault
from explore.topics.rotary.diagnosis.reference import Observation, Rope
from explore.topics.rotary.kernel_faults import Expected


def name_the_gradient_fault(forward: Rope, calls: Sequence[Observation]) -> Fault:
    """The fault that explains the backward passes `calls`, of which at least one is wrong."""
    right = forward.backward()
    wrong = [call for call in calls if not right.explains(call)]
    if all(map(replace(right, sign=forward.sign).explains, wrong)):
        return Fault(
            "gradient not conjugated",
            "Its backward pass rotates the same way as its forward pass, not the other way.",
        )
    if all(torch.allclose(call.x, call.y, 4 * torch.finfo(call.dtype).eps) for call in wrong):
        return Fault("gradient not rotated", "Its backward pass hands the gradient on unchanged.")
    if not any(call.y.any() for call in wrong):
        return Fault("missing gradient", "The gradient that reaches x is zero.")
    if all(_lacks_terms(right, call) for call in wrong):
        return Fault(
            "partial gradient",
            "Some terms of the gradient are right and the rest are missing, as when part of x "
            "is detached or goes through a kernel that autograd does not see.",
        )
    fault = name_the_fault(right, calls)
    cause = "wrong gradient" if fault.cause == "unknown" else f"{fault.cause} in the backward pass"
    return Fault(cause, f"Its backward pass is wrong. {fault.explanation}", fault.artifacts)


def _lacks_terms(right: Rope, seen: Observation) -> bool:
    """Whether each value is right, or just its term with cos, or its term with sin, or zero."""
    whole, allowed = right.predict(seen)
    with_cos = (whole + replace(right, sign=-right.sign).predict(seen).values) / 2
    options = (whole, with_cos, whole - with_cos, torch.zeros_like(whole))
    excess = torch.stack([Expected(values, allowed).excess(seen.y) for values in options])
    return bool((excess.amin(0) <= 1).all())
