"""`check`: a kernel's values and its hazards, as two results."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from explore.cuda import arguments, launcher, private_apis, unwritten
from explore.cuda import device as gpu
from explore.cuda.arguments import Arguments, View
from explore.cuda.findings import CAUSES, Hazard, NotModelled, StepLimit
from explore.cuda.launcher import MAX_STEPS, Call, Extent, Search
from explore.cuda.simulator import dataflow
from explore.cuda.simulator.floats import Array
from explore.errors import InputError
from explore.measure.comparison import (
    Comparison,
    Mismatch,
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
from explore.words import clauses, listed, some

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
    options = {"block": block, "shared": shared, "blocks": blocks, "max_steps": max_steps}
    request = _Request(args, expected, rtol, atol, name, gpu.wanted(device, blocks))
    changeable = (*args, *constants.values()) if private_apis.has_hooks(kernel) else ()
    restore = arguments.snapshot(changeable)
    try:
        judged = launcher.each_call(request.judge, kernel, args, grid, constants, options)
    finally:
        restore()
    calls, *columns = zip(*judged, strict=True)
    values, hazards = (_worst(calls, results) for results in columns)

    last = calls[-1].grid  # each configuration may have a grid of its own
    options |= {"grid": grid if calls[1:] else last.blocks, "blocks": list(last.chosen) or None}
    options["shared"] = shared or None
    options["max_steps"] = None if max_steps == MAX_STEPS else max_steps

    def reproducible(result: Result, right: Any, **more: Any) -> Result:
        more["device"] = "cuda" if result.evidence == "accelerator" else "cpu"
        given = {k: v for k, v in (options | more).items() if v is not None}
        return _with_reproducer(result, kernel, args, given | constants, right)

    return Results(
        [reproducible(values, expected, rtol=rtol, atol=atol), reproducible(hazards, None)]
    )


def _worst(calls: Sequence[Call], results: Sequence[Result]) -> Result:
    """One result for all of an autotuner's configurations. The last of them is the winner."""
    pairs = list(zip(calls, results, strict=True))[::-1]
    call, result = min(pairs, key=lambda pair: VERDICTS.index(pair[1].verdict))
    if not (call.triton and call.tuning.configs):
        return result
    culprit = f"; with {call.triton.config}" if result.verdict in FINDINGS else ""
    return replace(result, case=results[-1].case, detail=f"{result.detail}{culprit}; {call.tuning}")


