"""How far one op's result is from the CPU's, when both had the very same inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from explore.measure.comparison import compare_at
from explore.topics.split.program import widened
from explore.topics.split.worker.modes import identical
from explore.topics.split.worker.rounding import ROUNDING_FACTOR, worth_judging

# The op in fp64: on its inputs, and on inputs nudged by a rounding.
Exact = Callable[[], tuple[torch.Tensor, torch.Tensor]]


@dataclass(frozen=True)
class Difference:
    detail: str
    max_abs: float
    excess: float = math.inf  # the error in roundings of the inputs; inf if none is to blame

    @property
    def plain(self) -> bool:
        return self.excess == math.inf


def difference(
    name: str, actual: torch.Tensor, expected: torch.Tensor, in_fp64: Exact | None
) -> Difference | None:
    """None if `actual` is right. Without `in_fp64` the op only moves values, and must be exact."""
    if actual.dtype != expected.dtype:
        dtypes = f"{actual.dtype}, expected {expected.dtype}".replace("torch.", "")
        return Difference(f"{name} is {dtypes}", 0.0)
    if identical(actual, expected):
        return None
    inexact = actual.is_floating_point() or actual.is_complex()
    # XLA flushes subnormal numbers to zero.
    exactly = (0.0, torch.finfo(actual.dtype).tiny if inexact else 0.0)
    comparison = compare_at(name, actual, expected, *((None, None) if in_fp64 else exactly))
    if comparison.ok:
        return None
    plainly = Difference(repr(comparison), comparison.max_abs)
    if not in_fp64 or not inexact or not math.isfinite(comparison.max_abs):
        return plainly
    eps = torch.finfo(actual.dtype).eps
    actual, expected = widened(actual), widened(expected)
    try:
        exact, nearby = map(widened, in_fp64())
        judged = worth_judging(actual, expected, exact)
        xla_error, cpu_error, moved = (
            (values - exact)[judged].abs().nan_to_num(0, 0).norm().item()
            for values in (actual, expected, nearby)
        )
    except Exception:  # no fp64 kernel, so the dtype's tolerance has the last word
        return plainly
    # Where terms cancel, one rounding of the inputs moves the result by far more than eps.
    noise = max(cpu_error, moved, eps / 2 * exact[judged].norm().item())
    if xla_error <= max(ROUNDING_FACTOR * cpu_error, noise):
        return None
    if xla_error > noise / math.sqrt(eps):  # half of the digits are gone
        return plainly
    how = (
        f"{xla_error / cpu_error:,.0f} times as far from fp64 as the CPU"
        if cpu_error
        else "inexact"
    )
    detail = f"it loses precision, and is {how}: {comparison!r}"
    return Difference(detail, comparison.max_abs, xla_error / noise)
