"""One snippet, inside torch-xla's process: judge it, and shrink a failure to its simplest form."""

import contextlib
import functools
import math
import re
import sys
import textwrap
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from explore.errors import one_line
from explore.results import Case
from explore.topics.split.operators.snippets import Snippet, Trial, shrink
from explore.topics.split.program import Program, capture, widened
from explore.topics.split.settings import Settings
from explore.topics.split.worker import judging, modes, unspecified, xla
from explore.topics.split.worker.modes import Values
from explore.topics.split.worker.rounding import ROUNDING_FACTOR, in_fp64, nudged
from explore.topics.split.worker.stepping import fault_search

_MOST_SHOWN = 24  # values of one tensor


def judge(snippet: Snippet, case: Case, settings: Settings) -> Trial:
    """Judge `snippet` by the rules of `check`. If the CPU refuses it, it is `skipped`."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with judging.runtime(case.values["functionalization"], settings, save_hlo=False) as no_hlo:
        try:
            program = _program(snippet)
            torch.default_generator.manual_seed(0)
            expected = modes.reference(program)
        except Exception as error:
            return Trial(case.skipped(f"it cannot run on the CPU: {one_line(error)}"))
        judged = judging.against(program, expected, case, settings, no_hlo, shared=True)
    result, actual = judged.result, judged.actual
    if result.verdict == "error":
        xla.forget_failure()
        return Trial(result, f"raises: {_gist(result.detail)}")
    if result.verdict != "wrong" or not actual:
        return Trial(result)
    on_xla, on_cpu = actual.by_name(program), expected.by_name(program)
    if why := for_difference(program, result.detail, on_xla, on_cpu):
        return Trial(replace(result, verdict="measured", detail=f"{why}: {result.detail}"))
    differing = [name for name in on_xla if name in result.detail]
    values = [
        "\n".join(f"{name}: {_shown(side.get(name))}" for name in differing[:3] or list(on_xla)[:1])
        for side in (on_cpu, on_xla)
    ]
    artifacts = {"right": values[0], "wrong": values[1]} if values[0] != values[1] else {}
    return Trial(replace(result, artifacts=artifacts), _symptom(result.detail))


def simplest(snippet: Snippet, case: Case, settings: Settings) -> tuple[Snippet, Trial]:
    """The simplest form of a failing snippet that has the same symptom, and its trial.

    For a wrong result of a single call, the trial also names the first ATen op that is wrong.
    """
    best = judge(snippet, case, settings)

    def still_fails(candidate: Snippet) -> bool:
        nonlocal best
        trial = judge(candidate, case, settings)
        if trial.symptom == best.symptom:
            best = trial
        return best is trial

    if not best.symptom:
        return snippet, best
    snippet = shrink(snippet, still_fails)
    if best.result.verdict == "wrong" and "\n" not in snippet.body:
        with judging.runtime(case.values["functionalization"], settings, save_hlo=False):
            best = replace(best, op=fault_search.first_op(_program(snippet), case))
        xla.forget_failure()
    return snippet, best


def _program(snippet: Snippet) -> Program:
    function: Any = _FunctionSource(str(snippet))
    return capture(function, tuple(snippet.inputs.values()), {})


@dataclass(frozen=True)
class _FunctionSource:
    """Unpickles as the function. Pickling the function itself would cost more than running it."""

    text: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _define, (self.text,)


def _define(text: str) -> Any:
    variables: dict[str, Any] = {"torch": torch, "torch_xla": sys.modules["torch_xla"]}
    exec(text, variables)
    return variables["program"]


def _symptom(detail: str) -> str:
    for pattern, symptom in (
        (r" has shape | is missing| is not expected", "wrong shape"),
        (r"is [a-z]+\d*, expected [a-z]+\d*(?<!inf)(?<!nan)(;|$)", "wrong dtype"),
        (unspecified.EQUAL_DRAWS, "equal draws"),
        (r"unexpected (NaN|inf)|expected -?(inf|nan)", "wrong NaN or infinity"),
    ):
        if re.search(pattern, detail):
            return symptom
    return "wrong values"


def _gist(error: str) -> str:
    """The first clause of an error, without the shapes and numbers that differ between samples."""
    clause = re.split(r"(?<!\")[,.] |: \w+\[", error.removeprefix("RuntimeError: "))[0]
    clause = re.sub(r"(?<![\w.])-?\d+", "N", re.sub(r"\w*\[[\d,]*\] ?", "", clause))
    return textwrap.shorten(clause, 100, placeholder="").rstrip(":.")


def _shown(value: Any) -> str:
    if not torch.is_tensor(value):
        return repr(value)
    kind = f"{value.dtype}{list(value.shape)}".removeprefix("torch.")
    numbers = [f"{number:.6g}" for number in value.flatten()[:_MOST_SHOWN].tolist()]
    return f"{kind} {', '.join(numbers)}{', ...' if value.numel() > _MOST_SHOWN else ''}".strip()


_NUDGED_RUNS = 16


def for_difference(program: Program, detail: str, actual: Values, expected: Values) -> str | None:
    """Why the difference that `detail` describes is not the op's fault, or None if it is.

    The CPU computes most bf16 ops in fp32 and rounds once. A backend that rounds at each step is
    less precise, which `check` tells a model's author, but its lowering is not wrong.
    """
    if re.match(r"output\[[1-9]\] is float32, expected b?float16", detail):
        return "a side result, such as saved statistics, is kept in fp32 as on CUDA"
    if unspecified.EQUAL_DRAWS in detail or actual.keys() != expected.keys():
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
