"""The cases of a check, one for each mode and setting of functionalization, and their processes."""

import functools
import pkgutil
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from explore import host, packages, validate
from explore.errors import InputError
from explore.results import Case, Result, Verdict
from explore.running.calls import run_calls
from explore.running.outcomes import Call, Outcome
from explore.running.processes import Isolation
from explore.topics.split.program import Program
from explore.topics.split.settings import PASSED_ON_CPU, Settings

_WORKER = "explore.topics.split.worker"
# These take seconds to import, which every case would otherwise pay.
_SLOW_IMPORTS = {"transformers": "transformers.modeling_layers"}
MODES = ("lazy", "eager", "compile", "trace", "export")
TIMEOUT = 600.0
_DEVICES = ("tpu", "neuron", "cpu")
_NOT_ON_NEURON = {
    "eager": "torch-xla's eager mode",
    "compile": "torch.compile",
    "export": "running an exported StableHLO program",
}


def device_type(device: str) -> str:
    """The device to use, as PJRT names it."""
    return host.pick_device(device, among=_DEVICES).upper()


def cases_of(
    name: str,
    modes: str | Iterable[str] | None,
    functionalization: bool | Iterable[bool],
    device_type: str,
) -> list[Case]:
    chosen = validate.names("mode", MODES if modes is None else modes, MODES)
    flags: Sequence[Any] = (
        list(dict.fromkeys(functionalization))
        if isinstance(functionalization, Iterable)
        else [functionalization]
    )
    if not flags or any(flag not in (True, False) for flag in flags):
        raise InputError(f"functionalization is True, False or both, not {functionalization!r}.")
    check = name if name.startswith("split/") else f"split/{name}"
    return [
        Case(check, {"functionalization": bool(flag), "mode": mode}, _backend(mode, device_type))
        for flag in flags
        for mode in chosen
    ]


def refusals(cases: Sequence[Case], also_needs: Sequence[str] = ()) -> list[Result | None]:
    """For each case that cannot run here, the Result that says why."""
    missing = packages.missing(["torch-xla", "cloudpickle"], "xla") or packages.missing(also_needs)

    def refusal(case: Case) -> Result | None:
        if ":NEURON" in case.backend and (lacking := _NOT_ON_NEURON.get(case.values["mode"])):
            why = f"torch-neuronx does not support {lacking}. Use lazy or trace."
            return case.result("unsupported", why)
        return case.skipped(missing) if missing else None

    return list(map(refusal, cases))


def require_runnable(cases: Sequence[Case]) -> None:
    for refusal in filter(None, refusals(cases)):
        raise RuntimeError(refusal.detail)


def in_worker(name: str, *args: Any) -> Call:
    """A call of a function in `worker`, such as "judging.judge". The caller never imports it."""
    return functools.partial(_call_by_name, name, *args)


def _call_by_name(name: str, *args: Any) -> Any:
    return pkgutil.resolve_name(f"{_WORKER}.{name}")(*args)


def isolation(settings: Settings, timeout: float | None, *programs: Program) -> Isolation:
    """`programs` are those that will be rebuilt in these processes."""
    used = {package for program in programs for package in program.packages}
    slow = [module for package, module in _SLOW_IMPORTS.items() if package in used]
    return Isolation(
        host.cores() if settings.device_type == "CPU" else 1,  # one process owns an accelerator
        timeout,
        [f"{_WORKER}.trials", *(module for module in slow if module in sys.modules)],
        # Left to choose a device, torch-xla falls back to the CPU with only a warning.
        {"PJRT_DEVICE": settings.device_type},
    )


def try_scripts(scripts: Sequence[tuple[str, Any]], where: Isolation) -> list[Verdict | None]:
    """How each script, with its data, fails on XLA in a process of its own. None if it does not."""

    def verdict(outcome: Outcome) -> Verdict | None:
        if outcome.ending == "returned":
            return outcome.value[0]  # type: ignore[no-any-return]
        if outcome.ending == "interrupted":
            return "skipped"
        return outcome.ending if PASSED_ON_CPU in outcome.log else None

    calls = [in_worker("judging.run_script", *script) for script in scripts]
    return list(map(verdict, run_calls("trying reproducers", calls, where)))


def _backend(mode: str, device_type: str) -> str:
    if mode != "trace":
        return f"torch-xla:{device_type}"
    if device_type == "NEURON":
        return "torch-neuronx:NEURON"
    return f"torch-xla:{device_type} (StableHLO replay)"
