"""What a caller asks of torch-xla's process: judge a case or a snippet, and shrink a failure."""

import gc
import math
import re
import sys
import textwrap
import time
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch

from explore.errors import one_line
from explore.measure.reproducers.scripts import attach
from explore.results import FINDINGS, Case, Result
from explore.topics.split.cases import NO_REFERENCE, ONLY_XLA_ACCEPTS, Settings
from explore.topics.split.operators.snippets import Snippet, Trial, shrink
from explore.topics.split.program import Program, capture
from explore.topics.split.worker import draws, judging, modes, xla
from explore.topics.split.worker.operands import tensors_of
from explore.topics.split.worker.stepping import fault_search

_MOST_SHOWN = 24  # values of one tensor
# By case. What is simplest with one setting of functionalization mostly fails with the other too.
_shrunk: dict[str, Snippet] = {}


def judge_case(
    program: Program, case: Case, settings: Settings, script: str | None, shared: bool
) -> Result:
    """Judge one case. `script` becomes a finding's reproducer if it fails in the same way.

    `shared` tells that other cases run in this process, before and after.
    """
    # A case that has its result must not become a `timeout` while its ops are judged.
    mode, deadline = case.values["mode"], time.monotonic() + 0.8 * (settings.timeout or math.inf)
    xla.configure(case.values["functionalization"], settings.device_type)
    with xla.saving_hlo():
        try:
            expected = modes.reference(program)
        except Exception as error:
            result = _without_reference(program, case, settings, error)
        else:
            result, judgement = judging.against(program, expected, case, settings, shared)
            # An accelerator's compiler can take seconds for each op.
            may_hide = judgement and judgement.has_large_excuse and settings.device_type == "CPU"
            if may_hide and (doubt := fault_search.behind_an_excuse(program, mode, deadline)):
                result = replace(result, verdict="measured", detail=f"{doubt}; {result.detail}")
            # A plain script shares no draws and no autocast, and would differ for that alone.
            if result.verdict == "wrong" and (expected.drawn or expected.autocast):
                script = None
        if script and result.verdict in FINDINGS and _shows(script, result):
            result = attach(result, [script])
    if shared and result.verdict == "error":
        xla.forget_failure()
    return result


def _without_reference(
    program: Program, case: Case, settings: Settings, error: Exception
) -> Result:
    """The CPU has raised `error`. It matters whether XLA refuses the program too."""
    try:
        judging.run_mode(program, modes.NOTHING, case, settings)
    except Exception:
        return case.failed(error, f"{NO_REFERENCE}: ")
    return judging.as_run(case).failed(error, f"{ONLY_XLA_ACCEPTS}: ")


def _shows(script: str, finding: Result) -> bool:
    """Try a reproducer in the case's own process, where XLA has the graph compiled already."""
    gc.collect()  # the case's tensors, which the script's sync would compute again
    verdict, error = judging.run_script(script)
    return verdict == finding.verdict and (verdict == "wrong" or finding.detail.endswith(error))


def observe(program: Program, case: Case, settings: Settings) -> tuple[tuple[Any, ...], str]:
    """The tensors that XLA returns, and the graphs that it ran."""
    xla.configure(case.values["functionalization"], settings.device_type)
    with xla.saving_hlo():
        actual = judging.run_mode(program, modes.reference(program), case, settings)
        return tuple(tensors_of(actual.outputs)), actual.stablehlo or xla.saved_hlo()


def judge(snippet: Snippet, case: Case, settings: Settings) -> Trial:
    """Judge `snippet` by the rules of `check`. If the CPU refuses it, it is `skipped`.

    The gradients count only if the forward pass is right by itself.
    """
    both = _judge(snippet, case, settings)
    if not snippet.tracked or not (both.symptom or both.result.verdict == "skipped"):
        return both
    if both.result.artifacts.get("right", "").startswith("gradient of"):  # outputs would come first
        return both.in_backward()
    forward = _judge(snippet.forward(), case, settings)
    return forward if forward.symptom or not both.symptom else both.in_backward()


def _judge(snippet: Snippet, case: Case, settings: Settings) -> Trial:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    xla.configure(case.values["functionalization"], settings.device_type)
    try:
        program = _program(snippet)
        expected = modes.reference(program)
    except Exception as error:
        return Trial(snippet, case, case.skipped(f"it cannot run on the CPU: {one_line(error)}"))
    result, judgement = judging.against(program, expected, case, settings, shared=True)
    if result.verdict == "error":
        xla.forget_failure()
        return Trial(snippet, case, result, f"raises: {_gist(result.detail)}")
    excuse = ""
    if result.verdict == "pass" and expected.drawn:
        excuse = "it draws random numbers, so only its shapes and dtypes were judged"
    elif judgement and judgement.only_imprecise:
        # The CPU computes most bf16 ops in fp32 and rounds once. `check` tells a model's author
        # that a backend is less precise, but its lowering is not wrong.
        excuse = "it loses precision, but half of the digits are right"
    elif re.match(r"output\[[1-9]\] is float32, expected b?float16", result.detail):
        excuse = "a side result, such as saved statistics, is kept in fp32 as on CUDA"
    if excuse:
        result = replace(result, verdict="measured", detail=f"{excuse}: {result.detail}")
    if result.verdict != "wrong" or not judgement:
        return Trial(snippet, case, result)
    wrong = list(judgement.wrong.items())[:3]
    values = ["\n".join(f"{name}: {_shown(pair[side])}" for name, pair in wrong) for side in (1, 0)]
    artifacts = {"right": values[0], "wrong": values[1]} if values[0] != values[1] else {}
    return Trial(snippet, case, replace(result, artifacts=artifacts), _symptom(result.detail))


def simplest(failure: Trial, case: Case, settings: Settings) -> Trial:
    """The simplest form of a failure that has the same symptom.

    For a wrong result of a single call, it also names the first ATen op that is wrong.
    """
    best = failure

    def still_fails(candidate: Snippet) -> bool:
        nonlocal best
        if best.is_backward and best.result.verdict == "error":
            # The error is the backward pass's own, so the forward pass need not be compiled.
            trial = _judge(candidate, case, settings).in_backward()
        else:
            trial = judge(candidate, case, settings)
        if (trial.symptom, trial.is_backward) == (best.symptom, best.is_backward):
            best = trial
        return best is trial

    key = str({**case.values, "functionalization": None})
    if failure.snippet.is_minimal or key not in _shrunk or not still_fails(_shrunk[key]):
        _shrunk[key] = shrink(failure.snippet, still_fails)
    if best.result.verdict == "wrong" and "\n" not in best.snippet.body:
        xla.configure(flag := case.values["functionalization"], settings.device_type)
        op = fault_search.first_op(_program(best.snippet), case.values["mode"], flag)
        best = replace(best, op=op)
        xla.forget_failure()
    return best


def _program(snippet: Snippet) -> Program:
    function: Any = _FunctionSource(str(snippet))
    inputs = [t.detach().requires_grad_(n in snippet.tracked) for n, t in snippet.inputs.items()]
    return capture(function, inputs, {})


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
