"""Run a program in one mode of torch-xla, and judge that against the CPU's run.

Where they differ, that is a bug, or rounding, or there is no way to tell.
"""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from explore.errors import one_line
from explore.measure.comparison import Comparison, compare_at, error_metrics, merge, verdict_of
from explore.measure.formats import FORMATS
from explore.measure.reproducers.literals import without_large_constants
from explore.results import Case, Metric, Result, Verdict
from explore.results.result import save_script
from explore.topics.split import cases
from explore.topics.split.cases import Settings
from explore.topics.split.program import Program
from explore.topics.split.worker import draws, modes, sensitivity, xla
from explore.topics.split.worker.modes import Outcome, Values
from explore.topics.split.worker.operands import identical
from explore.words import dtype_name, some

# Relative errors in the L2 norm. Below the first, it does not matter what an excuse hides. Above
# the second, two results prove nothing, though both may be right.
_NEGLIGIBLE_ERROR, _TRUSTED_ERROR = 0.001, 0.1


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    overall: Comparison
    summary: str
    # XLA's value and the CPU's, for each that is wrong
    wrong: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    differences: str = ""  # a line for each of them, if there are several
    only_imprecise: bool = False  # each of them has half of its digits right
    has_large_excuse: bool = False  # so large that a wrong op could hide behind it


def against(
    program: Program, expected: Outcome, case: Case, settings: Settings, shared: bool
) -> tuple[Result, Judgement | None]:
    """Run `program` on XLA in the case's mode, and judge it against the CPU's `expected`."""
    case = as_run(case)
    try:
        actual = run_mode(program, expected, case, settings)
    except modes.Unsupported as error:
        return case.ran_on(None).result("unsupported", str(error)), None
    except Exception as error:
        return case.failed(error), None
    graph = {"stablehlo": without_large_constants(actual.stablehlo)}
    graph["hlo"] = "" if actual.stablehlo else xla.saved_hlo()
    fallbacks = xla.fallbacks()
    # A graph that an earlier case compiled counts as it would in a process of its own.
    compiles = xla.compiles(with_cached=shared)

    judgement = _compare_runs(program, actual, expected, settings)
    if judgement.verdict == "pass" and not (actual.on_xla or compiles):
        why = "nothing ran on XLA. Pass the data as tensors, and keep it on their device"
        judgement = replace(judgement, verdict="measured", summary=why)
    notes = [judgement.summary, *actual.notes]
    if actual.spent:
        notes.append(f"the function has used up the graph of {some(sorted(actual.spent), 3)}")
    if expected.drawn:
        notes.append(f"XLA was given the CPU's draws of {', '.join(expected.drawn)}")
    if fallbacks:
        notes.append(f"fell back to the CPU, so XLA was not tested on: {', '.join(fallbacks)}")
    metrics = error_metrics(judgement.overall) | {
        "compiles": Metric(compiles, better="lower"),
        "cpu_fallbacks": Metric(len(fallbacks), better="lower"),
    }
    if (matmuls := sensitivity.precision_in_force()).setting:
        kept = f"{matmuls.bits} bits of fp32 operands"
        notes.append(f"ran with {matmuls.setting}, which keeps {kept}")
        metrics["matmul_bits"] = Metric(matmuls.bits, "bits")
    artifacts = graph | {"what differs": judgement.differences}
    shown = artifacts if judgement.verdict == "wrong" else {}
    return case.result(judgement.verdict, "; ".join(notes), metrics, None, shown), judgement


