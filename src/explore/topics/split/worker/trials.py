"""One snippet, inside torch-xla's process: judge it, and shrink a failure to its simplest form."""

import contextlib
import math
import re
import sys
import textwrap
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch

from explore.errors import one_line
from explore.results import Result
from explore.topics.split.program import Program, capture, widened
from explore.topics.split.settings import Settings
from explore.topics.split.snippets import Snippet, Trial, shrink
from explore.topics.split.worker import case, draws, fault_search, modes, xla
from explore.topics.split.worker.rounding import ROUNDING_FACTOR, nudged

_NUDGED_RUNS = 16
_MOST_SHOWN = 24  # values of one tensor


def judge(snippet: Snippet, template: Result, settings: Settings) -> Trial:
    """Judge `snippet` by the rules of `check`. If the CPU refuses it, it is `skipped`."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with case.runtime(template, settings, save_hlo=False) as no_hlo:
        try:
            program = _program(snippet)
            torch.default_generator.manual_seed(0)
            expected = modes.reference(program)
        except Exception as error:
            return Trial(replace(template, detail=f"it cannot run on the CPU: {one_line(error)}"))
        judged = case.against(program, expected, template, settings, no_hlo, shared=True)
    result, actual = judged.result, judged.actual
    if result.verdict == "error":
        xla.forget_failure()
        return Trial(result, f"raises: {_gist(result.detail)}")
    if result.verdict != "wrong" or not actual:
        return Trial(result)
    on_xla, on_cpu = actual.by_name(program), expected.by_name(program)
    symptom = _symptom(result.detail)
    if symptom == "wrong values" and _only_imprecise(program, on_xla, on_cpu):
        why = f"less precise than the CPU, but not plainly wrong: {result.detail}"
        return Trial(replace(result, verdict="measured", detail=why))
    differing = [name for name in on_xla if _shown(on_xla[name]) != _shown(on_cpu.get(name))]
    values = [
        "\n".join(f"{name}: {_shown(side.get(name))}" for name in differing[:3])
        for side in (on_cpu, on_xla)
    ]
    artifacts = {"right": values[0], "wrong": values[1]} if differing else {}
    return Trial(replace(result, artifacts=artifacts), symptom)


def simplest(snippet: Snippet, template: Result, settings: Settings) -> tuple[Snippet, Trial]:
    """The simplest form of a failing snippet that has the same symptom, and its trial.

    For a wrong result of a single call, the trial also names the first ATen op that is wrong.
    """
    best = judge(snippet, template, settings)

    def still_fails(candidate: Snippet) -> bool:
        nonlocal best
        trial = judge(candidate, template, settings)
        if trial.symptom == best.symptom:
            best = trial
        return best is trial

    if not best.symptom:
        return snippet, best
    snippet = shrink(snippet, still_fails)
    if best.result.verdict == "wrong" and "\n" not in snippet.body:
        with case.runtime(template, settings, save_hlo=False):
            best = replace(best, op=fault_search.first_op(_program(snippet), template))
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
        (draws.EQUAL_DRAWS, "equal draws"),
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


def _only_imprecise(program: Program, actual: modes.Values, expected: modes.Values) -> bool:
    """Whether every floating-point result is right to half of its digits, and all others exactly.

    The CPU computes most bf16 ops in fp32 and rounds once. A backend that rounds at each step is
    less precise, but its lowering is not wrong. Nor does a difference count that a rounding of the
    inputs causes on the CPU too, as it does at a step of `floor`.
    """
    generator, nearby = torch.Generator().manual_seed(0), []
    for _ in range(_NUDGED_RUNS):
        slots = tuple(replace(s, value=nudged(s.value, generator)) for s in program.slots)
        with contextlib.suppress(Exception):
            nearby.append(modes.reference(replace(program, slots=slots)).by_name(program))
    for name, value in actual.items():
        if not torch.is_tensor(value) and value != expected[name]:
            return False
        if not torch.is_tensor(value) or modes.identical(value, on_cpu := expected[name]):
            continue
        if not (value.is_floating_point() or value.is_complex()):
            return False
        error = _distance(value, on_cpu)
        for run in nearby:
            if run[name].shape == on_cpu.shape:
                error[error <= ROUNDING_FACTOR * _distance(run[name], on_cpu)] = 0
        limit, size = (
            math.sqrt(torch.finfo(value.dtype).eps),
            _distance(on_cpu, on_cpu.new_zeros(())),
        )
        if error.max() > limit * size.max() or error.norm() > limit * size.norm():
            return False
    return True


def _distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (widened(a) - widened(b)).abs().nan_to_num(0, 0)


def _shown(value: Any) -> str:
    if not torch.is_tensor(value):
        return repr(value)
    kind = f"{value.dtype}{list(value.shape)}".removeprefix("torch.")
    numbers = [f"{number:.6g}" for number in value.flatten()[:_MOST_SHOWN].tolist()]
    return f"{kind} {', '.join(numbers)}{', ...' if value.numel() > _MOST_SHOWN else ''}".strip()
