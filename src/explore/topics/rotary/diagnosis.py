"""`diagnose`: a whole RoPE function against fp64, with the likely cause of any difference."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from explore import validate
from explore.measure.sweeps import function_name, sweep
from explore.results import Result, Results
from explore.topics.rotary import reproducers
from explore.topics.rotary.arguments import (
    read_device,
    read_dtypes,
    require_callable,
)
from explore.topics.rotary.faults import name_the_fault
from explore.topics.rotary.guard_regions import Arena
from explore.topics.rotary.kernel_faults import exactly, judged
from explore.topics.rotary.reference import Model, Observation
from explore.topics.rotary.rope import require_even
from explore.topics.rotary.scaling import Scaling, entries, read_scaling
from explore.topics.rotary.user_calls import attempt, excuse_the_interpreter

_CONTEXT = 8192  # long enough for fp16, whose integers are exact up to 2048, to show
_SHORTEST_CONTEXT, _LONGEST_CONTEXT = 8, 1 << 24
_WIDEST_HEAD = 4096


def diagnose(
    fn: Callable[[Tensor, Tensor], Tensor],
    head_dim: int = 64,
    *,
    rotary_dim: int | None = None,
    base: float | None = None,
    interleaved: bool = False,
    scaling: Any = None,
    context: int | None = None,
    name: str | None = None,
    device: str = "auto",
    dtypes: Any = (torch.float32, torch.float16, torch.bfloat16),
    seed: int = 0,
) -> Results:
    """Check `fn(x, positions)` against the RoPE that the other arguments describe.

    `x` is `[batch, seq, heads, head_dim]`, and `positions` is `[seq]`, int64 and below `context`.
    `fn` returns the rotated `x`, and may work in place. There is one Result for each dtype, whose
    `cause` names the fault if it is wrong, or is "unknown".
    """
    require_callable(fn, 2, "fn must be a function (x, positions) that returns the rotated x")
    head_dim = validate.whole_number("head_dim", head_dim, 2, _WIDEST_HEAD)
    rule = read_scaling(scaling, base)
    if rotary_dim is None:
        rotary_dim = int(rule.rotary_dim or head_dim * rule.partial_rotary_factor)
    require_even("rotary_dim", rotary_dim)
    right = Model(
        validate.whole_number("rotary_dim", rotary_dim, 2, head_dim), bool(interleaved), rule
    )
    context = _usual_context(rule) if context is None else context
    context = validate.whole_number("context", context, _SHORTEST_CONTEXT, _LONGEST_CONTEXT)
    device, seed = read_device(device), validate.seed(seed)
    blank = Result(f"rotary/{name or function_name(fn)}", {}, f"torch:{device}", "none", "skipped")
    run = functools.partial(_examine, fn, right, blank, head_dim, context, device, seed)
    cases = [{"dtype": dtype} for dtype in read_dtypes(dtypes)]
    given = {
        "rotary_dim": right.rotary_dim,
        "base": rule.rope_theta,
        "interleaved": right.interleaved,
        "scaling": entries(scaling) or None,
        "context": context,
        "device": device,
        "seed": seed,
    }
    results = sweep(run, cases, check=blank.check, backend=blank.backend)
    return reproducers.by_calling_again(results, "diagnose", [fn, head_dim], given, one_dtype=True)


def _usual_context(scaling: Scaling) -> int:
    # Dynamic scaling does nothing until a sequence is longer than the configured length.
    stretch = 2 if scaling.rope_type == "dynamic" else 1
    context = int(stretch * scaling.max_position_embeddings) or _CONTEXT
    return min(max(context, _SHORTEST_CONTEXT), _LONGEST_CONTEXT)


def _probes(context: int, random: torch.Generator) -> dict[str, tuple[Tensor, int, int, int]]:
    """Positions, batch, heads, and how many tensors like x are fused into the one it views.

    Each includes the same last position, since dynamic scaling depends on the largest so far.
    That leaves one spare, so that a table read one row too far gives values and no exception.
    """
    last = context - 2
    steps = torch.arange(0, math.log2(last), 0.5, dtype=torch.float64)
    spread = (2 ** (steps + 0.3 * torch.rand(len(steps), generator=random))).long() | 1
    ascending = torch.cat([torch.arange(6), spread, torch.tensor([last])]).clamp(max=last).unique()
    shuffled = ascending[torch.randperm(len(ascending), generator=random)]
    return {
        "a contiguous x": (ascending, 2, 3, 1),
        "shuffled positions and a strided x": (shuffled, 1, 2, 3),
        "one token": (ascending[-1:], 3, 1, 1),
    }


def _examine(
    fn: Callable[..., Any],
    right: Model,
    blank: Result,
    head_dim: int,
    context: int,
    device: str,
    seed: int,
    dtype: torch.dtype,
) -> Result:
    random = torch.Generator().manual_seed(seed)
    seen, results = [], []
    for probe, (positions, batch, heads, fused) in _probes(context, random).items():
        shape = (batch, len(positions), fused, heads, head_dim)
        arena = Arena("x", math.prod(shape), math.prod(shape), dtype, device, random)
        x = arena.data.view(shape)[:, :, fused // 2]
        arena.remember()
        original = x.clone()
        result, y = attempt(blank, fn, x.detach(), positions.to(device, copy=True))
        if result.verdict != "pass":
            hint = (
                f"With {probe} of {list(x.shape)} (the last is head_dim), "
                f"at positions up to {context - 2:,} (set by context): "
            )
            return replace(result, detail=hint + result.detail)
        if problem := _unusable(y, x):
            return replace(result, verdict="wrong", cause="unknown", detail=problem)
        in_place = y.data_ptr() == x.data_ptr()
        seen.append(Observation(exactly(original), positions, exactly(y), dtype))
        expected = right.predict(seen[-1])
        result = judged(result, seen[-1].y, expected, "y")
        if in_place:
            x.copy_(original)
        if (damage := arena.damage()) and result.verdict == "pass":
            said = f"It writes outside its output: {damage}."
            result = replace(result, verdict="hazard", cause="stray write", detail=said)
        results.append(replace(result, detail=f"With {probe}: {result.detail}"))

    if wrong := [result for result in results if result.verdict == "wrong"]:
        cause, said = name_the_fault(right, seen)
        named = replace(wrong[0], cause=cause, detail=f"{said} {wrong[0].detail}")
        return excuse_the_interpreter(named, dtype) if cause == "unknown" else named
    if hazards := [result for result in results if result.verdict == "hazard"]:
        return hazards[0]
    worst = max(results, key=lambda result: result.metrics["error_over_tolerance"].value)
    total = sum(one.y.numel() for one in seen)
    said = f"all {total:,} values are within tolerance of fp64, up to position {context - 2:,}"
    return replace(worst, detail=said)


def _unusable(y: Any, x: Tensor) -> str | None:
    if not isinstance(y, Tensor):
        return f"It returns {type(y).__name__}. It must return the rotated x, even if in place."
    if y.shape != x.shape:
        return f"It returns the shape {list(y.shape)} for an x of {list(x.shape)}."
    return None if y.is_floating_point() else f"It returns {y.dtype} for an x of {x.dtype}."
