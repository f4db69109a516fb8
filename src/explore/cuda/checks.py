"""`check`: a kernel's values and its hazards, as two results."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from explore.cuda import arguments, dropped_inputs, launcher, private_apis, triton_kernels
from explore.cuda import device as gpu
from explore.cuda.arguments import Arguments, View
from explore.cuda.findings import CAUSES, Hazard, NotModelled, StepLimit
from explore.cuda.launcher import MAX_STEPS, Call, Extent
from explore.cuda.simulator.traffic import Traffic
from explore.errors import InputError
from explore.measure.comparison import (
    Comparison,
    compare_at,
    judge,
    merge,
    require_tolerances,
)
from explore.measure.reproducers import arrays
from explore.measure.reproducers.literals import MOST_VALUES
from explore.measure.reproducers.literals import arguments as spelled
from explore.measure.reproducers.scripts import attach
from explore.measure.reproducers.sources import Source
from explore.results import FINDINGS, Case, Metric, Result, Results
from explore.results.verdicts import VERDICTS
from explore.words import listed

# After any other hazard a GPU may hang, or lose its context for the rest of the process.
SURVIVABLE = ("race", "lane")
_MOST_STEPS_UNOPTIMIZED = 10_000_000  # instructions over all threads; -G makes many times more
_MOST_RECOMPILED = 1 << 20  # characters of PTX; with -G, such a file takes minutes
_MOST_KEPT = 1 << 28  # bytes of one array in a reproducer


def check(
    kernel: Any,
    /,
    *args: Any,
    grid: Any,
    block: Extent | None = None,
    shared: int = 0,
    blocks: Sequence[Extent] | None = None,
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
    A finding has a script as its artifact `reproducer`.

    Args:
        kernel: From `cuda.compile`, or a Triton function.
        *args: The kernel's arguments, as for `cuda.launch`. They are left unchanged.
        grid: Blocks, as a number or up to three. For Triton, also a function of the constants.
        block: Threads in a block, likewise. A Triton function takes `num_warps` instead.
        shared: Bytes of dynamic shared memory.
        blocks: Simulate only these, as for `cuda.launch`, and compare only what they store.
        expected: The right contents of each output, by the argument's position or name.
        rtol: The relative tolerance. By default it comes from the dtype, as in `explore.compare`.
        atol: The absolute tolerance, likewise.
        name: Makes the checks `cuda/<name>/values` and `cuda/<name>/hazards`.
        device: "cpu" keeps the kernel off the GPU, and "cuda" requires one.
        max_steps: The instructions that the simulator issues for a block before it gives up.
        **constants: A Triton function's keyword arguments and options.
    """
    require_tolerances(rtol, atol)
    on_gpu = gpu.wanted(device, blocks)
    judged: list[tuple[Call, Result, Result]] = []

    def judge_once(call: Call) -> None:
        with private_apis.real_tensors():
            judged.append(
                (call, *_judge(call, args, expected, rtol, atol, name, on_gpu, max_steps))
            )

    has_hooks = triton_kernels.is_triton(kernel) and private_apis.has_hooks(kernel)
    restore = arguments.snapshot((*args, *constants.values()) if has_hooks else ())
    try:
        launcher.each_call(kernel, args, grid, block, shared, constants, blocks, judge_once)
    finally:
        restore()
    calls, *columns = zip(*judged, strict=True)
    values, hazards = (_worst(calls, results) for results in columns)

    last = calls[-1].grid  # each configuration may have a grid of its own
    launch = {"grid": grid if calls[1:] else last.blocks, "block": block, "shared": shared or None}
    launch |= {**constants, "blocks": list(last.chosen) or None}
    launch |= {"max_steps": None if max_steps == MAX_STEPS else max_steps}
    judging: dict[str, Any] = {"rtol": rtol, "atol": atol}
    judging["device"] = "cuda" if values.evidence == "accelerator" else "cpu"
    return Results(
        _with_reproducer(
            result,
            (kernel, *args),
            {k: v for k, v in (launch | options).items() if v is not None or k in constants},
            right,
        )
        for result, options, right in [
            (values, judging, expected),
            (hazards, {"device": "cpu"}, None),
        ]
    )