@dataclass(frozen=True)
class _Request:
    """What `check` is asked about each of an autotuner's launches."""

    args: Sequence[Any]
    expected: Any
    rtol: float | None
    atol: float | None
    name: str | None
    on_gpu: bool

    @private_apis.real_tensors()
    def judge(self, call: Call) -> tuple[Call, Result, Result]:
        """The launch, with its values and its hazards."""
        outputs = self._outputs(bound := call.bind())
        point = {"kernel": call.kernel.name, "grid": call.grid.blocks, "block": call.grid.block}
        if call.grid.chosen:
            point["blocks"] = call.grid.chosen
        of_values, of_hazards = (
            Case("/".join(filter(None, ("cuda", self.name, question))), point, "simulator")
            for question in ("values", "hazards")
        )
        if not call.grid.block_count:
            why = "the grid is empty"
            return call, of_values.skipped(why), of_hazards.skipped(why)
        clue = ""
        try:
            found = _with_unset_variables(call, launcher.search(call, bound))
        except (NotModelled, StepLimit) as error:
            values, hazards = unfinished(of_values, error), unfinished(of_hazards, error)
            hazards = replace(hazards, detail=clauses(hazards.detail, call.note))
            is_safe = isinstance(error, NotModelled)
        else:
            values, wrong = self._values(of_values.ran_on("simulated"), call, bound, outputs)
            hazards, kinds = judge_search(of_hazards, call, found), {h.kind for h in found.hazards}
            # A GPU is given copies at other addresses.
            is_safe = kinds <= {*SURVIVABLE} and "outside_addresses" not in found.first.counts
            # If it reads the wrong inputs, those that it leaves out are no clue.
            if wrong and "bounds" not in kinds and not any(a.pages for a in bound.allocations):
                clue = _dropped_inputs(call, found, wrong[0])
        if self.on_gpu and is_safe and outputs:
            on_device = Case(of_values.check, point, "cupy:cuda", "accelerator")
            try:
                gpu.run(call.kernel, bound := call.bind(for_gpu=True), call.grid, call.shared)
                values, _ = self._values(on_device, call, bound, outputs)
            except Exception as error:
                values = on_device.failed(error)
        detail = clauses(values.detail, clue if values.verdict == "wrong" else "", call.note)
        return call, replace(values, detail=detail), hazards

    def _outputs(self, bound: Arguments) -> dict[str, Any]:
        """The expected contents, by the array's name."""
        if not isinstance(expected := {} if self.expected is None else self.expected, Mapping):
            raise InputError("expected maps an argument's position to its contents, as in {1: y}.")
        at = {n: v.name for n, arg in enumerate(self.args) for v in bound.views if v.array is arg}
        names = at | {n - len(self.args): at[n] for n in at} | {name: name for name in bound.named}
        if unknown := [key for key in expected if key not in names]:
            known = listed(f"{position} ({name})" for position, name in at.items())
            raise InputError(
                f"expected names {unknown[0]!r}, which is no array. The arrays are {known}."
            )
        return {names[key]: arguments.on_cpu(right) for key, right in expected.items()}

    def _values(
        self, case: Case, call: Call, bound: Arguments, outputs: Any
    ) -> tuple[Result, Sequence[Mismatch]]:
        if not outputs:
            return case.skipped("no values were compared; pass expected={position: contents}"), ()
        comparison = merge([self._compare(call, bound.named[n], y) for n, y in outputs.items()])
        if call.grid.chosen and not comparison.total and comparison.ok:
            why = "these blocks store nothing to the expected arrays, atomics aside"
            return case.skipped(why), ()
        compared = {bound.named[name].allocation for name in outputs}
        others = listed(v.name for v in bound.views if v.allocation not in compared and v.changed())
        note = others and f"written but not compared: {others}"
        return judge(case, comparison, note), comparison.first

    def _compare(self, call: Call, view: View, right: Any) -> Comparison:
        """Of chosen blocks, only what they stored. An atomic update may lack the others' share."""
        if not call.grid.chosen:
            return compare_at(view.name, view.result(), right, self.rtol, self.atol)
        right = right if arguments.is_array(right) else np.asarray(right)
        if (shape := tuple(right.shape)) != view.shape:
            raise InputError(f"{view.name} has the shape {view.shape}, and is expected as {shape}.")
        index, contents = view.written(updates=False)
        if not contents.size:
            return Comparison()
        found = compare_at(view.name, view.typed(contents), right[index], self.rtol, self.atol)
        first = (replace(m, index=tuple(int(a[m.index]) for a in index or ())) for m in found.first)
        return replace(found, first=tuple(first))


def _with_unset_variables(call: Call, found: Search) -> Search:
    """The optimizer may give an unset variable any value, which hides it. So look without it."""
    if found.hazards or not call.kernel.recompile:
        return found
    if len(call.kernel.ptx) > _MOST_RECOMPILED:
        found.notes.append("too large a file to search for unset variables with -G")
    elif found.first.counts.get("thread_steps", 0) <= _MOST_STEPS_UNOPTIMIZED:
        with contextlib.suppress(InputError):  # unoptimized libraries reach what is not modelled
            log = launcher.simulate(replace(call, kernel=call.kernel.unoptimized)).log
            if all(hazard.kind == "undefined" for hazard in log.hazards.values()):
                found.hazards.extend(h for h in log.hazards.values() if " reaches " in h.message)
    return found


def _dropped_inputs(call: Call, found: Search, wrong: Mismatch) -> str:
    """For a wrong reduction, the inputs that never reach the output, by a traced second run."""
    if found.first.counts.get("thread_steps", 0) > dataflow.MAX_THREAD_STEPS:
        return "the launch is too large to trace which inputs reach the output"
    flows = launcher.simulate(call, bound := call.bind(), flows=[]).flows
    output, index = bound.named.get(wrong.path), wrong.index
    threads = call.grid.block_count * call.grid.block_size
    if output is None or flows is None:
        return ""

    def inputs_of(selection: Any) -> dict[View, Array]:
        marks = np.zeros(len(output.allocation.buffer.data), bool)
        output.bytes_within(marks)[selection] = True
        wanted = {output.allocation.buffer: marks}
        live = dataflow.trace_back(flows, threads, wanted).inputs
        return {
            view: view.bytes_within(live[view.allocation.buffer]).any(axis=-1)
            for view in bound.views
            if view.allocation.buffer in live
        }

    element, of_one = f"{output.name}{list(index)}", inputs_of(index)
    if output in of_one and of_one[output][index] and sum(u.sum() for u in of_one.values()) == 1:
        return f"no other input reaches {element}"
    reduced = {view: used for view, used in of_one.items() if used.sum() > 1}
    of_all = inputs_of(...) if reduced else {}
    clues = []
    for view, used in reduced.items():
        if view is not output and not of_all[view].all():
            clues.append(f"{_ranges(view.name, ~of_all[view])} never reach {output.name}")
        elif (left_out := _rest_of_line(used)).any():
            clues.append(f"{_ranges(view.name, left_out)} never reach {element}")
    return "; ".join(clues)