def _compare_runs(
    program: Program, actual: Outcome, expected: Outcome, settings: Settings
) -> Judgement:
    """Compare each output, each tensor that either side wrote to or kept, and each gradient."""
    if actual.is_step or actual.repeats_draws or actual.spent != expected.spent:
        expected = modes.reference(program, like=actual)
    written = {
        position: value
        for position, value in actual.after.items()
        for before in [program.slots[position].value]
        if not (identical(before, value) and identical(before, expected.after[position]))
    }
    # Python decides what is kept, and may go by the device: a cache for each, say.
    kept = {name: value for name, value in actual.kept.items() if name in expected.kept}
    tolerances = settings.rtol, settings.atol
    is_strict = tolerances != (None, None)

    def by_name(outcome: Outcome) -> Values:
        if expected.is_step and not is_strict:
            outcome = _with_updates(program, outcome, expected)
        return outcome.by_name(program)

    on_xla, on_cpu = by_name(replace(actual, after=written, kept=kept)), by_name(expected)
    pairs = {
        name: _under_autocast(on_xla.get(name), on_cpu.get(name), expected.autocast)
        for name in [*expected.outputs, *(expected.gradients if expected.is_step else ()), *on_xla]
    }
    parts = {name: compare(name, *pair, *tolerances) for name, pair in pairs.items()}
    overall = merge(list(parts.values()))
    for call in expected.drawn.values():
        if stuck := draws.all_equal(*call):
            return Judgement("wrong", overall, stuck)
    if overall.ok:
        return Judgement(verdict_of(overall), overall, repr(overall))

    def again(varied: sensitivity.Varied) -> Values:
        values = by_name(modes.reference(program, actual, varied))
        return {
            name: _under_autocast(values.get(name), on_cpu, expected.autocast)[0]
            for name, (_, on_cpu) in differing.items()
        }

    def is_too_far(name: str) -> bool:
        # The gradients count as one, since some are zero but for rounding, as a key's bias has it.
        # So do the updates that are made of them.
        kind = next(filter(name.startswith, ("gradient of ", "update of ")), None)
        together = [n for n in pairs if n.startswith(kind)] if kind else [name]
        has_size = any(torch.as_tensor(pairs[n][1] != 0).any() for n in together)
        return not (has_size and merge([parts[n] for n in together]).rel_l2 <= _TRUSTED_ERROR)

    differing = {name: pairs[name] for name, part in parts.items() if not part}
    is_large = not all(parts[name].rel_l2 <= _NEGLIGIBLE_ERROR for name in differing)
    if is_large and not settings.excuses_large_errors:
        return Judgement("wrong", overall, repr(overall))
    reach, choices = sensitivity.reaches(differing, again, rounding=not is_strict)
    excused = [name for name in differing if reach[name].explains]
    overall = merge([replace(p, mismatches=0) if n in excused else p for n, p in parts.items()])
    if wrong := [name for name in differing if name not in excused]:
        for name in wrong:  # so that the element which is shown is one without an excuse
            value, right = pairs[name]
            parts[name] = compare(name, reach[name].unexcused(value), right, *tolerances)
        also = f"; also wrong: {some(wrong[1:], 3)}" if wrong[1:] else ""
        return Judgement(
            "wrong",
            overall,
            repr(parts[wrong[0]]) + also,
            {name: pairs[name] for name in wrong},
            "\n".join(f"{name}: {parts[name]!r}" for name in wrong) if also else "",
            all(reach[name].keeps_half_the_digits for name in wrong),
        )
    excuse = " or ".join(choices if is_strict else [*choices, "rounding"])
    for name in excused:
        # A tie can hide a fault as large as its own effect, so what needs one is never a pass.
        is_rounding = reach[name].is_inexact and not (is_strict or reach[name].needs_a_choice)
        if not is_rounding or is_too_far(name):
            advice = "" if choices else ". Try a wider dtype"
            why = f"not comparable: {excuse} changes {name} as much on the CPU too{advice}"
            unexcused = merge(list(parts.values()))
            return Judgement("measured", unexcused, why, has_large_excuse=is_large)
    why = f"past the dtype's tolerance, but rounding moves them as far: {some(excused, 3)}"
    summary = f"all {overall.total:,} values match to rounding ({why})"
    return Judgement("pass", overall, summary, has_large_excuse=is_large)


def _with_updates(program: Program, outcome: Outcome, expected: Outcome) -> Outcome:
    """With each parameter's change in place of its value, whose tolerance would hide a small one.

    An element counts as the CPU's if only the rounding of the new value parts the two.
    """
    after, updates = dict(outcome.after), {}
    for position, value in outcome.after.items():
        slot, right = program.slots[position], expected.after[position]
        kinds = {(tensor.shape, tensor.dtype) for tensor in (slot.value, value, right)}
        if slot.requires_grad and len(kinds) == 1 and value.element_size() > 1:
            is_close = value.isclose(right, FORMATS[dtype_name(right.dtype)].rtol, atol=0)
            change = right.where(is_close, after.pop(position)) - slot.value.nan_to_num(0, 0, 0)
            updates[f"update of {slot.name}"] = change
    return replace(outcome, after=after, gradients=outcome.gradients | updates)


def _under_autocast(actual: Any, expected: Any, dtypes: frozenset[torch.dtype]) -> tuple[Any, Any]:
    """Each device has its own list of the ops that autocast lowers, so either dtype is right."""
    if torch.is_tensor(actual) and torch.is_tensor(expected):
        for dtype in dtypes:
            if {actual.dtype, expected.dtype} == {dtype, torch.float32}:
                return actual.to(dtype), expected.to(dtype)
    return actual, expected


def compare(
    name: str, actual: Any, expected: Any, rtol: float | None = None, atol: float | None = None
) -> Comparison:
    """Of the values, and of the dtypes too."""
    comparison = compare_at(name, actual, expected, rtol, atol)
    if torch.is_tensor(actual) and torch.is_tensor(expected) and actual.dtype != expected.dtype:
        dtypes = f"{actual.dtype}, expected {expected.dtype}".replace("torch.", "")
        return replace(comparison, problems=(f"{name} is {dtypes}", *comparison.problems))
    return comparison


def as_run(case: Case) -> Case:
    return case.ran_on("cpu" if xla.device_type() == "CPU" else "accelerator")


def run_script(script: str, data: Mapping[str, Any] | None = None) -> tuple[Verdict | None, str]:
    """How a reproducer fails on XLA, and its error. None if it passes, or fails on the CPU."""
    on_cpu, separator, on_xla = script.rpartition('\nactual = run("xla")')
    variables: dict[str, object] = {}
    try:
        with tempfile.TemporaryDirectory(prefix="explore-") as folder:
            if data:
                variables["__file__"] = str(save_script(Path(folder, "script.py"), script, data))
            exec(on_cpu, variables)
        print(cases.PASSED_ON_CPU, flush=True)
        exec(separator + on_xla, variables)
    except Exception as error:
        if "expected" in variables:
            return "wrong" if "actual" in variables else "error", one_line(error)
    finally:
        variables.clear()  # its functions and their globals hold each other, and its tensors
    return None, ""


def run_mode(program: Program, expected: Outcome, case: Case, settings: Settings) -> Outcome:
    if settings.prepare:
        settings.prepare()
    return modes.run(str(case.values["mode"]), program, expected, settings.fullgraph)