def _worst(calls: Sequence[Call], results: Sequence[Result]) -> Result:
    """One result for all of an autotuner's configurations. The last of them is the winner."""
    pairs = list(zip(calls, results, strict=True))[::-1]
    call, result = min(pairs, key=lambda pair: VERDICTS.index(pair[1].verdict))
    if not (call.triton and call.tuning.configs):
        return result
    culprit = f"; with {call.triton.config}" if result.verdict in FINDINGS else ""
    return replace(result, case=results[-1].case, detail=f"{result.detail}{culprit}; {call.tuning}")


def _judge(
    call: Call,
    args: Sequence[Any],
    expected: Mapping[int | str, Any] | None,
    rtol: float | None,
    atol: float | None,
    name: str | None,
    on_gpu: bool,
    max_steps: int,
) -> tuple[Result, Result]:
    """The values and the hazards of one launch."""
    bound = call.bind()
    outputs = _outputs(bound, args, expected)
    point = {"kernel": call.kernel.name, "grid": call.grid.blocks, "block": call.grid.block}
    if call.grid.chosen:
        point["blocks"] = call.grid.chosen
    of_values, of_hazards = (
        Case("/".join(filter(None, ("cuda", name, question))), point, "simulator")
        for question in ("values", "hazards")
    )
    if not call.grid.block_count:
        return of_values.skipped("the grid is empty"), of_hazards.skipped("the grid is empty")
    steps, caveats = 0, ""
    try:
        state, _ = launcher.simulate(call, bound, max_steps, traffic=Traffic())
        search = launcher.in_every_schedule(call, state, max_steps)
        found, caveats, steps = search.hazards, search.note, state.counts.get("thread_steps", 0)
        if not found and call.kernel.recompile and len(call.kernel.ptx) > _MOST_RECOMPILED:
            caveats += f"{caveats and '; '}too large a file to search for unset variables with -G"
        elif not found and steps <= _MOST_STEPS_UNOPTIMIZED:
            found = _unset_variables(call, max_steps)
    except (NotModelled, StepLimit) as error:
        values, hazards = unfinished(of_values, error), unfinished(of_hazards, error)
        on_gpu &= isinstance(error, NotModelled)
    else:
        values = _judge_values(
            of_values.ran_on("simulated"), bound, outputs, rtol, atol, bool(call.grid.chosen)
        )
        hazards = judge_hazards(
            of_hazards, found, call.kernel.source, "cuda", None, call.other_sources
        )
        hazards = with_traffic(hazards, state.traffic)
        on_gpu &= all(hazard.kind in SURVIVABLE for hazard in found)
        on_gpu &= "outside_addresses" not in state.counts  # the GPU is given copies elsewhere
        if any(hazard.kind == "bounds" for hazard in found):
            steps = 0  # it reads the wrong inputs, so those that it leaves out are no clue

    if on_gpu and outputs:
        on_device, bound = (
            Case(of_values.check, point, "cupy:cuda", "accelerator"),
            call.bind(for_gpu=True),
        )
        try:
            gpu.run(call.kernel, bound, call.grid, call.shared)
            values = _judge_values(on_device, bound, outputs, rtol, atol)
        except Exception as error:
            values = on_device.failed(error)
    clue = None
    if values.verdict == "wrong" and steps and not any(each.pages for each in bound.allocations):
        clue = dropped_inputs.explain(call, outputs, rtol, atol, steps, max_steps)
    values, hazards = (
        replace(result, detail="; ".join(filter(None, (result.detail, note, call.note))))
        for result, note in [(values, clue), (hazards, caveats)]
    )
    return values, hazards


def with_traffic(result: Result, traffic: Traffic | None) -> Result:
    if not traffic or not (moved := traffic.total("moved")):
        return result
    metrics = {
        "bank_conflicts": Metric(traffic.total("conflicts"), better="lower"),
        "bytes_used": Metric(100 * traffic.total("used") / moved, "%", "higher"),
    }
    artifacts = result.artifacts | {"memory by line": str(traffic)}
    return replace(result, metrics=result.metrics | metrics, artifacts=artifacts)


