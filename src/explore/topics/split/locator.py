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
from explore.topics.split.cases import in_worker
from explore.topics.split.locating.fault import Fault, Suspect, Walk
from explore.topics.split.program import Call, Program, as_call, capture
from explore.topics.split.settings import NO_REFERENCE, Search, Settings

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
    settings = Settings(cases.device_type(device), prepare=prepare)
    faults = _search(as_call(fn, inputs, kwargs), mode, functionalization, settings, timeout, False)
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
    settings = Settings(cases.device_type(device), prepare=prepare)
    return _search(as_call(fn, inputs, kwargs), mode, functionalization, settings, timeout, True)


@interrupts.unbreakable()
def _search(
    call: Call,
    mode: str,
    functionalization: bool | Iterable[bool],
    settings: Settings,
    timeout: float | None,
    go_on: bool,
) -> list[Fault]:
    one_of("mode", mode, _MODES)
    named = cases.cases_of(function_name(call[0]), mode, functionalization, settings.device_type)
    cases.require_runnable(named)
    reasons = []
    for case in named:
        flag = bool(case.values["functionalization"])
        (whole,) = checks.check_calls([(call, [case])], settings, timeout)
        if whole.detail.startswith(NO_REFERENCE) or whole.verdict == "unsupported":
            raise InputError(f"Nothing to locate: {whole.detail}")
        if whole.verdict == "pass" and case is not named[-1]:
            reasons.append(
                f"With functionalization {'on' if flag else 'off'}: the result is right."
            )
            continue
        walk = _walk(capture(*call), whole, settings, timeout, go_on)
        # A loss of precision is a fault only if the result as a whole suffers from it.
        matters = whole.verdict == "wrong" if walk.only_imprecise else whole.verdict != "pass"
        if walk.suspects and matters:
            if go_on and walk.cut_short:
                print(f"The list may be incomplete. The run could not go on past {walk.cut_short}")
            faults = [_with_reproducer(each, whole, settings, timeout) for each in walk.suspects]
            return [replace(fault, functionalization=flag) for fault in faults]
        reasons.append(
            f"With functionalization {'on' if flag else 'off'}: {_why_none(walk, whole)}"
        )
    print("\n".join(reasons))
    return []


def _walk(
    program: Program, whole: Result, settings: Settings, timeout: float | None, go_on: bool
) -> Walk:
    """Step through the program. If an op kills the process, start again and leave that op out."""
    with tempfile.TemporaryDirectory(prefix="explore-") as folder:
        last_site = Path(folder, "site")
        search = Search(go_on, last_site)
        while True:
            last_site.write_text("")
            work = in_worker("stepping.fault_search.walk", program, whole, settings, search)
            where = cases.isolation(settings, timeout, program)
            answer = run_one("stepping through the ops", work, where)
            site = last_site.read_text()
            if answer.ending != "crash" or not site or site in search.crashes:
                walk: Walk = answer.returned()
                return walk
            search.crashes[site] = answer.detail


def _with_reproducer(
    suspect: Suspect, whole: Result, settings: Settings, timeout: float | None
) -> Fault:
    """The first of the suspect's scripts that passes on the CPU and then fails."""
    for script, data in suspect.scripts:
        (verdict,) = cases.try_scripts([(script, data)], cases.isolation(settings, timeout))
        if verdict in ("wrong", "error", "crash"):
            return replace(suspect.fault, reproducer=script, data=data)
    # A fault that is not in one op is shown by the script of the whole program, if that is plain.
    script = whole.artifacts.get("reproducer", "")
    if not suspect.scripts and "import torch, torch_xla" in script:
        return replace(suspect.fault, reproducer=script)
    return suspect.fault


def _why_none(walk: Walk, whole: Result) -> str:
    if walk.suspects and not walk.only_imprecise:
        fault = walk.suspects[0].fault
        return (
            f"The result is right on these inputs. {fault.op} ({fault._where()}) departs from "
            "the CPU, but that does not show in any output or gradient."
        )
    text = f"No single op is wrong: of {walk.ops:,} run on XLA, each matches the CPU to rounding"
    if walk.uncompared:
        text += f", except that {', '.join(walk.uncompared)} could not be compared"
    if whole.verdict in ("pass", "measured"):
        return f"{text}."
    if whole.verdict != "wrong":
        return f"{text}. Yet the run as a whole ends in {whole.verdict}: {whole.detail}"
    suspects = "how the ops are fused, and for code that depends on the device"
    if whole.case["mode"] == "compile":
        suspects = f"writes to tensors that were made outside their graph, at {suspects}"
    return f"{text}. Yet the result as a whole is wrong ({whole.detail}). Look at {suspects}."
