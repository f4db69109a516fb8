"""One snippet, inside torch-xla's process: judge it, and shrink a failure to its simplest form."""

import re
import sys
import textwrap
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch

from explore.errors import one_line
from explore.results import Result
from explore.topics.split.program import Program, capture
from explore.topics.split.settings import Settings
from explore.topics.split.snippets import Snippet, Trial, shrink
from explore.topics.split.worker import case, draws, excuses, fault_search, modes, xla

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
    if why := excuses.for_difference(program, result.detail, on_xla, on_cpu):
        return Trial(replace(result, verdict="measured", detail=f"{why}: {result.detail}"))
    differing = [name for name in on_xla if name in result.detail]
    values = [
        "\n".join(f"{name}: {_shown(side.get(name))}" for name in differing[:3] or list(on_xla)[:1])
        for side in (on_cpu, on_xla)
    ]
    artifacts = {"right": values[0], "wrong": values[1]} if values[0] != values[1] else {}
    return Trial(replace(result, artifacts=artifacts), _symptom(result.detail))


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


def _shown(value: Any) -> str:
    if not torch.is_tensor(value):
        return repr(value)
    kind = f"{value.dtype}{list(value.shape)}".removeprefix("torch.")
    numbers = [f"{number:.6g}" for number in value.flatten()[:_MOST_SHOWN].tolist()]
    return f"{kind} {', '.join(numbers)}{', ...' if value.numel() > _MOST_SHOWN else ''}".strip()