def _with_reproducer(
    result: Result, args: Sequence[Any], options: dict[str, Any], expected: Mapping[Any, Any] | None
) -> Result:
    if result.verdict not in FINDINGS or any(map(_is_huge, (expected or {}).values())):
        return result
    source = Source()

    def argument(value: Any) -> str:
        """Zeros stand in for an array that is too large to keep."""
        if _is_huge(value):
            return _zeros_like(value, source)
        return source.write(arguments.on_cpu(value) if arguments.is_cupy(value) else value)

    given = spelled(args, options, argument)

    def right(contents: Any) -> str:
        """Random values would make any kernel wrong, so none stand in for these."""
        contents = arguments.on_cpu(contents)
        if arrays.is_array(contents) and (source.data or arrays.size(contents) > MOST_VALUES):
            source.write(sys.modules["torch"] if arrays.is_tensor(contents) else np)
            return source.saved(contents)
        return source.write(contents)

    if expected:
        entries = (f"{source.write(name)}: {right(value)}" for name, value in expected.items())
        given += f", expected={{{', '.join(entries)}}}"
    question = result.check.rpartition("/")[2]
    lines = [
        f"values, hazards = {source.write(check)}({given})",
        f"assert {question}.verdict != {result.verdict!r}, {question}.detail",
    ]
    return attach(result, lines, source)


def _is_huge(value: Any) -> bool:
    return arguments.is_array(value) and value.nbytes > _MOST_KEPT


def _zeros_like(array: Any, source: Source) -> str:
    """An expression with the same strides, whose memory is taken only where it is touched."""
    view, numpy = View("", array), source.write(np)
    memory = f"{numpy}.zeros({view.end - view.start}, 'u1'), {view.address - view.start}"
    made = f"{numpy}.ndarray({view.shape}, {str(view.dtype)!r}, {memory}, {view.strides})"
    if arrays.is_tensor(array):
        return f"{source.write(sys.modules['torch'])}.from_numpy({made}).view({array.dtype})"
    return made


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
    case: Case,
    bound: Arguments,
    outputs: dict[int, Any],
    rtol: float | None,
    atol: float | None,
    only_written: bool = False,
) -> Result:
    views: list[View] = bound.views
    if not outputs:
        return case.skipped("no values were compared; pass expected={position: contents}")
    comparison = merge(
        [
            _compare_written(views[n], right, rtol, atol)
            if only_written
            else compare_at(views[n].name, views[n].result(), right, rtol, atol)
            for n, right in outputs.items()
        ]
    )
    if only_written and not comparison.total and comparison.ok:
        return case.skipped("these blocks store nothing to the expected arrays, atomics aside")
    compared = {views[number].allocation for number in outputs}
    others = [view.name for view in views if view.allocation not in compared and view.changed()]
    return judge(case, comparison, f"written but not compared: {listed(others)}" if others else "")


def _compare_written(view: View, right: Any, rtol: float | None, atol: float | None) -> Comparison:
    """Only what was stored. What atomics update may still lack the share of other blocks."""
    right = right if arguments.is_array(right) else np.asarray(right)
    if tuple(right.shape) != view.shape:
        raise InputError(
            f"{view.name} has the shape {view.shape}, and is expected as {tuple(right.shape)}."
        )
    index, contents = view.written(updates=False)
    if not contents.size:
        return Comparison()
    found = compare_at(view.name, view.typed(contents), right[index], rtol, atol)
    first = (
        replace(m, index=tuple(int(axis[m.index]) for axis in index or ())) for m in found.first
    )
    return replace(found, first=tuple(first))


def judge_hazards(
    case: Case,
    found: Sequence[Hazard],
    source: str,
    language: str,
    counts: Mapping[str, int] | None = None,
    other_sources: Mapping[str, str] | None = None,
) -> Result:
    """`counts` are more metrics. `other_sources` are the texts of the hazards' files."""
    metrics = {"hazards": Metric(len(found), better="lower"), **(counts or {})}
    case = case.ran_on("simulated")
    if not found:
        return case.result("pass", "no hazard found", metrics)
    texts = {**(other_sources or {}), "": source}
    lines = {file: text.split("\n") for file, text in texts.items()}
    quoted = ["".join(lines.get(h.file or "", [])[h.line - 1 : h.line]).strip() for h in found]
    listing = "\n".join(f"{h}\n    {text}".rstrip() for h, text in zip(found, quoted, strict=True))
    detail = f"{found[0]}" + (f" (and {len(found) - 1} more)" if found[1:] else "")
    cause = f"{language}: {CAUSES[found[0].kind]}"
    return case.result("hazard", detail, metrics, cause, {"hazards": listing, "source": source})


def unfinished(case: Case, error: Exception, source: str = "") -> Result:
    """The result of a simulation that ended in this error."""
    if isinstance(error, NotModelled):
        return case.result("unsupported", str(error), artifacts={"source": source})
    if isinstance(error, StepLimit):
        return case.ran_on("simulated").result("timeout", str(error), artifacts={"source": source})
    return case.failed(error)
