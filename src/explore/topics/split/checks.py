"""The caller's side: turn a function into cases, and send each to a process of its own."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from explore import host, packages, validate
from explore.errors import InputError, one_of
from explore.measure.comparison import require_tolerances
from explore.measure.progress import progress
from explore.measure.sweeps import Job, function_name, run_apart
from explore.results import Result, Results
from explore.results.result import FINDINGS
from explore.topics.split.probes import PROBES
from explore.topics.split.program import Call, Program, as_call, capture
from explore.topics.split.reproducers.case_script import CaseScripts, with_script, with_standalone
from explore.topics.split.settings import Observation, Settings

MODES = ("lazy", "eager", "compile", "trace", "export")
TIMEOUT = 600.0
_DEVICES = ("tpu", "neuron", "cpu")
_STEPS = {"observe": "running", "step": "stepping through the ops", "fails": "trying a reproducer"}
# Seconds to import, which every case would otherwise pay.
_SLOW_IMPORTS = {"transformers": "transformers.modeling_layers"}


def check(
    fn: Callable[..., Any],
    *inputs: Any,
    name: str | None = None,
    device: str = "auto",
    modes: str | Iterable[str] | None = None,
    functionalization: bool | Iterable[bool] = (True, False),
    kwargs: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    fullgraph: bool = False,
    prepare: Callable[[], object] | None = None,
    timeout: float | None = TIMEOUT,
) -> Results:
    """Run `fn(*inputs, **kwargs)` on torch-xla against CPU eager, one process a case.

    `fn` is a function or an `nn.Module`. Compared are its outputs, every tensor that it writes to,
    and the gradient of every tensor that requires one. The check is called `split/<name>`, and
    its case keys are `functionalization` and `mode`. A finding has the artifact `reproducer`.

    `prepare` runs in each case's process after the reference, to install a workaround or a kernel.
    `fullgraph` goes to `torch.compile`. `timeout` is in seconds for each case.
    """
    require_tolerances(rtol, atol)
    settings = Settings(device_type(device), rtol, atol, fullgraph, prepare)
    call = as_call(fn, inputs, kwargs)
    calls = {str(name or function_name(call[0])): call}
    return check_calls(calls, modes, functionalization, settings, timeout)


def survey(
    names: str | Iterable[str] | None = None,
    *,
    device: str = "auto",
    modes: str | Iterable[str] | None = None,
    functionalization: bool | Iterable[bool] = (True, False),
    seed: int = 0,
) -> Results:
    """`check` each of the `PROBES` named, or all of them, on seeded normal data."""
    calls: dict[str, Call] = {}
    for name in validate.names("probe", PROBES if names is None else names, PROBES):
        x = torch.randn(PROBES[name].shape, generator=torch.Generator().manual_seed(seed))
        calls[name] = (PROBES[name].fn, (x,), {})
    settings = Settings(device_type(device))
    return check_calls(calls, modes, functionalization, settings, TIMEOUT)


def observe(
    fn: Callable[..., Any],
    *inputs: Any,
    functionalization: bool,
    mode: str = "lazy",
    device: str = "auto",
) -> Observation:
    """Run one case, and return its `.outputs` and its `.hlo` instead of a verdict."""
    settings = Settings(device_type(device))
    blank = one_blank("observe", mode, functionalization, settings)
    program = capture(*as_call(fn, inputs, None))
    seen: Observation = ask(program, settings, TIMEOUT, "observe", program, blank, settings)
    return seen


def ask(program: Program, settings: Settings, timeout: float | None, step: str, *args: Any) -> Any:
    """Call a function of `worker.case` in its own process. Anything but a return is an error."""
    require_torch_xla()
    reply, answer = _run_alone(program, settings, timeout, step, *args)
    if reply.ending != "returned":
        raise RuntimeError(f"{reply.ending} on XLA: {reply.detail}\n{reply.log}")
    return answer


def _run_alone(
    program: Program, settings: Settings, timeout: float | None, step: str, *args: Any
) -> tuple[Any, Any]:

    from explore.measure.isolation import run_isolated

    with progress(_STEPS[step], 1):
        ((_, reply, answer),) = run_isolated(
            [functools.partial(_in_case, step, *args)],
            timeout=timeout,
            preload=_preload([program]),
            variables=_variables(settings),
        )
    return reply, answer


def check_calls(
    calls: Mapping[str, Call],
    modes: str | Iterable[str] | None,
    functionalization: bool | Iterable[bool],
    settings: Settings,
    timeout: float | None,
) -> Results:
    """Each call's cases, by its name. A finding gets its cause and its reproducer."""
    unnamed = blanks("", modes, functionalization, settings)
    cases = {name: [replace(case, check=_check(name)) for case in unnamed] for name in calls}
    if why := _missing():
        return Results(replace(case, detail=why) for each in cases.values() for case in each)
    work = []
    for name, call in calls.items():
        program = capture(*call)
        scripts = CaseScripts(call, program, settings)
        work += [(program, case, scripts) for case in cases[name]]
    drafted = [(program, case, scripts.standalone(case)) for program, case, scripts in work]
    results = []
    for result, (program, case, scripts) in zip(run(drafted, settings, timeout), work, strict=True):
        if result.verdict in FINDINGS and "reproducer" not in result.artifacts:
            # A case that died could not try its own script.
            draft = scripts.standalone(case) if result.verdict == "crash" else None
            if (
                draft
                and _run_alone(program, settings, timeout, "fails", draft)[0].ending == "crash"
            ):
                result = with_standalone(result, draft)
            else:
                result = with_script(result, scripts.through_check(result, timeout))
        results.append(result)
    return _with_causes(Results(results))


