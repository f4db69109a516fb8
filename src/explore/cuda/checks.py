"""`check`: a kernel's values and its hazards, as two results."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from explore.cuda import arguments, dropped_inputs, launcher
from explore.cuda import device as gpu
from explore.cuda.arguments import Arguments, View
from explore.cuda.findings import CAUSES, Hazard, NotModelled, StepLimit
from explore.cuda.launcher import MAX_STEPS, Call, Extent
from explore.errors import InputError
from explore.measure.comparison import (
    compare_at,
    error_metrics,
    merge,
    require_tolerances,
    verdict_of,
)
from explore.measure.sweeps import failed
from explore.results import Metric, Result, Results
from explore.words import listed

# After any other hazard a GPU may hang, or lose its context for the rest of the process.
SURVIVABLE = ("race", "lane")
_MOST_STEPS_UNOPTIMIZED = 10_000_000  # instructions over all threads; -G makes many times more


def check(
    kernel: Any,
    /,
    *args: Any,
    grid: Any,
    block: Extent | None = None,
    shared: int = 0,
    expected: Mapping[int | str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    name: str | None = None,
    device: str = "auto",
    max_steps: int = MAX_STEPS,
    **constants: Any,
) -> Results:
    """Run a kernel on copies of its arguments, and judge its values and its hazards apart.

    The results are `cuda/values` and `cuda/hazards`. Hazards always come from the simulator.
    Values come from the GPU if there is one, unless the simulator shows that it could hang there.

    Args:
        kernel: From `cuda.compile`, or a Triton function.
        *args: The kernel's arguments, as for `cuda.launch`. They are left unchanged.
        grid: Blocks, as a number or up to three. For Triton, also a function of the constants.
        block: Threads in a block, likewise. A Triton function takes `num_warps` instead.
        shared: Bytes of dynamic shared memory.
        expected: The right contents of each output, by the argument's position or name.
        rtol: The relative tolerance. By default it comes from the dtype, as in `explore.compare`.
        atol: The absolute tolerance, likewise.
        name: Makes the checks `cuda/<name>/values` and `cuda/<name>/hazards`.
        device: "cpu" keeps the kernel off the GPU, and "cuda" requires one.
        max_steps: The instructions that the simulator issues for a block before it gives up.
        **constants: A Triton function's keyword arguments and options.
    """
    require_tolerances(rtol, atol)
    on_gpu = gpu.chosen(device)
    call = launcher.prepare(kernel, args, grid, block, shared, constants)
    bound = call.bind()
    outputs = _outputs(bound, args, expected)
    case: Any = {"kernel": call.kernel.name, "grid": call.grid.blocks, "block": call.grid.block}
    values, hazards = (
        Result(
            "/".join(filter(None, ("cuda", name, question))), case, "simulator", "none", "skipped"
        )
        for question in ("values", "hazards")
    )
    steps = 0
    try:
        state, _ = launcher.simulate(call, bound, max_steps)
        found, steps = launcher.hazards_of(call, state, max_steps), state.counts["thread_steps"]
        if not found and steps <= _MOST_STEPS_UNOPTIMIZED:
            found = _unset_variables(call, max_steps)
        hazards = judge_hazards(hazards, found, call.kernel.source, "cuda")
        values = replace(values, evidence="simulated")
        on_gpu &= all(hazard.kind in SURVIVABLE for hazard in found)
    except (NotModelled, StepLimit) as error:
        hazards, values = unfinished(hazards, error), unfinished(values, error)
        on_gpu &= isinstance(error, NotModelled)

    if on_gpu and outputs:
        values, bound = replace(values, backend="cupy:cuda", evidence="accelerator"), call.bind()
        try:
            gpu.run(call.kernel, bound, call.grid, call.shared)
            values = _judge_values(values, bound, outputs, rtol, atol)
        except Exception as error:
            values = failed(values, error)
    elif values.verdict == "skipped":
        values = _judge_values(values, bound, outputs, rtol, atol)
    if values.verdict == "wrong" and steps:
        clue = dropped_inputs.explain(call, outputs, rtol, atol, steps, max_steps)
        values = replace(values, detail="; ".join(filter(None, (values.detail, clue))))
    return Results(
        replace(result, detail="; ".join(filter(None, (result.detail, call.note))))
        for result in (values, hazards)
    )


def _unset_variables(call: Call, max_steps: int) -> list[Hazard]:
    """The optimizer may give an unset variable any value, which hides it. So look without it."""
    with contextlib.suppress(InputError):  # unoptimized libraries reach more that is not modelled
        if kernel := call.kernel.unoptimized:
            plain = replace(call, kernel=kernel)
            found = launcher.simulate(plain, plain.bind(), max_steps)[0].log.hazards.values()
            if all(hazard.kind == "undefined" for hazard in found):
                return [hazard for hazard in found if " reaches " in hazard.message]
    return []


def _outputs(bound: Arguments, args: Sequence[Any], expected: Any) -> dict[int, Any]:
    """The expected contents, by position among the array arguments."""
    if not isinstance(expected, Mapping | None):
        raise InputError("expected maps an argument's position to its contents, as in {1: y}.")
    views, outputs = bound.views, {}
    for key, contents in (expected or {}).items():
        is_position = isinstance(key, int | np.integer) and -len(args) <= key < len(args)
        matches = [
            number
            for number, view in enumerate(views)
            if (view.array is args[key] if is_position else view.name == key)
        ]
        if not matches:
            arrays = listed(
                f"{position} ({view.name})"
                for position, value in enumerate(args)
                for view in views
                if view.array is value
            )
            raise InputError(f"expected names {key!r}, which is no array. The arrays are {arrays}.")
        outputs[matches[-1]] = arguments.on_cpu(contents)
    return outputs


def _judge_values(
    template: Result,
    bound: Arguments,
    outputs: dict[int, Any],
    rtol: float | None,
    atol: float | None,
) -> Result:
    views: list[View] = bound.views
    if not outputs:
        detail = "no values were compared; pass expected={position: contents}"
        return replace(template, evidence="none", verdict="skipped", detail=detail)
    comparison = merge(
        [
            compare_at(views[n].name, views[n].result(), right, rtol, atol)
            for n, right in outputs.items()
        ]
    )
    compared = {views[number].allocation for number in outputs}
    others = [view.name for view in views if view.allocation not in compared and view.changed()]
    return replace(
        template,
        verdict=verdict_of(comparison),
        metrics=error_metrics(comparison),
        detail=repr(comparison)
        + (f"; written but not compared: {listed(others)}" if others else ""),
    )


def judge_hazards(template: Result, found: Sequence[Hazard], source: str, language: str) -> Result:
    metrics = {"hazards": Metric(len(found), better="lower"), **template.metrics}
    result = replace(template, evidence="simulated", metrics=metrics)
    if not found:
        return replace(result, verdict="pass", detail="no hazard found")
    lines = source.split("\n")
    quoted = ["" if h.file else "".join(lines[h.line - 1 : h.line]).strip() for h in found]
    listing = "\n".join(f"{h}\n    {text}".rstrip() for h, text in zip(found, quoted, strict=True))
    return replace(
        result,
        verdict="hazard",
        detail=f"{found[0]}" + (f" (and {len(found) - 1} more)" if found[1:] else ""),
        cause=f"{language}: {CAUSES[found[0].kind]}",
        artifacts={"hazards": listing, "source": source},
    )


def unfinished(template: Result, error: Exception) -> Result:
    """The result of a simulation that ended in this error."""
    if isinstance(error, NotModelled):
        return replace(template, verdict="unsupported", detail=str(error))
    if isinstance(error, StepLimit):
        return replace(template, evidence="simulated", verdict="timeout", detail=str(error))
    return failed(template, error)