def _rest_of_line(used: Array) -> Array:
    """What the used elements leave out of the row or column that they lie in, if there is one.

    Elements from several rows may as well be too many as too few. So may a small part of a flat
    array, which can hold many rows.
    """
    line = tuple(slice(None) if np.ptp(along) else along[0] for along in np.nonzero(used))
    rest = np.zeros_like(used)
    if used[line].ndim == 1 and (used[line].size < used.size or 2 * used.sum() > used.size):
        rest[line] = ~used[line]
    return rest


def _ranges(name: str, chosen: Array) -> str:
    """Such as "x[0, 256:320], x[1, 256:320] and 6 more"."""
    rows = chosen.reshape(-1, chosen.shape[-1])
    if same := len(rows) > 1 and bool((rows == rows[0]).all()):
        rows = rows[:1]
    row_of, edges = np.nonzero(np.diff(rows, axis=1, prepend=False, append=False))
    runs = []
    for row, start, stop in zip(row_of[::2], edges[::2], edges[1::2], strict=True):
        outer = [":"] * (chosen.ndim - 1) if same else np.unravel_index(row, chosen.shape[:-1])
        last = start if stop == start + 1 else f"{start}:{stop}"
        runs.append(f"{name}[{', '.join(map(str, (*outer, last)))}]")
    return some(runs, 3)


@private_apis.real_tensors()
def _with_reproducer(result: Result, kernel: Any, args: Any, options: Any, expected: Any) -> Result:
    if result.verdict not in FINDINGS or any(map(_is_huge, (expected or {}).values())):
        return result
    source, torch = Source(), sys.modules.get("torch")

    def argument(value: Any) -> str:
        """Zeros stand in for an array that is too large to keep."""
        if _is_huge(value):
            return _zeros_like(value, source)
        return source.write(arguments.on_cpu(value) if arguments.is_cupy(value) else value)

    def exactly(contents: Any) -> str:
        """Random values would make any kernel wrong, so none stand in for these."""
        contents = arguments.on_cpu(contents)
        if arrays.is_array(contents) and (source.data or arrays.size(contents) > MOST_VALUES):
            source.write(torch if arrays.is_tensor(contents) else np)
            return source.saved(contents)
        return source.write(contents)

    given, lines = spelled((kernel, *args), options, argument), []
    if expected:
        entries = (f"{source.write(name)}: {exactly(value)}" for name, value in expected.items())
        given += f", expected={{{', '.join(entries)}}}"
    for array in arguments.arrays_in((*args, *options.values())):
        if not _is_huge(array) and (marks := unwritten.bytes_in(array)).any():
            where = "..." if marks.all() else exactly(array.new_tensor(marks.any(-1)).bool())
            garbage = f"{source.write(torch)}.empty((), dtype={source.write(array.dtype)})"
            lines.append(f"    {source.write(array)}.data[{where}] = {garbage}")
    if lines:
        lines.insert(0, f"with {source.write(sys.modules['explore.cuda'])}.capture():")
    question = result.check.rpartition("/")[2]
    lines.append(f"values, hazards = {source.write(check)}({given})")
    lines.append(f"assert {question}.verdict != {result.verdict!r}, {question}.detail")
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


def judge_search(case: Case, call: Call, found: Search) -> Result:
    """The hazards of a launch, with what it excused and how well it used memory."""
    kernel, traffic = call.kernel, found.first.traffic
    result = judge_hazards(case, found.hazards, kernel.source, "cuda", None, kernel.other_sources)
    metrics, artifacts = dict(result.metrics), dict(result.artifacts)
    if traffic and (moved := traffic.total("moved")):
        metrics["bank_conflicts"] = Metric(traffic.total("conflicts"), better="lower")
        metrics["bytes_used"] = Metric(100 * traffic.total("used") / moved, "%", "higher")
        artifacts["memory by line"] = str(traffic)
    detail = clauses(result.detail, *found.notes)
    return replace(result, detail=detail, metrics=metrics, artifacts=artifacts)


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