def run(
    cases: Sequence[tuple[Program, Result, str | None]], settings: Settings, timeout: float | None
) -> Results:
    """Judge each program as its blank Result says. If it fails, so may the script beside it."""
    names = {blank.check for _, blank, _ in cases}
    return run_apart(
        names.pop() if len(names) == 1 else "split",
        [
            Job(blank, functools.partial(_in_case, "judge", program, blank, settings, script))
            for program, blank, script in cases
        ],
        timeout=timeout,
        jobs=None if settings.device_type == "CPU" else 1,  # one process owns an accelerator
        preload=_preload(program for program, _, _ in cases),
        variables=_variables(settings),
    )


def device_type(device: str) -> str:
    return host.pick_device(device, among=_DEVICES).upper()


def _in_case(step: str, *args: Any) -> Any:
    from explore.topics.split.worker import case

    return getattr(case, step)(*args)


def _preload(programs: Iterable[Program]) -> list[str]:
    used = {package for program in programs for package in program.packages}
    slow = [module for package, module in _SLOW_IMPORTS.items() if package in used]
    return [
        "explore.topics.split.worker.case",
        *(module for module in slow if module in sys.modules),
    ]


def require_torch_xla() -> None:
    if why := _missing():
        raise RuntimeError(why)


def _missing() -> str | None:
    return packages.missing(["torch-xla", "cloudpickle"], "xla")


def _variables(settings: Settings) -> dict[str, str]:
    # Always named: left to choose, torch-xla falls back to the CPU with only a warning.
    return {"PJRT_DEVICE": settings.device_type}


def blanks(
    name: str,
    modes: str | Iterable[str] | None,
    functionalization: bool | Iterable[bool],
    settings: Settings,
) -> list[Result]:
    chosen = validate.names("mode", MODES if modes is None else modes, MODES)
    flags: Sequence[Any] = (
        list(dict.fromkeys(functionalization))
        if isinstance(functionalization, Iterable)
        else [functionalization]
    )
    if not flags or any(flag not in (True, False) for flag in flags):
        raise InputError(f"functionalization is True, False or both, not {functionalization!r}.")
    return [
        Result(
            _check(name),
            {"functionalization": bool(flag), "mode": mode},
            _backend(mode, settings.device_type),
            "none",
            "skipped",
        )
        for flag in flags
        for mode in chosen
    ]


def one_blank(name: str, mode: str, functionalization: bool, settings: Settings) -> Result:
    if functionalization not in (True, False):
        raise InputError(f"functionalization is True or False here, not {functionalization!r}.")
    one_of("mode", mode, MODES)
    return blanks(name, mode, functionalization, settings)[0]


def _check(name: str) -> str:
    return name if name.startswith("split/") else f"split/{name}"


def _backend(mode: str, device_type: str) -> str:
    if mode != "trace":
        return f"torch-xla:{device_type}"
    if device_type == "NEURON":
        return "torch-neuronx:NEURON"
    return f"torch-xla:{device_type} (StableHLO replay)"


def _with_causes(results: Results) -> Results:
    """Blame the flag for a finding whose twin, with functionalization on, passed."""
    cured = {
        (r.check, r.case["mode"]) for r in results.where(functionalization=True, verdict="pass")
    }
    return Results(
        replace(result, cause="functionalization is off")
        if result.verdict in FINDINGS and (result.check, result.case["mode"]) in cured
        else result
        for result in results
    )
