"""Differences from the CPU that `check` calls wrong in a model, and that are no bug in an op.

The CPU computes most bf16 ops in fp32 and rounds once. A backend that rounds at each step is less
precise, which a model's author wants to know, but its lowering is not wrong.
"""

import contextlib
import functools
import math
import re
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from explore.topics.split.program import Program, widened
from explore.topics.split.worker import draws, modes
from explore.topics.split.worker.modes import Values
from explore.topics.split.worker.rounding import ROUNDING_FACTOR, in_fp64, nudged

_NUDGED_RUNS = 16


def for_difference(program: Program, detail: str, actual: Values, expected: Values) -> str | None:
    """Why the difference that `detail` describes is not the op's fault, or None if it is."""
    if re.match(r"output\[[1-9]\] is float32, expected b?float16", detail):
        return "a side result, such as saved statistics, is kept in fp32 as on CUDA"
    if draws.EQUAL_DRAWS in detail or actual.keys() != expected.keys():
        return None
    exact: Values = {}
    with contextlib.suppress(Exception):
        exact = in_fp64(program)
    nudge, nearby = functools.partial(nudged, generator=torch.Generator().manual_seed(0)), []
    changes: list[Callable[[Tensor], Tensor]] = [_flushed, *[nudge] * _NUDGED_RUNS]
    for change in changes:
        slots = tuple(replace(slot, value=change(slot.value)) for slot in program.slots)
        with contextlib.suppress(Exception):
            nearby.append(modes.reference(replace(program, slots=slots)).by_name(program))
    for name, value in actual.items():
        on_cpu = expected[name]
        if not (torch.is_tensor(value) and torch.is_tensor(on_cpu)):
            if torch.is_tensor(value) or torch.is_tensor(on_cpu) or value != on_cpu:
                return None
        elif not _nearly_right(value, on_cpu, exact.get(name), [run[name] for run in nearby]):
            return None
    return "rounding explains the difference, or the CPU is the one that is off"


def _nearly_right(
    actual: Tensor, on_cpu: Tensor, exact: Tensor | None, nearby: list[Tensor]
) -> bool:
    """Whether half of the digits are right, apart from the values that have an excuse.

    One excuse is to agree with fp64 where the CPU does not. The other is that a rounding of the
    inputs moves the CPU's value as far, as it does at a step of `floor`.
    """
    if (actual.shape, actual.dtype) != (on_cpu.shape, on_cpu.dtype):
        return False
    if modes.identical(actual, on_cpu) or not (actual.is_floating_point() or actual.is_complex()):
        return modes.identical(actual, on_cpu)
    limits = torch.finfo(actual.dtype)
    error = _distance(actual, on_cpu)
    if exact is not None and exact.shape == actual.shape:
        near_exact = (
            _distance(actual, exact.to(actual.dtype)) <= limits.tiny + limits.eps * exact.abs()
        )
        error = error.masked_fill(near_exact & exact.isfinite(), 0)
    for run in nearby:
        if run.shape == actual.shape:
            moved = _distance(run, on_cpu).nan_to_num(posinf=0)
            error = error.masked_fill(error <= ROUNDING_FACTOR * moved, 0)
    size, limit = widened(on_cpu).abs().nan_to_num(0, 0), math.sqrt(limits.eps)
    return bool(error.max() <= limit * size.max() and error.norm() <= limit * size.norm())


def _flushed(tensor: Tensor) -> Tensor:
    """XLA flushes subnormal numbers to zero, and one division makes these values subnormal."""
    if not tensor.is_floating_point():
        return tensor
    return tensor.masked_fill(tensor.abs() < 16 * torch.finfo(tensor.dtype).tiny, 0)


def _distance(a: Tensor, b: Tensor) -> Tensor:
    """Zero between two NaNs or equal infinities, and infinite between one and anything else."""
    same = (a == b) | (a.isnan() & b.isnan())
    return (widened(a) - widened(b)).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)
