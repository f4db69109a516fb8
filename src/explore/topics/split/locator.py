"""`locate` and `locate_all`: from a wrong model to the ops that are at fault."""

import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from explore.errors import InputError, one_of
from explore.measure.sweeps import function_name
from explore.results import Result
from explore.running import interrupts
from explore.running.calls import run_one
from explore.topics.split import cases, checks
from explore.topics.split.cases import NO_REFERENCE, Settings, in_worker
from explore.topics.split.fault import Fault, Search, Suspect
from explore.topics.split.program import Call, Program, as_call, capture

_MODES = ("lazy", "compile", "export")


def locate(
    fn: Callable[..., Any],
    *inputs: Any,
    functionalization: bool | Iterable[bool] = (True, False),
    mode: str = "lazy",
    device: str = "auto",
    kwargs: Mapping[str, Any] | None = None,
    prepare: Callable[[], object] | None = None,
    timeout: float | None = cases.TIMEOUT,
) -> Fault | None:
    """The first op of `fn(*inputs, **kwargs)`, forward or backward, that XLA gets wrong.

    If no single op is wrong, this prints a line that says so, and returns None.

    Args:
        fn: A function or an `nn.Module`.
        inputs: Its arguments, with their tensors on the CPU.
        functionalization: True, False, or both in the order to try them. The first that shows a
            fault counts, and the fault names it.
        mode: "lazy", "compile" or "export".
        device: "auto", "cpu", "tpu" or "neuron".
        kwargs: Keyword arguments for `fn`.
        prepare: Set-up code to run first, in the process that runs `fn`.
        timeout: Seconds for each run of `fn`, or None for no limit.
    """
    settings = Settings(cases.device_type(device), timeout, prepare=prepare)
    faults = _search(as_call(fn, inputs, kwargs), mode, functionalization, settings, go_on=False)
    return faults[0] if faults else None


def locate_all(
    fn: Callable[..., Any],
    *inputs: Any,
    functionalization: bool | Iterable[bool] = (True, False),
    mode: str = "lazy",
    device: str = "auto",
    kwargs: Mapping[str, Any] | None = None,
    prepare: Callable[[], object] | None = None,
    timeout: float | None = cases.TIMEOUT,
) -> list[Fault]:
    """Every distinct op of `fn(*inputs, **kwargs)` that XLA gets wrong, or that raises there.

    After each fault the run goes on with the CPU's value. An op that fails on the same source line
    in several layers is listed once. If the list is empty, this prints a line that says why.

    Args:
        fn: A function or an `nn.Module`.
        inputs: Its arguments, with their tensors on the CPU.
        functionalization: True, False, or both in the order to try them. The first that shows a
            fault counts, and the fault names it.
        mode: "lazy", "compile" or "export".
        device: "auto", "cpu", "tpu" or "neuron".
        kwargs: Keyword arguments for `fn`.
        prepare: Set-up code to run first, in the process that runs `fn`.
        timeout: Seconds for each run of `fn`, or None for no limit.
    """
    settings = Settings(cases.device_type(device), timeout, prepare=prepare)
    return _search(as_call(fn, inputs, kwargs), mode, functionalization, settings, go_on=True)


@interrupts.unbreakable()
def _search(
    call: Call, mode: str, flags: bool | Iterable[bool], settings: Settings, go_on: bool
) -> list[Fault]:
    one_of("mode", mode, _MODES)
    named = settings.cases(function_name(call[0]), mode, flags)
    settings.require_runnable(named[0])
    reasons, hasty = [], replace(settings, excuses_large_errors=False)
    for case in named:
        (whole,) = checks.check_calls([(call, [case])], hasty)
        if whole.detail.startswith(NO_REFERENCE) or whole.verdict == "unsupported":
            raise InputError(f"Nothing to locate: {whole.detail}")
        remark = "the result is right."
        if whole.verdict != "pass" or case is named[-1]:
            suspects, remark = _walk(capture(*call), whole, settings, go_on)
            if suspects:
                if remark:
                    print(remark)
                return [_with_reproducer(suspect, whole, settings) for suspect in suspects]
        setting = "on" if case.values["functionalization"] else "off"
        reasons.append(f"With functionalization {setting}: {remark}")
    print("\n".join(reasons))
    return []


def _walk(
    program: Program, whole: Result, settings: Settings, go_on: bool
) -> tuple[list[Suspect], str]:
    """Step through the program. If an op kills the process, start again and leave that op out."""
    with tempfile.TemporaryDirectory(prefix="explore-") as folder:
        search = Search(go_on, trail := Path(folder, "sites"))
        while True:
            trail.write_text("\n")
            work = in_worker("stepping.fault_search.search", program, whole, settings, search)
            answer = run_one("stepping through the ops", work, settings.isolation(program))
            site = trail.read_text().splitlines()[-1]
            if answer.ending != "crash" or not site or site in search.crashes:
                return answer.returned()  # type: ignore[no-any-return]
            search.crashes[site] = answer.detail


def _with_reproducer(suspect: Suspect, whole: Result, settings: Settings) -> Fault:
    """The first of the suspect's scripts that passes on the CPU and then fails."""
    fault, scripts = suspect
    fault = replace(fault, functionalization=bool(whole.case["functionalization"]))
    for script, data in scripts.items():
        (verdict,) = cases.try_scripts([(script, data)], settings.isolation())
        if verdict in ("wrong", "error", "crash"):
            return replace(fault, reproducer=script, data=data)
    # A fault that is not in one op is shown by the script of the whole program, if that is plain.
    script = whole.artifacts.get("reproducer", "")
    is_plain = "import torch, torch_xla" in script
    return replace(fault, reproducer=script) if is_plain and not scripts else fault
